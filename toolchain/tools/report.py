"""`toolchain.report`: one self-contained HTML page about an artifact."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from toolchain.artifact.atomic import replacing
from toolchain.artifact.manifest import Manifest
from toolchain.artifact.reader import Artifact
from toolchain.errors import OptionError
from toolchain.tools.arguments import PathArgument, as_path, reporting_os_errors, search_roots
from toolchain.tools.builds import summarize_launches
from toolchain.tools.destinations import check_destinations
from toolchain.tools.memory import planned_memory
from toolchain.tools.profile_argument import ProfileArgument, times_of
from toolchain.trace import units
from toolchain.trace.profile.document import Profile, ProfiledLaunch
from toolchain.trace.profile.saved import LaunchTimes
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.report.html import render_report
from toolchain.trace.report.page_data import Overview, page_data


@reporting_os_errors()
def report(
    path: PathArgument,
    output: PathArgument = "report.html",
    *,
    profile: ProfileArgument | None = None,
    run: bool = False,
    threads: int | None = None,
    source_root: PathArgument | None = None,
) -> Path:
    """Writes a page that links source lines, graphs, generated code and time, and returns its path.

    profile: adds times and ceilings, from a saved profile or from the result of `toolchain.profile`.
    run: adds them by profiling the artifact now, on its example inputs. Only this loads the artifact's code.
    threads: for that run.
    source_root: where the model's sources are; by default at or above this folder or the artifact's.
    """
    if profile is not None and run:
        raise OptionError("--profile and --run exclude each other")
    if threads is not None and not run:
        raise OptionError("--threads needs --run")
    artifact_path, page = as_path("path", path), as_path("output", output)
    saved = None if profile is None or isinstance(profile, Profile) else as_path("profile", profile)
    check_destinations({"the report": page}, {"the artifact": artifact_path, "the profile": saved})
    roots = search_roots(artifact_path, source_root)

    with Artifact(artifact_path) as artifact:
        record, manifest = artifact.provenance(), artifact.manifest
        if run:
            from toolchain.tools.profile import profile as measure  # it imports the runtime and NumPy

            profile = measure(artifact_path, threads=threads)
        timed = None if profile is None else times_of(profile, [launch.key for launch in manifest.launches])
        measured = timed.profile if timed else None
        launches = _with_measurements(summarize_launches(manifest, record), measured)
        memory = measured.memory if measured else None
        if memory is None and (table := artifact.buffer_table()):
            memory = planned_memory(manifest, table, record, manifest.example_sizes())
        overview = Overview(
            timed=timed is not None,
            about=" · ".join(_about(manifest, measured)),
            figures=list(_figures(manifest, launches, timed)),
            ceilings=measured.ceilings if measured else None,
            memory=memory,
            kernels={kernel.name: artifact.kernel_source(kernel.name) or "" for kernel in manifest.kernels},
            wrapper=artifact.wrapper_source() or "",
        )
    costs = timed.times if timed else {launch.key: launch.flops for launch in manifest.launches}
    title = os.fsencode(artifact_path.name).decode(errors="replace")
    with replacing(page) as file:
        file.write(render_report(title, page_data(overview, record, launches, costs, roots)).encode())
    return page


def _with_measurements(launches: Sequence[LaunchSummary], profile: Profile | None) -> Sequence[LaunchSummary]:
    """Returns the profile's launches, whose counts are those of the profiled sizes, at this build's source lines."""
    if profile is None:
        return launches
    measured = {launch.key: launch for launch in profile.launches}
    own_fields = [name for name in LaunchSummary.__struct_fields__ if name not in ("flops", "bytes")]
    return [replace(measured[one.key], **{name: getattr(one, name) for name in own_fields}) for one in launches]


def _about(manifest: Manifest, profile: Profile | None) -> Iterator[str]:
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
    if floor_us := sum(launch.floor_us or 0 for launch in profiled):
        yield "at the ceilings", units.duration(floor_us)
    yield "launches", str(len(launches))
    yield "kernels", str(len(manifest.kernels))
    if fallbacks := sum(launch.kind == "fallback" for launch in launches):
        yield "fallbacks", str(fallbacks)
    if profiled:
        yield "work", units.flops(sum(launch.flops * launch.calls for launch in profiled))
    else:
        yield "work", units.flops(sum(launch.flops for launch in manifest.launches))
    yield "weights", units.size(manifest.weight_bytes)
