"""Gives launches their handles and dependencies, and works out which steps are certain to precede which."""

from bisect import bisect, insort
from collections.abc import Sequence
from dataclasses import dataclass, replace

from toolchain.compiler.ir import plan, sym
from toolchain.compiler.ir.plan import Buffer, Step


def checks_first(steps: Sequence[Step]) -> tuple[Step, ...]:
    """Moves the checks that need only input shapes ahead of all work: they then fail early, and split no kernel."""
    late = {s.symbol for s in plan.walk(steps) if isinstance(s, plan.SetsSymbol)}
    unknown = sym.names(*late)

    def is_early(step: Step) -> bool:
        return isinstance(step, plan.CheckSizes) and unknown.isdisjoint(sym.names(step.condition))

    return tuple(sorted(steps, key=lambda step: not is_early(step)))


def with_handles(steps: Sequence[Step], taken: int = 0) -> tuple[Step, ...]:
    """Numbers the launches and callbacks after the `taken` handles, and gives each the handles that it waits for."""
    writer: dict[Buffer, int] = {}
    readers: dict[Buffer, list[int]] = {}
    count = taken

    def number(step: Step) -> Step:
        nonlocal count
        if not isinstance(step, plan.Launch | plan.External):
            return step
        count += 1
        after: set[int] = set()
        for buffer, written in plan.accesses(step):
            after.update([writer[buffer]] if buffer in writer else [])
            if written:
                after.update(readers.pop(buffer, []))
                writer[buffer] = count
            else:
                readers.setdefault(buffer, []).append(count)
        return replace(step, handle=count, after=tuple(sorted(after - {count})))

    return plan.map_steps(steps, number)


@dataclass
class Lifetime:
    """When a buffer is in use, as two sets of steps with one bit for each step.

    `uses` holds the steps that use the buffer. `before` holds those that are certain to finish before any of them
    starts.
    """

    uses: int = 0
    before: int = -1

    def is_apart_from(self, other: "Lifetime") -> bool:
        return self.uses & ~other.before == 0 or other.uses & ~self.before == 0


class LifetimeChain:
    """The lifetimes that share one place in memory, in order.

    Each ends before the next starts, so a new one needs to be compared only with its two neighbours.
    """

    def __init__(self) -> None:
        self._lives: list[Lifetime] = []

    def admits(self, life: Lifetime) -> bool:
        at = bisect(self._lives, life.uses, key=lambda other: other.uses)
        return all(map(life.is_apart_from, self._lives[max(at - 1, 0) : at + 1]))

    def add(self, life: Lifetime) -> None:
        insort(self._lives, life, key=lambda other: other.uses)


def lifetimes(steps: Sequence[Step]) -> dict[Buffer, Lifetime]:
    """Returns the lifetime of each buffer.

    Launches are ordered by their dependencies alone. Any other step, and the start or end of a region, is a barrier.
    """
    result: dict[Buffer, Lifetime] = {}
    through: dict[int, int] = {}  # by handle: the launch and all that precedes it
    clock, barrier = 0, 0

    def use(buffers: list[Buffer], before: int | None) -> int:
        """Records a step that comes after the steps in `before`, or a barrier if that is None.

        Returns the set of this step and all that precede it.
        """
        nonlocal clock, barrier
        bit, clock = 1 << clock, clock + 1
        if before is None:
            before, barrier = bit - 1, 2 * bit - 1
        for buffer in buffers:
            life = result.setdefault(buffer, Lifetime())
            life.uses, life.before = life.uses | bit, life.before & before
        return before | bit

    def visit(region: Sequence[Step]) -> None:
        for step in region:
            buffers = [buffer for buffer, _ in plan.accesses(step)]
            if isinstance(step, plan.Launch):
                before = barrier
                for handle in step.after:
                    before |= through.get(handle, 0)
                through[step.handle] = use(buffers, before)
                continue
            use(buffers, None)
            inside = (b for inner in plan.regions(step) for s in plan.walk(inner) for b, _ in plan.accesses(s))
            repeats = isinstance(step, plan.Loop | plan.Repeat)
            needed_again = [b for b in inside if b in result] + buffers if repeats else []
            for inner in plan.regions(step):
                visit(inner)
                use(needed_again, None)

    visit(steps)
    return result
