"""Turns timed runs into a time per launch, and joins that to source lines and modules."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Literal, NamedTuple

import msgspec

from toolchain.trace.record.json_io import Count, Key, Quantity
from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import Provenance, user_frame

ROOT = "(root)"


class TimeGroup(msgspec.Struct):
    """The time that falls to one kernel, source line or module."""

    name: str
    time_us: Quantity
    share: Quantity  # of the time in all launches
    line: Frame | None
    keys: list[Key]


class ModuleTime(msgspec.Struct):
    """A module with all that lies under it."""

    name: str  # the module's path
    type: str
    time_us: Quantity  # its own and its children's
    own_us: Quantity
    launches: Count
    children: list["ModuleTime"]


class _Portion(NamedTuple):
    """The part of a launch's time that falls to one group."""

    group: str
    line: Frame | None
    key: str
    time_us: float


def quartiles(values: Sequence[float]) -> tuple[float, float, float]:
    if len(values) == 1:
        return values[0], values[0], values[0]
    low, median, high = statistics.quantiles(values, method="inclusive")
    return low, median, high


def launch_times(runs: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Returns each launch's part of the median profiled run.

    An interruption lands on one launch of one run, so means blame launches at random. Medians do not, but they sum to
    less than any run took. So the launches' medians give the proportions, and the runs' median gives the total.
    """
    keys = dict.fromkeys(key for run in runs for key in run)
    medians = {key: statistics.median(run.get(key, 0.0) for run in runs) for key in keys}
    total = sum(medians.values())
    scale = statistics.median(sum(run.values()) for run in runs) / total if total else 1.0
    return {key: median * scale for key, median in medians.items()}


def by_kernel(times: Mapping[str, float]) -> list[TimeGroup]:
    portions = (_Portion(key.rpartition(":")[0], None, key, time) for key, time in times.items())
    return _grouped(portions, sum(times.values()))


def by_origin(record: Provenance, times: Mapping[str, float], by: Literal["line", "module"]) -> list[TimeGroup]:
    """Groups the times by line or by module. A fused launch is split as `Provenance.charges` says."""

    def portions() -> Iterator[_Portion]:
        for launch in record.launches:
            if launch.key not in times:
                continue
            time, shares = times[launch.key], record.charges(launch)
            if by == "line" and launch.stacks:  # another compiler's nodes may have no stacks of their own
                for frame, share in zip(map(user_frame, launch.stacks), launch.stack_shares):
                    yield _Portion(line_label(frame), frame, launch.key, time * share)
                continue
            if not shares:
                yield _Portion("(copies)", None, launch.key, time)
            for node, share in shares:
                if by == "line":
                    frame = user_frame(node.stack)
                    yield _Portion(line_label(frame), frame, launch.key, time * share)
                else:
                    yield _Portion(node.module or ROOT, None, launch.key, time * share)

    return _grouped(portions(), sum(times.values()))


def _grouped(portions: Iterable[_Portion], total_us: float) -> list[TimeGroup]:
    """Adds the portions up, and returns the slowest group first. Those of one launch must come together."""
    groups: dict[str, TimeGroup] = {}
    for portion in portions:
        group = groups.setdefault(portion.group, TimeGroup(portion.group, 0.0, 0.0, portion.line, []))
        group.time_us += portion.time_us
        group.share = group.time_us / total_us if total_us else 0.0
        if group.keys[-1:] != [portion.key]:
            group.keys.append(portion.key)
    return sorted(groups.values(), key=lambda group: -group.time_us)


def module_tree(record: Provenance, times: Mapping[str, float]) -> ModuleTime:
    """Returns the root module. Children are in the order in which they first run."""
    types = {node.module: node.module_type.rpartition(".")[2] for node in record.pre_grad.values()}
    handles = {launch.key: launch.handle for launch in record.launches}

    def empty(path: str) -> ModuleTime:
        return ModuleTime(path or ROOT, types.get(path, ""), 0.0, 0.0, 0, [])

    modules = {"": empty("")}
    keys: dict[str, set[str]] = defaultdict(set)
    for group in sorted(by_origin(record, times, "module"), key=lambda group: handles[group.keys[0]]):
        paths = module_paths("" if group.name == ROOT else group.name)
        for parent, path in pairwise(paths):
            if path not in modules:
                modules[path] = empty(path)
                modules[parent].children.append(modules[path])
        modules[paths[-1]].own_us = group.time_us
        for path in paths:
            keys[path].update(group.keys)
            modules[path].time_us += group.time_us
            modules[path].launches = len(keys[path])
    root = modules[""]
    root.children = [_without_wrappers(child) for child in root.children]
    return root


def _without_wrappers(module: ModuleTime) -> ModuleTime:
    """Replaces each module that has one child, and no work of its own, by that child."""
    module.children = [_without_wrappers(child) for child in module.children]
    return module.children[0] if len(module.children) == 1 and not module.own_us else module


def module_paths(module: str) -> list[str]:
    """Returns the root's path, those of the modules on the way down, and the module's own."""
    parts = module.split(".") if module else []
    return [".".join(parts[:end]) for end in range(len(parts) + 1)]


def line_label(frame: Frame | None) -> str:
    return f"{frame.file}:{frame.line}" if frame else "(no source line)"
