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


@dataclass(frozen=True)
class Frame:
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
