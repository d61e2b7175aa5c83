"""Puts writes back in place.

A functional scatter first copies its base. If nothing reads the base afterwards, the scatter can have the base's
memory instead; and if the result is then copied back to where the base lives, that copy goes too. A cache update so
touches only its rows.
"""

from collections.abc import Sequence
from dataclasses import replace

from toolchain.compiler.ir import loops, plan, shapes, sym
from toolchain.compiler.ir.plan import Buffer, Launch, Space, Step


def _as_copy(step: Step) -> tuple[Buffer, Buffer] | None:
    """(source, destination) if the step copies a whole buffer to one of the same layout."""
    if not isinstance(step, Launch) or step.kernel.kind is not loops.Kind.POINTWISE or len(step.kernel.effects) != 1:
        return None
    store = step.kernel.effects[0]
    if not isinstance(store, loops.Store) or not isinstance(load := step.kernel.body[store.value], loops.Load):
        return None
    source, to = step.buffers[load.param], step.buffers[store.param]
    layouts = [shapes.flatten(shapes.axes(b.shape), b.strides) for b in (source, to)]
    whole = sym.product(axis.extent for axis in step.kernel.axes) == sym.product(to.shape)
    same = load.formulas == store.formulas and source.shape == to.shape and layouts[0] == layouts[1]
    return (source, to) if whole and same and load.mask == 1 else None


def _touched(steps: Sequence[Step]) -> set[Buffer]:
    return {buffer for step in plan.walk(steps) for buffer, _ in plan.accesses(step)}


def _renamed(steps: Sequence[Step], old: Buffer, new: Buffer) -> list[Step]:
    def swap(buffers: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
        return tuple(new if buffer is old else buffer for buffer in buffers)

    def change(step: Step) -> Step:
        if all(buffer is not old for buffer, _ in plan.accesses(step)):
            return step
        if isinstance(step, Launch):
            return replace(step, buffers=swap(step.buffers))
        if isinstance(step, plan.Callback):
            return replace(step, inputs=swap(step.inputs), outputs=swap(step.outputs))
        if isinstance(step, plan.ReadSize):
            return replace(step, buffer=new)
        assert isinstance(step, plan.Branch | plan.Loop)
        return replace(step, predicate=new)

    return list(plan.map_steps(steps, change))


def _feeds_scatter(steps: Sequence[Step], position: int, buffer: Buffer) -> bool:
    user = next((step for step in steps[position + 1 :] if buffer in _touched([step])), None)
    return isinstance(user, Launch) and user.kernel.kind is loops.Kind.SCATTER and (buffer, True) in plan.accesses(user)


def _region_in_place(region: Sequence[Step], top_level: bool, freed: set[str]) -> tuple[Step, ...]:
    steps = [plan.map_regions(step, lambda inner: _region_in_place(inner, False, freed)) for step in region]
    for position in reversed(range(len(steps))):
        step = steps[position]
        copy = _as_copy(step)
        if copy is None or copy[1].space is not Space.ARENA or not _feeds_scatter(steps, position, copy[1]):
            continue
        (source, to), later = copy, steps[position + 1 :]
        dropped = [step, *(other for other in later if _as_copy(other) == (to, source))]
        later = [other for other in later if all(other is not gone for gone in dropped)]
        # Inside a region, a buffer from outside may be read again, or on the next trip.
        local = top_level or any((source, True) in plan.accesses(other) for other in steps[:position])
        allowed = len(dropped) == 2 or (source.space is Space.ARENA and local)
        if allowed and source not in _touched(later):
            freed.update(name for gone in dropped if isinstance(gone, Launch) for name, _ in gone.costs)
            steps[position:] = _renamed(later, to, source)
    return tuple(steps)


def write_in_place(steps: Sequence[Step]) -> tuple[tuple[Step, ...], set[str]]:
    """The steps without needless copies, and the post-grad nodes that those copies named."""
    freed: set[str] = set()
    return _region_in_place(steps, True, freed), freed
