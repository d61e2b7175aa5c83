"""A plan's buffers on the GPU, on which any launch can be run with any variant of its kernel."""

from collections.abc import Mapping, Sequence

import torch

from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.codegen.triton.compile.variants import Variant
from toolchain.compiler.codegen.triton.emit.dependent_launch import weights_ahead
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import varying_rows
from toolchain.compiler.codegen.triton.tune.launcher import Launcher, Queue
from toolchain.compiler.codegen.tuning.staging import Weights, staged_launches, staged_memory
from toolchain.compiler.ir import plan as p
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.plan import Launch, Plan
from toolchain.compiler.ir.sym import Sym

_WORKSPACE_BYTES, _SCRATCH_BYTES = 64 << 20, 1 << 18
_SCRATCH_SLOTS = 64  # launches that overlap must not share scratch memory


class TuningRun:
    def __init__(self, launcher: Launcher, plan: Plan, sizes: SizeBindings, weights: Weights, gpu: Gpu) -> None:
        self.launcher, self._example, self._gpu = launcher, sizes.example, gpu
        self.launches = staged_launches(plan, sizes)
        self._memory, self._ahead = staged_memory(plan, sizes, "cuda", weights), weights_ahead(plan)
        self._workspace, self._scratch, self._failure = (
            torch.zeros(size, dtype=torch.uint8, device="cuda")
            for size in (_WORKSPACE_BYTES, _SCRATCH_SLOTS * _SCRATCH_BYTES, 64)
        )

    def _evaluate(self, launch: Launch, formula: Sym) -> int:
        """Returns the value that a formula of the kernel's sizes has in this launch."""
        return self._example(sym.substitute(formula, shapes.bind(launch.sizes, "n")))

    def rows(self, launch: Launch) -> int:
        return self._evaluate(launch, varying_rows(launch.kernel))

    def selected(self, launch: Launch, variants: Sequence[Variant]) -> Variant:
        """Returns the variant that the runtime would pick at the example's sizes."""
        return next((v for v in variants if self.rows(launch) <= v.choice.most_rows), variants[-1])

    def queue(self, launch: Launch, variant: Variant) -> Queue | None:
        """Returns the launch with that variant, or None if the variant cannot run here."""
        buffers = [self._memory[buffer].data_ptr() for buffer in launch.buffers]
        if variant.library:
            return self.launcher.product(variant.library, buffers)
        if variant.workspace_bytes > _WORKSPACE_BYTES or variant.scratch_bytes > _SCRATCH_BYTES:
            return None
        failure = self._failure.data_ptr()
        named: Mapping[str, int] = {
            **{f"n{i}": self._example(size) for i, size in enumerate(launch.sizes)},
            **{"workspace": self._workspace.data_ptr(), "latch": failure, "error": failure + 16, "handle": 1},
            **dict(zip(("ahead", "ahead_bytes"), self._ahead.get(launch.handle, ()))),
        }
        rest = [named[name] for name, _ in variant.source.signature[len(buffers) :]]
        scratch = self._scratch.data_ptr() + launch.handle % _SCRATCH_SLOTS * _SCRATCH_BYTES
        grid = self._evaluate(launch, variant.source.grid)
        return self.launcher.kernel(
            variant.cubin, variant.entry, grid, [*buffers, *rest, scratch], variant.start(self._gpu)
        )

    def results(self, launch: Launch, queue: Queue) -> list[torch.Tensor]:
        """Runs the launch on the buffers as they are now, and returns what it writes. Elements it skips are zero."""
        written = [self._memory[buffer] for buffer, is_written in p.accesses(launch) if is_written]
        for tensor in written:
            tensor.zero_()
        queue()
        return [tensor.clone() for tensor in written]
