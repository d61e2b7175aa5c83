"""Names the edits that made a build slower, costliest first.

Launches that changed are put in groups that do the same part of the model in both builds. What a group has lost is
divided among the edits in proportion to the new work that goes back to each.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from toolchain.trace.profile.comparison import ComparedTimes
from toolchain.trace.query.edits import Edits
from toolchain.trace.query.new_work import Side, Work, unmatched
from toolchain.trace.query.reasons import Blame, reason_for
from toolchain.trace.record import operators
from toolchain.trace.record.json_io import Key, Quantity
from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import LaunchRecord, Provenance, user_frame

# A cause is listed if it costs the first share of the old time. With the second, it is listed however small it is
# beside the costliest. One with a finding needs only the third.
_NOTICEABLE, _LARGE, _WITH_FINDING = 0.03, 0.2, 0.002
_BESIDE_THE_COSTLIEST = 0.15
_MOST_OF_ITS_WORK = 3  # an edit that only adds work loses no more than this many times the time of that work


class Cause(msgspec.Struct, frozen=True, omit_defaults=True):
    line: Frame | None
    reason: str
    keys: list[Key]  # the new build's launches that lose the time
    slowdown: Quantity  # as a fraction of the old time: measured with profiles, and otherwise estimated
    lost_us: Quantity | None = None  # with profiles
    advice: str | None = None  # if the new build has a finding at that line


@dataclass
class _Group:
    old: list[LaunchRecord] = field(default_factory=list)
    new: list[LaunchRecord] = field(default_factory=list)


def find_causes(
    old: Provenance, new: Provenance, old_keys: Mapping[str, str], timings: ComparedTimes | None
) -> list[Cause]:
    """`old_keys` has the counterpart of each new launch that has one."""
    has_statements = all(any(one.statements for one in side.launches) or not side.launches for side in (old, new))
    before = Side(old, timings.old.times if timings else None, has_statements)
    after = Side(new, timings.new.times if timings else None, has_statements)
    changed = _changed(before, after, old_keys, timings)
    if not changed.new and not new.findings:
        return []
    comparison = _Comparison(before, after, timings)
    for group in _groups(changed, old, new, comparison.edits, old_keys):
        comparison.blame(group)
    comparison.blame_waits()
    return comparison.causes()


def _changed(before: Side, after: Side, old_keys: Mapping[str, str], timings: ComparedTimes | None) -> _Group:
    """Returns the launches of each build that the other does not have as they are."""
    old_launches = {launch.key: launch for launch in before.record.launches}
    same = {}
    for launch in after.record.launches:
        if other := old_launches.get(old_keys.get(launch.key, "")):
            if after.has_statements:
                is_same = (other.statements, other.trips) == (launch.statements, launch.trips)
            else:
                is_same = [work.form for work in before.work(other)] == [work.form for work in after.work(launch)]
            if is_same and not (timings and timings.launch_differs(other.key, launch.key)):
                same[launch.key] = other.key
    kept = set(same.values())
    return _Group(
        [launch for launch in before.record.launches if launch.key not in kept],
        [launch for launch in after.record.launches if launch.key not in same],
    )


def _groups(
    changed: _Group, old: Provenance, new: Provenance, edits: Edits, old_keys: Mapping[str, str]
) -> Iterator[_Group]:
    """Joins the launches that share a node, or of which one has a node in the place of the other's."""
    leaders: dict[Hashable, Hashable] = {}

    def leader(item: Hashable) -> Hashable:
        while (above := leaders.setdefault(item, item)) != item:
            leaders[item] = item = leaders.setdefault(above, above)
        return item

    for is_old, record, launches in ((True, old, changed.old), (False, new, changed.new)):
        shared = edits.new_names if is_old else edits.old_names
        for launch in launches:
            links: list[Hashable] = [(True, old_keys[launch.key])] if not is_old and launch.key in old_keys else []
            for node, _ in record.shares(launch):
                links.append(("node" if node.name in shared else "after", edits.anchor(node.name, is_old)))
            for link in links:
                leaders[leader(link)] = leader((is_old, launch.key))
    groups: dict[Hashable, _Group] = defaultdict(_Group)
    for launch in changed.old:
        groups[leader((True, launch.key))].old.append(launch)
    for launch in changed.new:
        groups[leader((False, launch.key))].new.append(launch)
    return (group for group in groups.values() if group.new)


