"""Finds the runs of an Inductor build in a `torch.profiler` trace.

Inductor's events have a kernel's or an operator's name and no handle, so their order tells which launch each one is.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from itertools import pairwise
from typing import NamedTuple

from toolchain.errors import ToolchainError
from toolchain.trace.inductor.launches import operator_name
from toolchain.trace.inductor.profiled_calls import NamedCall, Stretch, is_generated, launch_name, list_calls
from toolchain.trace.inductor.run_order import RunOrder, Site
from toolchain.trace.profile.torch_events import TorchTrace
from toolchain.trace.profile.torch_runs import RUN_EVENT, FoundRuns, Run, listed, refuse_without_gpu_events
from toolchain.trace.query.build_view import Build


class _Placed(NamedTuple):
    """A call that was recognised by its name."""

    number: int  # in its stretch
    run: int
    position: int  # of its site


def inductor_runs(build: Build, trace: TorchTrace) -> FoundRuns:
    sites = [Site(key, launch_name(one.name), build.regions.get(key, "")) for key, one in build.launches.items()]
    if not any(event.name.startswith("aoti_torch_") for event in trace.events()):
        # AOTInductor names its library calls only if it was asked to. Some then show as the operators that they call.
        sites = [replace(one, name=operator_name(one.name)) if one.name.startswith("aoti_") else one for one in sites]
    on_device = build.device == "cuda" or any(site.name.startswith("triton_") for site in sites)
    stretches = list_calls(trace, {site.name for site in sites}, on_device)
    finder = _RunFinder(sites, on_device)
    runs = [run for stretch in _candidates(build, stretches) for run in finder.runs(stretch)]
    if not runs or (on_device and not trace.has_device_work):
        raise _refusal(build, trace, sites, stretches, on_device)
    matched = {call for run in runs for _, call in run}
    others = [named.call for stretch in stretches for named in stretch.calls if named.call not in matched]
    return FoundRuns(runs, others, on_device)


def _candidates(build: Build, stretches: Sequence[Stretch]) -> list[Stretch]:
    """Returns where the build may have run. Different graphs often have kernels of the same names."""
    if build.compile_id is None:
        return [stretch for stretch in stretches if not stretch.is_graph]
    if any(stretch.is_graph for stretch in stretches):
        return [one for one in stretches if one.is_graph and one.compile_id in (None, build.compile_id)]
    return [one for one in stretches if not any(named.call.name.startswith("aoti_torch_") for named in one.calls)]


class _RunFinder:
    def __init__(self, sites: Sequence[Site], on_device: bool) -> None:
        self._sites, self._on_device = sites, on_device
        self._names = {site.name for site in sites}
        self._positions = {site.key: position for position, site in enumerate(sites)}
        self._last_number = max((_number(name) for name in self._names if is_generated(name)), default=-1)
        self._order = cache(lambda names: RunOrder([site for site in sites if site.name in names]))

    def runs(self, stretch: Stretch) -> list[Run]:
        calls = stretch.calls
        indices = [k for k, one in enumerate(calls) if one.name in self._names or is_generated(one.name)]
        names = [calls[k].name or "" for k in indices]
        expected = self._expected(stretch, frozenset(names))
        order = self._order(expected)
        placed: list[_Placed] = []
        start = count = 0
        while start < len(names):
            path = order.match(names, start)
            if stretch.is_graph and len(path) != len(names):
                return []
            if path and not self._goes_on(names, start + len(path)):
                placed += [_Placed(indices[start + k], count, self._positions[one.key]) for k, one in enumerate(path)]
                count += 1
            start += len(path) or 1
        runs: list[Run] = [[] for _ in range(count)]
        for one in placed:
            runs[one.run].append((self._sites[one.position].key, calls[one.number].call))
        if placed and expected != self._names:
            ends = _Placed(-1, 0, -1), _Placed(len(calls), count - 1, len(self._sites))
            for before, after in pairwise([ends[0], *placed, ends[1]]):
                is_inside = stretch.is_graph or (before.run == after.run and before not in ends and after not in ends)
                waiting = [(run, site) for run, site in self._between(before, after) if site.name not in expected]
                for (run, site), named in _divided(waiting, calls[before.number + 1 : after.number], is_inside):
                    runs[run].append((site.key, named.call))
        return runs

    def _expected(self, stretch: Stretch, seen: frozenset[str]) -> frozenset[str]:
        """Returns the names that a run must have. A library call has no event if it bypasses PyTorch's dispatcher."""
        generated = {name for name in self._names if name.startswith("triton_" if self._on_device else "cpp_")}
        if not generated and all(named.name for named in stretch.calls):
            return frozenset(self._names)
        return frozenset(generated | (seen & self._names))

    def _goes_on(self, names: Sequence[str], index: int) -> bool:
        """Whether a run is only the start of a longer graph's, which numbers its next kernel after this one's last."""
        following = next((names[k] for k in range(index, len(names)) if is_generated(names[k])), None)
        return following is not None and following not in self._names and _number(following) == self._last_number + 1

    def _between(self, before: _Placed, after: _Placed) -> Iterator[tuple[int, Site]]:
        """Yields the sites that ran between two calls, each with its run."""
        sites = self._sites
        if before.run == after.run:
            spans = [(before.run, sites[before.position + 1 : after.position])]
        else:
            spans = [(before.run, sites[before.position + 1 :]), (after.run, sites[: after.position])]
        entered = {"", *(sites[one.position].region for one in (before, after) if 0 <= one.position < len(sites))}
        return ((run, site) for run, span in spans for site in span if site.region in entered)


