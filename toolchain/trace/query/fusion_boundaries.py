"""Why two neighbouring launches are not one."""

import msgspec

from toolchain.trace.query.build_view import Build
from toolchain.trace.record.json_io import Key

_BY_KIND = {
    "fallback": "it calls back into PyTorch",
    "native": "it is an operator written in C or C++",
    "triton": "it is a kernel written in Triton",
    "collective": "it exchanges data with other processes",
}
_NOTHING_TO_JOIN = "it starts from inputs and weights, or from results behind a branch, loop, check or fallback"


class FusionBoundary(msgspec.Struct, frozen=True):
    """Why a launch was not fused into an earlier one."""

    earlier: Key | None  # null if there was none that it could have joined
    later: Key
    reason: str


def fusion_boundaries(build: Build) -> list[FusionBoundary]:
    """Returns the boundaries in run order. Fusion tries only the latest launch that a launch depends on."""
    keys = {launch.handle: launch.key for launch in build.launches.values()}
    found = []
    for launch in build.launches.values():
        if launch.refusals:
            earlier = keys.get(max(launch.after, default=0))
            found += [FusionBoundary(earlier, launch.key, reason) for reason in launch.refusals]
        elif build.format == "tc":
            found.append(FusionBoundary(None, launch.key, _BY_KIND.get(launch.kind, _NOTHING_TO_JOIN)))
    return found
