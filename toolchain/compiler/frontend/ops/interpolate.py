"""Nearest, linear and cubic interpolation.

A scale factor decides where each pixel is read, even if the size that it gives was rounded. But some of eager's kernels
ignore the factor where a size stays or doubles, and which do depends on the device, the layout and the sizes.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

from toolchain.compiler.frontend.core.functionalize import Ref
from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall, static
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import each_part
from toolchain.compiler.frontend.ops.support.terms import counting
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.shapes import replaced
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.pytorch.fakes import is_dense

ops = Table()
_SMALL_IMAGE = 128  # height plus width; up to here, the CPU resizes any image with its channels-last kernel


class Scale(NamedTuple):
    """How one dimension is resized."""

    source: Sym
    target: Sym
    factor: float | None = None
    ignored: Sym = 0  # the condition under which the sizes count, and not the factor

    def follows_sizes(self) -> bool:
        return not self.factor or (self.factor == int(self.factor) and self.source * int(self.factor) == self.target)

    def keeps(self) -> bool:
        return self.source == self.target and self.follows_sizes()

    def between_corners(self) -> "Scale":
        return Scale(self.source - 1, sym.maximum(self.target - 1, 1))

    def step(self, c: OpCall, dtype: DType) -> Node:
        """The distance between two output pixels, in input pixels."""
        if self.factor and (self.ignored == 0 or self.follows_sizes()):
            return c.full(1 / self.factor, dtype)
        ratio = c.over(c.tensor(self.source, dtype), c.tensor(self.target, dtype))
        if not self.factor:
            return ratio
        return c.where(c.cast(c.iota(self.ignored), DType.BOOL), ratio, 1 / self.factor)


def scales(c: OpCall, x: Node, given: Sequence[Any], ignored: Callable[[Sym, Sym], Sym]) -> list[tuple[int, Scale]]:
    """For each dimension of space, the last first. `given` are the operator's arguments that hold the factors."""
    count = len(x.shape) - 2
    factors = static(*(given[0] if given and isinstance(given[0], list) else (*given, *[None] * count)[:count]))
    found = []
    for dim, factor in enumerate(factors, 2):
        condition = ignored(x.shape[dim], c.shape[dim])
        found.append((dim, Scale(x.shape[dim], c.shape[dim], None if condition == 1 else factor, condition)))
    return found[::-1]


def whole_factor(scale: Scale) -> Sym:
    """Returns how many copies of each pixel the nearest one gives, if float32 finds them exactly, and otherwise 0."""
    times = sym.divide(scale.target, scale.source)[0] if scale.source != 0 else 0
    return times if times in (1, 2, 4, 8, 16) and scale.source * times == scale.target and scale.follows_sizes() else 0


def nearest_pixels(c: OpCall, scale: Scale, exact: bool) -> Node:
    centre = counting(c, scale.target, DType.F32).node
    position = c.times(c.plus(centre, 0.5) if exact else centre, scale.step(c, DType.F32))
    return c.clamp(c.cast(position, DType.I64), None, scale.source - 1)


def _nearest(c: OpCall, x: Node, dim: int, scale: Scale, exact: bool) -> Node:
    if times := whole_factor(scale):
        shape = replaced(x.shape, dim, scale.target)
        return c.view(x, shape, [i // times if d == dim else i for d, i in enumerate(shapes.axes(shape))])
    return c.take(x, dim, c.along(nearest_pixels(c, scale, exact), dim, len(x.shape)))


def _takes_channels_last_kernel(c: OpCall, x: Meta) -> Sym:
    shape, strides = x.example
    suits = len(shape) > 3 and is_dense(shape, strides, (0, *range(2, len(shape)), 1))
    small = sym.le(sym.total(c.shape[2:]), _SMALL_IMAGE) if len(shape) == 4 else 0
    return sym.either(sym.lt(3, x.shape[1]) if suits else 0, small)


def _picking(exact: bool) -> Callable[..., Any]:
    def lower(c: OpCall, image: Ref, _: Any, *factors: Any) -> Any:
        def ignored(n: Sym, m: Sym) -> Sym:
            if image.meta.device == "cuda":
                return sym.eq(n, m) if len(c.shape) == 4 else 0
            simple = sym.either(sym.eq(n, m), sym.eq(2 * n, m))
            return 0 if exact else simple * _takes_channels_last_kernel(c, image.meta)

        def resized(x: Node) -> Node:
            for dim, scale in scales(c, x, factors, ignored):
                x = _nearest(c, x, dim, scale, exact)
            return x

        return each_part(resized, image.read(c))

    return lower


def cubic_weights(c: OpCall, t: Node, a: float = -0.75) -> list[Node]:
    def near(d: Node) -> Node:
        return c.plus(c.times(c.times(c.minus(c.times(d, a + 2), a + 3), d), d), 1)

    def far(d: Node) -> Node:
        return c.minus(c.times(c.plus(c.times(c.minus(c.times(d, a), 5 * a), d), 8 * a), d), 4 * a)

    return [far(c.plus(t, 1)), near(t), near(c.minus(1, t)), far(c.minus(2, t))]


def interpolation_taps(c: OpCall, scale: Scale, corners: bool, cubic: bool, dtype: DType) -> list[tuple[Node, Node]]:
    """For each tap, the input pixel and the weight of every output pixel."""
    source, target = scale.source, scale.target
    centre = counting(c, target, dtype).node
    if corners:
        position = c.times(centre, scale.between_corners().step(c, dtype))
    else:
        position = c.minus(c.times(c.plus(centre, 0.5), scale.step(c, dtype)), 0.5)
        position = position if cubic else c.clamp(position, 0, None)
    below = c.clamp(c.pointwise("floor", position), None, source - 1)
    t = c.clamp(c.minus(position, below), 0, 1)
    weights = enumerate(cubic_weights(c, t) if cubic else [c.minus(1, t), t], -1 if cubic else 0)
    return [(c.clamp(c.plus(c.cast(below, DType.I64), k), 0, source - 1), weight) for k, weight in weights]


def _blending(cubic: bool) -> Callable[..., Any]:
    def lower(c: OpCall, x: Node, _: Any, corners: bool, *factors: Any) -> Any:
        if not x.dtype.is_float:
            return NotImplemented
        rank, unchanged = len(x.shape), sym.product(map(sym.eq, x.shape[2:], c.shape[2:]))

        def ignored(n: Sym, m: Sym) -> Sym:
            return 1 if corners else unchanged if c.metas[0].device == "cuda" else 0 if cubic else sym.eq(n, m)

        x = c.cast(x, x.dtype.compute)
        for dim, scale in scales(c, x, factors, ignored):
            if not scale.keeps():
                taps = interpolation_taps(c, scale, corners, cubic, x.dtype)
                terms = [c.times(c.take(x, dim, c.along(i, dim, rank)), c.along(w, dim, rank)) for i, w in taps]
                x = reduce(c.plus, terms)
        return x

    return lower


ops.alias("upsample_nearest1d upsample_nearest2d upsample_nearest3d")(_picking(exact=False))
ops.alias("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d")(_picking(exact=True))
ops.lower("upsample_linear1d upsample_bilinear2d upsample_trilinear3d")(_blending(cubic=False))
ops.lower("upsample_bicubic2d")(_blending(cubic=True))
