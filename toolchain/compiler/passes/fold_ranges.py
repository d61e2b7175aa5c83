"""Folds the integers and comparisons that are the same for every element, whatever the dynamic sizes are.

Constant folding stops at a dynamic size. So a slice of stored positions would keep its index checks, and a mask such as
`arange(n) >= 0` would make an attention's bias differ from row to row. Likewise the positions that a sort gives need
no check when they are used as indices.
"""

import math
from collections.abc import Mapping, Sequence

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import Fates, prune_as_folded, rewrite
from toolchain.compiler.passes.weights import weight_value

Range = tuple[float, float]  # the least and the greatest element


def _range(node: Node, known: Mapping[Node, Range]) -> Range | None:
    """Returns bounds on an integer or boolean node's elements, given those of earlier nodes, or None if unknown."""
    op = node.op
    if node.dtype not in (DType.I32, DType.I64, DType.BOOL) or 0 in node.shape:
        return None
    if isinstance(op, g.Full):
        return op.value, op.value
    if isinstance(op, g.Iota):
        return sym.bounds(op.value)
    if isinstance(op, g.Constant) and (value := weight_value(node)) is not None:
        return int(value.min()), int(value.max())
    if isinstance(op, g.View) and node.args[0] in known:
        ends = [*known[node.args[0]], *(() if op.mask == 1 else (op.fill.value,))]
        return min(ends), max(ends)
    if isinstance(op, g.ArgSort):
        return 0, max(sym.bounds(node.args[0].shape[op.dim])[1] - 1, 0)
    if isinstance(op, g.Scatter) and op.combine == "set" and all(arg in known for arg in node.args[:2]):
        ends = [*known[node.args[0]], *known[node.args[1]]]
        return min(ends), max(ends)
    if isinstance(op, g.Pointwise) and all(arg in known for arg in node.args):
        found = _pointwise_range(op.name, node.dtype, [known[arg] for arg in node.args])
        return found if found and node.dtype.lowest <= found[0] <= found[1] <= node.dtype.highest else None
    return None


def _pointwise_range(name: str, dtype: DType, operands: Sequence[Range]) -> Range | None:
    """The result may lie outside `dtype`, in which case the operator wraps."""
    (low, high), (other_low, other_high) = operands[0], operands[-1]
    if name == "where":
        taken = [operands[1]] * bool(high) + [operands[2]] * (not low)
        return min(least for least, _ in taken), max(most for _, most in taken)
    if name == "lt":
        return int(high < other_low), int(low < other_high)
    if name == "le":
        return int(high <= other_low), int(low <= other_high)
    if name in ("eq", "ne") or (name, dtype) == ("xor", DType.BOOL):
        equal = int(low == high == other_low == other_high), int(low <= other_high and other_low <= high)
        return equal if name == "eq" else (1 - equal[1], 1 - equal[0])
    if name == "minimum" or (name, dtype) == ("and", DType.BOOL):
        return min(low, other_low), min(high, other_high)
    if name == "maximum" or (name, dtype) == ("or", DType.BOOL):
        return max(low, other_low), max(high, other_high)
    if dtype is DType.BOOL:
        return (1 - high, 1 - low) if name == "not" else None
    if name in ("add", "sub"):
        return (low + other_low, high + other_high) if name == "add" else (low - other_high, high - other_low)
    if name in ("truncdiv", "fmod") and low >= 0 and 0 < other_low == other_high and math.isfinite(high):
        return (low // other_low, high // other_low) if name == "truncdiv" else (0, min(high, other_low - 1))
    return (low, high) if name == "cast" else None


def fold_ranges(graph: Graph, fates: Fates) -> Graph:
    known: dict[Node, Range] = {}

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if (found := _range(node, known)) is None:
            return None
        known[node] = found
        if not args or found[0] != found[1]:
            return None
        return b.full(int(found[0]), node.dtype, node.shape)

    return prune_as_folded(rewrite(graph, rule), fates)
