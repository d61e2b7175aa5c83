"""The text that `tc run` prints."""

from collections.abc import Iterator, Sequence
from typing import Protocol

from toolchain.cli.render.findings import print_findings
from toolchain.cli.render.output import Column, Printer
from toolchain.trace import units
from toolchain.trace.profile.document import Profile, ProfiledLaunch, Timing
from toolchain.trace.profile.memory import LineMemory, Memory
from toolchain.trace.profile.times import ModuleTime, TimeGroup

_TIME = (Column("time", right=True), Column("share", right=True))
_KEY = Column("launch", style="cyan")
_OF_CEILING = Column("of ceiling", right=True, wraps=True)
_WORK = (Column("work", right=True, wraps=True), Column("moved", right=True, wraps=True), _OF_CEILING)
_MODULE, _LINE = Column("module", wraps=True), Column("line", style="green", wraps=True)
_RESOURCES = Column("resources", style="dim", wraps=True)
_SOURCE = (Column("line", style="green"), Column("source", clips=True))


class Timed(Protocol):
    @property
    def time_us(self) -> float: ...

    @property
    def share(self) -> float: ...


def print_timing(timing: Timing, written: Sequence[str]) -> None:
    Printer().fields(_timing_summary(timing, written))


def print_profile(profile: Profile, written: Sequence[str], top: int | None, with_memory: bool) -> None:
    """Prints up to `top` rows of each table. The table of memory replaces that of launches, but not of groups."""
    out = Printer()
    with_times = profile.by is not None or not with_memory
    if with_times:
        _print_times(out, profile, top)
    if with_memory and profile.memory:
        if with_times:
            out.line()
        _print_memory(out, profile.memory, top)
    if with_times and profile.most_to_gain:
        _print_most_to_gain(out, profile)
    if with_times:
        print_findings(out, profile.findings or ())
    out.line()
    out.fields([*_timing_summary(profile, written), *_profile_summary(profile)])


def _timing_summary(timing: Timing, written: Sequence[str]) -> list[tuple[str, str]]:
    median, p99 = units.duration(timing.latency_ms.median * 1e3), units.duration(timing.latency_ms.p99 * 1e3)
    where = units.counted(timing.threads, "thread") if timing.threads else timing.device
    return [
        ("function", timing.function or ""),
        ("inputs", timing.inputs_file or "the example inputs stored at build time"),
        ("outputs", ", ".join(f"{one.name} {units.tensor(one.dtype, one.shape)}" for one in timing.outputs)),
        ("written to", ", ".join(written)),
        ("latency", f"{median} median, {p99} p99 ({units.counted(timing.runs, 'run')}, {where})"),
    ]


def _profile_summary(profile: Profile) -> Iterator[tuple[str, str]]:
    ratio = profile.total_us / (profile.latency_ms.median * 1e3)
    calls = units.counted(sum(launch.calls for launch in profile.launches), "launch")
    yield "profile", f"{units.duration(profile.total_us)} in {calls}, {ratio:.0%} of the unprofiled latency"
    yield "timed by", profile.timing_method
    if ceilings := profile.ceilings:
        rates = [f"{units.rate(peak.flops_per_s, 'FLOP')} {kind}" for kind, peak in ceilings.compute.items()]
        rates.append(f"{units.rate(ceilings.bandwidth[0].bytes_per_s, 'B')} in cache")
        footprint = units.size(ceilings.footprint_bytes)
        rates.append(f"{units.rate(ceilings.footprint_bytes_per_s, 'B')} over the run's {footprint}")
        yield "ceilings", ", ".join(rates)
        floor = units.duration(sum(launch.floor_us or 0 for launch in profile.launches))
        yield "floor", f"{floor}, if every launch ran at its ceiling"
    if memory := profile.memory:
        text = f"{units.size(memory.peak_bytes)} at the peak"
        if memory.peak_key:
            arena, live = units.size(memory.arena_bytes), units.size(memory.live_bytes)
            text += f"; of the {arena} arena, {live} is live at {memory.peak_key}"
        yield "memory", text
    if profile.attribution == "measured":
        yield "split", "measured: each launch's time is split among its nodes by sampling the running kernels"
    else:
        yield "split", "estimated: each launch's time is split among its nodes by their operators, dtypes and strides"
    if profile.by not in ("line", "module") and any((launch.ceiling_share or 0) > 1.05 for launch in profile.launches):
        yield "note", "a launch beats its ceiling if it saves work, as Winograd does, or if the machine was busy"


def _print_times(out: Printer, profile: Profile, top: int | None) -> None:
    if profile.tree:
        _print_modules(out, profile.tree, profile.total_us, top)
    elif profile.groups is None:
        _print_launches(out, profile.launches, top)
    elif profile.by == "kernel":
        _print_kernels(out, profile.launches, profile.groups, top)
    else:
        print_lines(out, profile.groups, top)


def print_lines(out: Printer, lines: Sequence[TimeGroup], top: int | None) -> None:
    print_slowest_first(out, _SOURCE, [(group, _source_cells(group)) for group in lines], top)


def print_slowest_first(
    out: Printer,
    columns: Sequence[Column],
    rows: Sequence[tuple[Timed, list[str]]],
    top: int | None,
) -> None:
    """Prints each entry's time and share, and then its cells. Rows beyond `top` are summed into one."""

    def time_cells(entries: Sequence[Timed]) -> list[str]:
        return [units.duration(sum(one.time_us for one in entries)), f"{sum(one.share for one in entries):.1%}"]

    ordered = sorted(rows, key=lambda row: -row[0].time_us)
    shown = [[*time_cells([entry]), *cells] for entry, cells in ordered[:top]]
    if rest := [entry for entry, _ in ordered[len(shown) :]]:
        blanks = [""] * (len(columns) - 1)
        shown.append([*time_cells(rest), f"({len(rest)} more)", *blanks])
    out.table([*_TIME, *columns], shown)


