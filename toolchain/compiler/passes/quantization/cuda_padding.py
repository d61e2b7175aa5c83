"""Lets an integer convolution on the GPU pad with the code 0, whatever its input's zero point is.

Asynchronous copies fill only with zeros. So the zero point's share of a sum is taken off for the part of the window
that lies inside the image. That part differs only near the edges, so a small table has it for each kind of place.
"""

import torch

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.passes.quantization.operands import QuantizedWeight
from toolchain.compiler.passes.weights import store


def _places(conv: Node, dim: int) -> tuple[torch.Tensor, Sym]:
    """Returns which points of the window lie inside at each kind of place along `dim`, and the kind of a result."""
    op, (x, weight) = conv.op, conv.args
    assert isinstance(op, g.Conv)
    size, window, count = (shapes.estimate(node.shape[2 + dim]) for node in (x, weight, conv))
    read = torch.arange(count)[:, None] * op.stride[dim] - op.padding[dim] + torch.arange(window) * op.dilation[dim]
    inside, position = (read >= 0) & (read < size), shapes.axes(conv.shape)[2 + dim]
    whole = inside.all(1).nonzero().flatten().tolist()
    if not whole:
        return inside, position
    first, last = whole[0], whole[-1]
    kinds = torch.cat([inside[: first + 1], inside[last + 1 :]])
    return kinds, sym.minimum(position, first) + sym.maximum(position - last, 0)


def sums_inside(b: Builder, conv: Node, weight: QuantizedWeight, zero: int) -> Node | None:
    """Returns what the convolution, padded with 0, gives for an image that holds nothing but `zero`.

    Returns None if it reads no padding, or if the image's size is dynamic.
    """
    dims, (groups, _, columns) = range(len(conv.shape) - 2), weight.codes.shape
    if not all(isinstance(size, int) for size in conv.args[0].shape[2:]):
        return None
    insides, kinds = zip(*(_places(conv, dim) for dim in dims))
    if all(inside.all() for inside in insides):
        return None
    r, (_, channels, *window) = Builder(), conv.args[1].shape
    by_points = r.reshape(r.cast(weight.codes, DType.I32), (groups, sym.product(window), channels, columns))
    table = r.permute(r.reduce("sum", by_points, (2,)), (1, 2, 0, 3))  # [points, 1, groups, columns]
    counts = [len(inside) for inside in insides]
    for dim, inside in enumerate(insides):  # the points along one dimension become its kinds of places
        before, after = sym.product(counts[:dim]), sym.product(window[dim + 1 :]) * groups * columns
        terms = r.pointwise(
            "mul", r.reshape(table, (before, 1, window[dim], after)), r.constant(inside.int()[..., None])
        )
        table = r.reduce("sum", terms, (2,))
    stored = store(b, r.reshape(r.pointwise("mul", table, zero), (*counts, groups * columns)), f"{weight.name}.sum")
    return b.view(stored, conv.shape, (*kinds, shapes.axes(conv.shape)[1]))
