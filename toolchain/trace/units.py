"""Numbers and source locations as people read them."""

import os
from collections.abc import Iterable, Sequence

from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.origins import Frame


def _scaled(value: float, step: int, units: Sequence[str]) -> str:
    """Writes a value with three significant digits, in the first of `units` that keeps it under 1000."""
    rank = 0
    while abs(value) >= 999.5 and rank + 1 < len(units):
        value, rank = value / step, rank + 1
    if isinstance(value, int) or abs(value) >= 99.95:
        decimals = 0
    elif abs(value) >= 9.995:
        decimals = 1
    else:
        decimals = 2
    return f"{value:.{decimals}f} {units[rank]}"


def size(count: float) -> str:
    return _scaled(count, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def duration(microseconds: float) -> str:
    return _scaled(float(microseconds), 1000, ("us", "ms", "s"))


def flops(count: float) -> str:
    return _scaled(count, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP"))


def rate(per_second: float, unit: str) -> str:
    """`unit` is "FLOP" or "B". Rates count in thousands, as data sheets do."""
    return _scaled(float(per_second), 1000, [f"{prefix}{unit}/s" for prefix in ("", "k", "M", "G", "T", "P")])


def figure(name: str, value: float) -> str:
    """Writes a value in the unit that the name of its JSON field implies."""
    if name.endswith("bytes"):
        return size(value)
    if name.endswith("_us"):
        return duration(value)
    return flops(value) if name == "flops" else str(value)


def label(name: str) -> str:
    """Turns the name of a JSON field into the label of a table's row."""
    return name.replace("_bytes", "").replace("_", " ")


def counted(count: int, noun: str) -> str:
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}es" if noun.endswith("ch") else f"{count} {noun}s"


def tensor(dtype: str, shape: Sequence[int | str]) -> str:
    return f"{dtype}[{', '.join(map(str, shape))}]"


def size_range(low: int | None, high: int | None) -> str:
    """Writes a dynamic size's range as `--dynamic` takes it: `1..512`."""
    return "..".join("" if end is None else str(end) for end in (low, high))


def location(frame: Frame | None, backward: bool = False) -> str:
    """Writes `model.py:12`, which `tc provenance` takes as a query."""
    return f"{os.path.basename(frame.file)}:{frame.line}{' (backward)' * backward}" if frame else ""


def quoted_line(frame: Frame | None) -> str:
    """Writes a line's location and its text."""
    return f"{location(frame)}  {frame.text}" if frame else ""


def module(path: str | None) -> str:
    if path is None:
        return ""
    return path or "(root)"


def resources(launch: LaunchSummary) -> str:
    """Describes what a CUDA launch occupies. It is empty on the CPU."""
    if not launch.grid:
        return ""
    parts = ["grid " + "x".join(map(str, launch.grid))]
    parts += [f"{name} {launch.details[name]}" for name in ("block", "registers") if name in launch.details]
    parts += [f"shared {size(int(value))}" for name, value in launch.details.items() if name.startswith("shared")]
    return ", ".join(parts)


def handles(keys: Sequence[str], most: int) -> str:
    """Writes `3,8,13 +9`: the handles of the first few keys, and how many more there are."""
    more = f" +{len(keys) - most}" if len(keys) > most else ""
    return ",".join(key.rpartition(":")[2] for key in keys[:most]) + more


def listed(words: Iterable[str], most: int = 4) -> str:
    """Writes `a, b and c`, with each word once. Those after the first few are only counted."""
    shown = list(dict.fromkeys(words))
    if len(shown) > most:
        shown[most - 1 :] = [f"{len(shown) - most + 1} more"]
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def launches(keys: Sequence[str]) -> str:
    """Writes the first key, and the handles of the next few."""
    return " and ".join(filter(None, [*keys[:1], handles(keys[1:], 8)]))