def _work_cells(launches: Sequence[ProfiledLaunch]) -> list[str]:
    flops = sum(launch.flops * launch.calls for launch in launches)
    moved = sum(launch.bytes * launch.calls for launch in launches)
    return [units.flops(flops) if flops else "", units.size(moved) if moved else "", _of_ceiling(launches)]


def _of_ceiling(launches: Sequence[ProfiledLaunch]) -> str:
    known = [launch for launch in launches if launch.bound]
    if not known:
        return ""
    share = sum(launch.floor_us or 0 for launch in known) / sum(launch.median_us for launch in known)
    return f"{share:.0%} {max(known, key=lambda launch: launch.floor_us or 0).bound}"


def _location_cells(launch: ProfiledLaunch) -> list[str]:
    return [units.module(launch.module), units.location(launch.line, launch.backward)]


def _source_cells(entry: TimeGroup | LineMemory) -> list[str]:
    return [units.location(entry.line), entry.line.text] if entry.line else [entry.name, ""]


def _print_launches(out: Printer, launches: Sequence[ProfiledLaunch], top: int | None) -> None:
    def cells(launch: ProfiledLaunch) -> list[str]:
        spread = f"{launch.spread_us / launch.median_us:.0%}" if launch.median_us else ""
        counts = [str(launch.calls or "not run"), spread, *_work_cells([launch])]
        return [
            launch.key,
            *counts,
            units.location(launch.mostly_in),
            *_location_cells(launch),
            units.resources(launch),
        ]

    counts = [Column(title, right=True, wraps=True) for title in ("calls", "spread")]
    columns = [_KEY, *counts, *_WORK, Column("mostly in", style="yellow", wraps=True), _MODULE, _LINE, _RESOURCES]
    print_slowest_first(out, columns, [(launch, cells(launch)) for launch in launches], top)


def _print_kernels(
    out: Printer, launches: Sequence[ProfiledLaunch], groups: Sequence[TimeGroup], top: int | None
) -> None:
    by_key = {launch.key: launch for launch in launches}

    def cells(group: TimeGroup) -> list[str]:
        members = [by_key[key] for key in group.keys]
        slowest = max(members, key=lambda launch: launch.time_us)
        calls = str(sum(launch.calls for launch in members))
        return [slowest.key, calls, *_work_cells(members), units.location(slowest.line), units.resources(slowest)]

    columns = [Column("kernel:its slowest launch", style="cyan"), Column("calls", right=True, wraps=True)]
    print_slowest_first(out, [*columns, *_WORK, _LINE, _RESOURCES], [(group, cells(group)) for group in groups], top)


def _print_modules(out: Printer, root: ModuleTime, total_us: float, top: int | None) -> None:
    def walk(module: ModuleTime, depth: int) -> Iterator[tuple[ModuleTime, int]]:
        yield module, depth
        for child in sorted(module.children, key=lambda child: -child.time_us):
            yield from walk(child, depth + 1)

    modules = list(walk(root, 0))
    # A parent is at least as slow as its child and comes before it, so no row that is shown lacks its parent.
    slowest = sorted(range(len(modules)), key=lambda position: -modules[position][0].time_us)[:top]
    rows = []
    for position in sorted(slowest):
        module, depth = modules[position]
        times = [units.duration(module.time_us), f"{module.time_us / (total_us or 1):.1%}"]
        own = units.duration(module.own_us) if module.own_us else ""
        rows.append([*times, own, str(module.launches), "  " * depth + module.name, module.type])
    if len(rows) < len(modules):
        rows.append(["", "", "", "", f"({len(modules) - len(rows)} more)", ""])
    counts = [Column(title, right=True) for title in ("own", "launches")]
    out.table([*_TIME, *counts, Column("module"), Column("type", style="dim", wraps=True)], rows)


def _print_memory(out: Printer, memory: Memory, top: int | None) -> None:
    def size_cells(lines: Sequence[LineMemory]) -> list[str]:
        whole = sum(line.bytes for line in lines)
        parts = (
            sum(line.live_bytes for line in lines),
            sum(line.weight_bytes for line in lines),
            sum(line.port_bytes for line in lines),
        )
        share = f"{whole / memory.peak_bytes:.1%}"
        return [units.size(whole), share, *(units.size(part) if part else "" for part in parts)]

    rows = [[*size_cells([line]), *_source_cells(line)] for line in memory.lines[:top]]
    if rest := memory.lines[len(rows) :]:
        rows.append([*size_cells(rest), f"({len(rest)} more)", ""])
    titles = ("at peak", "share", "arena", "weights", "in, out")
    out.table([*(Column(title, right=True) for title in titles), *_SOURCE], rows)


def _print_most_to_gain(out: Printer, profile: Profile) -> None:
    by_key = {launch.key: launch for launch in profile.launches}
    rows = []
    for gain in profile.most_to_gain:
        launches = [by_key[key] for key in gain.keys]
        saving = [units.duration(gain.gain_us), f"{gain.gain_us / profile.total_us:.1%}"]
        alike = f"and {len(launches) - 1} alike" if len(launches) > 1 else ""
        rows.append([*saving, gain.key, alike, _of_ceiling(launches), *_location_cells(launches[0])])
    out.heading("Most to gain")
    saving_columns = [Column(title, right=True) for title in ("gain", "share")]
    out.table([*saving_columns, _KEY, Column("", right=True, wraps=True), _OF_CEILING, _MODULE, _LINE], rows)
