"""Reads the Chrome trace that `torch.profiler` exports: the host's events as trees, each with its work on a GPU."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from toolchain.trace.record.json_io import decode

# Older releases capitalise some categories, and have shorter names for others.
_HOST = ("cpu_op", "operator", "user_annotation")
_DRIVER = ("cuda_runtime", "cuda_driver", "runtime")
_DEVICE = ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")


class _Arguments(msgspec.Struct, gc=False):
    correlation: int | None = None  # shared by work on a GPU and the driver call that queued it
    operator: int | None = msgspec.field(name="External id", default=None)


class _Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = 0
    tid: int | str = 0
    ts: float = 0.0
    dur: float = 0.0
    args: _Arguments | None = None


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[_Event]


@dataclass(frozen=True)
class DeviceWork:
    name: str
    is_kernel: bool  # and not a copy or a fill
    start_us: float
    end_us: float


@dataclass(eq=False)
class HostEvent:
    name: str
    is_operator: bool  # and not a user's annotation or a driver call
    start_us: float
    end_us: float
    children: list["HostEvent"] = field(default_factory=list, repr=False)
    queued: list[DeviceWork] = field(default_factory=list)  # by this event itself

    def all_work(self) -> list[DeviceWork]:
        return [work for event in walk([self]) for work in event.queued]


@dataclass(frozen=True)
class TorchTrace:
    name: str  # of its file
    threads: list[list[HostEvent]]  # the outermost events of each, in order
    has_device_work: bool

    def events(self) -> Iterator[HostEvent]:
        return (event for thread in self.threads for event in walk(thread))


def walk(events: Sequence[HostEvent], enters: Callable[[HostEvent], bool] = lambda event: True) -> Iterator[HostEvent]:
    """Yields the events in order, each before those inside it."""
    waiting = list(reversed(events))
    while waiting:
        event = waiting.pop()
        yield event
        if enters(event):
            waiting += reversed(event.children)


def read_torch_trace(name: str, text: str) -> TorchTrace:
    """Raises a ValueError if the text is malformed."""
    slices = [event for event in decode(text, _File).trace_events if event.ph == "X" and event.dur >= 0]
    slices.sort(key=lambda event: (event.ts, -event.dur))
    threads: dict[object, list[HostEvent]] = defaultdict(list)
    open_events: dict[object, list[HostEvent]] = defaultdict(list)
    by_correlation: dict[int | None, HostEvent] = {}
    by_operator: dict[int | None, HostEvent] = {}
    for event in slices:
        category, ids = event.cat.lower(), event.args or _Arguments()
        if category not in _HOST + _DRIVER:
            continue
        host = HostEvent(event.name, category in _HOST[:2], event.ts, event.ts + event.dur)
        middle = event.ts + event.dur / 2  # rounding can make neighbours overlap at their ends
        around = open_events[event.pid, event.tid]
        while around and around[-1].end_us <= middle:
            around.pop()
        parent = around[-1] if around else None
        if category in _DRIVER:
            by_correlation[ids.correlation] = host
            # The driver and PyTorch may number one thread differently.
            if parent is None and (operator := by_operator.get(ids.operator)) and middle < operator.end_us:
                parent = operator
        else:
            around.append(host)
            if ids.operator:
                by_operator[ids.operator] = host
        (parent.children if parent else threads[event.pid, event.tid]).append(host)

    by_correlation.pop(None, None)
    stream_ends: dict[object, float] = {}
    for event in slices:
        if event.cat.lower() in _DEVICE:
            # A dependent launch starts early and waits. That time belongs to the kernel ahead of it.
            stream, end = (event.pid, event.tid), event.ts + event.dur
            start = min(max(event.ts, stream_ends.get(stream, event.ts)), end)
            stream_ends[stream] = max(end, stream_ends.get(stream, end))
            ids = event.args or _Arguments()
            if (owner := by_correlation.get(ids.correlation) or by_operator.get(ids.operator)) is None:
                owner = HostEvent("", False, start, end)
                threads["device", event.pid].append(owner)
            owner.queued.append(DeviceWork(event.name, event.cat.lower() == "kernel", start, end))
    return TorchTrace(name, list(threads.values()), bool(stream_ends))
