"""Geometric means, and the results as Markdown."""

import statistics
from collections.abc import Callable, Sequence
from typing import Any

Result = dict[str, Any]


def _with_fastest_peer(entries: Result) -> Result:
    peers = [entry for name, entry in entries.items() if not name.startswith("tc") and entry.get("accurate")]
    if len(peers) < 2:
        return entries
    return {**entries, "fastest peer": {"median_ms": min(peer["median_ms"] for peer in peers)}}


def _build_seconds(entry: Result) -> float | None:
    return entry["build"]["seconds"] if entry.get("build") and entry["build"]["alone"] else None


def summarize(cases: Sequence[Result]) -> list[Result]:
    """For each batch size and other contender, its time over tc's, in geometric mean over the models that both ran.

    Decoding has goals of its own, and stays out of the means.
    """
    summary = []
    cases = [case for case in cases if case["model"] != "smollm2_decode"]
    for batch in dict.fromkeys(case["batch"] for case in cases):
        entries = [_with_fastest_peer(case["contenders"]) for case in cases if case["batch"] == batch]
        for name in dict.fromkeys(name for entry in entries for name in entry if name != "tc"):
            pairs = [(e[name], e["tc"]) for e in entries if all(n in e and "failed" not in e[n] for n in (name, "tc"))]
            latencies = [a["median_ms"] / b["median_ms"] for a, b in pairs if "median_ms" in a]
            builds = [x / y for a, b in pairs if (x := _build_seconds(a)) and (y := _build_seconds(b))]
            row = {"batch": batch, "contender": name, "models": len(pairs)}
            if latencies:
                row |= {"latency_ratio": statistics.geometric_mean(latencies), "worst_ratio": min(latencies)}
            if builds and len(builds) == len(pairs):
                row["build_ratio"] = statistics.geometric_mean(builds)
            summary += [row] * bool(pairs)
    return summary


def markdown(results: Result) -> str:
    cases, setup = results["cases"], results["setup"]

    def by_contender(key: str, cell: Callable[[Result], str], limits: Sequence[str] = ()) -> str:
        def text(entry: Result) -> str:
            return "failed" if "failed" in entry else "" if entry.get(key) is None else cell(entry)

        entries = [item for case in cases for item in case["contenders"].items()]
        names = list(dict.fromkeys(name for name, e in entries if e.get(key) is not None or "failed" in e))
        rows = [
            [c["model"], c["batch"], *(text(c["contenders"].get(name, {})) for name in names)]
            + [f"{c[limit]:.4g}" if limit in c else "" for limit in limits]
            for c in cases
        ]
        return table(["model", "batch", *names, *limits], rows) if names else ""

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
    sections = {
        "Median latency, ms": by_contender(
            "median_ms", lambda entry: f"{entry['median_ms']:.4g}", ("floor_ms", "peak_gflops", "bandwidth_gbs")
        ),
        "Time relative to tc, geometric mean (above 1: tc is faster)": table(
            ["contender", "batch", "models", "latency", "latency, worst model", "build"], ratios
        ),
        "Relative L2 error against float32 eager, on new inputs": by_contender(
            "error", lambda entry: f"{entry['error']:.1e}" + ("" if entry["accurate"] else " (over the limit)")
        ),
        "Build from an ExportedProgram with empty caches, s": by_contender("build", _build_cell),
        "Device memory after loading and one call, MiB": by_contender(
            "device_bytes", lambda entry: f"{entry['device_bytes'] / 2**20:.0f}"
        ),
        "tc's profile against its unprofiled latency": table(
            ["model", "batch", "launches", "sum, ms", "latency, ms", "ratio"], profiles
        ),
    }
    heading = ", ".join(f"{key}: {value}" for key, value in setup.items())
    return "\n\n".join([heading, *(f"### {title}\n\n{text}" for title, text in sections.items() if text)]) + "\n"


def _ratio(value: float | None) -> str:
    return "" if value is None else f"{value:.2f}"


def _build_cell(entry: Result) -> str:
    build = entry["build"]
    notes = [f"{build['cpu_seconds']:.0f} of CPU on {build['cores']} cores"]
    notes += ["earlier run"] * build["reused"] + ["in parallel: not comparable"] * (not build["alone"])
    return f"{build['seconds']:.1f}" + (f" ({'; '.join(notes)})" if notes else "")


def _profile_cells(profile: Result) -> list[str]:
    if "failed" in profile:
        return ["failed", "", "", ""]
    total, latency = profile["sum_ms"], profile["latency_ms"]
    return [str(profile["launches"]), f"{total:.4g}", f"{latency:.4g}", _ratio(total / latency)]


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    lines = [header, ["---"] + ["---:"] * (len(header) - 1), *rows]
    if not rows:
        return ""
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)
