"""`tc run`: runs an artifact, times it and, with no rebuild, profiles it."""

import statistics
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
import numpy as np

from toolchain.artifact.reader import Artifact
from toolchain.artifact.tensors import write_tensors
from toolchain.cli import units
from toolchain.cli.arguments import (
    FILE,
    artifact_argument,
    find_artifact,
    json_option,
    optional_record,
    required_record,
    threads_option,
)
from toolchain.cli.documents import Document, describe_launch
from toolchain.cli.output import Column, Printer, print_json
from toolchain.cli.timing import Samples, sample
from toolchain.errors import ArtifactError
from toolchain.runtime.input_files import read_inputs
from toolchain.runtime.model import Model, load
from toolchain.trace.profile import by_kernel, by_origin, launch_times
from toolchain.trace.record import Provenance


@click.command("run")
@artifact_argument
@click.option(
    "--inputs", type=FILE, help="An .npz, .npy, .safetensors, JSON or torch.save file.  [default: the example]"
)
@click.option("--output", "-o", type=FILE, help="Write the outputs to this .npz or .safetensors file.")
@threads_option
@click.option("--runs", type=click.IntRange(1), metavar="N", help="Timed runs.  [default: enough for a steady median]")
@click.option("--profile", is_flag=True, help="Time every launch.")
@click.option("--by", type=click.Choice(["kernel", "line", "module"]), help="Group the profile. Implies --profile.")
@click.option("--top", type=click.IntRange(1), metavar="N", help="Print only the N slowest rows of the profile.")
@json_option
def command(
    path: Path | None,
    inputs: Path | None,
    output: Path | None,
    threads: int | None,
    runs: int | None,
    profile: bool,
    by: str | None,
    top: int | None,
    as_json: bool,
) -> None:
    """Run an artifact, time it, and profile its launches."""
    profile = profile or by is not None or top is not None
    if output and output.suffix.lower() not in (".npz", ".safetensors"):
        raise click.BadParameter(f"{output} must end in .npz or .safetensors", param_hint="--output")
    if output and inputs and output.exists() and inputs.exists() and output.samefile(inputs):
        raise click.BadParameter(f"{output} is the file of inputs, which would be lost", param_hint="--output")

    path = find_artifact(path)
    with load(path, threads) as model:
        artifact = model.artifact
        record = (
            required_record(artifact) if by in ("line", "module") else optional_record(artifact) if profile else None
        )
        arrays = starting_inputs(artifact, inputs)
        # The outputs are those of the first call, on copies, since a model may change its state and its inputs.
        outputs = model.run({name: np.array(array) for name, array in arrays.items()})
        if output:
            write_tensors(output, outputs, {port.name for port in model.manifest.outputs if port.dtype == "bfloat16"})
        with model.bench(arrays) as bench:
            samples = sample(bench, model.manifest.device, profile, runs)
            method = bench.timing_method if profile else ""
        document = {
            "artifact": str(path),
            "device": model.manifest.device,
            "threads": model.threads if model.manifest.device == "cpu" else None,
            "inputs_file": inputs and str(inputs),
            "output_file": output and str(output),
            "outputs": [
                {"name": port.name, "dtype": port.dtype, "shape": outputs[port.name].shape}
                for port in model.manifest.outputs
            ],
            "runs": len(samples.latencies_us),
            "latency_ms": _latency(samples.latencies_us),
        }
        if profile:
            document |= {"timing_method": method, **_profile(model, record, samples, by)}

    if as_json:
        if not inputs:
            click.echo("Using the example inputs stored at build time.", err=True)
        print_json(document)
    else:
        _print(document, top)


def starting_inputs(artifact: Artifact, file: Path | None) -> dict[str, np.ndarray]:
    arrays = read_inputs(file, artifact.manifest) if file else artifact.example_inputs()
    if arrays is None:
        raise ArtifactError(f"{artifact.path} holds no example inputs: give some with --inputs")
    return arrays


def _latency(times_us: list[float]) -> dict[str, float]:
    figures = {
        "median": statistics.median(times_us),
        "p99": float(np.percentile(times_us, 99)),
        "min": min(times_us),
        "mean": statistics.fmean(times_us),
    }
    return {name: value / 1e3 for name, value in figures.items()}


