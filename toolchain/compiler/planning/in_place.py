"""Makes scatters and opaque launches write in place.

A functional scatter first copies its base. If nothing reads the base afterwards, the scatter can have the base's
memory instead; and if the result is then copied back to where the base lives, that copy goes too. A cache update so
touches only its rows.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from toolchain.compiler.ir import loops, plan, shapes, sym
from toolchain.compiler.ir.plan import Buffer, Launch, Space, Step


def _as_copy(step: Step) -> tuple[Buffer, Buffer] | None:
    """Returns (source, destination) if the step copies a whole buffer to one of the same layout, or else None."""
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


class _Renaming:
    """The buffers that have been replaced by others."""

    def __init__(self) -> None:
        self.replaced: dict[Buffer, Buffer] = {}

    def current(self, buffer: Buffer) -> Buffer:
        chain = []
        while buffer in self.replaced:
            chain.append(buffer)
            buffer = self.replaced[buffer]
        self.replaced.update(dict.fromkeys(chain, buffer))  # so that the next search takes one step
        return buffer

    def applied(self, step: Step) -> Step:
        def renamed(buffers: tuple[Buffer, ...]) -> tuple[Buffer, ...]:
            return tuple(map(self.current, buffers))

        if all(buffer not in self.replaced for buffer, _ in plan.accesses(step)):
            return step
        if isinstance(step, Launch):
            return replace(step, buffers=renamed(step.buffers))
        if isinstance(step, plan.External):
            return replace(step, inputs=renamed(step.inputs), outputs=renamed(step.outputs))
        if isinstance(step, plan.ReadSize):
            return replace(step, buffer=self.current(step.buffer))
        assert isinstance(step, plan.Branch | plan.Loop)
        return replace(step, predicate=self.current(step.predicate))


def _updates(step: Step, buffer: Buffer) -> bool:
    if isinstance(step, plan.Opaque):
        return buffer in step.outputs
    return isinstance(step, Launch) and step.kernel.kind is loops.Kind.SCATTER and (buffer, True) in plan.accesses(step)


def _region_in_place(region: Sequence[Step], top_level: bool, elided: set[str]) -> tuple[Step, ...]:
    """One region without its needless copies, found in one walk from the last step to the first."""
    steps = [plan.map_regions(step, lambda inner: _region_in_place(inner, False, elided)) for step in region]
    first_write = {b: k for k in reversed(range(len(steps))) for b, written in plan.accesses(steps[k]) if written}
    later_users: dict[Buffer, list[int]] = defaultdict(list)  # positions, the nearest last
    renaming = _Renaming()
    dropped: set[int] = set()

    def can_take_over(position: int, source: Buffer, to: Buffer) -> bool:
        """Whether the scatter that follows the copy at `position` may write `source` instead of `to`."""
        if to.space is not Space.ARENA or not later_users[to]:
            return False
        if not _updates(renaming.applied(steps[later_users[to][-1]]), to):
            return False
        if users := later_users[source]:
            return len(users) == 1 and _as_copy(renaming.applied(steps[users[0]])) == (to, source)
        # Inside a region, a buffer from outside may be read again, or on the next trip.
        return source.space is Space.ARENA and (top_level or first_write.get(source, position) < position)

    for position in reversed(range(len(steps))):
        copy = _as_copy(steps[position])
        if copy and can_take_over(position, *copy):
            source, to = copy
            for copy_back in later_users[source]:
                later_users[to].remove(copy_back)
            dropped.update([position, *later_users[source]])
            later_users[source] = later_users.pop(to)
            renaming.replaced[to] = source
        else:
            for buffer in {b for step in plan.walk([steps[position]]) for b, _ in plan.accesses(step)}:
                later_users[buffer].append(position)
    elided.update(name for k in dropped if isinstance(gone := steps[k], Launch) for name, _ in gone.costs)
    return plan.map_steps([step for k, step in enumerate(steps) if k not in dropped], renaming.applied)


def write_in_place(steps: Sequence[Step], elided: set[str]) -> tuple[Step, ...]:
    """The steps without needless copies. The post-grad nodes that those copies named are added to `elided`."""
    return _region_in_place(steps, True, elided)
