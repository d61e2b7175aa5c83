"""Runs a model and makes the document of `tc run`, from which its tables, the Chrome trace and the report are drawn."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

import click
import numpy as np

from toolchain.artifact.reader import Artifact
from toolchain.cli.documents import Document, describe_launch
from toolchain.cli.memory import describe_memory
from toolchain.cli.timing import Samples, sample
from toolchain.errors import ArtifactError, ToolchainError
from toolchain.runtime.input_files import read_inputs
from toolchain.runtime.model import Model
from toolchain.runtime.probe.measure import measure_ceilings
from toolchain.trace.profile.roofline import Ceilings, Floor
from toolchain.trace.profile.saved import PROFILE_VERSION
from toolchain.trace.profile.times import by_kernel, by_origin, launch_times, module_tree, quartiles
from toolchain.trace.profile.work import Work, footprint, launch_work
from toolchain.trace.record.formulas import solve
from toolchain.trace.record.record import Provenance

Arrays = Mapping[str, np.ndarray]

_MOST_TO_GAIN = 5


def starting_inputs(artifact: Artifact, file: Path | None) -> dict[str, np.ndarray]:
    arrays = read_inputs(file, artifact.manifest) if file else artifact.example_inputs()
    if arrays is None:
        raise ArtifactError(f"{artifact.path} holds no example inputs: give some with --inputs")
    return arrays


def first_outputs(model: Model, inputs: Arrays) -> dict[str, np.ndarray]:
    """The call is made on copies, since a model may change its inputs."""
    return model.run({name: np.array(array) for name, array in inputs.items()})


def time_model(
    model: Model, inputs: Arrays, outputs: Arrays, runs: int | None, profile: bool, record: Provenance | None
) -> Document:
    manifest = model.manifest
    with model.bench(inputs) as bench:
        samples = sample(bench, manifest.device, profile, runs)
        method = bench.timing_method if profile else ""
    ports = [(port, inputs) for port in manifest.inputs] + [(port, outputs) for port in manifest.outputs]
    dimensions = [pair for port, arrays in ports for pair in zip(port.shape, arrays[port.name].shape)]
    sizes = solve(dimensions, {symbol.name: symbol.example for symbol in manifest.symbols})
    document = {
        "artifact": str(model.artifact.path),
        "build_id": manifest.build_id,
        "device": manifest.device,
        "threads": model.threads if manifest.device == "cpu" else None,
        "sizes": sizes,
        "outputs": [
            {"name": port.name, "dtype": port.dtype, "shape": outputs[port.name].shape} for port in manifest.outputs
        ],
        "runs": len(samples.latencies_us),
        "latency_ms": _latency(samples.latencies_us),
    }
    if not profile:
        return document
    launches = _profile(model, record, samples, sizes)
    return {"profile_version": PROFILE_VERSION, **document, "timing_method": method, **launches}


def grouped(document: Document, record: Provenance | None, by: str) -> Document:
    """The fields that `--by` adds to a profile."""
    times, total = {launch["key"]: launch["time_us"] for launch in document["launches"]}, document["total_us"]
    groups = [
        {
            "name": group.label,
            "time_us": group.time_us,
            "share": group.time_us / total if total else 0.0,
            "line": group.frame and asdict(group.frame),
            "keys": group.keys,
        }
        for group in (by_origin(record, times, by) if record and by != "kernel" else by_kernel(times))
    ]
    tree = {"tree": asdict(module_tree(record, times))} if record and by == "module" else {}
    return {"by": by, "groups": groups, **tree}


def _latency(times_us: list[float]) -> dict[str, float]:
    figures = {
        "median": statistics.median(times_us),
        "p99": float(np.percentile(times_us, 99)),
        "min": min(times_us),
        "mean": statistics.fmean(times_us),
    }
    return {name: value / 1e3 for name, value in figures.items()}


def _profile(model: Model, record: Provenance | None, samples: Samples, sizes: Mapping[str, int]) -> Document:
    manifest, table = model.manifest, model.artifact.buffer_table()
    times = launch_times(samples.profiles_us)
    total = sum(times.values())
    memory = describe_memory(model.artifact, record, sizes)
    work = launch_work(table, sizes, manifest.device, manifest.tf32) if table else []
    others = memory["peak_bytes"] - manifest.weight_bytes if memory else 0
    touched = footprint(work, manifest.weight_bytes, others)
    ceilings = _ceilings(model, work, touched)
    launches = []
    for k, launch in enumerate(manifest.launches):
        time, calls = times.get(launch.key, 0.0), samples.calls.get(launch.key, 0)
        low, median, high = quartiles([run.get(launch.key, 0.0) for run in samples.profiles_us])
        counted = ceilings and launch.kind != "fallback" and calls and median
        launches.append(
            describe_launch(manifest, launch, record)
            | {"time_us": time, "share": time / total if total else 0.0, "calls": calls}
            | {"median_us": median, "spread_us": high - low}
            | (asdict(work[k]) if work else {})
            | _against(ceilings.floor(work[k], touched) if ceilings and counted else None, calls, median)
        )
    return {
        "profiled_runs": len(samples.profiles_us),
        "total_us": total,
        "launches": launches,
        "ceilings": ceilings and asdict(ceilings) | _weight_source(ceilings, touched),
        "most_to_gain": _most_to_gain(launches),
        "memory": memory,
    }


def _ceilings(model: Model, work: Sequence[Work], touched: int) -> Ceilings | None:
    """A profile is worth having without them."""
    try:
        return measure_ceilings(model, sorted({launch.arithmetic for launch in work}), touched)
    except (ToolchainError, MemoryError) as error:
        click.echo(f"warning: the machine's ceilings were not measured: {error}", err=True)
        return None


def _weight_source(ceilings: Ceilings, touched: int) -> Document:
    return {"footprint_bytes": touched, "footprint_bytes_per_s": ceilings.bandwidth_at(touched)}


def _against(floor: Floor | None, calls: int, median: float) -> Document:
    if floor is None:
        return dict.fromkeys(("floor_us", "bound", "ceiling_share", "gain_us"))
    least = floor.microseconds * calls
    return {"floor_us": least, "bound": floor.bound, "ceiling_share": least / median, "gain_us": max(median - least, 0)}


def _most_to_gain(launches: Sequence[Document]) -> list[Document]:
    """Launches that share code gain together, so a kernel is listed once, under its launch with the most to gain."""
    kernels = defaultdict[str, list[Document]](list)
    for launch in sorted((one for one in launches if one["gain_us"]), key=lambda one: -one["gain_us"]):
        kernels[launch["name"]].append(launch)
    gains = [
        {"key": same[0]["key"], "keys": [one["key"] for one in same], "gain_us": sum(one["gain_us"] for one in same)}
        for same in kernels.values()
    ]
    return sorted(gains, key=lambda entry: -entry["gain_us"])[:_MOST_TO_GAIN]
