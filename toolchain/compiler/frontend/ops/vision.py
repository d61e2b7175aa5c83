"""torchvision's operators for detection. Those whose loops depend on the data have kernels in opaque/vision/."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path

from toolchain.compiler.frontend.core.op_builder import OpCall, static
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.ops.indexing import compacted
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.opaque import NativeCode, PerDevice, TritonCode, TritonConfig
from toolchain.compiler.ir.sym import Sym
from toolchain.runtime.fallback import TensorRef, encode_call

ops = Table()

_KERNELS = Path(__file__).parents[1] / "opaque" / "vision"
_BOXES_IN_A_BLOCK = 64
_READS_FOR_A_BIN = 16  # four pixels for each of four samples
_MOST_CHANNELS_IN_A_BLOCK = 256


def _kernels(
    name: str, arguments: Mapping[str, object], sizes: int, grid: Sequence[Sym], warps: int, strided: bool = False
) -> PerDevice:
    """`arguments` and `grid` are for the Triton kernel."""
    texts = tuple((key, str(value)) for key, value in arguments.items())
    module, config = (_KERNELS / "kernels.py").read_text(encoding="utf-8"), TritonConfig((), tuple(grid), warps, 1)
    return PerDevice(
        NativeCode(name, _KERNELS / "kernels.cpp", ("-fno-exceptions", "-fno-trapping-math"), strided=strided),
        TritonCode(name, module, texts, ("i64",) * sizes, (config,), fuses_multiply_add=False),
    )


@ops.lower("torchvision::nms")
def nms(c: OpCall, boxes: Node, scores: Node, threshold: float) -> Node:
    """The kernel takes the boxes as [4, count], best first, and sets a flag for each that a kept one overlaps."""
    count, threshold = boxes.shape[0], float(*static(threshold))
    if count == 0:
        return c.full(0, DType.I64, (0,))
    order = c.argsort(c.fit(scores, (count,)), 0, descending=True)
    ranked = c.take(c.transpose(c.cast(boxes, boxes.dtype.compute)), 1, order)
    flags = c.full(0, DType.I32, (count + 2,))
    arguments = {"boxes": "in0", "dropped": "out0", "count": "n0", "THRESHOLD": threshold, "BLOCK": _BOXES_IN_A_BLOCK}
    code = _kernels("nms", arguments, 1, (sym.ceildiv(sym.size("n0"), _BOXES_IN_A_BLOCK), 1, 1), warps=8)
    call = encode_call("torchvision.nms", [TensorRef(0), TensorRef(1), threshold], {})
    (dropped,) = c.results(g.Opaque((flags.type,), code, call, (count,), aliases=((0, 1),)), ranked, flags)
    return compacted(c, c.compare("eq", c.slice(dropped, 0, 0, count), 0), [order])[0]


@ops.lower("torchvision::roi_align")
def roi_align(
    c: OpCall, x: Node, regions: Node, scale: float, rows: Sym, columns: Sym, ratio: int, aligned: bool
) -> Node:
    """The kernel gives the bins with the channels last. It takes the images so too, if that repays their copy."""
    (batch, _, height, width), count = x.shape, regions.shape[0]
    channels, scale, ratio = static(x.shape[1], scale, ratio)
    if 0 in c.shape:
        return c.full(0, c.dtype, c.shape)
    c.require(sym.le(1, batch * height * width), "roi_align needs an image with at least one pixel")
    c.checked(c.select(regions, 1, 0), batch)
    bin_count = count * rows * columns
    is_last = channels >= 8 and shapes.estimate(bin_count) * _READS_FOR_A_BIN > shapes.estimate(batch * height * width)
    operands = c.permute(c.widen(x), (0, 2, 3, 1)) if is_last else c.widen(x), c.cast(regions, c.dtype.compute)
    block = min(1 << (channels - 1).bit_length(), _MOST_CHANNELS_IN_A_BLOCK)
    sizes = {"batch": batch, "height": height, "width": width, "rows": rows, "columns": columns}
    arguments = {
        **{"images": "in0", "regions": "in1", "result": "out0"},
        **{name: f"n{k}" for k, name in enumerate(sizes, 1)},
        **{"CHANNELS": channels, "SCALE": float(scale), "RATIO": ratio, "ALIGNED": int(aligned), "BLOCK": block},
        "CHANNELS_LAST": is_last,
    }
    grid = (sym.size("n0"), sym.ceildiv(channels, block), 1)
    code = _kernels("roi_align", arguments, 1 + len(sizes), grid, warps=1, strided=not is_last)
    call = encode_call("torchvision.roi_align", [TensorRef(0), TensorRef(1), float(scale), ratio, aligned, is_last], {})
    bins = g.TensorType(c.dtype.compute, (count, rows, columns, channels))
    (result,) = c.results(g.Opaque((bins,), code, call, (bin_count, *sizes.values())), *operands)
    return c.permute(result, (0, 3, 1, 2))


@ops.lower("torchvision::deform_conv2d")
def deform_conv2d(c: OpCall, x: Node, weight: Node, offset: Node, mask: Node, bias: Node, *settings: int) -> Node:
    """Samples each window into a row of a matrix, which is then multiplied by the weights."""
    *window, groups, offset_groups, uses_mask = static(*settings)
    (batch, outputs, rows, columns), (_, per_group, kernel_rows, kernel_columns) = c.shape, weight.shape
    channels, taps = x.shape[1], kernel_rows * kernel_columns
    c.require(sym.eq(channels, per_group * groups), "the input's channels must be those of the weight's groups")
    c.require(sym.eq(channels % offset_groups, 0), "the offset's groups must divide the input's channels")
    for extent, size, kernel, (stride, padding, dilation) in zip(
        x.shape[2:], (rows, columns), weight.shape[2:], (window[0::2], window[1::2])
    ):
        expected = (extent + 2 * padding - dilation * (kernel - 1) - 1) // stride + 1
        c.require(sym.eq(size, expected), f"the offset must have the output's size {expected}, not {size}")
    points = (batch, rows, columns, taps, offset_groups, 1)
    b, row, column, tap, group, _ = shapes.axes(points)

    def position(dim: int, output: Sym, within: Sym) -> Term:
        stride, padding, dilation = window[dim::2]
        moves = c.fit(c.widen(offset), (batch, 2 * offset_groups * taps, rows, columns))
        moved = Term(c, c.view(moves, points, (b, 2 * (group * taps + tap) + dim, row, column)))
        regular = moved.like(c.iota(output * stride - padding + within * dilation, points))
        return (regular + moved).clamp(-2, x.shape[2 + dim] + 1)

    samples = _bilinear(c, x, position(0, row, tap // kernel_columns), position(1, column, tap % kernel_columns))
    if uses_mask:
        factors = c.fit(c.widen(mask), (batch, offset_groups * taps, rows, columns))
        samples = samples * c.view(factors, points, (b, group * taps + tap, row, column))
    pixels = batch * rows * columns
    left = c.reshape(c.relayout(samples.to(c.dtype).node, 5), (pixels, taps, groups, per_group))
    left = c.reshape(c.permute(left, (2, 0, 1, 3)), (groups, pixels, taps * per_group))
    right = c.permute(c.reshape(c.cast(weight, c.dtype), (groups, outputs // groups, per_group, taps)), (0, 3, 2, 1))
    sums = c.matmul(left, c.reshape(right, (groups, taps * per_group, outputs // groups)))
    sums = c.plus(sums, c.reshape(c.widen(bias), (groups, 1, outputs // groups)))
    return c.permute(c.reshape(c.permute(sums, (1, 0, 2)), (batch, rows, columns, outputs)), (0, 3, 1, 2))


def _bilinear(c: OpCall, images: Node, y: Term, x: Term) -> Term:
    """Samples at [batch, rows, columns, taps, groups, 1] points each group's channels. Outside the image is zero."""
    shape = (*y.shape[:-1], images.shape[1] // y.shape[-2])
    b, *_, group, channel = shapes.axes(shape)
    index, pixels = (b, group * shape[-1] + channel, g.looked_up(0), g.looked_up(1)), c.relayout(images, 1)

    def neighbours(at: Term) -> list[tuple[Node, Term]]:
        low = at.apply("floor")
        number = low.to(DType.I32).to(DType.I64)
        return [(number.node, 1 - (at - low)), ((number + 1).node, at - low)]

    first, *others = (
        down * across * c.widen(c.view(pixels, shape, index, lookups=[row, column]))
        for (row, down), (column, across) in itertools.product(neighbours(y), neighbours(x))
    )
    return sum(others, first)
