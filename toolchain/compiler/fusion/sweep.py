"""Fusion, as one sweep over the launches.

A launch may join only the latest kernel that it depends on, or a later one that reads the same data in the same
loops. Everything else that it needs is then complete before that kernel starts, so the order stays valid with no
search for cycles. Steps other than launches end the kernels before them.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from toolchain.compiler.fusion.axes import split_axes
from toolchain.compiler.fusion.group import CannotFuse, FusedKernel
from toolchain.compiler.ir import plan
from toolchain.compiler.ir.loops import Kind
from toolchain.compiler.ir.plan import Buffer, Launch, Space, Step


class _Sweep:
    """Fuses one run of launches. Kernels are referred to by their position in `groups`, and -1 is none."""

    def __init__(self) -> None:
        self.groups: list[FusedKernel] = []
        self.last_write: dict[Buffer, int] = {}
        self.last_use: dict[Buffer, int] = {}
        self.last_assertion = -1

    def add(self, launch: Launch) -> None:
        accesses = plan.accesses(launch)
        try:
            position = self._join(launch, accesses)
        except CannotFuse as refusal:
            position, launch = None, replace(launch, refusals=(f"{launch.costs[-1][0]} starts a kernel: {refusal}",))
        if position is None:
            position = len(self.groups)
            self.groups.append(FusedKernel(launch.kernel.kind, launch.kernel.axes))
            self.groups[-1].absorb(launch)
        for buffer, written in accesses:
            self.last_use[buffer] = max(position, self.last_use.get(buffer, -1))
            if written:
                self.last_write[buffer] = position

    def _join(self, launch: Launch, accesses: list[tuple[Buffer, bool]]) -> int | None:
        """Fuses the launch into an earlier kernel, and returns that kernel's position.

        Returns None if no kernel is a candidate, and raises `CannotFuse` with the reason if the candidate does not fit.
        """
        reads = [buffer for buffer, written in accesses if not written and buffer.space is not Space.WEIGHT]
        producer = max((self.last_write.get(buffer, -1) for buffer in reads), default=-1)
        reader = max((self.last_use.get(buffer, -1) for buffer in reads), default=-1)
        hazard = max((self.last_use.get(buffer, -1) for buffer, written in accesses if written), default=-1)
        if any(written and buffer.space in (Space.STATE, Space.INPUT) for buffer, written in accesses):
            hazard = max(hazard, self.last_assertion)  # a failed assertion must come before this write
        if launch.failures:
            self.last_assertion = len(self.groups)
            raise CannotFuse("an assertion has a launch of its own, so that a failure names it")

        def may_join(position: int) -> bool:
            return position > hazard and not self.groups[position].members[0].failures

        try:
            if producer < 0:
                return self._join_sibling(launch, reader) if may_join(reader) else None
            group = self.groups[producer]
            if not may_join(producer):
                raise CannotFuse("it overwrites memory that is in use until now")
            if launch.kernel.kind is Kind.REDUCTION and group.kind is Kind.POINTWISE:
                self.groups[producer] = group.fused_into_reduction(launch)
            else:
                group.absorb(launch, group.align(launch))
            return producer
        except CannotFuse:
            if 0 <= producer < reader and may_join(reader) and self._join_sibling(launch, reader) is not None:
                return reader
            raise

    def _join_sibling(self, launch: Launch, position: int) -> int | None:
        """Fuses the launch into a kernel that reads the same data, and returns `position`, or else None."""
        group = self.groups[position]
        if not group.is_sibling(launch) or _is_plain_copy(launch) or _is_plain_copy(group.members[0]):
            return None
        group.absorb(launch)
        return position


def _is_plain_copy(launch: Launch) -> bool:
    """Whether the launch only copies or fills. It is kept unfused, since `write_in_place` may remove it."""
    return len(launch.kernel.body) == 1 and launch.kernel.kind is Kind.POINTWISE


def _fuse_region(steps: Sequence[Step], readers: Counter[Buffer]) -> tuple[Step, ...]:
    result: list[Step] = []
    sweep = _Sweep()

    def flush() -> None:
        for group in sweep.groups:
            unread = (b for b, count in group.consumed.items() if b.space is Space.ARENA and count == readers[b])
            result.append(group.launch(frozenset(unread)))

    for step in steps:
        if isinstance(step, Launch):
            sweep.add(split_axes(step))
        else:
            flush()
            sweep = _Sweep()
            result.append(plan.map_regions(step, lambda region: _fuse_region(region, readers)))
    flush()
    return tuple(result)


def fuse(steps: Sequence[Step]) -> tuple[Step, ...]:
    return _fuse_region(steps, plan.reader_counts(steps))
