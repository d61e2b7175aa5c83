"""Fourier transforms, their frequencies, and window functions."""

import math
from collections.abc import Callable, Sequence

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Complex, Value, each_part
from toolchain.compiler.frontend.ops.support.terms import Term, counting
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

ops = Table()
_LONGEST_DYNAMIC = 8192  # a transform of dynamic length is a product with its matrix


def _along(c: OpCall, x: Value, dim: int, op: g.Fourier, kept: Sym) -> Value:
    """The first `kept` elements of the transform along `dim`."""
    if not isinstance(op.length, int):
        message = f"a Fourier transform's length, {op.length}, must be at most {_LONGEST_DYNAMIC} if it is dynamic"
        c.require(sym.le(op.length, _LONGEST_DYNAMIC), message)
    given = (x.re, x.im) if isinstance(x, Complex) else (x,)
    signal = [c.unsqueeze(c.transpose(c.widen(part), dim, -1), 0) for part in given]
    parts = [c.transpose(c.select(part, 0, 0), dim, -1) for part in c.fourier(op, signal, kept)]
    return parts[0] if op.hermitian else Complex(*parts)


def _normalized(c: OpCall, x: Value, lengths: Sequence[Sym], how: int) -> Value:
    """`how` is 0 for no scaling, 1 to divide by the root of the signal's size, and 2 by the size."""
    size = c.tensor(sym.product(lengths), c.dtype.compute)
    return each_part(lambda part: c.over(part, size if how == 2 else c.pointwise("sqrt", size)), x) if how else x


def _transform(c: OpCall, x: Value, dims: Sequence[int], normalization: int, forward: bool) -> Value:
    lengths = [x.shape[dim] for dim in dims]
    for dim in reversed(dims):
        x = _along(c, x, dim, g.Fourier(x.shape[dim], inverse=not forward), c.shape[dim])
    return _normalized(c, x, lengths, normalization)


ops.complex("_fft_c2c")(_transform)
ops.complex("_fft_r2c")(lambda c, x, dims, normalization, onesided: _transform(c, x, dims, normalization, True))


@ops.complex("_fft_c2r")
def to_real(c: OpCall, z: Value, dims: Sequence[int], normalization: int, length: Sym) -> Value:
    """The last of `dims` holds half of a spectrum, whose other half is its mirrored conjugate."""
    *others, dim = dims
    for other in others:
        z = _along(c, z, other, g.Fourier(z.shape[other], inverse=True), z.shape[other])
    half = each_part(lambda part: c.slice(part, dim, 0, length // 2 + 1), z)
    signal = _along(c, half, dim, g.Fourier(length, inverse=True, hermitian=True), length)
    return _normalized(c, signal, [c.shape[d] for d in dims], normalization)


def _frequencies(signed: bool) -> Callable[..., Node]:
    def lower(c: OpCall, length: Sym, spacing: float) -> Node:
        (k,) = shapes.axes(c.shape)
        cycles = c.cast(c.iota(k - length * sym.le(length, 2 * k) if signed else k, c.shape), DType.F64)
        return c.over(cycles, c.times(c.tensor(length, DType.F64), spacing))

    return lower


ops.lower("fft_fftfreq")(_frequencies(signed=True))
ops.lower("fft_rfftfreq")(_frequencies(signed=False))


def _window(curve: Callable[..., Term]) -> Callable[..., Node]:
    """`curve` takes the angle, from 0 to 2 pi across the window, and the window's own parameters."""

    def lower(c: OpCall, length: Sym, periodic: bool = True, *parameters: float) -> Node:
        angle = counting(c, length, DType.F64) * (2 * math.pi) / (length if periodic else length - 1)
        return angle.like(length).equals(1).where(1, curve(angle, *parameters)).node

    return lower


ops.lower("hann_window")(_window(lambda t: 0.5 - 0.5 * t.apply("cos")))
ops.lower("hamming_window")(_window(lambda t, alpha=0.54, beta=0.46: alpha - beta * t.apply("cos")))
ops.lower("blackman_window")(_window(lambda t: 0.42 - 0.5 * t.apply("cos") + 0.08 * (2 * t).apply("cos")))
ops.lower("bartlett_window")(_window(lambda t: 1 - abs(t / math.pi - 1)))
