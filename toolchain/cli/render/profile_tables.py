"""The text that `tc run` prints."""

from collections.abc import Iterator, Sequence

from toolchain.cli.documents import Document
from toolchain.cli.render import units
from toolchain.cli.render.output import Column, Printer

_TIME = (Column("time", right=True), Column("share", right=True))
_KEY = Column("launch", style="cyan")
_WORK = tuple(Column(title, right=True, spills=True) for title in ("work", "moved", "of ceiling"))
_MODULE, _LINE = Column("module", spills=True), Column("line", style="green", spills=True)
_RESOURCES = Column("resources", style="dim", spills=True)
_SOURCE = (Column("line", style="green"), Column("source", clips=True))


def print_run(document: Document, top: int | None, memory: bool, written: Sequence[str]) -> None:
    out = Printer()
    latency = {name: units.duration(value * 1e3) for name, value in document["latency_ms"].items()}
    where = units.counted(document["threads"], "thread") if document["threads"] else document["device"]
    runs = units.counted(document["runs"], "run")
    summary = [
        ("inputs", document["inputs_file"] or "the example inputs stored at build time"),
        ("outputs", ", ".join(f"{port['name']} {units.tensor(port)}" for port in document["outputs"])),
        ("written to", ", ".join(written)),
        ("latency", f"{latency['median']} median, {latency['p99']} p99 ({runs}, {where})"),
    ]
    if "launches" in document:
        if by := document.get("by"):
            {"kernel": _kernels, "line": _lines, "module": _modules}[by](out, document, top)
        elif not memory:
            _launches(out, document, top)
        if memory and document["memory"]:
            if by:
                out.line()
            _memory(out, document["memory"], top)
        if document["most_to_gain"] and (by or not memory):
            _most_to_gain(out, document)
        out.line()
        summary += _profile_summary(document)
    out.fields(summary)


def _profile_summary(document: Document) -> Iterator[tuple[str, str]]:
    launches = document["launches"]
    ratio = document["total_us"] / (document["latency_ms"]["median"] * 1e3)
    ran = units.counted(sum(launch["calls"] for launch in launches), "launch")
    yield "profile", f"{units.duration(document['total_us'])} in {ran}, {ratio:.0%} of the unprofiled latency"
    yield "timed by", document["timing_method"]
    if ceilings := document["ceilings"]:
        peaks = [f"{units.rate(peak['flops_per_s'], 'FLOP')} {kind}" for kind, peak in ceilings["compute"].items()]
        cached, whole = ceilings["bandwidth"][0]["bytes_per_s"], ceilings["footprint_bytes_per_s"]
        peaks += [f"{units.rate(cached, 'B')} in cache"]
        peaks += [f"{units.rate(whole, 'B')} over the run's {units.size(ceilings['footprint_bytes'])}"]
        yield "ceilings", ", ".join(peaks)
        floor = units.duration(sum(launch["floor_us"] or 0 for launch in launches))
        yield "floor", f"{floor}, if every launch ran at its ceiling"
    if memory := document["memory"]:
        live = f"{units.size(memory['live_bytes'])} is live at {memory['peak_key']}" if memory["peak_key"] else ""
        arena = f"; of the {units.size(memory['arena_bytes'])} arena, {live}" if live else ""
        yield "memory", f"{units.size(memory['peak_bytes'])} at the peak{arena}"
    if document.get("by") in ("line", "module"):
        yield "note", "a fused launch's time is split among its nodes by estimated cost"
    elif any((launch["ceiling_share"] or 0) > 1.05 for launch in launches):
        yield "note", "a launch beats its ceiling if it saves work, as Winograd does, or if the machine was busy"


def _time_table(
    out: Printer, columns: Sequence[Column], rows: Sequence[tuple[Document, list[str]]], top: int | None
) -> None:
    """Each row is an entry with a time and a share, and its other cells."""

    def time_cells(entries: Sequence[Document]) -> list[str]:
        return [units.duration(sum(e["time_us"] for e in entries)), f"{sum(e['share'] for e in entries):.1%}"]

    ordered = sorted(rows, key=lambda row: -row[0]["time_us"])
    shown = [[*time_cells([entry]), *cells] for entry, cells in ordered[:top]]
    if rest := [entry for entry, _ in ordered[len(shown) :]]:
        shown.append([*time_cells(rest), f"({len(rest)} more)", *[""] * (len(columns) - 1)])
    out.table([*_TIME, *columns], shown)


def _work_cells(launches: Sequence[Document]) -> list[str]:
    flops, moved = (sum(launch[name] * launch["calls"] for launch in launches) for name in ("flops", "bytes"))
    return [units.flops(flops) if flops else "", units.size(moved) if moved else "", _of_ceiling(launches)]