def _profile(model: Model, record: Provenance | None, samples: Samples, by: str | None) -> Document:
    times = launch_times(samples.profiles_us)
    total = sum(times.values())

    def timed(time_us: float) -> dict[str, float]:
        return {"time_us": time_us, "share": time_us / total if total else 0.0}

    document: Document = {
        "total_us": total,
        "launches": [
            describe_launch(model.manifest, launch, record)
            | timed(times.get(launch.key, 0.0))
            | {"calls": samples.calls.get(launch.key, 0)}
            for launch in model.manifest.launches
        ],
    }
    if by is not None:
        groups = by_origin(record, times, by) if record and by != "kernel" else by_kernel(times)
        document["by"] = by
        document["groups"] = [
            {
                "name": group.label,
                **timed(group.time_us),
                "line": group.frame and asdict(group.frame),
                "keys": group.keys,
            }
            for group in groups
        ]
    return document


def _print(document: Document, top: int | None) -> None:
    out = Printer()
    latency = {name: units.duration(value * 1e3) for name, value in document["latency_ms"].items()}
    where = units.counted(document["threads"], "thread") if document["threads"] else document["device"]
    outputs = ", ".join(f"{port['name']} {units.tensor(port)}" for port in document["outputs"])
    summary = [
        ("inputs", document["inputs_file"] or "the example inputs stored at build time"),
        ("outputs", outputs),
        ("written to", document["output_file"] or ""),
        (
            "latency",
            f"{latency['median']} median, {latency['p99']} p99 ({units.counted(document['runs'], 'run')}, {where})",
        ),
    ]
    if "launches" not in document:
        out.fields(summary)
        return

    by, launches = document.get("by"), document["launches"]
    entries = sorted(document["groups"] if by else launches, key=lambda entry: -entry["time_us"])
    columns, cells = _GROUPINGS[by]
    by_key = {launch["key"]: launch for launch in launches}
    rows = [[*_time_cells([entry]), *cells(entry, by_key)] for entry in entries[:top]]
    if rest := entries[len(rows) :]:
        rows.append([*_time_cells(rest), f"({len(rest)} more)", *[""] * (len(columns) - 1)])
    out.table([Column("time", right=True), Column("share", right=True), *columns], rows)
    out.line()

    ratio = document["total_us"] / (document["latency_ms"]["median"] * 1e3)
    ran = units.counted(sum(launch["calls"] for launch in launches), "launch")
    summary += [
        ("profile", f"{units.duration(document['total_us'])} in {ran}, {ratio:.0%} of the unprofiled latency"),
        ("timed by", document["timing_method"]),
        ("note", "a fused launch's time is split among its nodes by estimated cost" * (by in ("line", "module"))),
    ]
    out.fields(summary)


def _time_cells(entries: list[Document]) -> list[str]:
    return [units.duration(sum(e["time_us"] for e in entries)), f"{sum(e['share'] for e in entries):.1%}"]


def _launch_cells(launch: Document, by_key: dict[str, Document]) -> list[str]:
    calls = {0: "not run", 1: ""}.get(launch["calls"], f"{launch['calls']} calls")
    return [launch["key"], units.module(launch["module"]), units.place(launch["line"]), calls, units.resources(launch)]


def _kernel_cells(group: Document, by_key: dict[str, Document]) -> list[str]:
    slowest = max((by_key[key] for key in group["keys"]), key=lambda launch: launch["time_us"])
    return [str(len(group["keys"])), slowest["key"], units.place(slowest["line"]), units.resources(slowest)]


def _line_cells(group: Document, by_key: dict[str, Document]) -> list[str]:
    return [units.place(group["line"]) or group["name"], group["line"]["text"] if group["line"] else ""]


def _module_cells(group: Document, by_key: dict[str, Document]) -> list[str]:
    return [group["name"], str(len(group["keys"]))]


_LINE = Column("line", style="green", spills=True)
_RESOURCES = Column("resources", style="dim", spills=True)
_GROUPINGS: dict[str | None, tuple[list[Column], Any]] = {
    None: (
        [Column("launch", style="cyan"), Column("module", spills=True), _LINE, Column("", spills=True), _RESOURCES],
        _launch_cells,
    ),
    "kernel": (
        [Column("launches", right=True), Column("kernel:its slowest launch", style="cyan"), _LINE, _RESOURCES],
        _kernel_cells,
    ),
    "line": ([Column("line", style="green"), Column("source", clips=True)], _line_cells),
    "module": ([Column("module"), Column("launches", right=True)], _module_cells),
}
