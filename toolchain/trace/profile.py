"""Turns timed runs into a time per launch, and joins that to source lines and modules."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from toolchain.trace.origins import Frame
from toolchain.trace.record import Provenance, headline_frame


@dataclass
class Group:
    """The time that falls to one kernel, source line or module."""

    label: str
    frame: Frame | None = None
    time_us: float = 0.0
    keys: list[str] = field(default_factory=list)

    def add(self, key: str, time_us: float) -> None:
        self.time_us += time_us
        if key not in self.keys[-1:]:
            self.keys.append(key)


def launch_times(runs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Each launch's part of the median profiled run.

    An interruption lands on one launch of one run, so means blame launches at random. Medians do not, but they sum to
    less than any run took. So the launches' medians give the proportions, and the runs' median gives the total.
    """
    keys = dict.fromkeys(key for run in runs for key in run)
    medians = {key: statistics.median(run.get(key, 0.0) for run in runs) for key in keys}
    total = sum(medians.values())
    scale = statistics.median(sum(run.values()) for run in runs) / total if total else 1.0
    return {key: median * scale for key, median in medians.items()}


def by_kernel(times: Mapping[str, float]) -> list[Group]:
    groups: dict[str, Group] = {}
    for key, time in times.items():
        name = key.rpartition(":")[0]
        groups.setdefault(name, Group(name)).add(key, time)
    return _slowest_first(groups)


def by_origin(record: Provenance, times: Mapping[str, float], by: str) -> list[Group]:
    """By "line" or "module". A fused launch is split by estimated cost, so the groups sum to the launches' total."""
    groups: dict[str, Group] = {}
    for launch in record.launches:
        if launch.key not in times:
            continue
        time, shares = times[launch.key], record.shares(launch)
        if not shares:
            groups.setdefault("(copies)", Group("(copies)")).add(launch.key, time)
        for node, share in shares:
            frame = headline_frame(node.stack) if by == "line" else None
            unnamed = "(no source line)" if by == "line" else node.module or "(root)"
            label = f"{frame.file}:{frame.line}" if frame else unnamed
            groups.setdefault(label, Group(label, frame)).add(launch.key, time * share)
    return _slowest_first(groups)


def _slowest_first(groups: Mapping[str, Group]) -> list[Group]:
    return sorted(groups.values(), key=lambda group: -group.time_us)
