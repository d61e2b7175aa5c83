"""`toolchain.diff`: what changed between two builds."""

import warnings
from collections.abc import Sequence

import msgspec

from toolchain.artifact import members
from toolchain.artifact.manifest import Function
from toolchain.artifact.reader import Artifact
from toolchain.artifact.weight_table import WeightTable
from toolchain.tools.arguments import PathArgument, as_path, reporting_os_errors
from toolchain.tools.builds import Inspection, artifact_totals, open_build
from toolchain.tools.profile_argument import ProfileArgument, pair_of_profiles, times_of
from toolchain.tools.quantities import parse_percent
from toolchain.trace import units
from toolchain.trace.inductor.summary import ForeignInspection
from toolchain.trace.profile.comparison import ComparedTimes
from toolchain.trace.query.build_view import Build
from toolchain.trace.query.causes import Cause
from toolchain.trace.query.diff import (
    BuildComparison,
    FusionChange,
    LaunchChange,
    LineChange,
    ModuleChange,
    Pair,
)
from toolchain.trace.record.json_io import Count

_Setting = str | bool | int | None

_BUILD_OPTIONS = ("tf32", "math", "quantize", "provenance", "needs_pytorch", "replaceable")


class SettingChange(msgspec.Struct, frozen=True):
    """An option, input, output or dynamic size that differs. It is null in a build that lacks it."""

    name: str
    old: _Setting
    new: _Setting


class WeightChange(msgspec.Struct, frozen=True):
    """A weight whose values or type differ. Its type is null in a build that lacks it."""

    name: str
    old: str | None
    new: str | None


class TimeChange(msgspec.Struct, frozen=True):
    latency_us: Pair
    launches_us: Pair  # the sum over all launches
    function: str | None = None  # the one that was timed, if a build has several


class Lacks(msgspec.Struct, frozen=True):
    """What each build cannot tell, in words."""

    old: list[str]
    new: list[str]


class DiffResult(msgspec.Struct, frozen=True, kw_only=True):
    old: str
    new: str
    identical: bool
    changed_members: list[str]  # empty for builds of different formats
    weights_differ: bool
    changed_weights: list[WeightChange]  # by `state_dict` name, if both builds list theirs
    settings: list[SettingChange]
    totals: dict[str, Pair]  # those that both builds state
    time: TimeChange | None  # with profiles
    causes: list[Cause]  # of a slowdown, costliest first; the estimates for functions that were not timed follow
    launches: list[LaunchChange]  # those that changed
    unchanged_launches: Count
    fusions: list[FusionChange]
    modules: list[ModuleChange]  # the greatest change first
    lines: list[LineChange]  # the greatest change first
    lacks: Lacks


@reporting_os_errors()
def diff(
    old: PathArgument,
    new: PathArgument,
    *,
    profiles: Sequence[ProfileArgument] | None = None,
    measure: bool = False,
    function: str | None = None,
    threshold: float | str = 10,
    graph: int | None = None,
) -> DiffResult:
    """Compares two builds: the causes of a slowdown, signature, memory, fusions, launches and time.

    None of their code is loaded, unless `measure` asks for it.

    old, new: each is an artifact, a trace folder, an AOTInductor `.pt2` or a TORCH_TRACE log.
    profiles: one for each build, saved or from `toolchain.profile`. With them, times are compared too.
    measure: runs two artifacts in turns, on their stored examples, in place of `profiles`.
    function: which function `measure` runs; by default the first.
    threshold: a change of time by a smaller percentage is taken for noise.
    graph: which graph of a log or a package that has several, from 1.
    """
    fraction = parse_percent(threshold) / 100
    profiles = pair_of_profiles(profiles, measure, as_path("old", old), as_path("new", new), function)
    with (
        open_build(as_path("old", old), graph) as (old_build, before),
        open_build(as_path("new", new), graph) as (new_build, after),
    ):
        timings = time = None
        if profiles:
            old_times = times_of(profiles[0], old_build.launches, old_build)
            new_times = times_of(profiles[1], new_build.launches, new_build)
            if old_times.function and new_times.function and old_times.function != new_times.function:
                warnings.warn(
                    f"the times are of different functions: {old_times.function} and {new_times.function}", stacklevel=2
                )
            timings = ComparedTimes(old_times, new_times, fraction, have_same_data(old_build, new_build))
            time = TimeChange(
                Pair(old_times.latency_us, new_times.latency_us),
                Pair(timings.old_total, timings.new_total),
                new_times.function or old_times.function,
            )
            old_build, new_build = old_build.with_splits(old_times.splits), new_build.with_splits(new_times.splits)
        comparison = BuildComparison(old_build, new_build, timings)
        launches = list(comparison.launches())
        changed_weights = _changed_weights(_weight_table(before), _weight_table(after))

    old_sums, new_sums = old_build.checksums, new_build.checksums
    changed = [name for name in {**old_sums, **new_sums} if old_sums.get(name) != new_sums.get(name)]
    changed_members = changed if before.format == after.format else []
    old_totals, new_totals = _totals(before), _totals(after)
    return DiffResult(
        old=before.artifact,
        new=after.artifact,
        identical=not changed,
        changed_members=changed_members,
        weights_differ=members.WEIGHTS in changed_members,
        changed_weights=changed_weights,
        settings=_changed_settings(before, after),
        totals={name: Pair(value, new_totals[name]) for name, value in old_totals.items() if name in new_totals},
        time=time,
        causes=comparison.causes(),
        launches=launches,
        unchanged_launches=len(after.launches) - sum(change.new is not None for change in launches),
        fusions=list(comparison.fusions()),
        modules=comparison.modules(),
        lines=comparison.lines(),
        lacks=Lacks(before.lacks, after.lacks),
    )


