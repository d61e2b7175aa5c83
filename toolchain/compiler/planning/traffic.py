"""Counts the bytes that each launch must move. Profiles compare them with the machine's bandwidth."""

from collections.abc import Sequence
from dataclasses import replace

from toolchain.compiler.ir import loops, plan, shapes, sym
from toolchain.compiler.ir.plan import Launch, Step
from toolchain.compiler.ir.sym import Sym


def _traffic(launch: Launch) -> Sym:
    """The bytes that a launch must move: each buffer once, or less where it visits only a part."""
    kernel = launch.kernel
    extents = {a.name: shapes.estimate(a.extent) for a in kernel.axes}
    visits = [0] * len(launch.buffers)
    for item in kernel.items:
        if isinstance(item, loops.Load | loops.Store):
            names = kernel.names_in(item.offset)
            visits[item.param] += shapes.estimate(sym.product(e for name, e in extents.items() if name in names))
    sizes = [sym.product(buffer.shape) for buffer in launch.buffers]
    parts = [min(size, count) if isinstance(size, int) else size for size, count in zip(sizes, visits)]
    return sym.total(part * buffer.dtype.size for part, buffer in zip(parts, launch.buffers))


def with_traffic(steps: Sequence[Step]) -> tuple[Step, ...]:
    return plan.map_steps(steps, lambda step: replace(step, bytes=_traffic(step)) if isinstance(step, Launch) else step)
