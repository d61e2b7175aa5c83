"""Turns timed runs into a time per launch, and joins that to source lines and modules."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import Provenance, headline_frame

ROOT = "(root)"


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


@dataclass
class Branch:
    """A module with all that lies under it. Its `time_us` is its own and its children's."""

    name: str  # the module's path
    type: str = ""
    time_us: float = 0.0
    own_us: float = 0.0
    launches: int = 0
    children: list["Branch"] = field(default_factory=list)


def quartiles(values: Sequence[float]) -> tuple[float, float, float]:
    low, median, high = statistics.quantiles(values, method="inclusive") if len(values) > 1 else [values[0]] * 3
    return low, median, high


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
            label = line_label(frame) if by == "line" else node.module or ROOT
            groups.setdefault(label, Group(label, frame)).add(launch.key, time * share)
    return _slowest_first(groups)


def module_tree(record: Provenance, times: Mapping[str, float]) -> Branch:
    """Children are in the order in which they first run. A container with one child and no work is left out."""
    types = {node.module: node.module_type.rpartition(".")[2] for node in record.pre_grad.values()}
    branches, keys = {"": Branch(ROOT, types.get("", ""))}, defaultdict[str, set[str]](set)
    handles = {launch.key: launch.handle for launch in record.launches}
    for group in sorted(by_origin(record, times, "module"), key=lambda group: handles[group.keys[0]]):
        paths = module_paths("" if group.label == ROOT else group.label)
        for parent, path in pairwise(paths):
            if path not in branches:
                branches[path] = Branch(path, types.get(path, ""))
                branches[parent].children.append(branches[path])
        branches[paths[-1]].own_us = group.time_us
        for path in paths:
            keys[path].update(group.keys)
            branches[path].time_us += group.time_us
            branches[path].launches = len(keys[path])

    def shortened(branch: Branch) -> Branch:
        branch.children = list(map(shortened, branch.children))
        passes_through = len(branch.children) == 1 and not branch.own_us and branch is not branches[""]
        return branch.children[0] if passes_through else branch

    return shortened(branches[""])


def module_paths(module: str) -> list[str]:
    """The root's path, those of the modules on the way down, and the module's own."""
    parts = module.split(".") if module else []
    return [".".join(parts[:end]) for end in range(len(parts) + 1)]


def line_label(frame: Frame | None) -> str:
    return f"{frame.file}:{frame.line}" if frame else "(no source line)"


def _slowest_first(groups: Mapping[str, Group]) -> list[Group]:
    return sorted(groups.values(), key=lambda group: -group.time_us)
