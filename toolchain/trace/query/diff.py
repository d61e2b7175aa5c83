"""What changed between two builds: launch by launch, in fusions, and summed by module and by line."""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Literal, TypedDict, TypeVar, cast

import msgspec

from toolchain.trace import units
from toolchain.trace.profile.comparison import ComparedTimes
from toolchain.trace.query.build_view import Build
from toolchain.trace.query.causes import Cause, find_causes
from toolchain.trace.query.match_builds import ComparedBuild, match_builds
from toolchain.trace.record.json_io import Key
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.operators import operator_name
from toolchain.trace.record.origins import Frame, PreGradNode
from toolchain.trace.record.record import user_frame

FIGURE_LABELS = MappingProxyType({"launches": "launches", "flops": "work", "bytes": "moved", "time_us": "time"})

_Figure = Literal["flops", "bytes", "time_us"]
_Difference = Literal["operators", "precision", "flops", "bytes", "time_us", "code"]
_Label = TypeVar("_Label")


class Pair(msgspec.Struct, frozen=True):
    """A figure in each of the two builds."""

    old: float
    new: float


class LaunchPair(msgspec.Struct, frozen=True):
    """A launch's figure in each of the two builds. It is null in a build that lacks the launch."""

    old: float | None
    new: float | None


class PrecisionPair(msgspec.Struct, frozen=True):
    """A launch's precision in each of the two builds. It is null in a build that lacks the launch, or does not say."""

    old: str | None
    new: str | None


class LaunchChange(msgspec.Struct, frozen=True, omit_defaults=True):
    change: Literal["added", "removed", "changed"]
    old: Key | None
    new: Key | None
    module: str | None
    line: Frame | None
    differences: list[_Difference]
    gained: list[str]  # operators
    lost: list[str]
    notes: list[str]  # the differences, in words
    flops: LaunchPair | None = None  # if both builds are artifacts
    bytes: LaunchPair | None = None
    time_us: LaunchPair | None = None  # with profiles
    precision: PrecisionPair | None = None  # if either build says


class FusionChange(msgspec.Struct, frozen=True):
    """Old and new launches that divide the same nodes differently."""

    change: Literal["fused", "split", "regrouped"]
    old: list[Key]
    new: list[Key]
    module: str | None
    line: Frame | None
    reasons: list[str]  # why the new launches are not fused


