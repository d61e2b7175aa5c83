"""Fourier transforms as products with DFT matrices. A long transform is factored into short ones."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from toolchain.compiler.frontend.core.op_builder import OpCall as Call
from toolchain.compiler.frontend.core.op_builder import replaced
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Complex, Value, each_part
from toolchain.compiler.frontend.ops.complex_numbers import product
from toolchain.compiler.frontend.ops.support.terms import Term, counting
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

ops = Table()
_UNFACTORED = 256  # up to this length, one product is faster than two and a pass between them
_LONGEST_MATRIX = 8192


def _roots(c: Call, rows: Sym, columns: Sym, length: Sym, sign: int) -> Complex:
    """exp(sign 2 pi i row column / length). The turns are reduced as integers, so the angle is exact."""
    row, column = (c.iota(shapes.axes(shape)[0], shape) for shape in ((rows, 1), (columns,)))
    turns = c.cast(c.pointwise("fmod", c.times(row, column), length), DType.F64)
    angle = c.over(c.times(turns, sign * 2 * math.pi), length)
    return Complex(*(c.cast(c.pointwise(name, angle), c.dtype.compute) for name in ("cos", "sin")))


def _last(c: Call, x: Value, sign: int, kept: Sym) -> Complex:
    """The first `kept` elements of the transform of the last dimension."""
    *lead, length = x.shape
    first = 1
    if isinstance(length, int) and length > _UNFACTORED:
        first = max(k for k in range(1, math.isqrt(length) + 1) if length % k == 0)
    if first == 1:
        message = f"a Fourier transform's length, {length}, must be at most {_LONGEST_MATRIX} if it is dynamic or prime"
        c.require(sym.le(length, _LONGEST_MATRIX), message)
        roots = _roots(c, length, kept, length, sign)
        if isinstance(x, Complex):
            return product(c, x, roots, c.matmul)
        return Complex(c.matmul(x, roots.re), c.matmul(x, roots.im))
    second = length // first
    columns = _last(c, each_part(lambda part: c.transpose(c.reshape(part, (*lead, first, second))), x), sign, first)
    turned = product(c, columns, _roots(c, second, first, length, sign), c.times)
    rows = _last(c, each_part(c.transpose, turned), sign, second)
    parts = (c.reshape(c.transpose(part), x.shape) for part in (rows.re, rows.im))
    return Complex(*(c.slice(part, len(lead), 0, kept) for part in parts))


def _along(c: Call, x: Value, dim: int, sign: int, kept: Sym) -> Complex:
    def rows(part: Node) -> Node:
        return c.unsqueeze(c.transpose(c.widen(part), dim, -1), 0)

    z = _last(c, each_part(rows, x), sign, kept)
    return Complex(*(c.transpose(c.select(part, 0, 0), dim, -1) for part in (z.re, z.im)))


def _normalized(c: Call, x: Value, lengths: Sequence[Sym], how: int) -> Value:
    """`how` is 0 for no scaling, 1 to divide by the root of the signal's size, and 2 by the size."""
    size = c.tensor(sym.product(lengths), c.dtype.compute)
    return each_part(lambda part: c.over(part, size if how == 2 else c.pointwise("sqrt", size)), x) if how else x


def _transform(c: Call, x: Value, dims: Sequence[int], normalization: int, forward: bool) -> Value:
    lengths = [x.shape[dim] for dim in dims]
    for dim in reversed(dims):
        x = _along(c, x, dim, -1 if forward else 1, c.shape[dim])
    return _normalized(c, x, lengths, normalization)


ops.complex("_fft_c2c")(_transform)
ops.complex("_fft_r2c")(lambda c, x, dims, normalization, onesided: _transform(c, x, dims, normalization, True))


@ops.complex("_fft_c2r")
def to_real(c: Call, z: Any, dims: Sequence[int], normalization: int, length: Sym) -> Value:
    """The last of `dims` holds half of a spectrum, whose other half is its mirrored conjugate."""
    *others, dim = dims
    for other in others:
        z = _along(c, z, other, 1, z.shape[other])
    shape = replaced(z.shape, dim, length)
    point = shapes.axes(shape)
    mirrored = replaced(point, dim, sym.minimum(point[dim], length - point[dim]))
    re, im = (c.view(c.widen(part), shape, mirrored) for part in (z.re, z.im))
    own_half = c.cast(c.iota(sym.le(2 * point[dim], length), shape), DType.BOOL)
    signal = _along(c, Complex(re, c.where(own_half, im, c.pointwise("neg", im))), dim, 1, length).re
    return _normalized(c, signal, [c.shape[d] for d in dims], normalization)


def _frequencies(signed: bool) -> Callable[..., Node]:
    def lower(c: Call, length: Sym, spacing: float) -> Node:
        (k,) = shapes.axes(c.shape)
        cycles = c.cast(c.iota(k - length * sym.le(length, 2 * k) if signed else k, c.shape), DType.F64)
        return c.over(cycles, c.times(c.tensor(length, DType.F64), spacing))

    return lower


ops.lower("fft_fftfreq")(_frequencies(signed=True))
ops.lower("fft_rfftfreq")(_frequencies(signed=False))


def _window(curve: Callable[..., Term]) -> Callable[..., Node]:
    """`curve` takes the angle, from 0 to 2 pi across the window, and the window's own parameters."""

    def lower(c: Call, length: Sym, periodic: bool = True, *parameters: float) -> Node:
        angle = counting(c, length, DType.F64) * (2 * math.pi) / (length if periodic else length - 1)
        return angle.like(length).equals(1).where(1, curve(angle, *parameters)).node

    return lower


ops.lower("hann_window")(_window(lambda t: 0.5 - 0.5 * t.apply("cos")))
ops.lower("hamming_window")(_window(lambda t, alpha=0.54, beta=0.46: alpha - beta * t.apply("cos")))
ops.lower("blackman_window")(_window(lambda t: 0.42 - 0.5 * t.apply("cos") + 0.08 * (2 * t).apply("cos")))
ops.lower("bartlett_window")(_window(lambda t: 1 - abs(t / math.pi - 1)))
