"""Why two neighbouring launches are not one."""

from toolchain.trace.query.build_view import Build, Document

_FALLBACK = "it calls back into PyTorch"
_NOTHING_TO_JOIN = "it starts from inputs and weights, or from results behind a branch, loop, check or fallback"


def boundaries(build: Build) -> list[Document]:
    """For each launch: the `earlier` one that it would have joined, if any, and the `reason` why not.

    Fusion offers work only to the latest launch that it depends on.
    """
    keys: dict[int, str] = {}
    found = []
    for launch in build.launches.values():
        keys[launch["handle"]] = launch["key"]
        earlier = keys.get(max(launch["after"], default=0)) if launch["refusals"] else None
        reasons = launch["refusals"]
        if not reasons and build.document["format"] == "tc":
            reasons = [_FALLBACK if launch["kind"] == "fallback" else _NOTHING_TO_JOIN]
        found += [{"earlier": earlier, "later": launch["key"], "reason": reason} for reason in reasons]
    return found
