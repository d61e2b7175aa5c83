"""Numbers and places as people read them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    rank = 0
    while abs(value) >= 999.5 and rank + 1 < len(units):
        value, rank = value / step, rank + 1
    digits = 0 if abs(value) >= 99.95 or isinstance(value, int) else 1 if abs(value) >= 9.995 else 2
    return f"{value:.{digits}f} {units[rank]}"


def size(count: int) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def duration(microseconds: float) -> str:
    return _scaled(float(microseconds), 1000, ("us", "ms", "s"))


def flops(count: int) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def rate(per_second: float, unit: str) -> str:
    """`unit` is "FLOP" or "B". Rates count in thousands, as data sheets do."""
    return _scaled(float(per_second), 1000, [f"{prefix}{unit}/s" for prefix in ("", "k", "M", "G", "T", "P")])


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def tensor(port: Mapping[str, Any]) -> str:
    return f"{port['dtype']}[{', '.join(map(str, port['shape']))}]"


def place(frame: Mapping[str, Any] | None) -> str:
    """`model.py:12`, which `tc provenance` takes as a query."""
    return f"{os.path.basename(frame['file'])}:{frame['line']}" if frame else ""


def module(path: str | None) -> str:
    return "" if path is None else path or "(root)"


def resources(launch: Mapping[str, Any]) -> str:
    """What a CUDA launch occupies. Empty on the CPU."""
    if not launch["grid"]:
        return ""
    details = launch["details"]
    parts = ["grid " + "x".join(map(str, launch["grid"]))]
    parts += [f"{name} {details[name]}" for name in ("block", "registers") if name in details]
    parts += [f"shared {size(int(value))}" for name, value in details.items() if name.startswith("shared")]
    return ", ".join(parts)


def total(name: str, value: int) -> str:
    """One of `documents.totals`."""
    return size(value) if name.endswith("_bytes") else flops(value) if name == "flops" else str(value)


def label(name: str) -> str:
    """A JSON field's name, for a table."""
    return name.replace("_bytes", "").replace("_", " ")


def span(symbol: Mapping[str, Any]) -> str:
    """A dynamic size's range, as `--dynamic` takes it."""
    return "..".join("" if symbol[end] is None else str(symbol[end]) for end in ("min", "max"))


def handles(keys: Sequence[str], most: int) -> str:
    """`3,8,13 +9`: the handles of the first few keys, and how many more there are."""
    more = f" +{len(keys) - most}" if len(keys) > most else ""
    return ",".join(key.rpartition(":")[2] for key in keys[:most]) + more
