"""The gradients of pooling and of resizing."""

from collections.abc import Callable, Sequence
from typing import Any

from toolchain.compiler.frontend.core.op_builder import OpCall, static
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.ops.grid_sample import antialiasing_window
from toolchain.compiler.frontend.ops.interpolate import Scale, interpolation_taps, nearest_pixels, whole_factor
from toolchain.compiler.frontend.ops.pooling import PerDim, adaptive_bounds, window_divisor
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.shapes import replaced
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.pytorch.arguments import per_dim

ops = Table()


class _Readers:
    """For each input pixel of a pooling, the windows that hold it, as a view of shape [*leading, *pixels, *counts].

    `place` is given a pixel's coordinate, a number below its count, and the dimension of space. It returns the
    window's coordinate, and the condition that this window holds the pixel.
    """

    def __init__(self, c: OpCall, outputs: Shape, counts: Shape, place: Callable[[Sym, Sym, int], tuple[Sym, Sym]]):
        self.c, self.shape, rank = c, (*c.shape, *counts), len(counts)
        point = shapes.axes(self.shape)
        self.pixels = point[-2 * rank : -rank]
        windows, holds = zip(*map(place, self.pixels, point[-rank:], range(rank)))
        self.index = (*point[: -2 * rank], *windows)
        self.mask = sym.product([*holds, *map(sym.within, windows, outputs[-rank:])])

    def total(self, x: Node) -> Node:
        c = self.c
        terms = c.view(x, self.shape, self.index, self.mask)
        return c.reshape(c.reduce("sum", terms, range(len(c.shape), len(self.shape))), c.shape)


def _sliding_readers(c: OpCall, outputs: Shape, size: Shape, stride: Shape, padding: Shape) -> _Readers:
    def place(pixel: Sym, back: Sym, d: int) -> tuple[Sym, Sym]:
        padded = pixel + padding[d]
        return padded // stride[d] - back, sym.lt(padded % stride[d] + back * stride[d], size[d])

    return _Readers(c, outputs, tuple(map(sym.ceildiv, size, stride)), place)


def _adaptive_readers(c: OpCall, outputs: Shape, rank: int) -> _Readers:
    pairs = list(zip(c.shape[-rank:], outputs[-rank:]))

    def place(pixel: Sym, further: Sym, d: int) -> tuple[Sym, Sym]:
        n, m = pairs[d]
        window = pixel * m // n + further
        return window, 1 if n % m == 0 else sym.le(adaptive_bounds(window, n, m)[0], pixel)

    return _Readers(c, outputs, tuple(1 if n % m == 0 else sym.ceildiv(m, n) + 1 for n, m in pairs), place)


def _to_the_largest(c: OpCall, gradient: Node, chosen: Node, rank: int) -> Node:
    leading = c.shape[:-rank]
    zeros = c.full(0, c.dtype.compute, (*leading, sym.product(c.shape[-rank:])))
    index = (*shapes.axes(gradient.shape)[:-rank], g.looked_up(0))
    return c.reshape(c.scatter(zeros, c.widen(gradient), index, [c.fit(chosen, gradient.shape)], "sum"), c.shape)


def _shared_out(c: OpCall, readers: _Readers, gradient: Node, divisor: Callable[[Shape], Sym]) -> Node:
    space = gradient.shape[-len(readers.pixels) :]
    count = divisor(shapes.axes(space))
    divisors = c.cast(c.iota(count, () if isinstance(count, int) else space), c.dtype.compute)
    return readers.total(c.over(c.widen(gradient), divisors))