class FigureChanges(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    launches: Pair  # a launch counts where its costliest node is
    flops: Pair | None = None  # this and the next are split among a launch's nodes by estimated cost
    bytes: Pair | None = None
    time_us: Pair | None = None  # split as in the profiles


class ModuleChange(FigureChanges, frozen=True):
    module: str | None  # null for launches that only copy


class LineChange(FigureChanges, frozen=True):
    line: Frame | None  # null for launches that only copy


class _Figures(TypedDict, total=False):
    launches: Pair
    flops: Pair
    bytes: Pair
    time_us: Pair


def movement(figure: str, old: float, new: float) -> str:
    """Writes `2 KiB -> 3 KiB`, or one value if the figure has not moved."""
    if old == new:
        return units.figure(figure, new)
    return f"{units.figure(figure, old)} -> {units.figure(figure, new)}"


class BuildComparison:
    def __init__(self, old: Build, new: Build, timings: ComparedTimes | None = None) -> None:
        self._old, self._new, self._timings = ComparedBuild(old, new), ComparedBuild(new, old), timings
        self._matching = match_builds(self._old, self._new)
        self._figures: list[_Figure] = ["flops", "bytes"] if old.format == new.format == "tc" else []
        if timings:
            self._figures.append("time_us")
        self._code_changes: dict[tuple[str, str], bool] = {}

    def launches(self) -> Iterator[LaunchChange]:
        """Yields the removed launches, and then the added and changed ones in run order."""
        old_launches, old_keys = self._old.build.launches, self._matching.old_keys
        kept = set(old_keys.values())
        for key, launch in old_launches.items():
            if key not in kept:
                yield self._launch_change("removed", launch, key, None)
        for key, launch in self._new.build.launches.items():
            if key not in old_keys:
                yield self._launch_change("added", launch, None, key)
            elif (change := self._launch_change("changed", launch, old_keys[key], key)).differences:
                yield change

    def causes(self) -> list[Cause]:
        """Returns the edits that made the new build slower. Those of functions that were not timed come last."""
        old, new = set(self._old.build.launches), set(self._new.build.launches)
        if self._timings is None:
            return self.causes_among(old, new)
        old_timed, new_timed = self._timings.old.timed_keys, self._timings.new.timed_keys
        return self.causes_among(old_timed, new_timed) + self._causes(old - old_timed, new - new_timed, None)

    def causes_among(self, old_keys: Collection[str], new_keys: Collection[str]) -> list[Cause]:
        """Returns the edits that made some launches slower, such as one function's."""
        return self._causes(old_keys, new_keys, self._timings)

    def _causes(
        self, old_keys: Collection[str], new_keys: Collection[str], timings: ComparedTimes | None
    ) -> list[Cause]:
        """Another compiler's build states no costs to go by."""
        old, new = self._old.record, self._new.record
        if old is None or new is None or not self._new.has_modules or (old.launches and not old_keys):
            return []
        return find_causes(old.among(old_keys), new.among(new_keys), self._matching.old_keys, timings)

    def fusions(self) -> Iterator[FusionChange]:
        for old_keys, new_keys in self._matching.regrouped:
            first, *others = (self._new.build.launches[key] for key in new_keys)
            change: Literal["fused", "split", "regrouped"] = "regrouped"
            if len(new_keys) == 1:
                change = "fused"
            elif len(old_keys) == 1:
                change = "split"
            reasons = [reason for launch in others for reason in launch.refusals]
            yield FusionChange(change, old_keys, new_keys, first.module, first.line, reasons)

    def modules(self) -> list[ModuleChange]:
        """Returns the modules whose figures changed, the greatest change first."""
        if not self._new.has_modules:
            return []
        return [ModuleChange(module, **figures) for module, figures in self._changed_groups(_module_group)]

    def lines(self) -> list[LineChange]:
        """Returns the source lines whose figures changed, the greatest change first."""
        return [LineChange(line, **figures) for line, figures in self._changed_groups(_line_group)]

    def _launch_change(
        self, change: Literal["added", "removed", "changed"], launch: LaunchSummary, old: str | None, new: str | None
    ) -> LaunchChange:
        before, after = self._operators(self._old, old), self._operators(self._new, new)
        gained, lost = list(after - before), list(before - after)
        figures: dict[str, LaunchPair] = {
            name: LaunchPair(
                None if old is None else self._figure(self._old, old, name),
                None if new is None else self._figure(self._new, new, name),
            )
            for name in self._figures
        }
        precision = PrecisionPair(
            None if old is None else self._old.build.launches[old].precision,
            None if new is None else self._new.build.launches[new].precision,
        )
        differences: list[_Difference] = []
        notes = []
        if old and new:
            if before != after:
                differences.append("operators")
                notes += [f"now computes {op}" for op in gained] + [f"no longer computes {op}" for op in lost]
            if precision.old and precision.new and precision.old != precision.new:
                differences.append("precision")
                notes.append(f"precision {precision.old} -> {precision.new}")
            for name in self._figures:
                pair = Pair(self._figure(self._old, old, name), self._figure(self._new, new, name))
                is_timed = self._timings and name == "time_us"
                if new in self._retimed if is_timed else pair.old != pair.new:
                    differences.append(name)
                    notes.append(f"{FIGURE_LABELS[name]} {movement(name, pair.old, pair.new)}")
            if self._code_changed(self._old.build.launches[old].name, launch.name):
                if set(differences) <= {"time_us"}:  # any other difference explains it already
                    notes.insert(0, "its code changed")
                differences.append("code")
        stated = precision if precision.old or precision.new else None
        return LaunchChange(
            change, old, new, launch.module, launch.line, differences, gained, lost, notes, **figures, precision=stated
        )

    def _operators(self, side: ComparedBuild, key: str | None) -> Counter[str]:
        nodes = side.nodes.get(key, []) if key else []
        if self._old.build.is_inductor or self._new.build.is_inductor:  # the two may spell an operator differently
            return Counter(operator_name(node.op) for node in nodes)
        return Counter(node.op for node in nodes)

    def _figure(self, side: ComparedBuild, key: str, name: _Figure) -> float:
        if self._timings and name == "time_us":
            profile = self._timings.old if side is self._old else self._timings.new
            return profile.times[key]
        return getattr(side.build.launches[key], name)

    @cached_property
    def _retimed(self) -> set[str]:
        """The new launches whose time differs from their counterparts' by more than the noise."""
        timings, pairs = self._timings, self._matching.old_keys.items()
        return {new for new, old in pairs if timings and timings.launch_differs(old, new)}

    def _has_moved(self, name: str, pair: Pair, is_quiet: bool) -> bool:
        """A group `is_quiet` if each of its launches is in both builds, and has kept its time."""
        if self._timings and name == "time_us":
            return not is_quiet and self._timings.differ(pair.old, pair.new)
        return pair.old != pair.new

    def _code_changed(self, old_name: str, new_name: str) -> bool:
        old, new = self._old.build, self._new.build
        if (old.is_inductor or new.is_inductor) and old.format != new.format:
            return False  # their code is in different dialects
        if (old_name, new_name) not in self._code_changes:
            before, after = old.kernel_source(old_name), new.kernel_source(new_name)
            changed = before is not None and after is not None and before.replace(old_name, new_name) != after
            self._code_changes[old_name, new_name] = changed
        return self._code_changes[old_name, new_name]

    def _changed_groups(
        self, group_of: Callable[[PreGradNode | None, LaunchSummary], tuple[Hashable, _Label]]
    ) -> list[tuple[_Label, _Figures]]:
        """Sums the figures by group. `group_of` gives what identifies a node's group in both builds, and its label."""
        labels: dict[Hashable, _Label] = {}
        quiet = {new: old for new, old in self._matching.old_keys.items() if new not in self._retimed}
        quiet_keys = {self._new: set(quiet), self._old: set(quiet.values())}
        disturbed: set[Hashable] = set()

        def sums(side: ComparedBuild) -> dict[Hashable, dict[str, float]]:
            totals: dict[Hashable, dict[str, float]] = defaultdict(lambda: defaultdict(float))
            if side.record is None:
                return totals
            for launch in side.record.launches:
                values = {name: self._figure(side, launch.key, name) for name in self._figures}
                work: list[tuple[PreGradNode | None, float]] = [*side.record.shares(launch)] or [(None, 1.0)]
                time: list[tuple[PreGradNode | None, float]] = [*side.record.charges(launch)] or [(None, 1.0)]
                for name, value in [("launches", 1.0), *values.items()]:
                    parts = time if name == "time_us" else work
                    for node, share in [(work[0][0], 1.0)] if name == "launches" else parts:
                        group, labels[group] = group_of(node, side.build.launches[launch.key])
                        totals[group][name] += value * share
                        if launch.key not in quiet_keys[side]:
                            disturbed.add(group)
            return totals

        old, new = sums(self._old), sums(self._new)  # in this order, so that the new build's labels win
        changed = []
        for group, label in labels.items():
            pairs = {}
            for name in ("launches", *self._figures):
                before, after = old[group][name], new[group][name]
                pairs[name] = Pair(before, after) if name == "time_us" else Pair(round(before), round(after))
            if any(self._has_moved(name, pair, group not in disturbed) for name, pair in pairs.items()):
                changed.append((label, pairs))
        changed.sort(key=lambda entry: _greatest_change_first(entry[1]))
        return [(label, cast(_Figures, pairs)) for label, pairs in changed]


def _module_group(node: PreGradNode | None, launch: LaunchSummary) -> tuple[Hashable, str | None]:
    module = node.module if node else None
    return module, module


def _line_group(node: PreGradNode | None, launch: LaunchSummary) -> tuple[Hashable, Frame | None]:
    """A line is identified by its text, because its number shifts with every edit above it."""
    line = (user_frame(node.stack) if node else None) or launch.line
    if line is None:
        return None, None
    return (os.path.basename(line.file), line.text or line.line), line


def _greatest_change_first(pairs: Mapping[str, Pair]) -> list[float]:
    ranked = [pairs[name] for name in ("time_us", "flops", "bytes", "launches") if name in pairs]
    return [-abs(pair.new - pair.old) for pair in ranked]
