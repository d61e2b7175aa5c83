"""The pass history of a pre-grad node: which compiler passes rewrote it, and into what."""

import msgspec

# The history starts with this step, if the front end wrote a node as several of tc's operators.
DECOMPOSE = "decompose"
DECOMPOSE_DESCRIPTION = "written in tc's own operators"


class Rewrite(msgspec.Struct, frozen=True, array_like=True):
    """What one pass did to the graph nodes of one pre-grad node."""

    name: str  # the pass, as `tc build --dump` names it
    removed: tuple[str, ...]  # operators of the tensor graph
    added: tuple[str, ...]
    partners: tuple[str, ...]  # a few other calls of the same operator, with which it now shares a node
