"""Restates `W @ x` as the transpose of `x' @ W'` where that lets W be quantised, since only right operands are."""

from collections.abc import Callable

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import joined, prune, rewrite
from toolchain.compiler.passes.weights import constant_nodes, is_plain_view


def _one_matrix(left: Node) -> Node:
    """Returns the matrix that a batch only repeats, or else the batch."""
    if not (isinstance(left.op, g.View) and is_plain_view(left) and left.args[0].shape == left.shape[-2:]):
        return left
    return left.args[0] if (left.op.index, left.op.mask) == (shapes.axes(left.shape)[-2:], 1) else left


def weights_to_the_right(graph: Graph, is_wanted: Callable[[Node], bool]) -> Graph:
    """`is_wanted` is asked about each product as it would be."""
    constants, new = constant_nodes(graph), dict[Node, Node]()

    def turned(b: Builder, weight: Node, x: Node) -> Node:
        return b.matmul(b.transpose(x), b.transpose(weight))

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        new.update(zip(node.args, args))
        if node.op != g.Matmul() or not node.dtype.is_float or len(args[0].shape) != len(args[1].shape):
            return None
        weight, x = _one_matrix(node.args[0]), node.args[1]
        if weight not in constants or x in constants or not is_wanted(turned(Builder(), weight, x)):
            return None
        b.origins = joined(node.args[0].origins if weight is not node.args[0] else (), node.origins)
        return b.transpose(turned(b, new[weight], args[1]))

    return prune(rewrite(graph, rule))
