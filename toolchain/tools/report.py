"""`toolchain.report`: one self-contained HTML page about an artifact, or about what changed between two builds."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from toolchain.artifact.atomic import replacing
from toolchain.artifact.manifest import Manifest
from toolchain.artifact.reader import Artifact
from toolchain.errors import OptionError
from toolchain.tools.arguments import PathArgument, as_path, optional_path, reporting_os_errors, search_roots
from toolchain.tools.builds import open_build, summarize_launches
from toolchain.tools.destinations import check_destinations
from toolchain.tools.diff import diff
from toolchain.tools.foreign_report import foreign_page
from toolchain.tools.memory import planned_memory
from toolchain.tools.profile_argument import ProfileArgument, times_of
from toolchain.trace import units
from toolchain.trace.profile.document import Profile, ProfiledLaunch
from toolchain.trace.profile.findings import findings_of
from toolchain.trace.profile.memory import live_buffers
from toolchain.trace.profile.saved import LaunchTimes
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.report.diff_data import diff_data
from toolchain.trace.report.html import render_diff, render_report
from toolchain.trace.report.page_data import Overview, page_data


@reporting_os_errors()
def report(
    path: PathArgument,
    output: PathArgument = "report.html",
    *,
    function: str | None = None,
    profile: ProfileArgument | None = None,
    run: bool = False,
    threads: int | None = None,
    source_root: PathArgument | None = None,
    baseline: PathArgument | None = None,
    profiles: Sequence[ProfileArgument] | None = None,
    graph: int | None = None,
) -> Path:
    """Writes a page that links source lines, graphs, generated code and time, and returns its path.

    function: shows only its launches. By default the page has the profiled function's, or else all.
    profile: adds times and ceilings, from a saved profile or from the result of `toolchain.profile`.
    run: adds them by profiling the artifact now, on its example inputs. Only this loads the artifact's code.
    threads: for that run.
    source_root: where the model's sources are; by default at or above this folder or the artifact's.
    baseline: an older build. The page then shows what `toolchain.diff` finds between it and this one.
    profiles: for that page, the baseline's profile and this build's. `run` makes both instead.
    graph: which graph of Inductor's log or package, from 1. Such a build needs a `torch.profiler` trace as `profile`.
    """
    if profile is not None and baseline is not None:
        raise OptionError("with --baseline, give both builds' profiles: --profiles OLD NEW")
    if profiles is not None and baseline is None:
        raise OptionError("--profiles needs --baseline; one build takes --profile FILE")
    if run and (profile is not None or profiles is not None):
        raise OptionError(f"{'--profile' if profiles is None else '--profiles'} and --run exclude each other")
    if threads is not None and not run:
        raise OptionError("--threads needs --run")
    new, old, page = as_path("path", path), optional_path("baseline", baseline), as_path("output", output)
    read = {"the artifact": new, "the baseline": old, "the profile": _saved(profile)}
    if isinstance(profiles, tuple | list):  # `diff` refuses anything but a pair
        read |= dict(zip(("the baseline's profile", "the profile"), map(_saved, profiles)))
    check_destinations({"the report": page}, read)
    roots = search_roots(new, source_root)

    if run:
        from toolchain.tools import profile as profiling  # it imports the runtime and NumPy
    if old is not None:
        text = _diff_page(old, new, profiling.profile_in_turns(old, new, threads, function) if run else profiles, graph)
    elif (foreign := foreign_page(new, graph, profile, roots)) is not None:
        text = foreign
    else:
        with Artifact(new) as artifact:
            artifact.provenance()  # a build that has none is refused before it is run
            profile = profiling.profile(new, function=function, threads=threads) if run else profile
            text = _artifact_page(artifact, function, profile, roots)
    with replacing(page) as file:
        file.write(text.encode())
    return page


def _saved(profile: ProfileArgument | None) -> Path | None:
    return None if isinstance(profile, Profile) else optional_path("profile", profile)


def _printable(name: str | Path) -> str:
    return os.fsencode(name).decode(errors="replace")


def _diff_page(old: Path, new: Path, profiles: Sequence[ProfileArgument] | None, graph: int | None) -> str:
    result = diff(old, new, profiles=profiles, graph=graph)
    shown = replace(result, old=_printable(result.old), new=_printable(result.new), launches=[])
    with open_build(old, graph) as (old_build, _), open_build(new, graph) as (new_build, _):
        data = diff_data(shown, result.launches, result.causes, old_build, new_build)
    names = (old, new) if old.name == new.name else (old.name, new.name)
    return render_diff(" → ".join(map(_printable, names)), data)


def _artifact_page(
    artifact: Artifact, function: str | None, profile: ProfileArgument | None, roots: Sequence[Path]
) -> str:
    manifest, table = artifact.manifest, artifact.buffer_table()
    timed = None if profile is None else times_of(profile, [launch.key for launch in manifest.launches])
    measured = timed.profile if timed else None
    if measured and measured.function and function not in (None, measured.function):
        raise OptionError(f"the profile is of the function {measured.function}, not of {function}")
    function = function or (measured.function if measured else None)
    shown = artifact.for_function(function).function if function else None
    handles = shown.handles if shown else range(1, len(manifest.launches) + 1)
    whole_record = artifact.provenance()
    record = whole_record.narrowed(handles)
    if timed:
        record = record.with_splits(timed.splits)
        findings = findings_of(record, timed.times, max(timed.latency_us - sum(timed.times.values()), 0.0))
    else:
        findings = findings_of(record)
    launches = _with_measurements(summarize_launches(manifest, record, handles), measured)
    sizes = {**manifest.example_sizes(), **(measured.sizes if measured else {})}
    overview = Overview(
        timed=timed is not None,
        findings=findings,
        about=" · ".join(_about(manifest, function, measured)),
        figures=list(_figures(manifest, launches, timed)),
        ceilings=measured.ceilings if measured else None,
        memory=planned_memory(manifest, table, whole_record, sizes, shown) if table else None,
        buffers=[one for one in live_buffers(table, sizes, whole_record) if one.first in handles] if table else [],
        kernels={kernel.name: artifact.kernel_source(kernel.name) or "" for kernel in manifest.kernels},
        wrapper=artifact.wrapper_source() or "",
    )
    data = page_data(overview, record, launches, timed.times if timed else None, roots)
    return render_report(_printable(artifact.path.name), data)


def _with_measurements(launches: Sequence[LaunchSummary], profile: Profile | None) -> Sequence[LaunchSummary]:
    """Returns the profile's launches, whose counts are those of the profiled sizes, at this build's source lines."""
    if profile is None:
        return launches
    measured = {launch.key: launch for launch in profile.launches}
    own_fields = [name for name in LaunchSummary.__struct_fields__ if name not in ("flops", "bytes")]
    return [replace(measured[one.key], **{name: getattr(one, name) for name in own_fields}) for one in launches]


def _about(manifest: Manifest, function: str | None, profile: Profile | None) -> Iterator[str]:
    if len(manifest.functions) > 1:
        for one in manifest.functions:
            if function in (None, one.name) and one.handles:
                yield f"{one.name}: launches {one.handles[0]} to {one.handles[-1]}"
    yield f"{manifest.device} ({manifest.arch})"
    if profile and profile.ceilings and profile.ceilings.processor:
        yield profile.ceilings.processor
    if profile and profile.threads:
        yield units.counted(profile.threads, "thread")
    if sizes := (profile.sizes if profile else manifest.example_sizes()):
        yield ", ".join(f"{name} = {size}" for name, size in sizes.items())
    yield ", ".join(f"{name} {version}" for name, version in manifest.producer.items())


def _figures(
    manifest: Manifest, launches: Sequence[LaunchSummary], timed: LaunchTimes | None
) -> Iterator[tuple[str, str]]:
    profiled = [launch for launch in launches if isinstance(launch, ProfiledLaunch)]
    if timed:
        yield "latency", units.duration(timed.latency_us)
        yield "in launches", units.duration(sum(timed.times.values()))
    if floor_us := sum(launch.floor_us or 0 for launch in profiled):
        yield "at the ceilings", units.duration(floor_us)
    yield "launches", str(len(launches))
    yield "kernels", str(len({launch.name for launch in launches if launch.kind != "fallback"}))
    if fallbacks := sum(launch.kind == "fallback" for launch in launches):
        yield "fallbacks", str(fallbacks)
    if profiled:
        yield "work", units.flops(sum(launch.flops * launch.calls for launch in profiled))
    else:
        yield "work", units.flops(sum(launch.flops or 0 for launch in launches))
    yield "weights", units.size(manifest.weight_bytes)
