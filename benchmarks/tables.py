"""Geometric means, and the results as Markdown."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

Result = dict[str, Any]


def _with_fastest_peer(entries: Result) -> Result:
    peers = [entry for name, entry in entries.items() if not name.startswith("tc") and entry.get("accurate")]
    if len(peers) < 2:
        return entries
    return {**entries, "fastest peer": {"median_ms": min(peer["median_ms"] for peer in peers), "build": None}}


def summarize(cases: Sequence[Result]) -> list[Result]:
    """For each batch size and other contender, its time over tc's, in geometric mean over the models that both ran."""
    summary = []
    for batch in dict.fromkeys(case["batch"] for case in cases):
        entries = [_with_fastest_peer(case["contenders"]) for case in cases if case["batch"] == batch]
        for name in dict.fromkeys(name for entry in entries for name in entry if name != "tc"):
            pairs = [(e[name], e["tc"]) for e in entries if all("median_ms" in e.get(n, {}) for n in (name, "tc"))]
            if not pairs:
                continue
            row = {"batch": batch, "contender": name, "models": len(pairs)}
            row["latency_ratio"] = statistics.geometric_mean(a["median_ms"] / b["median_ms"] for a, b in pairs)
            row["worst_ratio"] = min(a["median_ms"] / b["median_ms"] for a, b in pairs)
            if all(entry["build"] and entry["build"]["alone"] for pair in pairs for entry in pair):
                ratios = (a["build"]["seconds"] / b["build"]["seconds"] for a, b in pairs)
                row["build_ratio"] = statistics.geometric_mean(ratios)
            summary.append(row)
    return summary


def markdown(results: Result) -> str:
    cases, setup = results["cases"], results["setup"]
    names = list(dict.fromkeys(name for case in cases for name in case["contenders"]))

    def by_contender(cell: Callable[[Result], str], columns: Sequence[str], floor: bool = False) -> str:
        def text(entry: Result | None) -> str:
            return "" if entry is None else "failed" if "failed" in entry else cell(entry)

        rows = [[c["model"], c["batch"], *(text(c["contenders"].get(name)) for name in columns)] for c in cases]
        if floor:
            rows = [[*row, f"{c['floor_ms']:.4g}", f"{c['peak_gflops']:.0f}"] for row, c in zip(rows, cases)]
        return table(["model", "batch", *columns, *["floor", "peak, GFLOP/s"] * floor], rows)

    ratios = [
        [row["contender"], row["batch"], row["models"]]
        + [_ratio(row.get(key)) for key in ("latency_ratio", "worst_ratio", "build_ratio")]
        for row in results["summary"]
    ]
    profiles = [
        [case["model"], case["batch"], *_profile_cells(profile)]
        for case in cases
        if (profile := case["contenders"].get("tc", {}).get("profile"))
    ]
    sections = [
        ", ".join(f"{key}: {value}" for key, value in setup.items()),
        "### Median latency, ms",
        by_contender(lambda entry: f"{entry['median_ms']:.4g}", names, all("floor_ms" in case for case in cases)),
        "### Time relative to tc, geometric mean (above 1: tc is faster)",
        table(["contender", "batch", "models", "latency", "latency, worst model", "build"], ratios),
        "### Relative L2 error against float32 eager, on new inputs",
        by_contender(lambda entry: f"{entry['error']:.1e}" + ("" if entry["accurate"] else " (over the limit)"), names),
        "### Build from an ExportedProgram with empty caches, s",
        by_contender(_build_cell, [name for name in names if name not in ("eager", "aoti-graph")]),
        "### tc's profile against its unprofiled latency",
        table(["model", "batch", "launches", "sum, ms", "latency, ms", "ratio"], profiles),
    ]
    return "\n\n".join(sections) + "\n"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _build_cell(entry: Result) -> str:
    build = entry["build"]
    notes = [f"{build['cpu_seconds']:.0f} of CPU"] if "cpu_seconds" in build else []
    notes += ["earlier run"] * build["reused"] + ["in parallel: not comparable"] * (not build["alone"])
    return f"{build['seconds']:.1f}" + (f" ({'; '.join(notes)})" if notes else "")


def _profile_cells(profile: Result) -> list[str]:
    if "failed" in profile:
        return ["failed", "", "", ""]
    total, latency = profile["sum_ms"], profile["latency_ms"]
    return [str(profile["launches"]), f"{total:.4g}", f"{latency:.4g}", _ratio(total / latency)]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
