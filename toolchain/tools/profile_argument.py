"""Takes a profile argument of a tool: a saved file, a `torch.profiler` trace, or what `toolchain.profile` returned."""

import warnings
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from toolchain.errors import OptionError
from toolchain.tools.arguments import PathArgument, as_path
from toolchain.trace.profile.document import Profile
from toolchain.trace.profile.saved import LaunchTimes, load_times
from toolchain.trace.query.build_view import Build

ProfileArgument = PathArgument | Profile


def times_of(
    profile: ProfileArgument, keys: Iterable[str] | None, build: Build | None = None, warns: bool = True
) -> LaunchTimes:
    """Give `build` unless it is sure to be tc's. With `warns`, a trace's time that matches no launch is a warning."""
    find_runs = None
    if build and build.is_inductor:
        from toolchain.trace.inductor.profiled_runs import inductor_runs  # slow to import, and seldom needed

        find_runs = partial(inductor_runs, build)
    timed = load_times(profile if isinstance(profile, Profile) else as_path("profile", profile), keys, find_runs)
    if warns and timed.trace and timed.trace.gaps():
        warnings.warn(f"{profile}: {timed.trace.described()}", stacklevel=2)
    return timed


def pair_of_profiles(
    profiles: object, measure: bool, old: Path | None, new: Path, function: str | None
) -> Sequence[ProfileArgument] | None:
    """Returns the profiles of the old and the new build: those that were given, or with `measure` two new ones."""
    if profiles is not None and not (isinstance(profiles, tuple | list) and len(profiles) == 2):
        raise OptionError("profiles is a pair: the old build's profile and the new one's")
    if function is not None and not measure:
        raise OptionError("--function goes with --measure; a saved profile is of one function already")
    if not measure:
        return profiles
    if profiles is not None:
        raise OptionError("--measure and --profiles exclude each other")
    if old is None:
        raise OptionError("--measure needs --baseline")
    from toolchain.tools.profile import profile_in_turns  # slow to import

    return profile_in_turns(old, new, function=function)
