"""A profile in the Trace Event Format, which Perfetto and chrome://tracing open."""

import os
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import msgspec

from toolchain.trace import units
from toolchain.trace.profile.document import Profile, ProfiledLaunch
from toolchain.trace.profile.times import module_paths

# Times are whole ticks, which are exact both as doubles and in nanoseconds. So rounding makes no two slices overlap.
_TICKS_PER_US = 8
_LAUNCHES, _MODULES, _LINES = "launches", "modules", "source lines"
_THREAD_IDS = {_LAUNCHES: 2, _MODULES: 3, _LINES: 4}  # each track is shown as a thread
_SHOWN_FIELDS = ("module", "calls", "time_us", "median_us", "spread_us", "flops", "bytes", "bound", "ceiling_share")


class Event(msgspec.Struct, omit_defaults=True):
    phase: str = msgspec.field(name="ph")  # "X" is a slice, "M" metadata and "C" a counter
    name: str
    pid: int
    tid: int
    start_us: float = msgspec.field(name="ts")
    args: dict[str, object]
    category: str | None = msgspec.field(name="cat", default=None)
    duration_us: float | None = msgspec.field(name="dur", default=None)


class ChromeTrace(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    display_time_unit: str
    other_data: dict[str, str]


def chrome_trace(profile: Profile) -> ChromeTrace:
    """Returns one typical run: the launches that ran, end to end in handle order, each for its profiled time."""
    launches = [launch for launch in profile.launches if launch.calls]
    ticks = [0]
    for end in accumulate(launch.time_us for launch in launches):
        ticks.append(max(round(end * _TICKS_PER_US), ticks[-1] + 1))
    starts_us = [tick / _TICKS_PER_US for tick in ticks]  # of each launch, and then the end of the last

    events = [_event("M", "process_name", _LAUNCHES, 0, {"name": os.path.basename(profile.artifact)})]
    events += [_event("M", "thread_name", track, 0, {"name": track}) for track in _THREAD_IDS]
    for event, launch in zip(_slices(_LAUNCHES, [launch.key for launch in launches], starts_us), launches):
        event.args = _arguments(launch)
        events.append(event)
    paths = [module_paths(launch.module or "") for launch in launches]
    for depth in range(1, max(map(len, paths), default=0)):
        events += _slices(_MODULES, [path[depth] if depth < len(path) else "" for path in paths], starts_us)
    events += _slices(_LINES, [units.location(launch.line) for launch in launches], starts_us)
    if profile.memory:
        live_bytes = [profile.memory.timeline[launch.handle - profile.launches[0].handle] for launch in launches]
        for start, count in zip(starts_us, [*live_bytes, 0]):
            events.append(_event("C", "live intermediates", _LAUNCHES, start, {"bytes": count}))
    events.sort(key=lambda event: event.start_us)
    about = {"artifact": profile.artifact, "device": profile.device, "timing_method": profile.timing_method}
    return ChromeTrace(events, "ns", about)


def _slices(track: str, names: Sequence[str], starts_us: Sequence[float]) -> Iterator[Event]:
    """Yields one slice for each stretch of launches that have the same name. An empty name leaves a gap."""
    for name, stretch in groupby(range(len(names)), names.__getitem__):
        positions = list(stretch)
        start, end = starts_us[positions[0]], starts_us[positions[-1] + 1]
        if name:
            event = _event("X", name, track, start, {})
            event.category, event.duration_us = track, end - start
            yield event


def _arguments(launch: ProfiledLaunch) -> dict[str, object]:
    arguments: dict[str, object] = {name: getattr(launch, name) for name in _SHOWN_FIELDS}
    arguments.update(launch.details)
    if launch.line:
        arguments.update(line=f"{launch.line.file}:{launch.line.line}", source=launch.line.text)
    if launch.grid:
        arguments["grid"] = "x".join(map(str, launch.grid))
    return {name: value for name, value in arguments.items() if value is not None}


def _event(phase: str, name: str, track: str, start_us: float, args: dict[str, object]) -> Event:
    return Event(phase, name, 1, _THREAD_IDS[track], start_us, args)
