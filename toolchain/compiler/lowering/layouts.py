"""Finds the view that is to blame for an order of dimensions in memory, so that a strided access is charged to it."""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.passes.weights import is_plain_view

_FARTHEST = 64  # nodes between an output and the view that decides its layout


def is_reshape(view: Node) -> bool:
    """Whether a plain view keeps its source's elements in their row-major order."""
    assert isinstance(view.op, g.View)
    in_source = shapes.flatten(view.op.index, shapes.dense_strides(view.args[0].shape))
    return in_source == shapes.flatten(shapes.axes(view.shape), shapes.dense_strides(view.shape))


def output_layout(output: Node, strides: Shape) -> str:
    """Returns the post-grad view that gave an output its strides, or "" if they are row-major.

    Eager's operators hand their operand's layout on. So this is the first view that reorders the elements, since the
    operator that last changed their number.
    """
    point = shapes.axes(output.shape)
    if shapes.flatten(point, strides) == shapes.flatten(point, shapes.dense_strides(output.shape)):
        return ""
    node, found, count = output, "", sym.product(output.shape)
    for _ in range(_FARTHEST):
        if is_plain_view(node) and not is_reshape(node):
            found = node.origins[0]
        operands = [arg for arg in node.args if sym.product(arg.shape) == count]
        if not operands or not isinstance(node.op, g.Pointwise | g.View | g.Scan | g.Relayout):
            break
        node = operands[0]
    return found
