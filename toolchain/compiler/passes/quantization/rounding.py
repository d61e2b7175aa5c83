"""Recipes that round float weights [B, K, N] to codes and scales.

Codes and scales are separate blocks, each evaluated by PyTorch or by compiled code. They must agree on every scale, so
no recipe here has a float sum whose order is left open.
"""

import torch

from toolchain.compiler.ir import data, shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node, looked_up
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.passes.quantization.layouts import WORD_STEPS
from toolchain.compiler.passes.quantization.operands import QuantizedWeight
from toolchain.compiler.passes.quantization.products import in_whole_words

LARGEST_INT8, LARGEST_FLOAT8 = 127, 448
_LARGEST_SHORT_SUM = 126  # rounding four weights adds up to 2, and 128 * 255 fits in 16 bits
# The codes that a group's largest weight may be given. Beyond -8 and 7 it is clipped, for the sake of the others.
_CANDIDATES = (-8.0, -7.0, -7.2, -7.4, -7.6, -7.8, -8.15, -8.3, -8.45, -8.6, -8.8, -9.0, -9.3, 7.0, 7.25, 7.5)
_NO_FRACTION = 1.5 * 2**23  # the float32 values near this are the whole numbers
_ERROR_UNITS = 2.0**17  # a squared error of one step, as an integer


def scale_for(b: Builder, largest: Node, code: float) -> Node:
    """Returns the scale at which `largest` gets that code. It is never zero."""
    return b.pointwise("maximum", b.pointwise("div", largest, code), torch.finfo(torch.float32).tiny)


def clamped(b: Builder, x: Node, low: float, high: float) -> Node:
    return b.pointwise("minimum", b.pointwise("maximum", x, low), high)


def to_bytes(b: Builder, whole: Node, dtype: DType) -> Node:
    """Casts floats that are in the type's range. A direct cast would go through int64."""
    return b.cast(b.cast(whole, DType.I32), dtype)


def float_columns(r: Builder, matrices: Node) -> Node:
    """Returns float32 [B, N, K], which is how most weights lie in memory."""
    return r.cast(r.transpose(matrices), DType.F32)


def _shared(r: Builder, recipe: Node) -> Node:
    """Returns the recipe as a constant of its own, which can be evaluated once for all the blocks that need it."""
    return r.stored(data.prepared(recipe))


def largest_short_sum(r: Builder, columns: Node) -> Node:
    """Returns the largest magnitude that each column's short sums reach, for inputs from 0 to 1.

    x86 without VNNI multiplies bytes into 16-bit lanes, which saturate. The kernel adds four products in such a lane:
    two neighbours of one word, and those in the same places of the next. Weights whose `short_sums` is set keep both
    the positive and the negative ones of each such four to a total of 128, so that no input can overflow the lane.
    """
    words = r.chunks(columns, 2 * WORD_STEPS, 0)
    totals = []
    for signed in (words, r.pointwise("neg", words)):
        part = r.pointwise("maximum", signed, 0)
        first, second, third, fourth = (r.slice(part, 3, start, 2, 2) for start in (0, 1, WORD_STEPS, WORD_STEPS + 1))
        totals.append(r.pointwise("add", r.pointwise("add", first, second), r.pointwise("add", third, fourth)))
    return r.reshape(r.reduce("max", r.pointwise("maximum", *totals), (2, 3)), (*columns.shape[:2], 1))


def to_int8(matrices: Node, short_sums_of: Sym = 0) -> QuantizedWeight:
    """`short_sums_of` asks for short sums. It is the number of channels, which the kernel pads to whole words."""
    r = Builder()
    columns = float_columns(r, matrices)
    scales = scale_for(r, r.reduce("max", r.pointwise("abs", columns), (2,)), LARGEST_INT8)
    if short_sums_of:
        largest = largest_short_sum(r, in_whole_words(r, columns, 2, short_sums_of))
        scales = r.pointwise("maximum", scales, scale_for(r, largest, _LARGEST_SHORT_SUM))
    scales = _shared(r, scales)
    codes = to_bytes(r, r.pointwise("round", r.pointwise("div", columns, scales)), DType.I8)
    return QuantizedWeight(r.transpose(codes), 8, r.transpose(scales), short_sums=bool(short_sums_of))


def to_float8(matrices: Node) -> QuantizedWeight:
    r = Builder()
    columns = float_columns(r, matrices)
    scales = _shared(r, scale_for(r, r.reduce("max", r.pointwise("abs", columns), (2,)), LARGEST_FLOAT8))
    codes = r.cast(clamped(r, r.pointwise("div", columns, scales), -LARGEST_FLOAT8, LARGEST_FLOAT8), DType.F8E4M3)
    return QuantizedWeight(r.transpose(codes), 8, r.transpose(scales))


