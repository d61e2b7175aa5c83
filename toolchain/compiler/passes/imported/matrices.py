"""Describes dequantised weights as a `QuantizedWeight`: finds their groups, and the fewest bits that hold them."""

from collections.abc import Hashable
from dataclasses import dataclass, replace

from toolchain.compiler.ir import data, shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import Shift
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.intervals import Span
from toolchain.compiler.passes.imported.dequantization import Dequantization, read_dequantization
from toolchain.compiler.passes.imported.recipes import narrowest_type, opened, sampled, variety
from toolchain.compiler.passes.quantization.operands import QuantizedWeight
from toolchain.compiler.passes.spans import Spans
from toolchain.compiler.passes.weights import is_widened, weight_name, weight_value

_SMALLEST_GROUP = 8
_SHORTEST_NIBBLES = 32  # fewer steps of the sum would be mostly padding
_WHOLE_IN_FLOAT16 = 2048
_NEGLIGIBLE_BYTES = 4096


@dataclass(frozen=True)
class Found:
    weight: QuantizedWeight
    bias: int = 0  # by how much the model's codes exceed these
    row_scales: Node | None = None  # float32 [K]: a further scale, for each step of the sum

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind are still of that kind when they are put side by side."""
        w = self.weight
        types = [x and x.dtype for x in (w.codes, w.column_scales, w.scales, w.shifts)]
        return self.bias, self.row_scales, w.bits, w.group, w.shift, *types

    @property
    def identity(self) -> str:
        """Equal for the same codes in the same groups, however the model has spelt them. Column scales may differ."""
        w, r = self.weight, Builder()
        parts = (sampled(r, x, x.shape, shapes.axes(x.shape)) for x in (w.codes, w.scales, w.shifts) if x)
        return repr((w.bits, w.group, w.shift, w.codes.shape, [data.recipe_text(x, id) for x in parts]))


def find_weight(matrices: Node, prefers_bytes: bool = False) -> Found | None:
    """`matrices` is a recipe [B, K, N]. Returns None if no kernel takes its form, or would only in more bytes.

    `prefers_bytes` asks for 8-bit codes even if 4 bits would do, unless the model holds them in fewer.
    """
    spans, recipe = Spans(numbers=True), opened(matrices)
    form = read_dequantization(recipe, spans) if recipe and recipe.numel else None
    if recipe is None or form is None or not form.roundings <= {matrices.dtype}:
        return None
    if form.codes.dtype is DType.BOOL or not data.leaves(form.codes):  # a mask or a formula, such as an identity
        return None
    if form.has_half_codes and matrices.dtype is not DType.F32:
        return None
    stored = sum(map(data.byte_count, data.leaves(recipe)))
    for bits in _widths(form, prefers_bytes):
        found = _in_bits(form, bits, spans)
        if found and not is_widened(_byte_count(found.weight) - _NEGLIGIBLE_BYTES, stored):
            return replace(found, weight=replace(found.weight, name=weight_name(matrices)))
    return None


def _widths(form: Dequantization, prefers_bytes: bool) -> tuple[int, ...]:
    if not form.is_whole:
        return (8 * form.codes.dtype.size,)
    return (8, 4) if prefers_bytes or shapes.estimate(form.codes.shape[1]) < _SHORTEST_NIBBLES else (4, 8)


def _byte_count(weight: QuantizedWeight) -> int:
    sides = (weight.column_scales, weight.scales, weight.shifts)
    return weight.codes.numel * weight.bits // 8 + sum(x.numel * x.dtype.size for x in sides if x)


def _group_sizes(depth: int, likely: int) -> list[int]:
    """Returns the sizes to try: all of K, the likely one, and then the others. The last group may be short."""
    dividing = {depth // count for count in range(1, depth // _SMALLEST_GROUP + 1) if depth % count == 0}
    powers = {1 << k for k in range(depth.bit_length()) if 1 << k >= _SMALLEST_GROUP}
    return sorted({depth} | dividing | powers, key=lambda size: (size not in (depth, likely), -size))


def _by_groups(r: Builder, x: Node, group: int) -> Node | None:
    """Returns [B, groups, N], or None unless `x` is known to be the same within each group along K."""
    batch, depth, width = x.shape
    shape = (batch, -(-shapes.estimate(depth) // group), group, width)
    b, which, within, n = shapes.axes(shape)
    sample = sampled(r, x, shape, (b, which * group + within, n))
    if sample.shape[2] != 1:
        return None
    return r.reshape(r.expand(sample, (*shape[:2], 1, width)), (*shape[:2], width))


def _grouped(r: Builder, form: Dequantization) -> tuple[int, list[Node | None]] | None:
    """Returns a size of group that the zero point, the scale and the offset allow, and those for each group."""
    sides = form.zero, form.scale, form.offset
    likely = form.codes.numel // max((variety(x) for x in sides if x), default=1)
    for group in _group_sizes(shapes.estimate(form.codes.shape[1]), likely):
        grouped = [x and _by_groups(r, x, group) for x in sides]
        if all(new or not old for new, old in zip(grouped, sides)):
            return group, grouped
    return None


def _only_value(x: Node | None) -> float | None:
    """Returns the value of all elements, if they have one that cannot be replaced. No shift is a shift of 0."""
    if x is None:
        return 0
    values = weight_value(x)
    return None if values is None or values.min() != values.max() else float(values.min())


def _bias(span: Span, bits: int, zero: float | None) -> int | None:
    """Returns what to subtract from the codes to fit them in that many signed bits: the zero point, if that will do."""
    half = 2 ** (bits - 1)
    choices = ([] if zero is None or zero % 1 else [int(zero)]) + [0, half, int(span.low) + half]
    return next((bias for bias in choices if span.lies_in(bias - half, bias + half - 1)), None)


def _in_bits(form: Dequantization, bits: int, spans: Spans) -> Found | None:
    r, depth, row_scales = Builder(), shapes.estimate(form.codes.shape[1]), None
    if (groups := _grouped(r, form)) is None and form.scale and not form.offset:
        by_rows = sampled(r, form.scale, form.scale.shape, shapes.axes(form.scale.shape))
        if by_rows.shape == (1, depth, 1):
            groups, row_scales = _grouped(r, replace(form, scale=None)), r.reshape(by_rows, (depth,))
    if groups is None:
        return None
    group, (zeros, scales, offsets) = groups
    codes, bias, zero = form.codes, 0, _only_value(zeros)
    if form.is_whole:
        if (fitting := _bias(spans.of(codes), bits, zero)) is None:
            return None
        bias = fitting
        codes = r.cast(r.pointwise("sub", r.cast(codes, DType.I32), bias) if bias else codes, DType.I8)
    shape = (codes.shape[0], -(-depth // group), codes.shape[2])
    if zero is not None:
        zeros = None if zero == bias else r.full(zero - bias, DType.F32, shape)
    elif zeros and bias:
        zeros = r.pointwise("sub", zeros, bias)
    offsets = None if _only_value(offsets) == 0 else offsets
    if group == depth and bits != 4 and not zeros and not offsets:
        return Found(QuantizedWeight(codes, bits, column_scales=scales), bias, row_scales)
    if bits > 8:
        return None
    scales = scales or r.full(1, DType.F32, shape)
    if zeros and offsets:
        offsets = r.pointwise("sub", offsets, r.pointwise("mul", zeros, scales))
        zeros = None
    shift, shifts = (Shift.ZERO, zeros) if zeros else (Shift.OFFSET, offsets) if offsets else (Shift.NONE, None)
    shifts = shifts and _narrowed(r, shifts, spans.of(shifts))
    weight = QuantizedWeight(codes, bits, None, group, _narrowed(r, scales, Span()), shift, shifts)
    return Found(weight, bias, row_scales)


def _narrowed(r: Builder, x: Node, span: Span) -> Node:
    """Returns `x` in the smallest of the kernels' types that is known to hold it."""
    if span.fits(DType.I8):
        return r.cast(x, DType.I8)
    if span.is_whole and span.lies_in(-_WHOLE_IN_FLOAT16, _WHOLE_IN_FLOAT16):
        return r.cast(x, DType.F16)
    return r.cast(x, dtype) if (dtype := narrowest_type(x)).is_half else x
