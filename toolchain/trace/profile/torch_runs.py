"""The runs of a model in a `torch.profiler` trace, and what they add up to. This finds those of a tc artifact."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NoReturn

import msgspec

from toolchain.errors import ToolchainError
from toolchain.trace import units
from toolchain.trace.profile.times import launch_times
from toolchain.trace.profile.torch_events import DeviceWork, HostEvent, TorchTrace, walk
from toolchain.trace.record.json_io import Count, Key, Quantity

RUN_EVENT = "tc::run"

_MOST_NAMED = 3
_LONGEST_NAME = 60  # a library's kernel may have a page of template arguments


@dataclass(frozen=True, eq=False)
class Call:
    """An operator or a kernel, with its time on the host or on a GPU."""

    name: str
    start_us: float
    end_us: float
    time_us: float

    @staticmethod
    def on_host(event: HostEvent) -> "Call":
        return Call(event.name, event.start_us, event.end_us, event.end_us - event.start_us)

    @staticmethod
    def on_device(name: str, work: Sequence[DeviceWork], otherwise_at_us: float = 0.0) -> "Call":
        start = min((one.start_us for one in work), default=otherwise_at_us)
        end = max((one.end_us for one in work), default=otherwise_at_us)
        return Call(name, start, end, sum(one.end_us - one.start_us for one in work))


Run = list[tuple[str, Call]]  # each call with the key of its launch


@dataclass(frozen=True)
class FoundRuns:
    runs: list[Run]
    others: list[Call]  # all other work in the trace
    on_device: bool


class UnmatchedTime(msgspec.Struct, frozen=True):
    name: str  # of an operator or a kernel
    time_us: Quantity


class TraceMatch(msgspec.Struct, frozen=True):
    """How a `torch.profiler` trace was matched to the launches. Times are per run of the model."""

    runs: Count
    clock: Literal["host", "device"]
    matched_us: Quantity  # the sum over all launches
    unmatched_us: Quantity  # in operators and kernels that are no launch of this build
    unmatched: list[UnmatchedTime]  # slowest first
    untimed: list[Key]  # launches that did not run, or whose events cannot be told from others

    def gaps(self) -> str:
        """Says what has no place in the times, or returns ""."""
        sentences = []
        if self.unmatched:
            named = listed([f"{_short(one.name)} ({units.duration(one.time_us)})" for one in self.unmatched])
            sentences.append(f"Another {units.duration(self.unmatched_us)} a run matches no launch: {named}.")
        if self.untimed:
            sentences.append(f"No time was found for {listed(self.untimed)}.")
        return " ".join(sentences)

    def described(self) -> str:
        where = "on the GPU" if self.clock == "device" else "on the host"
        found = f"The trace has {units.counted(self.runs, 'run')}, and the launches take"
        return f"{found} {units.duration(self.matched_us)} {where} in each. {self.gaps()}".rstrip()


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return ", ".join(names[:_MOST_NAMED]) + more


def _short(name: str) -> str:
    return name if len(name) <= _LONGEST_NAME else name[: _LONGEST_NAME - 3] + "..."


def summarize(found: FoundRuns, keys: Sequence[str]) -> tuple[dict[str, float], float, TraceMatch]:
    """Returns each launch's time per run, the median time from a run's first launch to its last, and what is left."""
    runs = [_totals(run) for run in found.runs]
    if all(run.keys() == runs[0].keys() for run in runs):
        times = launch_times(runs)
    else:  # the median would give no time to a branch that is seldom taken
        times = {key: total / len(runs) for key, total in _totals(one for run in found.runs for one in run).items()}
    left = _totals((call.name, call) for call in found.others if call.time_us)
    unmatched = [UnmatchedTime(name, left[name] / len(runs)) for name in sorted(left, key=lambda name: -left[name])]
    match = TraceMatch(
        runs=len(runs),
        clock="device" if found.on_device else "host",
        matched_us=sum(times.values()),
        unmatched_us=sum(one.time_us for one in unmatched),
        unmatched=unmatched,
        untimed=[key for key in keys if key not in times],
    )
    return {key: times.get(key, 0.0) for key in keys}, statistics.median(map(_span, found.runs)), match


def _totals(calls: Iterable[tuple[str, Call]]) -> dict[str, float]:
    totals: dict[str, float] = defaultdict(float)
    for name, call in calls:
        totals[name] += call.time_us
    return totals


def _span(run: Run) -> float:
    calls = [call for _, call in run if call.time_us]
    return max(call.end_us for call in calls) - min(call.start_us for call in calls) if calls else 0.0


def refuse_without_gpu_events(trace: TorchTrace) -> NoReturn:
    raise ToolchainError(
        f"{trace.name} has no kernel events from a GPU, and this build runs on one. Record it again with "
        "activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]"
    )


def artifact_runs(trace: TorchTrace, keys: Sequence[str]) -> FoundRuns:
    """Finds the runs of a tc artifact. Each is one event, around an event for each launch that is named by its key."""
    known = set(keys)
    events = [event for event in trace.events() if event.name == RUN_EVENT and event.children]
    if not events:
        raise ToolchainError(
            f"{trace.name} has no launch of a tc artifact. Call the model that `toolchain.load` gives inside "
            "`torch.profiler.profile`, with ProfilerActivity.CPU among its activities. A trace of Inductor's kernels "
            "goes with Inductor's build"
        )
    launches = {event: [inner for inner in event.children if _is_key(inner.name)] for event in events}
    ours = {event: inner for event, inner in launches.items() if inner and known.issuperset(one.name for one in inner)}
    if not ours:
        strangers = list(
            dict.fromkeys(one.name for inner in launches.values() for one in inner if one.name not in known)
        )
        raise ToolchainError(f"{trace.name} is a trace of another build: this one has no launch {listed(strangers)}")
    on_device = any(key.startswith("triton_") for key in keys)
    if on_device and not trace.has_device_work:
        refuse_without_gpu_events(trace)

    def timed(event: HostEvent) -> Call:
        return Call.on_device(event.name, event.all_work(), event.start_us) if on_device else Call.on_host(event)

    matched = {event for inner in ours.values() for event in inner}

    def others() -> Iterator[Call]:
        for thread in trace.threads:
            for event in walk(thread, lambda event: not _is_work(event)):
                if _is_work(event) and event not in matched:
                    yield timed(event)
                elif on_device and not _is_work(event):
                    yield from (Call.on_device(work.name, [work]) for work in event.queued)

    return FoundRuns([[(one.name, timed(one)) for one in inner] for inner in ours.values()], list(others()), on_device)


def _is_key(name: str) -> bool:
    return name.rpartition(":")[2].isdecimal() and " " not in name and ":" in name


def _is_work(event: HostEvent) -> bool:
    """Whether an event is a launch or an operator. One that only wraps a run of an artifact is neither."""
    is_named = _is_key(event.name) or "::" in event.name or event.name.startswith(("graph_", "cpp_", "aoti_torch_"))
    return event.is_operator and is_named and all(inner.name != RUN_EVENT for inner in walk([event]))
