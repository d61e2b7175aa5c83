"""What `tc run` measures, as `--json` prints it and `--save` stores it."""

from typing import Literal

import msgspec

from toolchain.trace.profile.findings import Finding
from toolchain.trace.profile.memory import Memory
from toolchain.trace.profile.roofline import Bound, Ceilings
from toolchain.trace.profile.times import ModuleTime, TimeGroup
from toolchain.trace.record.json_io import Count, Key, Quantity
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.origins import Frame

PROFILE_VERSION = 1
IN_TURNS = ", in turns with another build"  # ends the `timing_method` of such a profile

Grouping = Literal["kernel", "line", "module"]
Attribution = Literal["measured", "estimated"]


class Latency(msgspec.Struct, frozen=True):
    median: Quantity
    p99: Quantity
    min: Quantity
    mean: Quantity


class Output(msgspec.Struct, frozen=True):
    name: str
    dtype: str
    shape: tuple[Count, ...]


class Timing(msgspec.Struct, frozen=True, kw_only=True):
    """The latency of an artifact on one set of inputs."""

    artifact: str
    build_id: str | None
    device: str
    threads: Count | None  # null on CUDA
    sizes: dict[str, int]  # the dynamic sizes of this call
    inputs_file: str | None  # null if the inputs came from no file
    output_file: str | None
    outputs: list[Output]
    runs: Count
    latency_ms: Latency  # of the unprofiled runs
    function: str | None = None  # if the artifact has several


class ProfiledLaunch(LaunchSummary, frozen=True, kw_only=True):
    """A launch with its time. FLOPs and bytes are those of one call, at the profiled sizes."""

    flops: Count
    bytes: Count
    time_us: Quantity  # per run of the model
    share: Quantity  # of `total_us`
    calls: Count  # per run of the model
    median_us: Quantity
    spread_us: Quantity  # the interquartile range
    weight_bytes: Count | None = None  # the part of `bytes` that is weights
    arithmetic: str | None = None  # which compute ceiling applies
    floor_us: Quantity | None  # its time if it ran at the ceiling
    bound: Bound | None  # the ceiling that sets `floor_us`
    ceiling_share: Quantity | None  # floor_us / median_us
    gain_us: Quantity | None  # median_us - floor_us
    fastest: Quantity | None = None  # its least time in any run, as a part of `time_us`
    code: str | None = None  # the same for launches that run the same code at the same sizes, in any build
    split: list[Quantity] | None = None  # the part of its time in each statement, if it was sampled
    samples: Count | None = None  # that `split` rests on
    mostly_in: Frame | None = None  # the line that is charged over half its time, if that is not `line`


class ProfileCeilings(Ceilings, frozen=True):
    """The machine's peak rates, and its bandwidth over the memory that one run touches."""

    footprint_bytes: Count  # the memory that one run touches
    footprint_bytes_per_s: Quantity


class Gain(msgspec.Struct, frozen=True):
    """The time that one kernel would save if all its launches ran at the ceiling."""

    key: Key  # the launch with the most to gain
    keys: list[Key]  # all launches of that kernel with something to gain
    gain_us: Quantity


class Profile(Timing, frozen=True, kw_only=True, omit_defaults=True):
    """The latency, and the time of each launch."""

    profile_version: Count
    timing_method: str
    profiled_runs: Count
    total_us: Quantity  # the sum of the launches' `time_us`
    launches: list[ProfiledLaunch]  # the function's, in handle order
    ceilings: ProfileCeilings | None
    most_to_gain: list[Gain]
    memory: Memory | None
    by: Grouping | None = None
    groups: list[TimeGroup] | None = None  # with `by`, slowest first
    tree: ModuleTime | None = None  # when grouped by module
    attribution: Attribution | None = None  # how a launch's time is split among its nodes, lines and modules
    findings: list[Finding] | None = None  # costliest first
    machine: str | None = None  # its processor or GPU, the number of processors, and the memory
