"""A profile in the Trace Event Format, which Perfetto and chrome://tracing open."""

import os
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, groupby
from typing import Any

from toolchain.trace.profile.times import module_paths

# Times are whole ticks, which are exact both as doubles and in nanoseconds. So rounding makes no two slices overlap.
_TICKS_PER_US = 8
_TRACKS = ("launches", "modules", "source lines")
_ARGUMENTS = ("module", "calls", "time_us", "median_us", "spread_us", "flops", "bytes", "bound", "ceiling_share")

Event = dict[str, Any]


def chrome_trace(profile: Mapping[str, Any]) -> dict[str, Any]:
    """One typical run: the launches that ran, end to end in the order of their handles, each for its profiled time."""
    launches = [launch for launch in profile["launches"] if launch["calls"]]
    edges = [0]
    for end in accumulate(launch["time_us"] for launch in launches):
        edges.append(max(round(end * _TICKS_PER_US), edges[-1] + 1))

    def slices(track: str, names: Sequence[str | None]) -> Iterator[Event]:
        """One for each stretch of launches that have the same name."""
        for name, stretch in groupby(range(len(names)), names.__getitem__):
            positions = list(stretch)
            start, end = (edges[k] / _TICKS_PER_US for k in (positions[0], positions[-1] + 1))
            if name is not None:
                yield _event("X", name, track) | {"cat": track, "ts": start, "dur": end - start}

    events = [_event("M", "process_name", _TRACKS[0], name=os.path.basename(profile["artifact"]))]
    events += [_event("M", "thread_name", track, name=track) for track in _TRACKS]
    for event, launch in zip(slices("launches", [launch["key"] for launch in launches]), launches):
        arguments = {name: launch[name] for name in _ARGUMENTS} | launch["details"]
        if line := launch["line"]:
            arguments |= {"line": f"{line['file']}:{line['line']}", "source": line["text"]}
        arguments["grid"] = "x".join(map(str, launch["grid"])) or None
        events.append(event | {"args": {name: value for name, value in arguments.items() if value is not None}})
    paths = [module_paths(launch["module"] or "") for launch in launches]
    for depth in range(1, max(map(len, paths), default=0)):
        events += slices("modules", [path[depth] if depth < len(path) else None for path in paths])
    lines = [launch["line"] for launch in launches]
    events += slices("source lines", [line and f"{os.path.basename(line['file'])}:{line['line']}" for line in lines])
    if memory := profile.get("memory"):
        live = [*(memory["timeline"][launch["handle"] - 1] for launch in launches), 0]
        for edge, count in zip(edges, live):
            events.append(_event("C", "live intermediates", _TRACKS[0], bytes=count) | {"ts": edge / _TICKS_PER_US})
    about = {name: profile[name] for name in ("artifact", "device", "timing_method")}
    return {"traceEvents": sorted(events, key=lambda event: event["ts"]), "displayTimeUnit": "ns", "otherData": about}


def _event(phase: str, title: str, track: str, /, **arguments: Any) -> Event:
    return {"ph": phase, "name": title, "pid": 1, "tid": 2 + _TRACKS.index(track), "ts": 0, "args": arguments}
