"""Products and convolutions: their operands' layouts, and sums of products for those that no matrix tile suits."""

from dataclasses import replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import in_panels
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.lowering.algorithms.reductions import reduce
from toolchain.compiler.passes.matrices import as_matrices, laid_out, matrix_index, stored_index
from toolchain.compiler.passes.pack_weights import is_direct
from toolchain.compiler.passes.weights import behind_views
from toolchain.compiler.target import Target

FEW_CHANNELS = 16
MOST_MERGED_CHANNELS = 64  # the same limit on the CPU, for an input that is copied anyway


def _sum_of_products(b: Builder, target: Target, left: Node, right: Node, node: Node) -> Node:
    """Sums over the dimensions that the operands have beyond those of `node`."""
    logical = node.dtype is DType.BOOL
    products = b.pointwise("and" if logical else "mul", b.cast(left, node.dtype), b.cast(right, node.dtype))
    dims = tuple(range(len(node.shape), len(left.shape)))
    return b.reshape(reduce(b, target, "max" if logical else "sum", products, dims), node.shape)


def _matmul_as_sum(b: Builder, target: Target, node: Node, a: Node, w: Node) -> Node:
    shape = (*node.shape, a.shape[-1])
    *outer, column, depth = shapes.axes(shape)
    right = b.view(w, shape, (*outer[: len(w.shape) - 2], depth, column))
    return _sum_of_products(b, target, b.view(a, shape, (*outer, depth)), right, node)


def matmul(b: Builder, target: Target, op: g.Matmul, node: Node, a: Node, w: Node) -> Node | None:
    if op.encoding:
        return None
    one_column = node.shape[-1] == 1 and not op.panel
    if a.dtype is DType.I8 and not one_column:
        # A GPU's integer matrix instructions read both operands along the sum.
        return b.matmul(a, b.relayout(w, len(w.shape) - 2)) if target.device == "cuda" else None
    return _matmul_as_sum(b, target, node, a, w) if one_column or not node.dtype.is_float else None


def _conv_as_sum(b: Builder, target: Target, op: g.Conv, node: Node, x: Node, w: Node) -> Node:
    shape = (*node.shape, *w.shape[1:])
    point = shapes.axes(shape)
    (batch, out, *positions), (channel, *window) = point[: len(node.shape)], point[len(node.shape) :]
    index, mask = op.source(x.shape, tuple(positions), tuple(window))
    group = out // (node.shape[1] // op.groups)
    left = b.view(x, shape, (batch, group * w.shape[1] + channel, *index), mask)
    return _sum_of_products(b, target, left, b.view(w, shape, (out, channel, *window)), node)


def conv(b: Builder, target: Target, op: g.Conv, node: Node, x: Node, w: Node) -> Node:
    source = behind_views(x)
    scattered = isinstance(source.op, g.Input) and (source is not x or (source.op.strides or (0, 0))[1] != 1)
    direct = not op.encoding and (is_direct(node, target) or not node.dtype.is_float)
    depthwise = w.shape[1] == 1 and node.shape[1] == op.groups
    if direct and target.device == "cpu" and (not depthwise or (scattered and shapes.estimate(node.shape[-1]) >= 24)):
        op, x = _with_padding_stored(b, op, node, x, w)
        return _conv_as_sum(b, target, op, node, b.relayout(x, len(x.shape) - 1), w)
    # With the padding in memory, a row of the window and its few channels form one contiguous run.
    few = MOST_MERGED_CHANNELS if scattered and target.device == "cpu" and op.dilation[-1] == 1 else FEW_CHANNELS
    if op.groups == 1 and shapes.estimate(x.shape[1]) < few and w.shape[-1] != 1:
        (op, x), scattered = _with_padding_stored(b, op, node, x, w), True
    if scattered:
        x = b.relayout(x, 1)
    if target.panel and not (direct or op.panel or op.encoding or node.dtype is DType.F64):
        op, w = replace(op, panel=target.panel), _in_panels(b, op, w, target.panel)
    return _conv_as_sum(b, target, op, node, x, w) if direct else b.add(op, (x, w), node.dtype, node.shape)


def _in_panels(b: Builder, op: g.Conv, w: Node, panel: int) -> Node:
    """Packs weights that are known only in the call. Every pixel reads them, so that pays at once."""
    packed = laid_out(b, as_matrices(b, op, w), in_panels(panel))
    stored = b.relayout(packed, len(packed.shape) - 1)
    return b.view(stored, w.shape, stored_index(in_panels(panel), matrix_index(op, w.shape)))


def _with_padding_stored(b: Builder, op: g.Conv, node: Node, x: Node, w: Node) -> tuple[g.Conv, Node]:
    """The same convolution with no padding, and its padded input."""
    sizes = zip(node.shape[2:], op.stride, w.shape[2:], op.dilation)
    reach = [(n - 1) * stride + (k - 1) * dilation + 1 for n, stride, k, dilation in sizes]
    return replace(op, padding=(0,) * len(reach), fill=0), b.pad(
        x, (0, 0, *op.padding), (*x.shape[:2], *reach), op.fill
    )
