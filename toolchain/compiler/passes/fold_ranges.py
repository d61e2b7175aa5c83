"""Folds the integers and comparisons that are the same for every element, whatever the dynamic sizes are.

Constant folding stops at a dynamic size. So a slice of stored positions would keep its index checks, and a mask such as
`arange(n) >= 0` would make an attention's bias differ from row to row.
"""

from collections.abc import Mapping

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import Fates, prune, rewrite, settle
from toolchain.compiler.passes.weights import weight_value
from toolchain.trace.record.origins import Fate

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
    if op in (g.Pointwise("lt"), g.Pointwise("le")) and all(arg in known for arg in node.args):
        (low, high), (other_low, other_high) = (known[arg] for arg in node.args)
        if op == g.Pointwise("lt"):
            return int(high < other_low), int(low < other_high)
        return int(high <= other_low), int(low <= other_high)
    return None


def fold_ranges(graph: Graph, fates: Fates) -> Graph:
    known: dict[Node, Range] = {}

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if (found := _range(node, known)) is None:
            return None
        known[node] = found
        if not args or found[0] != found[1]:
            return None
        return b.full(int(found[0]), node.dtype, node.shape)

    folded = rewrite(graph, rule)
    gone: Fates = {}
    pruned = prune(folded, gone)
    settle(fates, gone, Fate.FOLDED)
    return pruned
