"""The gate on time of `check`: how much slower an artifact is than its baseline, and why."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from toolchain.artifact.manifest import Function
from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError, ToolchainError
from toolchain.tools.builds import open_build
from toolchain.tools.diff import have_same_data
from toolchain.tools.profile_argument import ProfileArgument, times_of
from toolchain.trace import units
from toolchain.trace.profile.comparison import ComparedTimes
from toolchain.trace.profile.saved import LaunchTimes
from toolchain.trace.query.build_view import Build
from toolchain.trace.query.causes import Cause
from toolchain.trace.query.diff import BuildComparison

# Profiles that were not taken in turns may differ by this fraction for no reason that a control shows. A slowdown must
# exceed its limit by as much, unless the builds themselves show a cause.
_UNEXPLAINED_DRIFT = 0.3
_THRESHOLD = 0.1


class Verdict(NamedTuple):
    passed: bool
    detail: str
    causes: list[Cause]
    inconclusive: bool = False  # it passed, but may well be over the limit
    function: str | None = None  # the one that was judged, if the artifact has several
    unjudged: Sequence[str] = ()  # the other functions whose code changed, or may have


def common_functions(baseline: Path, path: Path) -> list[str | None]:
    """Returns the functions to compare. None stands for the only one of each artifact, whatever its name."""
    with Artifact(baseline) as old, Artifact(path) as new:
        before, after = ([function.name for function in one.manifest.functions] for one in (old, new))
    if len(before) == len(after) == 1:
        return [None]
    if not set(before) & set(after):
        raise ToolchainError(f"{baseline} and {path} have no function of the same name, so no times can be compared")
    return [name for name in after if name in before]


def judge_slowdown(path: Path, baseline: Path | None, profiles: Sequence[ProfileArgument], percent: float) -> Verdict:
    """With no `baseline`, the artifact that the old profile names serves as one, if it is still there."""
    with open_build(path) as (new_build, inspection):
        new = _times_of_build(profiles[1], new_build, getattr(inspection, "build_id", None), path)
        old = times_of(profiles[0], None)
        baseline = baseline or _artifact_of(old)
        functions: Sequence[Function] = getattr(inspection, "functions", ())
        others = [function for function in functions if new.function not in (None, function.name)]
        if baseline is None:
            is_one_build = _is_one_build(old, new)
            verdict = _verdict(ComparedTimes(old, new, _THRESHOLD, same_data=is_one_build), None, None, percent)
            return verdict._replace(function=new.function, unjudged=[one.name for one in others if not is_one_build])
        with open_build(baseline) as (old_build, inspection):
            old = _times_of_build(profiles[0], old_build, getattr(inspection, "build_id", None), baseline)
            timings = ComparedTimes(old, new, _THRESHOLD, have_same_data(old_build, new_build))
            measured = BuildComparison(old_build.with_splits(old.splits), new_build.with_splits(new.splits), timings)
            has_records = old_build.record and new_build.record
            estimated, timed = BuildComparison(old_build, new_build), (old.timed_keys, new.timed_keys)
            expected = estimated.causes_among(*timed) if has_records else None
            verdict = _verdict(timings, measured.causes_among(*timed), expected, percent)
            changed = {new_build.launches[one.new].handle for one in estimated.launches() if one.new} if others else ()
            unjudged = [one.name for one in others if any(handle in changed for handle in one.handles)]
            return verdict._replace(function=new.function, unjudged=unjudged)


def _times_of_build(profile: ProfileArgument, build: Build, build_id: str | None, path: Path) -> LaunchTimes:
    times = times_of(profile, build.launches)
    if times.profile and times.profile.build_id != build_id:
        raise ToolchainError(
            f"the profile of {times.profile.artifact} is not of the build in {path}: "
            "profile that again, and give the baseline's profile first"
        )
    return times


def _is_one_build(old: LaunchTimes, new: LaunchTimes) -> bool:
    return bool(old.profile and new.profile and old.profile.build_id == new.profile.build_id)


def _artifact_of(times: LaunchTimes) -> Path | None:
    if times.profile is None or "\0" in times.profile.artifact:
        return None
    try:
        with Artifact(times.profile.artifact) as artifact:
            return artifact.path if artifact.manifest.build_id == times.profile.build_id else None
    except (ArtifactError, OSError):
        return None


def _verdict(
    timings: ComparedTimes, causes: list[Cause] | None, expected: list[Cause] | None, percent: float
) -> Verdict:
    """`expected` are the causes that the builds show with no profile. Either list is None if a build is unknown."""
    timings.check_comparable()
    lost, noise = timings.slowdown()
    before, after, limit = timings.old.latency_us, timings.new.latency_us, percent / 100
    slowdown = lost / (before or 1.0)
    detail = f"{units.duration(before)} -> {units.duration(after)}"
    if timings.only_the_machine_differs:
        return Verdict(True, f"{detail}; both run the same code, so the difference is the machine's", [])
    detail += f", {slowdown:+.1%}"
    if abs(after - before - lost) > 0.02 * before:
        detail += " without the machine's drift"
    may_drift = timings.profiles is not None and not timings.in_turns and timings.profiles[1].device == "cpu"
    if slowdown <= limit:
        detail += f", within the limit of {percent:g}%"
        if may_drift and (doubt := _doubt(timings, expected or [], slowdown, limit)):
            return Verdict(True, f"{detail}, but {doubt}: --measure would tell", [], inconclusive=True)
        return Verdict(True, detail, [])
    is_explained = expected is None or any(cause.slowdown > limit / 5 for cause in expected)
    if lost <= noise or (may_drift and not is_explained and slowdown <= limit + _UNEXPLAINED_DRIFT):
        return Verdict(
            True, f"{detail}, which this machine's noise may explain: --measure would tell", [], inconclusive=True
        )
    return Verdict(False, f"{detail}, over the limit of {percent:g}%{_culprit(timings, causes)}", causes or [])


def _doubt(timings: ComparedTimes, expected: list[Cause], slowdown: float, limit: float) -> str | None:
    """Returns why a slowdown within the limit may only mean that the machine was faster for the new profile."""
    estimate = sum(cause.slowdown for cause in expected)
    if estimate > max(limit, slowdown + _UNEXPLAINED_DRIFT):
        return f"the builds alone suggest {estimate:+.0%}, from {units.location(expected[0].line) or 'an edit'}"
    speed = 1 / timings.hint_of_drift
    if speed > 1 + _UNEXPLAINED_DRIFT and (1 + slowdown) * speed > 1 + limit:
        return f"launches that did not change ran {speed:.1f} times as fast"
    return None


def _culprit(timings: ComparedTimes, causes: list[Cause] | None) -> str:
    if causes:
        return f". {units.quoted_line(causes[0].line)}: {causes[0].reason}"
    profile, old = timings.new.profile, timings.old.profile
    if profile is None:
        return ""
    known = {(one.kind, one.line and one.line.text) for one in (old and old.findings) or ()}
    for finding in profile.findings or ():
        if (finding.kind, finding.line and finding.line.text) not in known:
            return f". {units.quoted_line(finding.line)}: {finding.message}"
    changed = [launch for launch in profile.launches if launch.key not in timings.unchanged]
    slowest = max(changed, key=lambda launch: launch.time_us, default=None)
    return f". The slowest launch that changed is {slowest.key}, {units.quoted_line(slowest.line)}" if slowest else ""