def _nearest_nibble(r: Builder, x: Node) -> Node:
    """Rounds by an addition, since the portable kernels that replace weights have no instruction for it."""
    return r.pointwise("sub", r.pointwise("add", clamped(r, x, -8, 7), _NO_FRACTION), _NO_FRACTION)


def _error_weights(r: Builder, groups: Node, extreme: Node, importance: Node | None) -> Node:
    """Returns how much each weight's error counts, up to 1. A model misses a large weight more than its size tells."""
    relative = r.pointwise("div", r.pointwise("abs", groups), r.pointwise("maximum", r.pointwise("abs", extreme), 1))
    weights = r.pointwise("add", r.pointwise("mul", relative, 2 / 3), 1 / 3)
    return r.pointwise("mul", weights, importance) if importance else weights


def _best_scales(r: Builder, groups: Node, importance: Node | None) -> Node:
    """Returns the int8 scale [B, N, G, 1] that gives each of `groups` [B, N, G, group] its least weighted error."""
    high, low = r.reduce("max", groups, (3,)), r.reduce("min", groups, (3,))
    extreme = r.pointwise("where", r.pointwise("lt", high, r.pointwise("neg", low)), low, high)
    ideal = r.pointwise("div", extreme, r.constant(torch.tensor(_CANDIDATES)))
    size = clamped(r, r.pointwise("round", r.pointwise("abs", ideal)), 1, LARGEST_INT8)
    candidates = r.pointwise("copysign", size, ideal)  # [B, N, G, C]

    shape = (*candidates.shape, groups.shape[3])
    *outer, which, within = shapes.axes(shape)
    inverse = r.view(r.pointwise("div", 1, candidates), shape, (*outer, which))
    exact = r.pointwise("mul", r.view(groups, shape, (*outer, within)), inverse)
    error = r.pointwise("sub", exact, _nearest_nibble(r, exact))
    weights = r.view(_error_weights(r, groups, extreme, importance), shape, (*outer, within))
    squares = r.pointwise("mul", r.pointwise("mul", error, error), weights)
    # An error is under 7 steps, so the sum of 256 fits in int32. Integers give the same sum in any order.
    terms = r.cast(r.pointwise("mul", squares, _ERROR_UNITS), DType.I32)
    totals = r.cast(r.reshape(r.reduce("sum", terms, (4,)), candidates.shape), DType.F32)
    best = r.reduce("argmin", r.pointwise("mul", totals, r.pointwise("mul", candidates, candidates)), (3,))
    point = shapes.axes(best.shape)
    return to_bytes(r, r.view(candidates, best.shape, (*point[:3], looked_up(0)), lookups=[best]), DType.I8)


def _importance(r: Builder, mean_square: torch.Tensor, group: int) -> Node:
    """Returns [G, group]: how much an error in each weight counts, from 0 to 1 within its group."""
    groups = torch.nn.functional.pad(mean_square.double(), (0, -len(mean_square) % group)).view(-1, group)
    # A channel that was quiet in calibration may not be so later.
    groups = groups + 0.02 * groups.mean(1, keepdim=True) + torch.finfo(torch.float32).tiny
    return r.constant((groups / groups.amax(1, keepdim=True)).float())


def to_int4(matrices: Node, group: int, mean_square: torch.Tensor | None = None) -> QuantizedWeight:
    """Each group has an int8 scale, which is searched, and each column a float one.

    `mean_square` is that of each input channel. It weighs the errors, so that they are least in the product's result.
    """
    r = Builder()
    columns = float_columns(r, matrices)
    column_scales = _shared(r, scale_for(r, r.reduce("max", r.pointwise("abs", columns), (2,)), 7 * LARGEST_INT8))
    groups = r.chunks(r.pointwise("div", columns, column_scales), group, 0)
    importance = None if mean_square is None else _importance(r, mean_square, group)
    scales = _shared(r, _best_scales(r, groups, importance))
    nibbles = _nearest_nibble(r, r.pointwise("div", groups, r.cast(scales, DType.F32)))
    whole = r.reshape(to_bytes(r, nibbles, DType.I8), (*groups.shape[:2], groups.shape[2] * group))
    codes, scales = r.slice(whole, 2, 0, columns.shape[2]), r.reshape(scales, scales.shape[:3])
    return QuantizedWeight(
        r.transpose(codes), 4, r.transpose(column_scales), group, r.transpose(scales), rounds_left=True
    )
