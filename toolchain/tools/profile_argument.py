"""Takes a profile argument of a tool: a saved file, or the result of `toolchain.profile`."""

from collections.abc import Iterable

from toolchain.tools.arguments import PathArgument, as_path
from toolchain.trace.profile.document import Profile
from toolchain.trace.profile.saved import LaunchTimes, load_times

ProfileArgument = PathArgument | Profile


def times_of(profile: ProfileArgument, keys: Iterable[str]) -> LaunchTimes:
    return load_times(profile if isinstance(profile, Profile) else as_path("profile", profile), keys)