def _divided(
    sites: Sequence[tuple[int, Site]], calls: Sequence[NamedCall], is_inside: bool
) -> Iterator[tuple[tuple[int, Site], NamedCall]]:
    """Divides calls of unknown names among the library calls that ran in their place, if there is one sure way.

    Unless they lie inside a run, they may be other work of the program's. Then only libraries' kernels count.
    """
    kernels = [one for one in calls if one.name is None and (is_inside or "at::native::" not in one.call.name)]
    work = kernels or [one for one in calls if is_inside and one.call.time_us]
    if not sites or not work or len(work) % len(sites):
        return
    each = len(work) // len(sites)
    groups = [work[k * each : (k + 1) * each] for k in range(len(sites))]
    if each == 1 or len({tuple(one.call.name for one in group) for group in groups}) == 1:
        yield from ((site, one) for site, group in zip(sites, groups) for one in group)


def _number(kernel: str) -> int:
    found = re.search(r"_([0-9]{1,9})$", kernel)
    return int(found[1]) if found else -1


def _refusal(
    build: Build, trace: TorchTrace, sites: Sequence[Site], stretches: Sequence[Stretch], on_device: bool
) -> ToolchainError:
    """Says why a trace holds no run of the build."""
    seen = list(dict.fromkeys(one.name or "" for part in stretches for one in part.calls if is_generated(one.name)))
    wanted = list(dict.fromkeys(site.name for site in sites if is_generated(site.name)))
    compile_ids = list(dict.fromkeys(stretch.compile_id for stretch in stretches if stretch.compile_id))
    other = f"{trace.name} is a trace of another build"
    if not seen and any(event.name == RUN_EVENT for event in trace.events()):
        return ToolchainError(f"{other}: its launches are those of a tc artifact")
    if build.compile_id and compile_ids and build.compile_id not in compile_ids:
        return ToolchainError(
            f"{other} or graph: it runs compile id {listed(compile_ids)}, and this graph has {build.compile_id}. "
            "`tc inspect` lists the graphs of a log, and --graph N picks one"
        )
    if on_device and not trace.has_device_work and not any(name.startswith("cpp_") for name in seen):
        refuse_without_gpu_events(trace)
    if seen == ["triton_"]:
        return ToolchainError(
            f"all Triton kernels in {trace.name} have one name. Compile and record again with "
            "TORCHINDUCTOR_UNIQUE_KERNEL_NAMES=1"
        )
    if not seen and not trace.has_device_work and (wanted or build.format == "aotinductor"):
        return ToolchainError(
            f"{trace.name} has no events of Inductor's kernels. Turn on Inductor's cpp.enable_kernel_profile, for "
            "example with TORCHINDUCTOR_CPP_ENABLE_KERNEL_PROFILE=1. Then compile and record again, with "
            "ProfilerActivity.CPU among the activities"
        )
    if strangers := [name for name in seen if name not in wanted]:
        return ToolchainError(f"{other}: it runs {listed(strangers)}, which this one lacks")
    if missing := [name for name in wanted if name not in seen]:
        return ToolchainError(f"{other}, or holds no whole run: it lacks {listed(missing)}")
    return ToolchainError(f"{other}, or holds no whole run: its calls do not come in the order of this one's launches")
