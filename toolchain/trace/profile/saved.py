"""Reads a profile that `tc run` saved, for the tools that join its times to a build."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from toolchain.errors import ToolchainError
from toolchain.trace.profile.document import PROFILE_VERSION, Profile
from toolchain.trace.record.json_io import (
    MissingFieldError,
    NewerVersionError,
    Quantity,
    decode,
    decode_versioned,
    read_limited,
)

_LARGEST_PROFILE = 256 << 20


@dataclass(frozen=True)
class LaunchTimes:
    times: Mapping[str, float]  # by key, in microseconds per run of the model
    latency_us: float  # the median of the unprofiled runs
    profile: Profile | None  # None if the file holds only times

    @property
    def splits(self) -> dict[str, list[float]]:
        """The measured split of each launch that was sampled, for `Provenance.with_splits`."""
        return {launch.key: launch.split for launch in self.profile.launches if launch.split} if self.profile else {}


class _TimedLaunch(msgspec.Struct):
    key: str
    time_us: Quantity


class _Median(msgspec.Struct):
    median: Quantity


class _TimesOnly(msgspec.Struct):
    """The least that serves as a profile, so that a script can supply times from elsewhere."""

    launches: list[_TimedLaunch]
    latency_ms: _Median | None = None


def load_times(source: Path | Profile, keys: Iterable[str] | None) -> LaunchTimes:
    """Returns the times in a profile, which must be of the build whose launches have these keys, if any are given."""
    found = _read(source) if isinstance(source, Path) else source
    times = {launch.key: launch.time_us for launch in found.launches}
    if keys is not None and times.keys() != set(keys):
        name = source if isinstance(source, Path) else f"the profile of {source.artifact}"
        raise ToolchainError(f"{name} is the profile of another build: its launches are not this artifact's")
    latency_us = found.latency_ms.median * 1e3 if found.latency_ms else sum(times.values())
    return LaunchTimes(times, latency_us, found if isinstance(found, Profile) else None)


def _read(path: Path) -> Profile | _TimesOnly:
    data = read_limited(path, _LARGEST_PROFILE)
    is_utf16 = data[:2] in (b"\xff\xfe", b"\xfe\xff")  # PowerShell's `>` writes it
    try:
        text = data.decode("utf-16" if is_utf16 else "utf-8-sig")
        if "traceEvents" in decode(text, dict[str, msgspec.Raw]):
            raise ToolchainError(f"{path} is a Chrome trace, not a profile: save one with `tc run --save FILE`")
        try:
            return decode_versioned(text, Profile, "profile_version", PROFILE_VERSION)
        except MissingFieldError:
            return decode(text, _TimesOnly)
    except NewerVersionError as error:
        raise ToolchainError(f"{path} {error}") from None
    except ValueError as error:
        raise ToolchainError(
            f"{path} is not the output of `tc run --profile --json` or of `tc run --save FILE` ({error})"
        ) from error
