"""`toolchain.profile`: runs an artifact, times it and, with no rebuild, times each launch."""

import statistics
import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
from msgspec.structs import asdict, replace

from toolchain.artifact.atomic import Drafts
from toolchain.artifact.manifest import Manifest
from toolchain.artifact.tensor_files.formats import write_tensors
from toolchain.errors import OptionError, ToolchainError
from toolchain.runtime.model import Model, load
from toolchain.runtime.probe.measure import measure_ceilings
from toolchain.tools.arguments import (
    PathArgument,
    as_path,
    check_choice,
    optional_path,
    reporting_os_errors,
    thread_count,
    whole_number,
)
from toolchain.tools.builds import optional_record, summarize_launches
from toolchain.tools.destinations import check_destinations
from toolchain.tools.inputs import InputsArgument, copies, inputs_file, load_inputs
from toolchain.tools.memory import planned_memory
from toolchain.tools.timing import Samples, sample
from toolchain.trace.profile.chrome import chrome_trace
from toolchain.trace.profile.document import (
    PROFILE_VERSION,
    Gain,
    Grouping,
    Latency,
    Output,
    Profile,
    ProfileCeilings,
    ProfiledLaunch,
    Timing,
)
from toolchain.trace.profile.times import by_kernel, by_origin, launch_times, module_tree, quartiles
from toolchain.trace.profile.work import Work, footprint, launch_work
from toolchain.trace.record.formulas import solve
from toolchain.trace.record.json_io import encode, encode_indented
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.record import Provenance

_LISTED_GAINS = 5


@reporting_os_errors()
def profile(
    path: PathArgument,
    *,
    inputs: InputsArgument | None = None,
    output: PathArgument | None = None,
    threads: int | None = None,
    runs: int | None = None,
    by: Grouping | None = None,
    save: PathArgument | None = None,
    trace: PathArgument | None = None,
    verify: bool = True,
) -> Profile:
    """Runs an artifact, and returns its latency, the time of each launch and its peak memory.

    The artifact holds native code, so profile only those that you trust.

    inputs: a file of inputs, or arrays and tensors by input name; by default the stored example.
    output: an `.npz` or `.safetensors` file for the outputs of the first call.
    threads: on the CPU; by default every processor that the process may use.
    runs: how many timed runs; by default enough for a steady median.
    by: "kernel", "line" or "module" adds the launches up into `groups`.
    save: a file for the profile as JSON, which `diff`, `provenance` and `report` take.
    trace: a file for the profile as a Chrome trace.
    verify: checks the weights against their checksum.
    """
    check_choice("by", by, get_args(Grouping))
    artifact, output_file = as_path("path", path), optional_path("output", output)
    save_file, trace_file = optional_path("save", save), optional_path("trace", trace)
    _check_files(artifact, inputs, output_file, save_file, trace_file)
    with load(artifact, thread_count(threads), verify=verify) as model:
        record = model.artifact.provenance() if by in ("line", "module") else optional_record(model.artifact)
        timing, samples = _run(model, inputs, output_file, runs, with_launches=True)
        result = _profile(model, record, timing, samples)
    if by:
        result = _grouped(result, record, by)
    with Drafts() as drafts:
        if save_file:
            drafts.open(save_file).write(encode_indented(result) + b"\n")
        if trace_file:
            drafts.open(trace_file).write(encode(chrome_trace(result)))
    return result


@reporting_os_errors()
def measure_latency(
    path: Path, *, inputs: Path | None, output: Path | None, threads: int | None, runs: int | None, verify: bool
) -> Timing:
    """Does what `profile` does, short of timing each launch."""
    _check_files(path, inputs, output)
    with load(path, thread_count(threads), verify=verify) as model:
        return _run(model, inputs, output, runs, with_launches=False)[0]


def _check_files(
    artifact: Path,
    inputs: InputsArgument | None,
    output: Path | None,
    save: Path | None = None,
    trace: Path | None = None,
) -> None:
    if output and output.suffix.lower() not in (".npz", ".safetensors"):
        raise OptionError(f"cannot write the outputs to {output}: its name must end in .npz or .safetensors")
    check_destinations(
        written={"the outputs": output, "the profile": save, "the Chrome trace": trace},
        read={"the artifact": artifact, "the file of inputs": inputs_file(inputs)},
    )


def _run(
    model: Model, inputs: InputsArgument | None, output: Path | None, runs: int | None, with_launches: bool
) -> tuple[Timing, Samples]:
    if runs is not None:
        runs = whole_number("runs", runs, 1)
    manifest, arrays = model.manifest, load_inputs(model.artifact, inputs)
    outputs = model.run(copies(arrays))
    if output:
        write_tensors(output, outputs, {port.name for port in manifest.outputs if port.dtype == "bfloat16"})
    with model.bench(arrays) as bench:
        samples = sample(bench, manifest.device, with_launches, runs)
    source = inputs_file(inputs)
    timing = Timing(
        artifact=str(model.artifact.path),
        build_id=manifest.build_id,
        device=manifest.device,
        threads=model.threads if manifest.device == "cpu" else None,
        sizes=_dynamic_sizes(manifest, arrays, outputs),
        inputs_file=str(source) if source else None,
        output_file=str(output) if output else None,
        outputs=[Output(port.name, port.dtype, outputs[port.name].shape) for port in manifest.outputs],
        runs=len(samples.latencies_us),
        latency_ms=_latency_ms(samples.latencies_us),
    )
    return timing, samples


