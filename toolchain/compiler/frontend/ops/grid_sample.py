"""Grid sampling, and resizing with antialiasing or in 8 bits."""

import itertools
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

from toolchain.compiler.frontend.core.op_builder import OpCall, static
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.ops.interpolate import Scale, cubic_weights, interpolation_taps, scales
from toolchain.compiler.frontend.ops.support.terms import Term, counting
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.shapes import replaced
from toolchain.compiler.ir.sym import Sym

ops = Table()
_NEAREST, _CUBIC = 1, 2
_ZEROS, _REFLECTION = 0, 2
_FEWEST_CHANNELS_TO_MOVE = 8


def _padded(position: Term, extent: Sym, padding: int, corners: bool) -> Term:
    if padding == _REFLECTION:
        low, span = (0, position.like(extent - 1)) if corners else (-0.5, position.like(extent))
        within_two = abs(position - low).apply("fmod", 2 * span)
        position = span.equals(0).where(0, (within_two > span).where(2 * span - within_two, within_two) + low)
    return position if padding == _ZEROS else position.clamp(0, extent - 1)


def _taps(coordinate: Term, extent: Sym, mode: int, padding: int, corners: bool) -> list[tuple[Node, Term]]:
    """The pixels along one dimension that a sample blends, with their weights. Those outside the image read 0."""
    size = coordinate.like(extent)
    position = (coordinate + 1) * ((size - 1) * 0.5) if corners else (coordinate + 1) * (size * 0.5) - 0.5
    position = position if mode == _CUBIC else _padded(position, extent, padding, corners)
    below = position.apply("round" if mode == _NEAREST else "floor")
    part = position - below
    if mode == _CUBIC:
        weights = enumerate(cubic_weights(part.c, part.node), -1)
        taps = [(_padded(below + k, extent, padding, corners), Term(part.c, weight)) for k, weight in weights]
    else:
        taps = [(below, part.like(1))] if mode == _NEAREST else [(below, 1 - part), (below + 1, part)]
    return [((pixel >= 0).where(pixel.clamp(None, extent), -1).to(DType.I64).node, weight) for pixel, weight in taps]


