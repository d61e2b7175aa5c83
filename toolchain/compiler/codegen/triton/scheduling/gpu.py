"""What schedules need to know about a GPU, looked up by architecture so that a build needs no GPU."""

import re
from dataclasses import dataclass
from types import MappingProxyType

from toolchain.compiler.codegen.triton.scheduling.rates import RATES, Rates
from toolchain.errors import BuildError

# Compute capability: (multiprocessors of a typical GPU, KiB of shared memory that one block may use).
_GPUS = MappingProxyType(
    {80: (108, 163), 86: (84, 99), 87: (16, 163), 89: (128, 99), 90: (132, 227)}
    | {100: (148, 227), 103: (148, 227), 120: (170, 99), 121: (48, 99)}
)
_ON_ARM_CHIPS = (87, 121)  # Jetson Orin and GB10, which exist only beside an Arm processor
_NAMES = ", ".join(f"sm_{capability}" for capability in _GPUS)


@dataclass(frozen=True)
class Gpu:
    capability: int
    processors: int
    shared_bytes: int

    @property
    def arch(self) -> str:
        return f"sm_{self.capability}"

    @property
    def rates(self) -> Rates:
        return RATES[self.capability]

    @property
    def host_machine(self) -> str | None:
        """The processor that the model's library must be built for, as `uname -m` names it. None is this one's."""
        return "aarch64" if self.capability in _ON_ARM_CHIPS else None

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start before the one ahead of it ends (programmatic dependent launch)."""
        return self.capability >= 90

    @property
    def uses_gluon(self) -> bool:
        """Whether it gets the kernels that are written in Gluon, for Hopper's instructions and early launches."""
        return self.capability == 90

    @property
    def has_float8(self) -> bool:
        return self.capability >= 89

    @property
    def has_tma(self) -> bool:
        """Whether it has the tensor memory accelerator, which moves a tile between global and shared memory."""
        return self.capability >= 90


def find_gpu(arch: str | None) -> Gpu:
    """The GPU that `arch` names; with None, this machine's current one."""
    if arch is None:
        import torch

        if not torch.cuda.is_available():
            raise BuildError(f"PyTorch sees no CUDA GPU here, so name the one to build for with --arch: {_NAMES}")
        arch = "sm_{}{}".format(*torch.cuda.get_device_capability())
    match = re.fullmatch(r"sm_?(\d+)a?", arch.strip().lower())
    if not match or int(match[1]) not in _GPUS:
        raise BuildError(f"{arch!r} is not a CUDA architecture that tc builds for; choose one of {_NAMES}")
    processors, shared = _GPUS[int(match[1])]
    return Gpu(int(match[1]), processors, shared * 1024)
