"""`toolchain.check`: a gate for CI, on an artifact's integrity and budgets."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec.structs import replace

from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError, OptionError
from toolchain.tools.arguments import PathArgument, as_path, optional_path, reporting_os_errors, search_roots
from toolchain.tools.budgets import LIMITED_FIGURES, configured_budgets
from toolchain.tools.builds import artifact_totals
from toolchain.tools.profile_argument import ProfileArgument, pair_of_profiles
from toolchain.trace import units
from toolchain.trace.query.causes import Cause
from toolchain.trace.record.folder import read_trace_files, trace_folder
from toolchain.trace.record.json_io import Count
from toolchain.trace.record.origins import Fate


class Check(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    passed: bool
    detail: str
    value: Count | None = None  # of a budget
    limit: Count | None = None
    baseline: Count | None = None  # the baseline's value, for a limit on growth
    inconclusive: bool = False  # the gate on time passed, but the profiles leave room for a breach


class CheckResult(msgspec.Struct, frozen=True):
    artifact: str
    passed: bool
    config: str | None  # the file that gave budgets
    baseline: str | None
    totals: dict[str, Count]  # empty if the file is damaged
    checks: list[Check]
    causes: list[Cause]  # of a slowdown that is over its limit, costliest first


@reporting_os_errors()
def check(
    path: PathArgument,
    *,
    max_launches: int | None = None,
    max_fallbacks: int | None = None,
    max_arena: int | str | None = None,
    max_weights: int | str | None = None,
    max_size: int | str | None = None,
    baseline: PathArgument | None = None,
    max_growth: float | str | None = None,
    max_slowdown: float | str | None = None,
    profiles: Sequence[ProfileArgument] | None = None,
    measure: bool = False,
    function: str | None = None,
    config: PathArgument | None = None,
    no_config: bool = False,
) -> CheckResult:
    """Checks an artifact's integrity and budgets. Damage or a breach is reported in the result, and raises nothing.

    None of the artifact's code is loaded, unless `measure` asks for it. An argument overrides the same setting under
    `[tool.tc]` in pyproject.toml.

    max_launches, max_fallbacks: limits on launch sites, and on those that call back into PyTorch.
    max_arena, max_weights, max_size: limits on intermediates, weights and the file: bytes, or text such as "64MiB".
    baseline: an earlier artifact. None of those five figures may exceed its by more than `max_growth` percent.
    max_slowdown: the percentage by which the artifact may be slower than the baseline.
    profiles: the baseline's profile and the artifact's, saved or from `toolchain.profile`.
    measure: runs the baseline and the artifact in turns, on their stored examples, in place of `profiles`.
    function: which function `measure` runs; by default each that both artifacts have.
    config: the TOML file to read; by default the nearest pyproject.toml that has a `[tool.tc]`.
    no_config: reads no such file.
    """
    artifact, config_file = as_path("path", path), optional_path("config", config)
    if config_file and no_config:
        raise OptionError("--config and --no-config exclude each other")
    budgets = configured_budgets(artifact, () if no_config else search_roots(artifact), config_file)
    arguments = {
        "max_launches": max_launches,
        "max_fallbacks": max_fallbacks,
        "max_arena": max_arena,
        "max_weights": max_weights,
        "max_size": max_size,
        "baseline": baseline,
        "max_growth": max_growth,
        "max_slowdown": max_slowdown,
    }
    for name, value in arguments.items():
        if value is not None:
            budgets.set(name, value)
    if max_growth is not None and budgets.baseline is None:
        raise OptionError("--max-growth needs --baseline")
    if profiles is None and not measure:
        profiles = budgets.profiles
    is_timed = profiles is not None or measure
    if max_slowdown is not None and not is_timed:
        raise OptionError("--max-slowdown needs --profiles OLD NEW, or --baseline and --measure")
    if is_timed and budgets.max_slowdown is None:
        raise OptionError("--profiles and --measure need --max-slowdown")
    if budgets.max_slowdown is not None and not is_timed:
        warnings.warn(f"max-slowdown in {budgets.file} is not checked: add --profiles or --measure", stacklevel=2)

    checks, totals = _check_integrity(artifact)
    causes: list[Cause] = []
    if totals:
        limited = [figure for figure in LIMITED_FIGURES.values() if figure in budgets.limits]
        checks += [_check_limit(figure, totals[figure], budgets.limits[figure]) for figure in limited]
        if budgets.baseline:
            checks += _check_growth(totals, budgets.baseline, budgets.max_growth)
        if is_timed and budgets.max_slowdown is not None and checks[-1].name != "baseline":
            from toolchain.tools.slowdown import common_functions, judge_slowdown  # slow to import

            names = [function]
            if measure and function is None and budgets.baseline:
                names = common_functions(budgets.baseline, artifact)
            for one in names:
                pair = pair_of_profiles(profiles, measure, budgets.baseline, artifact, one) or ()
                verdict = judge_slowdown(artifact, budgets.baseline, pair, budgets.max_slowdown)
                judged = one or verdict.function
                detail = f"{judged}: {verdict.detail}" if judged else verdict.detail
                checks.append(Check("slowdown", verdict.passed, detail, inconclusive=verdict.inconclusive))
                causes += verdict.causes
                if verdict.inconclusive:
                    warnings.warn("the gate on time is inconclusive: use --baseline and --measure", stacklevel=2)
                if verdict.unjudged and not measure:
                    warnings.warn(
                        f"the profiles are of {judged} alone, and {', '.join(verdict.unjudged)} may have changed "
                        "speed too: use --baseline and --measure, which time every function",
                        stacklevel=2,
                    )
    return CheckResult(
        artifact=str(artifact),
        passed=all(one.passed for one in checks),
        config=str(budgets.file) if budgets.file else None,
        baseline=str(budgets.baseline) if budgets.baseline else None,
        totals=totals,
        checks=checks,
        causes=causes,
    )


def _check_limit(figure: str, value: int, limit: int) -> Check:
    if value <= limit:
        verdict = f"within the limit of {units.figure(figure, limit)}"
    else:
        verdict = f"over the limit of {units.figure(figure, limit)} by {units.figure(figure, value - limit)}"
    return Check(figure, value <= limit, f"{units.figure(figure, value)}, {verdict}", value, limit)


def _check_growth(totals: Mapping[str, int], baseline: Path, percent: float) -> list[Check]:
    try:
        with Artifact(baseline) as earlier:
            before = artifact_totals(earlier.manifest, earlier.file_bytes)
    except ArtifactError as error:
        return [Check("baseline", False, str(error))]
    checks = []
    for figure in LIMITED_FIGURES.values():
        allowance = int(round(before[figure] * percent / 100, 6))
        plain = _check_limit(figure, totals[figure], before[figure] + allowance)
        detail = f"{units.figure(figure, before[figure])} -> {plain.detail}"
        checks.append(replace(plain, name=f"{figure}_growth", baseline=before[figure], detail=detail))
    return checks


def _check_integrity(path: Path) -> tuple[list[Check], dict[str, int]]:
    """Returns the checks of the file itself and, if it is whole, its totals."""
    try:
        with Artifact(path) as artifact:
            artifact.verify()
            manifest = artifact.manifest
            checks = [Check("checksums", True, f"all {len(artifact.members)} members are whole")]
            folder = None
            if manifest.build_id is not None and trace_folder(path).exists():
                folder = _attempt("trace_folder", _check_folder, artifact)
            if manifest.provenance or (folder and folder.passed):
                checks.append(_attempt("provenance", _check_provenance, artifact))
            if folder:
                checks.append(folder)
            return checks, artifact_totals(manifest, artifact.file_bytes)
    except ArtifactError as error:
        return [Check("checksums", False, str(error))], {}


def _attempt(name: str, test: Callable[[Artifact], str], artifact: Artifact) -> Check:
    """Runs one check. `test` returns what it found to be in order, or raises an ArtifactError."""
    try:
        return Check(name, True, test(artifact))
    except ArtifactError as error:
        return Check(name, False, str(error))


def _check_folder(artifact: Artifact) -> str:
    files = read_trace_files(trace_folder(artifact.path), artifact.manifest.build_id)
    return f"its {len(files)} files are whole, and of this build"


def _check_provenance(artifact: Artifact) -> str:
    record = artifact.provenance()
    keys = [launch.key for launch in artifact.manifest.launches]
    in_wrapper = set(re.findall(r"\[Provenance debug handles\] (\S+)", artifact.wrapper_source() or ""))
    if disputed := in_wrapper.symmetric_difference(keys):
        raise ArtifactError(f"the wrapper and the manifest disagree about {min(disputed)}")
    if empty := [launch.key for launch in record.launches if not launch.costs]:
        raise ArtifactError(f"{empty[0]} lists no node")
    # The wrapper runs control flow itself, so that needs no launch.
    accounted = {name for node in record.post_grad.values() if node.op in ("cond", "while") for name in node.origins}
    accounted.update(name for node in record.post_to_keys for name in record.post_grad[node].origins)
    for name, fate in record.fates.items():
        if fate is Fate.COMPUTED and name not in accounted:
            raise ArtifactError(f"the node {name} is said to be computed, but no launch lists it")
    return f"{units.counted(len(keys), 'launch')} and {units.counted(len(record.pre_grad), 'node')} are accounted for"
