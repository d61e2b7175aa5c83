"""Where a computation came from: pre-grad nodes, their stacks, and what became of them."""

from dataclasses import dataclass
from enum import StrEnum


class Fate(StrEnum):
    """What the compiler did with a pre-grad node. Every node has exactly one."""

    COMPUTED = "computed"
    FOLDED = "folded"
    MERGED = "merged"
    VIEW = "view"
    SIZE = "size"
    CHECK = "check"
    DEAD = "dead"
    UNKNOWN = "unknown"  # only in the build of another compiler


# What each fate means for a node that has no launch.
FATE_MEANINGS = {
    Fate.COMPUTED: "control flow, which the wrapper runs between launches",
    Fate.FOLDED: "folded into a constant at build time",
    Fate.MERGED: "merged into an equal node",
    Fate.VIEW: "a view or an identity, which moves no data",
    Fate.SIZE: "a size, which the wrapper works out",
    Fate.CHECK: "a check, made at build time or by the wrapper",
    Fate.DEAD: "dead: no output depends on it",
    Fate.UNKNOWN: "the build does not say what became of it",
}


@dataclass(frozen=True)
class Frame:
    """One frame of a Python stack."""

    file: str
    line: int
    function: str
    text: str


@dataclass(frozen=True)
class PreGradNode:
    """One operator call of the exported program. Placeholders and the output node are not listed."""

    name: str  # the program's own node name, qualified inside subgraphs
    op: str  # "aten.linear.default"
    arguments: str  # as printed in the pre-grad graph: "x, p_weight, p_bias"
    result: str  # "f32[1, 128, 384]"
    stack: tuple[Frame, ...]  # outermost frame first
    module: str  # path of the innermost module; "" is the root
    module_type: str
    backward: bool = False  # autograd made it; its stack and module are those of the call that it differentiates
