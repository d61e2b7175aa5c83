"""Lets a product read weights that are 8-bit only at run time, such as an input's, with no widened copy of them."""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import joined, prune, rewrite
from toolchain.compiler.passes.weights import behind_views, is_unmasked_view
from toolchain.compiler.target import Target


def _widening(operand: Node) -> Node | None:
    """Returns the cast from 8 bits that the operand is, or is a view of."""
    while is_unmasked_view(operand):
        operand = operand.args[0]
    is_cast = operand.op == g.Pointwise("cast") and operand.dtype in (DType.F16, DType.BF16, DType.F32)
    return operand if is_cast and (operand.args[0].dtype is DType.I8 or operand.args[0].dtype.is_float8) else None


def _codes(b: Builder, operand: Node) -> Node:
    """Returns the same views of the cast's operand."""
    if not isinstance(operand.op, g.View):
        return operand.args[0]
    source = _codes(b, operand.args[0])
    b.origins = operand.origins
    return b.view(source, operand.shape, operand.op.index)


def read_given_codes(graph: Graph, target: Target) -> Graph:
    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != g.Matmul() or not (right := _widening(args[1])):
            return None
        if not isinstance(behind_views(right.args[0]).op, g.Input | g.State):
            return None
        left = _widening(args[0]) if right.args[0].dtype.is_float8 and "fp8" in target.quantize_modes else None
        left = left if left and left.args[0].dtype is right.args[0].dtype else None
        if left is None and target.device != "cpu":  # a GPU widens only weights that were laid out for it
            return None
        operands = _codes(b, args[0]) if left else args[0], _codes(b, args[1])
        b.origins = joined(left.origins if left else (), right.origins, node.origins)
        return b.add(node.op, operands, node.dtype, node.shape)

    return prune(rewrite(graph, rule))
