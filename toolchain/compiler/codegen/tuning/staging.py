"""A plan outside its wrapper, for a tuner: real weights and made-up inputs, at the example's sizes.

Launches run in the order of the wrapper's text: both sides of a branch, and a loop's body once. Every access that
depends on data is masked, so whatever the buffers hold, nothing is touched out of range.
"""

from collections.abc import Callable

import torch

from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.graph import Data
from toolchain.compiler.ir.plan import Buffer, Launch, Plan, Space, walk

Weights = Callable[[Data], torch.Tensor]  # evaluates a stored tensor


def staged_launches(plan: Plan, sizes: SizeBindings) -> list[Launch]:
    return [step for step in walk(plan.steps) if isinstance(step, Launch) and sizes.example(step.guard)]


def staged_memory(plan: Plan, sizes: SizeBindings, device: str, value_of: Weights) -> dict[Buffer, torch.Tensor]:
    """Returns a flat tensor for each buffer. They overlap and adjoin as they do in a real run."""
    used = dict.fromkeys(b for step in walk(plan.steps) if isinstance(step, Launch) for b in step.buffers)
    spans = {b: max(sizes.example(shapes.span(b.shape, b.strides)), 1) * b.dtype.size for b in used}
    starts = {b: sizes.example(plan.offsets[b]) for b in used if b in plan.offsets}
    ends = {space: max((starts[b] + spans[b] for b in starts if b.space is space), default=0) for space in Space}
    spaces = {space: torch.zeros(end + 16, dtype=torch.uint8, device=device) for space, end in ends.items()}
    generator, memory = torch.Generator(device).manual_seed(0), {}
    for b in used:
        if b in starts:
            memory[b] = spaces[b.space][starts[b] : starts[b] + spans[b]].view(b.dtype.torch)
        else:
            memory[b] = torch.ones(spans[b] // b.dtype.size, dtype=b.dtype.torch, device=device)
        if b.data is not None and 0 not in b.shape:
            memory[b].copy_(value_of(b.data).flatten())
        elif b.space is Space.INPUT and b.dtype.is_float:
            memory[b].normal_(generator=generator)
    return memory
