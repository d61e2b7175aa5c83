"""The gradients of a convolution, as convolutions and matrix products."""

from collections.abc import Sequence
from typing import Any

from toolchain.compiler.frontend.core.op_builder import OpCall, static
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.ops.products import transposed_convolution
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.pytorch.arguments import per_dim

ops = Table()
_FEW_CHANNELS = 16  # too few to fill a matrix tile's columns


class _WeightGradient:
    """For each weight, the sum over all output pixels of the result's gradient times the input that the weight read."""

    def __init__(self, c: OpCall, x: Node, gradient: Node, op: g.Conv, weight: Shape) -> None:
        self.c, self.x, self.gradient, self.op, self.weight = c, x, gradient, op, weight
        self.outputs, self.inputs, self.window = weight[0] // op.groups, weight[1], weight[2:]
        self.pixels = (gradient.shape[0], *gradient.shape[2:])

    def _inputs_at(self, shape: Shape, group: sym.Sym, channel: sym.Sym, taps: Shape, pixel: Shape) -> Node:
        place, inside = self.op.source(self.x.shape, pixel[1:], taps)
        return self.c.view(self.x, shape, (pixel[0], group * self.inputs + channel, *place), inside)

    def _gradients_at(self, shape: Shape, group: sym.Sym, output: sym.Sym, pixel: Shape) -> Node:
        return self.c.view(self.gradient, shape, (pixel[0], group * self.outputs + output, *pixel[1:]))

    def _gradient_matrices(self) -> Node:
        """Returns [groups, outputs, pixels]."""
        shape = (self.op.groups, self.outputs, sym.product(self.pixels))
        group, output, pixel = shapes.axes(shape)
        return self._gradients_at(shape, group, output, shapes.unflatten(pixel, self.pixels))

    def as_sum(self) -> Node:
        c, shape, rank = self.c, (*self.weight, *self.pixels), len(self.weight)
        (row, channel, *taps), pixel = shapes.axes(shape)[:rank], shapes.axes(shape)[rank:]
        group = row // self.outputs
        inputs = self._inputs_at(shape, group, channel, tuple(taps), pixel)
        terms = c.times(c.widen(inputs), c.widen(self._gradients_at(shape, group, row % self.outputs, pixel)))
        return c.reshape(c.reduce("sum", terms, range(rank, len(shape))), self.weight)

    def as_product(self) -> Node:
        """The columns are the outputs, and the rows are the window and the inputs."""
        c, groups, count = self.c, self.op.groups, sym.product(self.pixels)
        left_shape = (groups, *self.window, self.inputs, count)
        group, *taps, channel, pixel = shapes.axes(left_shape)
        left = self._inputs_at(left_shape, group, channel, tuple(taps), shapes.unflatten(pixel, self.pixels))
        sums = c.matmul(left, c.relayout(c.transpose(self._gradient_matrices()), 2))
        row, channel, *taps = shapes.axes(self.weight)
        return c.view(sums, self.weight, (row // self.outputs, *taps, channel, row % self.outputs))

    def as_product_for_each_tap(self) -> Node:
        """The columns are the inputs, which a channels-last copy of the image makes contiguous."""
        c, batch, count = self.c, (self.op.groups, *self.window), sym.product(self.pixels)
        left_shape, right_shape = (*batch, self.outputs, count), (*batch, count, self.inputs)
        group, *_, output, pixel = shapes.axes(left_shape)
        left = c.view(c.relayout(self._gradient_matrices(), 2), left_shape, (group, output, pixel))
        self.x = c.relayout(self.x, 1)
        group, *taps, pixel, channel = shapes.axes(right_shape)
        right = self._inputs_at(right_shape, group, channel, tuple(taps), shapes.unflatten(pixel, self.pixels))
        row, channel, *taps = shapes.axes(self.weight)
        return c.view(c.matmul(left, right), self.weight, (row // self.outputs, *taps, row % self.outputs, channel))

    def fastest(self) -> Node:
        if 0 in self.pixels:
            return self.c.full(0, self.x.dtype, self.weight)
        if shapes.estimate(self.inputs) >= _FEW_CHANNELS:
            return self.as_product_for_each_tap()
        return self.as_product() if shapes.estimate(self.outputs) >= _FEW_CHANNELS // 2 else self.as_sum()


@ops.lower("convolution_backward")
def convolution_backward(
    c: OpCall, gradient: Node, x: Node, weight: Node, _: Any, stride: Any, padding: Any, dilation: Any, *rest: Any
) -> Sequence[Node | None]:
    transposed, _, groups, wanted = rest
    rank = len(weight.shape) - 2
    stride, padding, dilation = (static(*per_dim(values, rank)) for values in (stride, padding, dilation))
    op = g.Conv(stride, padding, dilation, *static(groups))
    results: list[Node | None] = [None, None, None]
    if wanted[0]:
        space = x.shape[2:]
        results[0] = (
            c.conv(gradient, weight, op, space)
            if transposed
            else transposed_convolution(c, gradient, weight, op, space)
        )
    if wanted[1]:
        read, written = (gradient, x) if transposed else (x, gradient)
        results[1] = _WeightGradient(c, read, written, op, weight.shape).fastest()
    if wanted[2]:
        results[2] = c.reshape(c.reduce("sum", c.widen(gradient), (0, *range(2, rank + 2))), gradient.shape[1:2])
    return results
