"""Reads a profile that `tc run` saved, for the commands that join its times to a build."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolchain.errors import ToolchainError
from toolchain.trace.record.decoding import decode, read_limited
from toolchain.trace.record.typecheck import misfit

PROFILE_VERSION = 1
_LARGEST_PROFILE = 256 << 20


@dataclass(frozen=True)
class Profile:
    times: Mapping[str, float]  # by key, in microseconds per run of the model
    latency_us: float  # the median of the unprofiled runs
    document: Mapping[str, Any]


@dataclass(frozen=True)
class _Read:
    """The other fields that commands compute with. The rest only pass through."""

    processor: str
    threads: int | None
    sizes: Mapping[str, int]
    flops: list[int]
    bytes: list[int]
    calls: list[float]
    floor_us: list[float | None]


def load_profile(path: Path, keys: Iterable[str] | None = None) -> Profile:
    """`keys` are the launches of the build that the profile must belong to."""
    data = read_limited(path, _LARGEST_PROFILE)
    try:
        # PowerShell's `>` writes UTF-16.
        document = decode(data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"), dict)
        if "traceEvents" in document:
            raise ToolchainError(f"{path} is a Chrome trace, not a profile: save one with `tc run --save FILE`")
        if (version := document.get("profile_version", 1)) > PROFILE_VERSION:
            raise ToolchainError(
                f"{path} has profile version {version}, and this tc reads up to {PROFILE_VERSION}: upgrade tc"
            )
        profile = read_profile(document)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ToolchainError(
            f"{path} is not the output of `tc run --profile --json` or of `tc run --save FILE`"
        ) from error
    if keys is not None and profile.times.keys() != set(keys):
        raise ToolchainError(f"{path} is the profile of another build: its launches are not this artifact's")
    return profile


def read_profile(document: Mapping[str, Any]) -> Profile:
    times = {launch["key"]: _time(launch["time_us"]) for launch in document["launches"]}
    latency = _time(document["latency_ms"]["median"]) * 1e3 if "latency_ms" in document else sum(times.values())
    figures = {
        name: [launch[name] for launch in document["launches"] if name in launch]
        for name in ("flops", "bytes", "calls", "floor_us")
    }
    processor = (document.get("ceilings") or {}).get("processor", "")
    if place := misfit(_Read(processor, document.get("threads"), document.get("sizes") or {}, **figures)):
        raise TypeError(place)
    return Profile(times, latency, document)


def _time(value: Any) -> float:
    if not 0 <= value < math.inf:
        raise ValueError(f"{value} is no time")
    return float(value)