def _dynamic_sizes(
    manifest: Manifest, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]
) -> dict[str, int]:
    dimensions: list[tuple[int | str, int]] = []
    for ports, arrays in ((manifest.inputs, inputs), (manifest.outputs, outputs)):
        for port in ports:
            if port.name in arrays:
                dimensions += zip(port.shape, arrays[port.name].shape)
    return solve(dimensions, manifest.example_sizes())


def _latency_ms(times_us: Sequence[float]) -> Latency:
    return Latency(
        median=statistics.median(times_us) / 1e3,
        p99=float(np.percentile(times_us, 99)) / 1e3,
        min=min(times_us) / 1e3,
        mean=statistics.fmean(times_us) / 1e3,
    )


def _profile(model: Model, record: Provenance | None, timing: Timing, samples: Samples) -> Profile:
    manifest, table = model.manifest, model.artifact.buffer_table()
    memory, work, touched_bytes = None, [], 0
    if table:  # the earliest artifacts have none
        memory = planned_memory(manifest, table, record, timing.sizes)
        work = launch_work(table, timing.sizes, manifest.device, manifest.tf32)
        touched_bytes = footprint(work, manifest.weight_bytes, memory.peak_bytes - manifest.weight_bytes)
    ceilings = _ceilings(model, work, touched_bytes)
    times = launch_times(samples.profiles_us)
    total_us = sum(times.values())
    launches = []
    for position, summary in enumerate(summarize_launches(manifest, record)):
        launch = _timed(summary, samples, times.get(summary.key, 0.0), total_us)
        launches.append(_with_work(launch, work[position], ceilings) if work else launch)
    return Profile(
        **asdict(timing),
        profile_version=PROFILE_VERSION,
        timing_method=samples.timing_method,
        profiled_runs=len(samples.profiles_us),
        total_us=total_us,
        launches=launches,
        ceilings=ceilings,
        most_to_gain=_most_to_gain(launches),
        memory=memory,
    )


def _timed(launch: LaunchSummary, samples: Samples, time_us: float, total_us: float) -> ProfiledLaunch:
    low, median, high = quartiles([run.get(launch.key, 0.0) for run in samples.profiles_us])
    return ProfiledLaunch(
        **asdict(launch),
        time_us=time_us,
        share=time_us / total_us if total_us else 0.0,
        calls=samples.calls.get(launch.key, 0),
        median_us=median,
        spread_us=max(high - low, 0.0),
        floor_us=None,
        bound=None,
        ceiling_share=None,
        gain_us=None,
    )


def _with_work(launch: ProfiledLaunch, work: Work, ceilings: ProfileCeilings | None) -> ProfiledLaunch:
    """Adds the launch's work at the profiled sizes, and how near that brings it to the machine's ceilings."""
    launch = replace(
        launch, flops=work.flops, bytes=work.bytes, weight_bytes=work.weight_bytes, arithmetic=work.arithmetic
    )
    if ceilings is None or launch.kind == "fallback" or not launch.calls or not launch.median_us:
        return launch
    floor = ceilings.floor(work, ceilings.footprint_bytes)
    floor_us = floor.microseconds * launch.calls
    return replace(
        launch,
        floor_us=floor_us,
        bound=floor.bound,
        ceiling_share=floor_us / launch.median_us,
        gain_us=max(launch.median_us - floor_us, 0.0),
    )


def _ceilings(model: Model, work: Sequence[Work], touched_bytes: int) -> ProfileCeilings | None:
    """Returns None, with a warning, if they cannot be measured: a profile is worth having without them."""
    try:
        ceilings = measure_ceilings(model, sorted({launch.arithmetic for launch in work}), touched_bytes)
    except (ToolchainError, MemoryError) as error:
        warnings.warn(f"the machine's ceilings were not measured: {error}", stacklevel=2)
        return None
    return ProfileCeilings(
        **asdict(ceilings), footprint_bytes=touched_bytes, footprint_bytes_per_s=ceilings.bandwidth_at(touched_bytes)
    )


def _most_to_gain(launches: Sequence[ProfiledLaunch]) -> list[Gain]:
    """Returns the kernels with the most to gain. Launches that share code gain together, so each is listed once."""
    by_name: dict[str, dict[str, float]] = defaultdict(dict)
    for launch in sorted(launches, key=lambda launch: -(launch.gain_us or 0)):
        if launch.gain_us:
            by_name[launch.name][launch.key] = launch.gain_us
    gains = [Gain(next(iter(gains)), list(gains), sum(gains.values())) for gains in by_name.values()]
    return sorted(gains, key=lambda gain: -gain.gain_us)[:_LISTED_GAINS]


def _grouped(result: Profile, record: Provenance | None, by: Grouping) -> Profile:
    times = {launch.key: launch.time_us for launch in result.launches}
    if by == "kernel":
        return replace(result, by=by, groups=by_kernel(times))
    assert record is not None
    tree = module_tree(record, times) if by == "module" else None
    return replace(result, by=by, groups=by_origin(record, times, by), tree=tree)
