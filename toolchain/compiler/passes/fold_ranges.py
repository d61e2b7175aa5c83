"""Folds the integers and comparisons that are the same for every element, whatever the dynamic sizes are.

Constant folding stops at a dynamic size. So a slice of stored positions would keep its index checks, and a mask such as
`arange(n) >= 0` would make an attention's bias differ from row to row. Likewise the positions that a sort gives need
no check when they are used as indices.
"""

from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import Fates, prune_as_folded, rewrite
from toolchain.compiler.passes.spans import Spans


def fold_ranges(graph: Graph, fates: Fates) -> Graph:
    spans = Spans()

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        span = spans.of(node) if args and not node.dtype.is_float else None
        if span is None or span.low != span.high or node.dtype not in (DType.I32, DType.I64, DType.BOOL):
            return None
        return b.full(span.low, node.dtype, node.shape)

    return prune_as_folded(rewrite(graph, rule), fates)
