"""Makes a scatter one more store of the kernel before it, where that kernel computes what is scattered.

This follows `write_in_place`, which removes the copy of the base that stands between the two.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from toolchain.compiler.fusion.group import CannotFuse, FusedKernel
from toolchain.compiler.ir import loops, plan
from toolchain.compiler.ir.loops import Kind, Role
from toolchain.compiler.ir.plan import Buffer, Launch, Space, Step


def fuse_scatters(steps: Sequence[Step]) -> tuple[Step, ...]:
    readers = Counter(buffer for step in plan.walk(steps) for buffer in plan.buffers_read(step))

    def in_region(region: Sequence[Step]) -> tuple[Step, ...]:
        result: list[Step] = []
        for step in region:
            before = result[-1] if result else None
            if isinstance(before, Launch) and isinstance(step, Launch) and (fused := _fused(before, step, readers)):
                result[-1] = fused
            else:
                result.append(plan.map_regions(step, in_region))
        return tuple(result)

    return in_region(steps)


def _fused(producer: Launch, scatter: Launch, readers: Counter[Buffer]) -> Launch | None:
    """Returns `producer` with the scatter as one more store, or None if the two cannot be fused."""
    kernel = scatter.kernel
    if kernel.kind is not Kind.SCATTER or producer.kernel.kind not in (Kind.POINTWISE, Kind.SCAN) or producer.failures:
        return None
    (store,) = kernel.effects
    assert isinstance(store, loops.Store)
    may_collide = any(axis.extent != 1 for axis in kernel.with_role(Role.REDUCE))
    if may_collide or store.combine != "set" or scatter.buffers[store.param] in producer.buffers:
        return None
    pointwise = replace(scatter, kernel=replace(kernel, kind=Kind.POINTWISE, effects=(replace(store, inner=False),)))
    fused = FusedKernel(producer.kernel.kind, producer.kernel.axes)
    fused.absorb(producer)
    try:
        fused.absorb(pointwise, fused.align(pointwise))
    except CannotFuse:
        return None
    return fused.launch(frozenset(b for b in fused.consumed if b.space is Space.ARENA and readers[b] == 1))
