"""Fourier transforms of any length, from those that one kernel computes.

A long transform is factored into two shorter ones. One of a long prime length becomes a convolution, by Bluestein's
method. Short lengths that the kernels lack, and dynamic ones, are products with the transform's matrix.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.evaluation import constant_value
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.target import Target

Signal = Sequence[Node]  # the real part, and the imaginary part if there is one

_LONGEST_MATRIX = 256  # twice that for a real signal or result
_FEWEST_SIGNALS = 8
_LARGEST_TABLE = 1 << 17  # elements; more roots of unity are computed where they are needed


class Transforms:
    def __init__(self, b: Builder, target: Target) -> None:
        self.b, self.target = b, target

    def transform(self, op: g.Fourier, x: Signal, kept: Sym) -> Signal:
        """The first `kept` elements of the transform along the last dimension."""
        length, real = op.length, op.hermitian or len(x) == 1
        if not isinstance(length, int):
            return self._by_matrix(op, x, kept)
        if self._has_kernel(length, x[0]):
            return self.b.fourier(op, x, kept)
        if length <= _LONGEST_MATRIX * (2 if real else 1):
            return self._by_matrix(op, x, kept)
        shorter = max(k for k in range(1, math.isqrt(length) + 1) if length % k == 0)
        if shorter == 1:
            return self._by_convolution(op, x, length, kept)
        return (self._hermitian_in_two_steps if op.hermitian else self._in_two_steps)(op, x, shorter, kept)

    def _has_kernel(self, length: int, x: Node) -> bool:
        rest = length
        for prime in self.target.fourier_radices:
            while rest % prime == 0:
                rest //= prime
        # The CPU's lanes run across signals, so a few long ones are first cut into many.
        signals = shapes.estimate(sym.product(x.shape[:-1]))
        too_few = self.target.device == "cpu" and length > _LONGEST_MATRIX and signals < _FEWEST_SIGNALS
        return rest == 1 and 1 < length <= self.target.fourier_bytes // x.dtype.size and not too_few

    def _roots(self, turns: Sym, shape: Shape, length: Sym, inverse: bool, dtype: DType) -> Signal:
        """exp(2 pi i turns / length), or for a forward transform its conjugate. `turns` is a formula over `shape`."""
        b = self.b
        remainder = b.pointwise("fmod", b.iota(turns, shape), b.iota(length))  # so that the angle is exact
        angle = b.pointwise("mul", b.cast(remainder, DType.F64), 2 * math.pi if inverse else -2 * math.pi)
        angle = b.pointwise("div", angle, b.cast(b.iota(length), DType.F64))
        parts = [b.cast(b.pointwise(name, angle), dtype) for name in ("cos", "sin")]
        if isinstance(length, int) and sym.bounds(sym.product(shape))[1] <= _LARGEST_TABLE:
            return [b.constant(constant_value(part)) for part in parts]
        return parts

    def _times(self, x: Signal, y: Signal, multiply: str = "mul") -> Signal:
        """The complex product, by elements or by "matmul". `x` may be real."""
        b = self.b

        def product(left: Node, right: Node) -> Node:
            return b.matmul(left, right) if multiply == "matmul" else b.pointwise("mul", left, right)

        if len(x) == 1:
            return [product(x[0], part) for part in y]
        return [
            b.pointwise("sub", product(x[0], y[0]), product(x[1], y[1])),
            b.pointwise("add", product(x[0], y[1]), product(x[1], y[0])),
        ]

    def _conjugated_where(self, condition: Sym, x: Signal) -> Signal:
        """`condition` is a formula over the shape of `x`."""
        b = self.b
        chosen = b.cast(b.iota(condition, x[0].shape), DType.BOOL)
        return [x[0], b.pointwise("where", chosen, b.pointwise("neg", x[1]), x[1])]

    def _unfolded(self, half: Signal, length: Sym, shape: Shape, position: Sym) -> Signal:
        """A hermitian signal at `position`, a formula over `shape`, from its first half."""
        outer = shapes.axes(shape)[: len(half[0].shape) - 1]
        index = (*outer, sym.minimum(position, length - position))
        re, im = self._conjugated_where(sym.lt(length, 2 * position), [self.b.view(p, shape, index) for p in half])
        # The elements that mirror themselves are real, whatever was given.
        paired = self.b.iota(sym.le(1, position) * (1 - sym.eq(2 * position, length)), shape)
        return [re, self.b.pointwise("where", self.b.cast(paired, DType.BOOL), im, 0)]

    def _whole(self, op: g.Fourier, x: Signal) -> Signal:
        shape = (*x[0].shape[:-1], op.length)
        return self._unfolded(x, op.length, shape, shapes.axes(shape)[-1]) if op.hermitian else x

    def _by_matrix(self, op: g.Fourier, x: Signal, kept: Sym) -> Signal:
        column, row = shapes.axes((kept, op.length))
        roots = self._roots(row * column, (kept, op.length), op.length, op.inverse, x[0].dtype)
        return self._times(self._whole(op, x), [self.b.permute(part, (1, 0)) for part in roots], "matmul")

    def _swapped(self, x: Signal) -> Signal:
        rank = len(x[0].shape)
        return [self.b.permute(part, (*range(rank - 2), rank - 1, rank - 2)) for part in x]

    def _twiddled(self, op: g.Fourier, x: Signal) -> Signal:
        shape = x[0].shape[-2:]
        return self._times(x, self._roots(sym.product(shapes.axes(shape)), shape, op.length, op.inverse, x[0].dtype))

    def _in_two_steps(self, op: g.Fourier, x: Signal, first: int, kept: Sym) -> Signal:
        """The signal as a matrix of `first` rows: its columns are transformed, and then its rows.

        For a real signal, half of the rows are enough. The others' elements are conjugates of theirs.
        """
        b, outer, second = self.b, x[0].shape[:-1], op.length // first
        rows = first // 2 + 1 if len(x) == 1 else first
        columns = self._swapped([b.reshape(part, (*outer, first, second)) for part in x])
        columns = self.transform(replace(op, length=first), columns, rows)
        result = self.transform(replace(op, length=second), self._twiddled(op, self._swapped(columns)), second)
        result = [b.relayout(part, len(outer)) for part in result]
        shape = (*outer, kept)
        *point, k = shapes.axes(shape)
        row, column = k % first, k // first
        mirrored = sym.le(rows, row)
        index = (*point, row + mirrored * (first - 2 * row), column + mirrored * (second - 1 - 2 * column))
        result = [b.view(part, shape, index) for part in result]
        return self._conjugated_where(mirrored, result) if len(x) == 1 else result

    def _hermitian_in_two_steps(self, op: g.Fourier, x: Signal, last: int, kept: Sym) -> Signal:
        """The steps of a real signal's transform, taken backward."""
        b, outer, first = self.b, x[0].shape[:-1], op.length // last
        shape = (*outer, last // 2 + 1, first)
        row, column = shapes.axes(shape)[-2:]
        rows = self._unfolded(x, op.length, shape, row + last * column)
        rows = self.transform(g.Fourier(first, op.inverse), rows, first)
        columns = self.transform(replace(op, length=last), self._swapped(self._twiddled(op, rows)), last)
        return [b.slice(b.reshape(self._swapped(columns)[0], (*outer, op.length)), len(outer), 0, kept)]

    def _by_convolution(self, op: g.Fourier, x: Signal, length: int, kept: Sym) -> Signal:
        b, dtype, last = self.b, x[0].dtype, len(x[0].shape) - 1
        size = 1 << (2 * length - 2).bit_length()
        (k,) = shapes.axes((length,))
        chirp = self._roots(k * k, (length,), 2 * length, op.inverse, dtype)
        distance = torch.arange(size).minimum(size - torch.arange(size))
        angle = (distance * distance % (2 * length)).double() * (math.pi / length * (-1 if op.inverse else 1))
        response = torch.fft.fft(torch.polar((distance < length).double(), angle), norm="forward")
        padded = [b.pad(p, [0] * (last + 1), (*p.shape[:-1], size)) for p in self._times(self._whole(op, x), chirp)]
        spectrum = self.transform(g.Fourier(size, inverse=False), padded, size)
        filtered = self._times(spectrum, [b.constant(part.to(dtype.torch)) for part in (response.real, response.imag)])
        result = self.transform(g.Fourier(size, inverse=True), filtered, kept)
        return self._times(result, [b.slice(part, 0, 0, kept) for part in chirp])
