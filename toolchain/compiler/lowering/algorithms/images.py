"""Sums over the pixels of an image whose channels lie innermost, as a convolution leaves them, on the CPU.

A channel's pixels are then far apart, and a loop over all of them would use a few bytes of each cache line. So the sum
takes two stages. The first adds up short stretches of pixels for all channels, and reads memory in its order.
"""

from typing import NamedTuple

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.lowering.layouts import is_reshape
from toolchain.compiler.passes.pack_weights import is_direct
from toolchain.compiler.passes.weights import is_plain_view
from toolchain.compiler.target import Target

FEWEST_PIXELS, FEWEST_CHANNELS = 196, 16
SHORTEST_STRETCH, LONGEST_STRETCH = 8, 64
_FARTHEST = 32  # nodes between a sum and the convolution that decides its operand's layout


def _convolution_behind(x: Node) -> Node | None:
    """Follows pointwise operators and reshapes, which keep a layout, from `x` to a convolution."""
    count, waiting = sym.product(x.shape), [x]
    for _ in range(_FARTHEST):
        if not waiting or isinstance((node := waiting.pop(0)).op, g.Conv):
            break
        if isinstance(node.op, g.Pointwise | g.Norm) or (is_plain_view(node) and is_reshape(node)):
            waiting += [arg for arg in node.args if sym.product(arg.shape) == count]
    return node if isinstance(node.op, g.Conv) else None


class Image(NamedTuple):
    """An operand, reshaped so that its last dimension is the pixels."""

    shape: Shape
    dims: tuple[int, ...]  # that are summed
    stretch: int  # pixels that the first stage adds up


def as_image(target: Target, x: Node, dims: tuple[int, ...]) -> Image | None:
    """Returns None if a sum of `x` is better in one stage. `x` is a post-grad node, so convolutions are still whole."""
    rank = len(x.shape)
    are_last = dims == tuple(range(rank - len(dims), rank))
    if not (target.device == "cpu" and x.dtype.is_float and are_last and (conv := _convolution_behind(x))):
        return None
    pixels, depthwise = sym.product(conv.shape[2:]), conv.args[1].shape[1] == 1
    if not isinstance(pixels, int) or (is_direct(conv, target) and not depthwise):
        return None
    if pixels < FEWEST_PIXELS or shapes.estimate(conv.shape[1]) < FEWEST_CHANNELS:
        return None
    first = next((d for d in dims if d and sym.product(x.shape[d:]) == pixels), None)
    stretch = next((n for n in range(LONGEST_STRETCH, SHORTEST_STRETCH - 1, -1) if pixels % n == 0), None)
    if first is None or stretch is None:
        return None
    return Image((*x.shape[:first], pixels), tuple(range(dims[0], first + 1)), stretch)


def _by_channel(b: Builder, x: Node, image: Image, pixels: Sym) -> Node:
    return b.reshape(x, (image.shape[0], sym.product(image.shape[1:-1]), pixels))


def total(b: Builder, x: Node, image: Image) -> Node:
    """Returns the sum, with the rank of `image.shape`."""
    *outer, pixels = image.shape
    count = pixels // image.stretch
    stretches = b.reshape(x, (outer[0], sym.product(outer[1:]), count, image.stretch))
    return b.reduce("sum", b.reshape(b.reduce("sum", stretches, [3]), (*outer, count)), image.dims)


def norm(b: Builder, op: g.Norm, x: Node, image: Image) -> Node:
    """A group or an instance norm. Each pass subtracts the mean anew, which costs less than storing the difference."""
    apply, count = b.pointwise, sym.product(x.shape[d] for d in op.dims)
    divisor = count if isinstance(count, int) else b.cast(b.iota(count), x.dtype)

    def spread(statistic: Node) -> Node:
        return b.relayout(_by_channel(b, b.expand(statistic, (*image.shape[:-1], 1)), image, 1), 1)

    def centered() -> Node:
        return apply("sub", _by_channel(b, x, image, image.shape[-1]), center)

    center = spread(apply("div", total(b, x, image), divisor))
    offset = centered()
    variance = apply("div", total(b, apply("mul", offset, offset), image), divisor)
    return b.reshape(apply("mul", centered(), spread(apply("rsqrt", apply("add", variance, op.eps)))), x.shape)
