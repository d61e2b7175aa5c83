"""Compares the statements of two builds, and finds the work that only one of them does."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from toolchain.trace.query.edits import Edits, result_kind
from toolchain.trace.record.record import LaunchRecord, Provenance
from toolchain.trace.record.statements import Statement

_MOVES = ("load", "store", "launch")
_PRODUCTS = ("dot", "attend")
_SIMPLE = frozenset(
    "const index cast bitcast add sub mul div neg abs maximum minimum where eq ne lt le and or xor not".split()  # noqa: SIM905
)
# A sample may land on a simple instruction that only waits for memory. So such a statement gets at most this many
# times its estimate.
_MOST_FOR_SIMPLE = 3
_NANOSECONDS_OF_A_COST = 0.01  # for the costs of a build that has no line tables


class Work(NamedTuple):
    """One statement of one launch, or the fixed cost of the launch."""

    key: str
    node: str  # the pre-grad node that it is charged to, or ""
    statement: Statement
    points: int  # in one run of the model
    microseconds: float

    @property
    def is_simple(self) -> bool:
        return self.statement.op in _SIMPLE

    @property
    def form(self) -> Hashable:
        return self.statement.op, self.statement.dtype, self.statement.access, self.points


@dataclass(frozen=True)
class Side:
    record: Provenance
    times: Mapping[str, float] | None
    has_statements: bool  # whether both builds have line tables

    def time(self, launch: LaunchRecord) -> float:
        if self.times is not None:
            return self.times[launch.key]
        if self.has_statements:
            return launch.estimate_us
        return sum(statement.nanoseconds for _, statement in self._nodes_as_statements(launch)) / 1e3

    def work(self, launch: LaunchRecord) -> Iterator[Work]:
        record, time = self.record, self.time(launch)
        if not self.has_statements:
            pairs = list(self._nodes_as_statements(launch))
            scale = time / (sum(statement.nanoseconds for _, statement in pairs) or 1.0)
            yield from (Work(launch.key, node, one, one.shape[0], one.nanoseconds * scale) for node, one in pairs)
            return
        scale = time / (launch.estimate_us or 1.0) * launch.trips / 1e3  # from an estimate of one call
        fixed = launch.fixed_nanoseconds * scale
        owner = next((node.name for node, _ in record.charges(launch)), "")
        op = "fallback" if not launch.statements and launch.name.startswith("fallback") else "launch"
        yield Work(launch.key, owner, Statement(op, "", (), 0), launch.trips, fixed)
        for position, (statement, share) in enumerate(zip(launch.statements, record.statement_shares(launch))):
            own = (time - fixed) * share
            if statement.op in _SIMPLE:
                own = min(own, _MOST_FOR_SIMPLE * statement.nanoseconds * scale)
            node = next(iter(record.causes_of(launch, position)), "")
            points = math.prod(statement.shape) * launch.trips
            if statement.op in _PRODUCTS:  # its shape leaves out the length of the sum
                points = round(statement.nanoseconds * 1e3) * launch.trips
            yield Work(launch.key, node, statement, points, own)

    def _nodes_as_statements(self, launch: LaunchRecord) -> Iterator[tuple[str, Statement]]:
        for name, cost in launch.costs:
            for origin in self.record.charged_origins(name)[:1]:
                dtype = result_kind(self.record.pre_grad[origin]).dtype
                time = cost * _NANOSECONDS_OF_A_COST * (4 if dtype == "f64" else 1)
                yield origin, Statement(self.record.post_grad[name].op, dtype, (cost,), time)


def unmatched(old: Sequence[Work], new: Sequence[Work], edits: Edits) -> tuple[list[Work], list[Work]]:
    """Returns the old work that is gone, and the new work that was not there.

    Work cancels against the same work of the same node. An access also cancels against a like one of any node, since
    which node of a fused launch loads or stores a value is arbitrary. Nodes that are no edit cancel theirs first.
    A product or an attention with other arguments or shapes is other work, however many operations it has.
    """

    def as_before(one: Work) -> Hashable:
        if one.statement.op in _PRODUCTS and (edits.has_other_constants(one.node) or edits.reshaped_operand(one.node)):
            return id(one)
        return edits.old_names.get(one.node), one.form

    gone, added = _cancel(old, new, lambda one: (one.node, one.form), as_before)

    def move(one: Work) -> Hashable:
        return one.form if one.statement.op in _MOVES else id(one)

    edited = {one.node for one in added if edits.is_edit(one.node)}
    costly = {one.node for one in added if not one.is_simple and one.statement.op not in _MOVES}
    return _cancel(gone, sorted(added, key=lambda one: (one.node in edited, one.node in costly)), move, move)


def _cancel(
    old: Sequence[Work], new: Sequence[Work], old_key: Callable[[Work], Hashable], new_key: Callable[[Work], Hashable]
) -> tuple[list[Work], list[Work]]:
    waiting: dict[Hashable, list[Work]] = defaultdict(list)
    for one in old:
        waiting[old_key(one)].append(one)
    added = []
    for one in new:
        if like := waiting.get(new_key(one)):
            like.pop()
        else:
            added.append(one)
    return [one for left in waiting.values() for one in left], added