def _pooling_gradients(rank: int) -> None:
    @ops.lower(f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward")
    def max_pool(c: OpCall, gradient: Node, *rest: Any) -> Node:
        return _to_the_largest(c, gradient, rest[-1], rank)

    @ops.lower(f"avg_pool{rank}d_backward")
    def avg_pool(c: OpCall, gradient: Node, _: Node, size: PerDim, stride: PerDim, padding: PerDim, *rest: Any) -> Node:
        size, stride, padding = (per_dim(v, rank) for v in (size, stride or size, padding))
        divisor = window_divisor(c.shape[-rank:], size, stride, padding, *rest[1:])
        return _shared_out(c, _sliding_readers(c, gradient.shape, size, stride, padding), gradient, divisor)

    @ops.lower(f"_adaptive_avg_pool{rank}d_backward")
    def adaptive_avg_pool(c: OpCall, gradient: Node, _: Node) -> Node:
        def divisor(outputs: Shape) -> Sym:
            bounds = map(adaptive_bounds, outputs, c.shape[-rank:], gradient.shape[-rank:])
            return sym.product(stop - start for start, stop in bounds)

        if 0 in (*c.shape, *gradient.shape):
            return c.full(0, c.dtype, c.shape)
        return _shared_out(c, _adaptive_readers(c, gradient.shape, rank), gradient, divisor)


_pooling_gradients(2)
_pooling_gradients(3)


def _added_back(c: OpCall, base: Node, terms: Node, dim: int, pixels: Node) -> Node:
    """Adds each of `terms` to the pixel along `dim` that the forward operator took it from."""
    index = replaced(shapes.axes(terms.shape), dim, g.looked_up(0))
    return c.scatter(base, terms, index, [c.along(pixels, dim, len(terms.shape))], "sum")


def _scales(c: OpCall, gradient: Node, factors: Sequence[float | None], corners: bool) -> list[tuple[int, Scale]]:
    """As in eager, a size that stays ignores its factor."""
    found = []
    for dim, factor in enumerate(static(*factors), 2):
        ignored = 1 if corners else sym.eq(c.shape[dim], gradient.shape[dim])
        found.append((dim, Scale(c.shape[dim], gradient.shape[dim], None if ignored == 1 else factor, ignored)))
    return found


def _picking_gradient(exact: bool) -> Callable[..., Node]:
    def lower(c: OpCall, gradient: Node, _: Any, __: Any, *factors: float | None) -> Node:
        x = c.widen(gradient)
        for dim, scale in _scales(c, gradient, factors, False):
            shape = replaced(x.shape, dim, scale.source)
            if times := whole_factor(scale):
                copies = c.reshape(x, replaced(x.shape, dim, scale.source, times))
                x = c.reshape(c.reduce("sum", copies, (dim + 1,)), shape)
            else:
                x = _added_back(c, c.full(0, x.dtype, shape), x, dim, nearest_pixels(c, scale, exact))
        return x

    return lower


def _blending_gradient(cubic: bool) -> Callable[..., Node]:
    def lower(c: OpCall, gradient: Node, _: Any, __: Any, corners: bool, *factors: float | None) -> Node:
        x = c.widen(gradient)
        for dim, scale in _scales(c, gradient, factors, corners):
            if not scale.keeps():
                sums = c.full(0, x.dtype, replaced(x.shape, dim, scale.source))
                for pixels, weights in interpolation_taps(c, scale, corners, cubic, x.dtype):
                    sums = _added_back(c, sums, c.times(x, c.along(weights, dim, len(x.shape))), dim, pixels)
                x = sums
        return x

    return lower


def _antialiasing_gradient(radius: int) -> Callable[..., Node]:
    def lower(c: OpCall, gradient: Node, _: Any, __: Any, corners: bool, *factors: float | None) -> Node:
        x = c.widen(gradient)
        for dim, scale in _scales(c, gradient, factors, corners):
            if not scale.keeps():
                first, count, weights = (term.node for term in antialiasing_window(c, scale, corners, radius, x.dtype))
                spread = (scale.target, *[1] * (len(x.shape) - 1 - dim))
                terms = c.times(c.unsqueeze(x, -1), c.reshape(weights, (*spread, weights.shape[1])))
                *point, tap = shapes.axes(terms.shape)
                lookups = [c.reshape(limit, (*spread, 1)) for limit in (first, count)]
                zeros, index = c.full(0, x.dtype, replaced(x.shape, dim, scale.source)), g.looked_up(0) + tap
                x = c.scatter(zeros, terms, replaced(point, dim, index), lookups, "sum", sym.lt(tap, g.looked_up(1)))
        return x

    return lower


ops.lower("_upsample_bilinear2d_aa_backward")(_antialiasing_gradient(radius=1))
ops.lower("_upsample_bicubic2d_aa_backward")(_antialiasing_gradient(radius=2))
for _rank, _linear in enumerate(("linear", "bilinear", "trilinear"), 1):
    ops.lower(f"upsample_nearest{_rank}d_backward")(_picking_gradient(exact=False))
    ops.lower(f"_upsample_nearest_exact{_rank}d_backward")(_picking_gradient(exact=True))
    ops.lower(f"upsample_{_linear}{_rank}d_backward")(_blending_gradient(cubic=False))
ops.lower("upsample_bicubic2d_backward")(_blending_gradient(cubic=True))
