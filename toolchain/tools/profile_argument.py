"""Takes a profile argument of a tool: a saved file, or the result of `toolchain.profile`."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from toolchain.errors import OptionError
from toolchain.tools.arguments import PathArgument, as_path
from toolchain.trace.profile.document import Profile
from toolchain.trace.profile.saved import LaunchTimes, load_times

ProfileArgument = PathArgument | Profile


def times_of(profile: ProfileArgument, keys: Iterable[str] | None) -> LaunchTimes:
    return load_times(profile if isinstance(profile, Profile) else as_path("profile", profile), keys)


def pair_of_profiles(profiles: object, measure: bool, old: Path | None, new: Path) -> Sequence[ProfileArgument] | None:
    """Returns the profiles of the old and the new build: those that were given, or with `measure` two new ones."""
    if profiles is not None and not (isinstance(profiles, tuple | list) and len(profiles) == 2):
        raise OptionError("profiles is a pair: the old build's profile and the new one's")
    if not measure:
        return profiles
    if profiles is not None:
        raise OptionError("--measure and --profiles exclude each other")
    if old is None:
        raise OptionError("--measure needs --baseline")
    from toolchain.tools.profile import profile_in_turns  # slow to import

    return profile_in_turns(old, new)
