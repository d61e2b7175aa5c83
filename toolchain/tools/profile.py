"""`toolchain.profile`: runs an artifact, times it and, with no rebuild, times each launch."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import get_args

from msgspec.structs import asdict, replace

from toolchain.artifact.atomic import Drafts
from toolchain.errors import OptionError, ToolchainError
from toolchain.runtime.model import Model
from toolchain.runtime.probe.measure import describe_machine, measure_ceilings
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
from toolchain.tools.code_ids import code_id, kernel_ids
from toolchain.tools.destinations import check_destinations
from toolchain.tools.inputs import InputsArgument, inputs_file
from toolchain.tools.memory import planned_memory
from toolchain.tools.subject import Subject
from toolchain.tools.timing import Samples, sample, sample_in_turns
from toolchain.trace.profile.chrome import chrome_trace
from toolchain.trace.profile.document import (
    PROFILE_VERSION,
    Gain,
    Grouping,
    Profile,
    ProfileCeilings,
    ProfiledLaunch,
    Timing,
)
from toolchain.trace.profile.findings import findings_of
from toolchain.trace.profile.splits import Split, measured_splits
from toolchain.trace.profile.times import by_kernel, by_origin, launch_times, module_tree, quartiles
from toolchain.trace.profile.work import Work, footprint, launch_work
from toolchain.trace.record.json_io import encode, encode_indented
from toolchain.trace.record.launch import EXTERNAL_KINDS, LaunchSummary
from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import Provenance, user_frame

_LISTED_GAINS = 5


@reporting_os_errors()
def profile(
    path: PathArgument,
    *,
    function: str | None = None,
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

    function: which of the artifact's functions; by default the first.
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
    with ExitStack() as resources:
        subject = Subject.open(artifact, inputs, output_file, thread_count(threads), verify, resources, function)
        record = (
            subject.model.artifact.provenance() if by in ("line", "module") else optional_record(subject.model.artifact)
        )
        result = _profile(subject, record, sample(subject.bench, subject.model.manifest, True, _runs(runs)), by)
    with Drafts() as drafts:
        if save_file:
            drafts.open(save_file).write(encode_indented(result) + b"\n")
        if trace_file:
            drafts.open(trace_file).write(encode(chrome_trace(result)))
    return result


@reporting_os_errors()
def measure_latency(
    path: Path,
    *,
    function: str | None,
    inputs: Path | None,
    output: Path | None,
    threads: int | None,
    runs: int | None,
    verify: bool,
) -> Timing:
    """Does what `profile` does, short of timing each launch."""
    _check_files(path, inputs, output)
    with ExitStack() as resources:
        subject = Subject.open(path, inputs, output, thread_count(threads), verify, resources, function)
        return subject.timing(sample(subject.bench, subject.model.manifest, False, _runs(runs)))


def profile_in_turns(
    old: Path, new: Path, threads: int | None = None, function: str | None = None
) -> tuple[Profile, Profile]:
    """Profiles two artifacts on their stored examples. They take turns, so that both meet the same noise."""
    with ExitStack() as resources:
        subjects = [
            Subject.open(path, None, None, thread_count(threads), True, resources, function) for path in (old, new)
        ]
        if any(subject.model.manifest.has_collectives for subject in subjects):
            raise OptionError(
                "a model with collectives cannot be timed in turns: save a profile of each, on every rank"
            )
        samples = sample_in_turns([subject.bench for subject in subjects])
        first, second = (
            _profile(subject, optional_record(subject.model.artifact), taken, None)
            for subject, taken in zip(subjects, samples)
        )
    return first, second


def _runs(runs: int | None) -> int | None:
    return None if runs is None else whole_number("runs", runs, 1)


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


def _profile(subject: Subject, record: Provenance | None, samples: Samples, by: Grouping | None) -> Profile:
    model, timing = subject.model, subject.timing(samples)
    handles, whole_record = model.artifact.function.handles, record
    record = record and record.narrowed(handles)
    splits = measured_splits(record, subject.sample_statements()) if record else {}
    if record:
        record = record.with_splits({key: split.shares for key, split in splits.items()})
    manifest, table = model.manifest, model.artifact.buffer_table()
    memory, work, touched_bytes = None, [], 0
    if table:  # the earliest artifacts have none
        memory = planned_memory(manifest, table, whole_record, timing.sizes, model.artifact.function)
        work = launch_work(table, timing.sizes, manifest.device, manifest.tf32, handles)
        touched_bytes = footprint(work, manifest.weight_bytes, memory.peak_bytes - manifest.weight_bytes)
    ceilings = _ceilings(model, work, touched_bytes)
    times = launch_times(samples.profiles_us)
    total_us = sum(times.values())
    launches, kernels = [], kernel_ids(model.artifact)
    for position, summary in enumerate(summarize_launches(manifest, record, handles)):
        launch = _timed(summary, samples, times.get(summary.key, 0.0), total_us)
        launch = _with_work(launch, work[position], ceilings) if work else launch
        launch = replace(launch, code=code_id(kernels.get(launch.name, launch.name), launch))
        launches.append(_with_split(launch, record, splits.get(launch.key)) if record else launch)
    result = Profile(
        **asdict(timing),
        profile_version=PROFILE_VERSION,
        timing_method=samples.timing_method,
        profiled_runs=len(samples.profiles_us),
        total_us=total_us,
        launches=launches,
        ceilings=ceilings,
        most_to_gain=_most_to_gain(launches),
        memory=memory,
        attribution="measured" if splits else "estimated",
        findings=findings_of(record, times, max(timing.latency_ms.median * 1e3 - total_us, 0.0)),
        machine=describe_machine(manifest.device, ceilings),
    )
    return _grouped(result, record, by) if by else result


def _with_split(launch: ProfiledLaunch, record: Provenance, split: Split | None) -> ProfiledLaunch:
    """Gives the launch its measured split, and names the line that takes most of its time if that is not its own."""
    if split:
        launch = replace(launch, split=split.shares, samples=split.samples)
    by_line: dict[Frame | None, float] = defaultdict(float)
    for node, share in record.charges(record.launch(launch.handle)):
        by_line[user_frame(node.stack)] += share
    most = next((line for line, share in by_line.items() if share > 0.5), None)
    return replace(launch, mostly_in=most) if most != launch.line else launch


def _timed(launch: LaunchSummary, samples: Samples, time_us: float, total_us: float) -> ProfiledLaunch:
    times = [run.get(launch.key, 0.0) for run in samples.profiles_us]
    low, median, high = quartiles(times)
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
        fastest=min(times) / time_us if time_us else None,
    )


def _with_work(launch: ProfiledLaunch, work: Work, ceilings: ProfileCeilings | None) -> ProfiledLaunch:
    """Adds the launch's work at the profiled sizes, and how near that brings it to the machine's ceilings."""
    launch = replace(
        launch, flops=work.flops, bytes=work.bytes, weight_bytes=work.weight_bytes, arithmetic=work.arithmetic
    )
    if ceilings is None or launch.kind in EXTERNAL_KINDS or not launch.calls or not launch.median_us:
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