def have_same_data(old: Build, new: Build) -> bool:
    names = (
        name for name in {**old.checksums, **new.checksums} if name == members.WEIGHTS or members.is_examples(name)
    )
    return all(old.checksums.get(name) == new.checksums.get(name) for name in names)


def _weight_table(build: Inspection | ForeignInspection) -> WeightTable | None:
    if not isinstance(build, Inspection):
        return None
    with Artifact(build.artifact) as artifact:
        return artifact.weight_table()


def _changed_weights(old: WeightTable | None, new: WeightTable | None) -> list[WeightChange]:
    if old is None or new is None:
        return []
    before, after = (
        {name: (units.tensor(one.dtype, one.shape), one.crc32) for one in table.weights for name in one.names}
        for table in (old, new)
    )
    return [
        WeightChange(name, before[name][0] if name in before else None, after[name][0] if name in after else None)
        for name in before | after
        if before.get(name) != after.get(name)
    ]


def _totals(build: Inspection | ForeignInspection) -> dict[str, int]:
    if isinstance(build, Inspection):
        return artifact_totals(build, build.file_bytes)
    totals = {
        "launches": len(build.launches),
        "kernels": len(build.kernels),
        "weight_bytes": build.weight_bytes,
        "file_bytes": build.file_bytes,
    }
    return {name: value for name, value in totals.items() if value is not None}


def _changed_settings(old: Inspection | ForeignInspection, new: Inspection | ForeignInspection) -> list[SettingChange]:
    before, after = _settings(old), _settings(new)
    changes = [
        SettingChange(name, before.get(name), after.get(name))
        for name in before | after
        if before.get(name) != after.get(name)
    ]
    if old.format == new.format == "tc":
        return changes
    # Other builds state fewer options and name their inputs differently, so what only one states has not changed.
    return [change for change in changes if change.old is not None and change.new is not None]


def _settings(build: Inspection | ForeignInspection) -> dict[str, _Setting]:
    settings: dict[str, _Setting] = {"format": build.format, "device": build.device, "arch": build.arch}
    if isinstance(build, Inspection):
        settings |= {name: getattr(build, name) for name in _BUILD_OPTIONS}
        if summary := build.quantization:
            settings["quantized layers"] = f"{summary.quantized_layers} of {summary.layers}"
            settings["calibration calls"] = summary.calibration_calls or None
            settings["max error"] = None if summary.max_error is None else f"{summary.max_error:g}"
        if len(build.functions) > 1:
            settings["functions"] = ", ".join(function.name for function in build.functions)
            for function in build.functions:
                settings |= {f"{function.name}: {name}": value for name, value in _signature(function).items()}
            return settings
    return settings | _signature(build)


def _signature(call: Inspection | ForeignInspection | Function) -> dict[str, _Setting]:
    settings: dict[str, _Setting] = {f"input {port.name}": units.tensor(port.dtype, port.shape) for port in call.inputs}
    settings |= {f"output {port.name}": units.tensor(port.dtype, port.shape) for port in call.outputs}
    return settings | {f"size {symbol.name}": units.size_range(symbol.min, symbol.max) for symbol in call.symbols}
