"""What is benchmarked: a model at a batch size, on a device, in a dtype."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import torch

Inputs = tuple[torch.Tensor, ...]


@dataclass(frozen=True)
class Case:
    model: str  # a name in models.py, or a file with a `model()` that returns (module, args)
    batch: int
    device: str
    dtype: str
    pretrained: bool
    arch: str = "native"  # "avx2" holds every contender to that instruction set

    @property
    def label(self) -> str:
        weights = "published" if self.pretrained else "random"
        return f"{Path(self.model).stem}-b{self.batch}-{self.device}-{self.dtype}-{weights}"

    def load(self) -> tuple[torch.nn.Module, Inputs]:
        """The float32 module and example on the case's device. Seeded, so every process gets the same weights."""
        if self.model.endswith(".py"):
            torch.manual_seed(0)
            module, args = runpy.run_path(self.model)["model"]()
            args = tuple(arg[:1].repeat_interleave(self.batch, 0) for arg in args)
        else:
            from benchmarks import models  # transformers takes seconds to import

            module, args = models.make(self.model, self.batch, self.pretrained)
        return module.eval().to(self.device), tuple(arg.to(self.device) for arg in args)

    def convert(self, module: torch.nn.Module, args: Inputs) -> tuple[torch.nn.Module, Inputs]:
        """The module (changed in place) and the inputs in the case's dtype."""
        dtype = getattr(torch, self.dtype)
        return module.to(dtype), tuple(arg.to(dtype) if arg.is_floating_point() else arg for arg in args)


def other_inputs(example: Inputs) -> Inputs:
    """Inputs that no compiler has seen. Integers stay in the example's range, so token ids and masks are valid."""
    generator = torch.Generator().manual_seed(1)

    def like(arg: torch.Tensor) -> torch.Tensor:
        if arg.is_floating_point():
            return torch.randn(arg.shape, generator=generator).to(arg)
        return torch.randint(int(arg.min()), int(arg.max()) + 1, arg.shape, generator=generator).to(arg)

    return tuple(like(arg) for arg in example)