def _product_launches(record: Provenance, launches: Sequence[LaunchRecord]) -> dict[str, LaunchRecord]:
    """Returns the launch of each pre-grad node that is a product or a convolution, if it states its precision."""
    return {
        name: launch
        for launch in launches
        for statement, node in zip(launch.statements, launch.statement_nodes)
        if launch.precision and statement.op == "dot"
        for name in record.charged_origins(node)
    }


class _Comparison:
    def __init__(self, before: Side, after: Side, timings: ComparedTimes | None) -> None:
        self._before, self._after, self._timings = before, after, timings
        self._record = after.record
        self.edits = Edits(before.record, after.record)
        self._blames: dict[object, Blame] = {}  # by source line

    def blame(self, group: _Group) -> None:
        lost, noise = self._loss(group)
        if lost <= noise:
            return
        gone, added = unmatched(
            [work for launch in group.old for work in self._before.work(launch)],
            [work for launch in group.new for work in self._after.work(launch)],
            self.edits,
        )
        suspect = self._suspect(group, added)
        if not suspect and self._blame_precision(group, lost):
            return

        def root(node: str) -> str:
            found = self.edits.root(node)
            return found if self.edits.is_edit(found) else suspect or self.edits.reshaper(found) or found

        work_of: dict[str, list[Work]] = defaultdict(list)
        for work in added:
            work_of[root(work.node)].append(work)
        weights = {node: sum(work.microseconds for work in own) for node, own in work_of.items()}
        for work in gone:
            if (node := self.edits.new_names.get(work.node)) and root(node) in weights:
                weights[root(node)] -= work.microseconds * self._speed_ratio(group)
        weights = {node: weight for node, weight in weights.items() if weight > 0 and node}
        total = sum(weights.values())
        extra, unexplained = len(group.new) - len(group.old), lost
        for node, weight in weights.items():
            share = lost * weight / total
            if self._after.has_statements and all(work.is_simple for work in work_of[node]):
                share = min(share, _MOST_OF_ITS_WORK * weight)
            unexplained -= share
            launches = min(sum(work.statement.op == "launch" for work in work_of[node]), extra)
            self._blame_of(node).add(share, work_of[node], launches, node == suspect and self._splits_a_launch(group))
        if self._timings and unexplained > max(noise, self._timings.threshold * sum(map(self._before.time, group.old))):
            slowest = max(group.new, key=self._after.time)
            if owner := suspect or next((node.name for node, _ in self._record.charges(slowest)), None):
                blame = self._blame_of(suspect or root(owner))
                blame.add(unexplained, [], 0 if weights else extra, False)
                blame.keys.update(dict.fromkeys(launch.key for launch in group.new))

    def _blame_precision(self, group: _Group, lost: float) -> bool:
        """Charges the loss to the unedited products whose precision changed, and returns whether there are any.

        Such a change also moves work between neighbouring launches, which is no fault of their lines.
        """
        before = _product_launches(self._before.record, group.old)
        changed = {
            name: (old.precision, launch)
            for name, launch in _product_launches(self._record, group.new).items()
            if (old := before.get(self.edits.old_names.get(name, "")))
            and old.precision
            and old.precision != launch.precision
            and not self.edits.is_edit(self.edits.root(name))
        }
        total = sum(self._after.time(launch) for _, launch in changed.values())
        for name, (precision, launch) in changed.items():
            blame = self._blame_of(name)
            blame.add(lost * self._after.time(launch) / total if total else 0.0, [], 0, False)
            blame.keys[launch.key] = None
            blame.precisions.setdefault((precision, launch.precision or ""), []).append(name)
        return bool(changed)

    def _loss(self, group: _Group) -> tuple[float, float]:
        if self._timings:
            return self._timings.loss([launch.key for launch in group.old], [launch.key for launch in group.new])
        return sum(map(self._after.time, group.new)) - sum(map(self._before.time, group.old)), 0.0

    def _speed_ratio(self, group: _Group) -> float:
        """Returns what turns a time in the old profile into one in the new."""
        before = sum(map(self._before.time, group.old))
        return sum(map(self._after.time, group.new)) / (before + self._loss(group)[0]) if before else 1.0

    def _suspect(self, group: _Group, added: Sequence[Work]) -> str | None:
        """Returns the edit that is to blame for the new work of nodes that did not change, or None if there is none.

        Simple arithmetic is no suspect, unless a launch has come apart.
        """
        nodes = [node.name for launch in group.new for node in self._record.origins(launch)]
        near = dict.fromkeys([*nodes, *(other for node in nodes for other in self.edits.neighbours(node))])
        weights = {node: 0.0 for node in near if self.edits.is_edit(node)}
        for work in added:
            if work.node in weights and not work.is_simple:
                weights[work.node] += work.microseconds * (0.1 if work.statement.access == "contiguous" else 1)

        def moves_data(node: str) -> bool:
            op = self._record.pre_grad[node].op
            return any(test(op) for test in (operators.reorders, operators.skips, operators.joins, operators.gathers))

        inside = set(nodes) if self._splits_a_launch(group) else set()
        suspects = [node for node in weights if weights[node] or moves_data(node) or node in inside]
        best = max(suspects, key=lambda node: (weights[node], moves_data(node)), default=None)
        return best and self.edits.root(best)

    def _splits_a_launch(self, group: _Group) -> bool:
        """Whether nodes that shared a launch now lie in different ones."""
        if len(group.new) < 2:
            return False
        homes = {node.name: launch.key for launch in group.new for node, _ in self._record.shares(launch)}
        for launch in group.old:
            names = (self.edits.new_names.get(node.name) for node, _ in self._before.record.shares(launch))
            if len({homes[name] for name in names if name in homes}) > 1:
                return True
        return False

    def blame_waits(self) -> None:
        """A new wait for the host costs the time between launches."""
        waits = [one for one in self._record.findings if one.host_nanoseconds and self.edits.is_edit(one.node)]
        estimate = lost = sum(one.host_nanoseconds for one in waits) / 1e3
        if waits and (timings := self._timings):
            lost = (timings.new.latency_us - timings.new_total) - (timings.old.latency_us - timings.old_total)
        for finding in waits:
            blame = self._blame_of(finding.node)
            blame.waits = True
            blame.add(max(lost, 0.0) * finding.host_nanoseconds / 1e3 / estimate, [], 0, False)
            blame.keys.update(
                dict.fromkeys(one.key for one in self._record.launches if one.handle in finding.statements)
            )

    def _blame_of(self, node: str) -> Blame:
        line = user_frame(self._record.pre_grad[node].stack)
        blame = self._blames.setdefault((line.file, line.line) if line else node, Blame(line))
        blame.roots[node] = None
        return blame

    def causes(self) -> list[Cause]:
        old_time = (
            self._timings.old.latency_us if self._timings else sum(map(self._before.time, self._before.record.launches))
        )
        ranked = sorted(self._blames.values(), key=lambda blame: -blame.microseconds)
        found = []
        for blame in ranked:
            slowdown, advice = blame.microseconds / (old_time or 1.0), self._advice(blame)
            stands_out = slowdown >= _LARGE or blame.microseconds >= _BESIDE_THE_COSTLIEST * ranked[0].microseconds
            if stands_out and slowdown >= (_WITH_FINDING if advice else _NOTICEABLE):
                reason, lost = (
                    reason_for(blame, self._record, self.edits),
                    blame.microseconds if self._timings else None,
                )
                keys = sorted(blame.keys, key=lambda key: int(key.rpartition(":")[2]))
                found.append(Cause(blame.line, reason, keys, slowdown, lost, advice))
        return found

    def _advice(self, blame: Blame) -> str | None:
        for finding in self._record.findings:
            is_here = user_frame(self._record.pre_grad[finding.node].stack) == blame.line
            if is_here and finding.kind != "unbounded_dimension" and self.edits.is_edit(finding.node):
                return finding.advice
        return None
