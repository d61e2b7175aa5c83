"""Reads a profile that `tc run` saved, or a `torch.profiler` trace, for the tools that join its times to a build."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from toolchain.errors import ToolchainError
from toolchain.trace.profile.document import PROFILE_VERSION, Profile
from toolchain.trace.profile.torch_events import TorchTrace, read_torch_trace
from toolchain.trace.profile.torch_runs import FoundRuns, TraceMatch, artifact_runs, summarize
from toolchain.trace.record.json_io import (
    MissingFieldError,
    NewerVersionError,
    Quantity,
    decode,
    decode_text,
    decode_versioned,
    gunzip_limited,
    read_limited,
)

_LARGEST_PROFILE = 256 << 20
_LARGEST_UNPACKED = 1 << 30


@dataclass(frozen=True)
class LaunchTimes:
    times: Mapping[str, float]  # by key, in microseconds per run of the model
    latency_us: float  # the median of the unprofiled runs
    profile: Profile | None  # None if the file holds only times
    trace: TraceMatch | None = None  # if they come from a `torch.profiler` trace

    @property
    def function(self) -> str | None:
        """The function that was timed, if the artifact has several."""
        return self.profile.function if self.profile else None

    @property
    def timed_keys(self) -> set[str]:
        """That function's launches, or else all."""
        return {launch.key for launch in self.profile.launches} if self.profile else set(self.times)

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


def load_times(
    source: Path | Profile, keys: Iterable[str] | None, find_runs: Callable[[TorchTrace], FoundRuns] | None = None
) -> LaunchTimes:
    """Returns the times in a profile, which must be of the build whose launches have these keys, if any are given.

    `find_runs` searches a `torch.profiler` trace for another compiler's build.
    """
    found = _read(source) if isinstance(source, Path) else source
    if isinstance(found, TorchTrace):
        if keys is None:
            raise ToolchainError(f"{source} is a torch.profiler trace, which can be read only beside its build")
        keys = list(keys)
        per_run, span_us, match = summarize(find_runs(found) if find_runs else artifact_runs(found, keys), keys)
        return LaunchTimes(per_run, span_us, None, match)
    times = {launch.key: launch.time_us for launch in found.launches}
    if keys is not None and isinstance(found, Profile) and found.function:
        keys = list(keys)
        times = dict.fromkeys(keys, 0.0) | times  # the other functions' launches did not run
    if keys is not None and times.keys() != set(keys):
        name = source if isinstance(source, Path) else f"the profile of {source.artifact}"
        raise ToolchainError(f"{name} is the profile of another build: its launches are not this artifact's")
    latency_us = found.latency_ms.median * 1e3 if found.latency_ms else sum(times.values())
    return LaunchTimes(times, latency_us, found if isinstance(found, Profile) else None)


def _read(path: Path) -> Profile | _TimesOnly | TorchTrace:
    data = read_limited(path, _LARGEST_PROFILE)
    try:
        data = gunzip_limited(data, _LARGEST_UNPACKED) if data[:2] == b"\x1f\x8b" else data
        text = decode_text(data)
        fields = decode(text, dict[str, msgspec.Raw])
        if b"timing_method" in bytes(fields.get("otherData", b"")):
            raise ToolchainError(f"{path} is tc's Chrome trace, not a profile: save one with `tc run --save FILE`")
        if "traceEvents" in fields:
            return read_torch_trace(str(path), text)
        try:
            return decode_versioned(text, Profile, "profile_version", PROFILE_VERSION)
        except MissingFieldError:
            return decode(text, _TimesOnly)
    except NewerVersionError as error:
        raise ToolchainError(f"{path} {error}") from None
    except ValueError as error:
        raise ToolchainError(
            f"{path} is not the output of `tc run --profile --json` or of `tc run --save FILE`, nor a trace of "
            f"`torch.profiler` ({error})"
        ) from error
