"""Finds where folding would store a large weight wider than the model does. The kernels widen it as they read it."""

from collections.abc import Set

from toolchain.compiler.ir import data, shapes, sym
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Data, Graph, Node
from toolchain.compiler.passes.weights import behind_views, is_weight, is_widened

_LARGE_BYTES = 1 << 13
_LARGE_VECTOR_BYTES = 1 << 19  # of floats: a bias is added in float32, however many columns its product has
_UNPACKING = (g.Pointwise("shr"), g.Pointwise("and"))


def _bytes(node: Node) -> int:
    return shapes.estimate(sym.product(node.shape)) * node.dtype.size


def _is_large(node: Node) -> bool:
    is_vector = node.dtype.is_float and len(node.shape) < 2
    return _bytes(node) >= (_LARGE_VECTOR_BYTES if is_vector else _LARGE_BYTES)


def _narrow_nodes(graph: Graph, foldable: Set[Node]) -> dict[Node, frozenset[Data]]:
    """Returns the nodes that are made from a large weight in a narrow or packed form, with the large data in each.

    A mask is no such weight: passes must see its values.
    """
    sources: dict[Node, frozenset[Data]] = {}
    narrow: dict[Node, frozenset[Data]] = {}
    for node in (node for node in graph.nodes if node in foldable):
        if isinstance(node.op, g.Constant):
            sources[node] = frozenset([node.op.data] if _is_large(node) else [])
            is_narrow = node.dtype.size <= 2
        else:
            sources[node] = frozenset[Data]().union(*(sources[arg] for arg in node.args))
            is_narrow = node.op in _UNPACKING or any(arg in narrow for arg in node.args)
        if is_narrow and sources[node] and node.dtype is not DType.BOOL:
            narrow[node] = sources[node]
    return narrow


def widening_nodes(graph: Graph, foldable: Set[Node]) -> set[Node]:
    """Returns the widened values that folding would store, and the steps that lead to them from the narrow ones."""
    narrow = _narrow_nodes(graph, foldable)

    def is_wide(node: Node) -> bool:
        return node in narrow and is_widened(_bytes(node), sum(map(data.byte_count, narrow[node])))

    read = [arg for node in graph.nodes if node not in foldable for arg in node.args]
    stored = {behind_views(node) for node in (*read, *graph.results())}
    # Parts that are each small may be wide together, as the two halves of each byte are.
    totals: dict[frozenset[Data], int] = {}
    for node in (node for node in stored if node in narrow and node.args):
        totals[narrow[node]] = totals.get(narrow[node], 0) + _bytes(node)
    too_wide = {leaves for leaves, total in totals.items() if is_widened(total, sum(map(data.byte_count, leaves)))}
    found = {node for node in stored if node.args and narrow.get(node) in too_wide}
    for node in reversed(graph.nodes):
        for arg in node.args if node in found else ():
            if arg in narrow and not is_weight(arg) and (is_wide(arg) or not arg.dtype.is_narrow_float):
                found.add(arg)
    return found