@ops.lower("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sample(c: OpCall, x: Node, grid: Node, mode: int, padding: int, corners: bool) -> Node:
    space = x.shape[2:]
    grid = c.unsqueeze(c.fit(c.widen(grid), (c.shape[0], *c.shape[2:], len(space))), 1)
    coordinates = [Term(c, c.select(grid, len(space) + 2, k)) for k in reversed(range(len(space)))]
    samples, pixels_in_image = (shapes.estimate(sym.product(shape)) for shape in (c.shape[2:], space))
    if shapes.estimate(x.shape[1]) >= _FEWEST_CHANNELS_TO_MOVE and 8 * samples >= pixels_in_image:
        x = c.relayout(x, innermost=1)  # a sample then reads each pixel's channels as one run
    taps = [_taps(p, n, mode, padding, corners) for p, n in zip(coordinates, space)]
    corners_and_weights = [
        ([pixel for pixel, _ in corner], reduce(Term.__mul__, (weight for _, weight in corner)))
        for corner in itertools.product(*taps)
    ]

    def sampled(first_channel: int, channels: Sym) -> Node:
        shape = replaced(c.shape, 1, channels)
        batch, channel, *_ = shapes.axes(shape)
        index = (batch, first_channel + channel, *map(g.looked_up, range(len(space))))
        terms = []
        for pixels, weight in corners_and_weights:
            value = Term(c, c.widen(c.view(x, shape, index, lookups=pixels)))
            terms.append(value if mode == _NEAREST else value * weight)
        return reduce(Term.__add__, terms).node

    if c.shape[1] not in (2, 3, 4) or len(corners_and_weights) > 4:
        return sampled(0, c.shape[1])
    # One kernel computes a few channels side by side, so the pixels' positions and weights are never stored.
    return c.concat([c.relayout(sampled(k, 1), len(c.shape) - 1) for k in range(static(c.shape[1])[0])], 1)


def _triangle(distance: Term) -> Term:
    return (1 - distance).clamp(0, None)


def _cubic(distance: Term) -> Term:
    whole = distance.apply("floor")
    far, near, *_ = cubic_weights(distance.c, (distance - whole).node, -0.5)
    return (whole < 1).where(near, (whole < 2).where(far, 0))


def _blended(x: Term, dim: int, first: Term, count: Term, weights: Term, peak: Term | None = None) -> Term:
    """Each row of `weights` makes one position of `dim`, from `count` pixels that start at `first`.

    Eager blends 8-bit images in fixed point, with as many fraction bits as keep the `peak` weight within 16 bits.
    """
    c, (target, taps) = x.c, weights.shape
    shape, spread = (*replaced(x.shape, dim, target), taps), (target, *[1] * (len(x.shape) - 1 - dim), taps)
    *point, tap = shapes.axes(shape)
    lookups = [limit.expand((target, 1)).reshape((*spread[:-1], 1)).node for limit in (first, count)]
    index = replaced(point, dim, g.looked_up(0) + tap)
    values = Term(c, c.view(x.node, shape, index, sym.lt(tap, g.looked_up(1)), lookups=lookups))
    if x.dtype.is_float:
        return (values * weights.reshape(spread)).reduce("sum", -1).reshape(shape[:-1])
    fits = 0.5 + (peak or weights).reduce("max").reshape(()) * (counting(c, 22, DType.F64) + 1).apply("exp2") < 2**15
    bits = fits.to(DType.I32).reduce("sum").reshape(())
    one = bits.like(1).apply("shl", bits)
    whole = (weights * one.to(DType.F64) + weights.like(0.5).apply("copysign", weights)).to(DType.I32)
    total = (values.to(DType.I32) * whole.reshape(spread)).reduce("sum", -1) + one.apply("shr", 1)
    return total.apply("shr", bits).clamp(0, 255).to(x.dtype).reshape(shape[:-1])


def antialiasing_window(c: OpCall, scale: Scale, corners: bool, radius: int, real: DType) -> tuple[Term, Term, Term]:
    """Returns, with a row for each output pixel, its first input pixel, how many it reads, and their weights."""
    source, target = scale.source, scale.target
    spans = scale.between_corners() if corners else scale
    step = Term(c, spans.step(c, real)) * (sym.lt(1, target) if corners else 1)
    widest = math.ceil(1 / spans.factor) if spans.factor else sym.ceildiv(spans.source, spans.target)
    taps = sym.minimum(2 * radius * sym.maximum(widest, 1) + 1, source)
    width = step.clamp(1, None)
    centre = (counting(c, target, real).reshape((target, 1)) + 0.5) * step
    first = (centre - width * radius + 0.5).to(DType.I64).clamp(0, None)
    end = (centre + width * radius + 0.5).to(DType.I64).clamp(None, source)
    pixels = first + counting(c, taps)
    inside = pixels < end
    weights = inside.where((_triangle if radius == 1 else _cubic)(abs(pixels.to(real) - centre + 0.5) / width), 0)
    total = weights.reduce("sum", 1)
    return first, end - first, total.equals(0).where(weights, weights / total)


def _antialiased(x: Term, dim: int, scale: Scale, corners: bool, radius: int) -> Term:
    return _blended(
        x, dim, *antialiasing_window(x.c, scale, corners, radius, x.dtype if x.dtype.is_float else DType.F64)
    )


def _eight_bit(x: Term, dim: int, scale: Scale, corners: bool, radius: int) -> Term:
    """Taps that fall past an edge add their weights to the edge's before those are rounded."""
    c = x.c
    taps = [
        (Term(c, c.unsqueeze(pixel, 1)), Term(c, c.unsqueeze(weight, 1)))
        for pixel, weight in interpolation_taps(c, scale, corners, radius == 2, DType.F64)
    ]
    pixels = taps[0][0] + counting(c, len(taps))
    sums = list(itertools.accumulate(pixels.equals(pixel).where(weight, 0) for pixel, weight in taps))
    peak = reduce(lambda a, b: a.apply("maximum", b), sums)
    return _blended(x, dim, taps[0][0], pixels.like(len(taps)), sums[-1], peak)


def _resizing(resize: Callable[..., Term], radius: int) -> Callable[..., Any]:
    def lower(c: OpCall, x: Node, _: Any, corners: bool, *factors: Any) -> Any:
        if resize is _eight_bit and x.dtype is not DType.U8:
            return NotImplemented
        image = Term(c, c.widen(x))
        on_cuda = c.metas[0].device == "cuda"
        steps = scales(c, x, factors, lambda n, m: 1 if corners else 0 if on_cuda else sym.eq(n, m))
        # Blending whole rows is the cheaper step, so it comes first if it shrinks. 8-bit pixels round in eager's order.
        if x.dtype.is_float and shapes.estimate(c.shape[2]) < shapes.estimate(x.shape[2]):
            steps.reverse()
        for dim, scale in steps:
            image = image if scale.keeps() else resize(image, dim, scale, corners, radius)
        return image.node

    return lower


for _name, _radius in (("bilinear", 1), ("bicubic", 2)):
    ops.lower(f"_upsample_{_name}2d_aa")(_resizing(_antialiased, _radius))
    ops.lower(f"upsample_{_name}2d.default upsample_{_name}2d.vec")(_resizing(_eight_bit, _radius))
