"""A plan laid out on the GPU with its real weights and made-up inputs, so that any launch can be tried another way.

Launches run in the order of the wrapper's text: both sides of a branch, and a loop's body once. Every access that
depends on data is masked, so whatever the buffers hold, nothing is touched out of range.
"""

from collections.abc import Mapping, Sequence

import torch

from toolchain.compiler.codegen.sizes import Sizes
from toolchain.compiler.codegen.triton.card import Card, Queue
from toolchain.compiler.codegen.triton.gpu import Gpu
from toolchain.compiler.codegen.triton.heuristics import varying_rows
from toolchain.compiler.codegen.triton.relay import weights_ahead
from toolchain.compiler.codegen.triton.variants import Variant
from toolchain.compiler.ir import plan as p
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.plan import Buffer, Launch, Plan, Space
from toolchain.compiler.ir.sym import Sym

_WORKSPACE_BYTES, _SCRATCH_BYTES = 64 << 20, 1 << 18
_SCRATCH_TURNS = 64  # launches that overlap must not share scratch memory


class Rehearsal:
    def __init__(self, card: Card, plan: Plan, sizes: Sizes, gpu: Gpu) -> None:
        self.card, self._example, self._gpu = card, sizes.example, gpu
        self.launches = [s for s in p.walk(plan.steps) if isinstance(s, Launch) and sizes.example(s.guard)]
        self._memory, self._ahead = self._lay_out(plan), weights_ahead(plan)
        self._workspace, self._scratch, self._failure = (
            torch.zeros(size, dtype=torch.uint8, device="cuda")
            for size in (_WORKSPACE_BYTES, _SCRATCH_TURNS * _SCRATCH_BYTES, 64)
        )

    def _lay_out(self, plan: Plan) -> dict[Buffer, torch.Tensor]:
        used = dict.fromkeys(b for step in p.walk(plan.steps) if isinstance(step, Launch) for b in step.buffers)
        spans = {b: max(self._example(shapes.span(b.shape, b.strides)), 1) * b.dtype.size for b in used}
        starts = {b: self._example(plan.offsets[b]) for b in used if b in plan.offsets}
        ends = {space: max((starts[b] + spans[b] for b in starts if b.space is space), default=0) for space in Space}
        spaces = {space: torch.zeros(end + 16, dtype=torch.uint8, device="cuda") for space, end in ends.items()}
        generator, memory = torch.Generator("cuda").manual_seed(0), {}
        for b in used:
            if b in starts:
                memory[b] = spaces[b.space][starts[b] : starts[b] + spans[b]].view(b.dtype.torch)
            else:
                memory[b] = torch.ones(spans[b] // b.dtype.size, dtype=b.dtype.torch, device="cuda")
            if b.data is not None and b.data.numel():
                memory[b].copy_(b.data.flatten())
            elif b.space is Space.INPUT and b.dtype.is_float:
                memory[b].normal_(generator=generator)
        return memory

    def _number(self, launch: Launch, e: Sym) -> int:
        return self._example(sym.substitute(e, {f"n{i}": size for i, size in enumerate(launch.sizes)}))

    def rows(self, launch: Launch) -> int:
        return self._number(launch, varying_rows(launch.kernel))

    def selected(self, launch: Launch, variants: Sequence[Variant]) -> Variant:
        return next((v for v in variants if self.rows(launch) <= v.choice.most_rows), variants[-1])

    def queue(self, launch: Launch, variant: Variant) -> Queue | None:
        """None if the variant cannot run here."""
        buffers = [self._memory[buffer].data_ptr() for buffer in launch.buffers]
        if variant.library:
            return self.card.product(variant.library, buffers)
        if variant.workspace_bytes > _WORKSPACE_BYTES or variant.scratch_bytes > _SCRATCH_BYTES:
            return None
        failure = self._failure.data_ptr()
        named: Mapping[str, int] = {
            **{f"n{i}": self._example(size) for i, size in enumerate(launch.sizes)},
            **{"workspace": self._workspace.data_ptr(), "latch": failure, "error": failure + 16, "handle": 1},
            **dict(zip(("ahead", "ahead_bytes"), self._ahead.get(launch.handle, ()))),
        }
        rest = [named[name] for name, _ in variant.source.signature[len(buffers) :]]
        scratch = self._scratch.data_ptr() + launch.handle % _SCRATCH_TURNS * _SCRATCH_BYTES
        grid = self._number(launch, variant.source.grid)
        return self.card.kernel(
            variant.cubin, variant.entry, grid, [*buffers, *rest, scratch], variant.start(self._gpu)
        )

    def results(self, launch: Launch, queue: Queue) -> list[torch.Tensor]:
        """What the launch writes, from the buffers as they are now. Elements that it leaves out read as zero."""
        written = [self._memory[buffer] for buffer, is_written in p.accesses(launch) if is_written]
        for tensor in written:
            tensor.zero_()
        queue()
        return [tensor.clone() for tensor in written]
