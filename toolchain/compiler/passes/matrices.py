"""Sees the weights of any product as a batch of matrices [B, K, N], and stores such matrices in a layout.

A convolution's batch is its groups. Its K counts the window first and the channel last, to match channels-last images.
"""

import math

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.encoding import Digit, Layout
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape, Sym

ProductOp = g.Matmul | g.Conv


def as_matrices(r: Builder, op: ProductOp, weight: Node) -> Node:
    """Returns [B, K, N] for anything that has the shape of the operator's weights."""
    if isinstance(op, g.Matmul):
        return r.reshape(weight, (sym.product(weight.shape[:-2]), *weight.shape[-2:]))
    channels_last = r.permute(weight, (0, *range(2, len(weight.shape)), 1))
    columns = r.reshape(channels_last, (op.groups, weight.shape[0] // op.groups, sym.product(weight.shape[1:])))
    return r.permute(columns, (0, 2, 1))


def matrix_index(op: ProductOp, shape: Shape) -> Shape:
    """Returns where in `as_matrices` each element of weights of this shape is."""
    point = shapes.axes(shape)
    if isinstance(op, g.Matmul):
        return shapes.flatten(point[:-2], shapes.dense_strides(shape[:-2])), *point[-2:]
    width, window = shape[0] // op.groups, (*shape[2:], shape[1])
    return point[0] // width, shapes.flatten((*point[2:], point[1]), shapes.dense_strides(window)), point[0] % width


def _count(digit: Digit, extent: Sym) -> Sym:
    return digit.count or sym.ceildiv(extent, digit.step)


def laid_out(r: Builder, matrices: Node, layout: Layout) -> Node:
    """Returns [B, *digits], padded with zeros."""
    batch, depth, width = matrices.shape
    extents = {"k": depth, "n": width}
    # Splitting the axes and ordering the digits are two views, each of which is plain strides for the interpreter.
    order = sorted(range(len(layout)), key=lambda d: (layout[d].axis, -layout[d].step, layout[d].count))
    counts = [_count(layout[d], extents[layout[d].axis]) for d in order]
    padded = [sym.product(count for d, count in zip(order, counts) if layout[d].axis == axis) for axis in "kn"]
    split = r.reshape(r.pad(matrices, (0, 0, 0), (batch, *padded)), (batch, *counts))
    return r.permute(split, (0, *(1 + order.index(d) for d in range(len(layout)))))


def stored_index(layout: Layout, index: Shape) -> Shape:
    """Returns where in `laid_out` the element at (batch, k, n) is."""
    batch, k, n = index
    quotients = [(k if digit.axis == "k" else n) // digit.step for digit in layout]
    return batch, *(value % digit.count if digit.count else value for value, digit in zip(quotients, layout))


def digits_in_word(layout: Layout, codes: int) -> int:
    """Returns how many of the layout's last digits count the `codes` that share a word."""
    return next(k for k in range(1, len(layout)) if math.prod(digit.count for digit in layout[-k:]) == codes)