def _of_ceiling(launches: Sequence[Document]) -> str:
    if not (known := [launch for launch in launches if launch["bound"]]):
        return ""
    share = sum(launch["floor_us"] for launch in known) / sum(launch["median_us"] for launch in known)
    return f"{share:.0%} {max(known, key=lambda launch: launch['floor_us'])['bound']}"


def _place_cells(launch: Document) -> list[str]:
    return [units.module(launch["module"]), units.place(launch["line"])]


def _launches(out: Printer, document: Document, top: int | None) -> None:
    def cells(launch: Document) -> list[str]:
        spread = f"{launch['spread_us'] / launch['median_us']:.0%}" if launch["median_us"] else ""
        counts = [str(launch["calls"] or "not run"), spread, *_work_cells([launch])]
        return [launch["key"], *counts, *_place_cells(launch), units.resources(launch)]

    counts = [Column(title, right=True, spills=True) for title in ("calls", "spread")]
    rows = [(launch, cells(launch)) for launch in document["launches"]]
    _time_table(out, [_KEY, *counts, *_WORK, _MODULE, _LINE, _RESOURCES], rows, top)


def _kernels(out: Printer, document: Document, top: int | None) -> None:
    by_key = {launch["key"]: launch for launch in document["launches"]}

    def cells(launches: list[Document]) -> list[str]:
        slowest = max(launches, key=lambda launch: launch["time_us"])
        place = [units.place(slowest["line"]), units.resources(slowest)]
        return [slowest["key"], str(sum(launch["calls"] for launch in launches)), *_work_cells(launches), *place]

    columns = [Column("kernel:its slowest launch", style="cyan"), Column("calls", right=True, spills=True)]
    rows = [(group, cells([by_key[key] for key in group["keys"]])) for group in document["groups"]]
    _time_table(out, [*columns, *_WORK, _LINE, _RESOURCES], rows, top)


def _source_cells(entry: Document) -> list[str]:
    return [units.place(entry["line"]) or entry["name"], entry["line"]["text"] if entry["line"] else ""]


def _lines(out: Printer, document: Document, top: int | None) -> None:
    _time_table(out, _SOURCE, [(group, _source_cells(group)) for group in document["groups"]], top)


def _modules(out: Printer, document: Document, top: int | None) -> None:
    def walk(branch: Document, depth: int) -> Iterator[tuple[int, Document]]:
        yield depth, branch
        for child in sorted(branch["children"], key=lambda child: -child["time_us"]):
            yield from walk(child, depth + 1)

    branches, total = list(walk(document["tree"], 0)), document["total_us"] or 1
    # A parent is at least as slow as its child and comes before it, so no row that is shown lacks its parent.
    shown = sorted(sorted(range(len(branches)), key=lambda k: -branches[k][1]["time_us"])[:top])
    rows = [
        [
            units.duration(branch["time_us"]),
            f"{branch['time_us'] / total:.1%}",
            units.duration(branch["own_us"]) if branch["own_us"] else "",
            str(branch["launches"]),
            "  " * depth + branch["name"],
            branch["type"],
        ]
        for depth, branch in map(branches.__getitem__, shown)
    ]
    rows += [["", "", "", "", f"({len(branches) - len(rows)} more)", ""]] if len(rows) < len(branches) else []
    counts = [Column(title, right=True) for title in ("own", "launches")]
    out.table([*_TIME, *counts, Column("module"), Column("type", style="dim", spills=True)], rows)


def _memory(out: Printer, memory: Document, top: int | None) -> None:
    def size_cells(holders: Sequence[Document]) -> list[str]:
        fields = ("bytes", "live_bytes", "weight_bytes", "port_bytes")
        whole, *parts = (sum(holder[field] for holder in holders) for field in fields)
        share = f"{whole / memory['peak_bytes']:.1%}"
        return [units.size(whole), share, *(units.size(part) if part else "" for part in parts)]

    rows = [[*size_cells([holder]), *_source_cells(holder)] for holder in memory["lines"][:top]]
    if rest := memory["lines"][len(rows) :]:
        rows.append([*size_cells(rest), f"({len(rest)} more)", ""])
    titles = ("at peak", "share", "arena", "weights", "in, out")
    out.table([*(Column(title, right=True) for title in titles), *_SOURCE], rows)


def _most_to_gain(out: Printer, document: Document) -> None:
    by_key = {launch["key"]: launch for launch in document["launches"]}
    rows = []
    for entry in document["most_to_gain"]:
        same = [by_key[key] for key in entry["keys"]]
        gain = [units.duration(entry["gain_us"]), f"{entry['gain_us'] / document['total_us']:.1%}"]
        alike = f"and {len(same) - 1} alike" if same[1:] else ""
        rows.append([*gain, entry["key"], alike, _of_ceiling(same), *_place_cells(same[0])])
    out.heading("Most to gain")
    gain_columns = [Column(title, right=True) for title in ("gain", "share")]
    out.table([*gain_columns, _KEY, Column("", right=True, spills=True), _WORK[-1], _MODULE, _LINE], rows)
