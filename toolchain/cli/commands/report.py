"""`tc report`: one self-contained HTML page. It loads code from the artifact only with `--run`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import click

from toolchain.artifact.atomic import Drafts
from toolchain.artifact.reader import Artifact
from toolchain.cli.arguments import (
    FILE,
    artifact_argument,
    find_artifact,
    required_record,
    source_root_option,
    source_roots,
    threads_option,
)
from toolchain.cli.destinations import check_destinations
from toolchain.cli.documents import Document, describe_launch
from toolchain.cli.memory import describe_memory
from toolchain.cli.render import units
from toolchain.trace.profile.saved import Profile, load_profile, read_profile
from toolchain.trace.record.record import Provenance
from toolchain.trace.report.html import linked_data, render_report

_MEASURED = ("calls", "flops", "bytes", "median_us", "spread_us", "floor_us", "bound", "ceiling_share", "gain_us")


@click.command("report")
@artifact_argument
@click.option("--output", "-o", type=FILE, default="report.html", show_default=True, help="The page to write.")
@click.option("--profile", "saved", type=FILE, help="Add times and ceilings, from a file that `tc run --save` wrote.")
@click.option("--run", is_flag=True, help="Add them by profiling the artifact now, on its example inputs.")
@threads_option
@source_root_option
def command(
    path: Path | None, output: Path, saved: Path | None, run: bool, threads: int | None, source_root: Path | None
) -> None:
    """Write an HTML page that links source lines, graphs, code and time."""
    if saved and run:
        raise click.UsageError("--profile and --run exclude each other")
    if threads and not run:
        raise click.UsageError("--threads needs --run")
    path = find_artifact(path)
    check_destinations({"--output": output}, {"the artifact": path, "the profile": saved})
    with Artifact(path) as artifact:
        record, manifest = required_record(artifact), artifact.manifest
        keys = [launch.key for launch in manifest.launches]
        profile = load_profile(saved, keys) if saved else _measure(path, record, threads) if run else None
        measured = profile.document if profile else {}
        launches = _launches(artifact, record, profile)
        examples = {symbol.name: symbol.example for symbol in manifest.symbols}
        data = linked_data(record, launches, source_roots(path, source_root)) | {
            "timed": profile is not None,
            "about": " · ".join(filter(None, _about(artifact, measured))),
            "figures": list(_figures(artifact, launches, profile)),
            "ceilings": measured.get("ceilings"),
            "memory": measured.get("memory") or describe_memory(artifact, record, examples),
            "kernels": {kernel.name: artifact.kernel_source(kernel.name) or "" for kernel in manifest.kernels},
            "wrapper": artifact.wrapper_source() or "",
        }
    with Drafts() as drafts:
        drafts.open(output).write(render_report(click.format_filename(path.name), data).encode())
    click.echo(f"Wrote {output}" + ("" if profile else ", with no times: --run or --profile FILE adds them"))


def _measure(path: Path, record: Provenance, threads: int | None) -> Profile:
    from toolchain.cli.profiling import first_outputs, starting_inputs, time_model
    from toolchain.runtime.model import load

    with load(path, threads) as model:
        inputs = starting_inputs(model.artifact, None)
        return read_profile(time_model(model, inputs, first_outputs(model, inputs), None, True, record))


def _launches(artifact: Artifact, record: Provenance, profile: Profile | None) -> list[Document]:
    """A profile's counts are those of the sizes that it ran at."""
    measured = {launch["key"]: launch for launch in profile.document["launches"]} if profile else {}
    launches = []
    for launch in artifact.manifest.launches:
        entry, timed = describe_launch(artifact.manifest, launch, record), measured.get(launch.key, {})
        weight = profile.times[launch.key] if profile else launch.flops
        entry |= {"calls": 1, "weight": weight, "resources": units.resources(entry)}
        launches.append(entry | {name: timed[name] for name in _MEASURED if name in timed})
    return launches


def _about(artifact: Artifact, measured: Mapping[str, Any]) -> Iterator[str]:
    manifest = artifact.manifest
    yield f"{manifest.device} ({manifest.arch})"
    yield (measured.get("ceilings") or {}).get("processor", "")
    yield units.counted(measured["threads"], "thread") if measured.get("threads") else ""
    sizes = measured.get("sizes") or {symbol.name: symbol.example for symbol in manifest.symbols}
    yield ", ".join(f"{name} = {size}" for name, size in sizes.items())
    yield ", ".join(f"{name} {version}" for name, version in manifest.producer.items())


def _figures(artifact: Artifact, launches: list[Document], profile: Profile | None) -> Iterator[tuple[str, str]]:
    manifest = artifact.manifest
    if profile:
        yield "latency", units.duration(profile.latency_us)
    if floor := sum(launch.get("floor_us") or 0 for launch in launches):
        yield "at the ceilings", units.duration(floor)
    yield "launches", str(len(launches))
    yield "kernels", str(len(manifest.kernels))
    if fallbacks := sum(launch["kind"] == "fallback" for launch in launches):
        yield "fallbacks", str(fallbacks)
    yield "work", units.flops(sum(launch["flops"] * launch["calls"] for launch in launches))
    yield "weights", units.size(manifest.weight_bytes)
