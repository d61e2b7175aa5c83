"""Reads a recipe as `(codes - zero) * scale + offset`, however its author has spelt that."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.passes.imported.recipes import variety
from toolchain.compiler.passes.spans import Spans
from toolchain.compiler.passes.weights import is_unmasked_view

_LEVELS = 256
_CODES_PER_SHIFT = 4  # at least; a sum of two integers that are more alike in number joins the bits of one code
_NEUTRAL = (("zero", 0.0), ("scale", 1.0), ("offset", 0.0))


@dataclass(frozen=True)
class Dequantization:
    """All nodes have one shape. The codes are whole numbers of any type, or narrow floats; the others are float32."""

    codes: Node
    is_whole: bool
    zero: Node | None = None
    scale: Node | None = None
    offset: Node | None = None
    roundings: frozenset[DType] = frozenset()  # the 16-bit types that the recipe rounds to on the way

    @property
    def is_bare(self) -> bool:
        return not (self.zero or self.scale or self.offset)

    @property
    def has_half_codes(self) -> bool:
        return self.codes.dtype.is_half and not self.is_whole

    def mapped(self, function: Callable[[Node], Node]) -> "Dequantization":
        sides = {name: function(side) for name, _ in _NEUTRAL if (side := getattr(self, name))}
        return replace(self, codes=function(self.codes), **sides)  # type: ignore[arg-type]


def read_dequantization(node: Node, spans: Spans) -> Dequantization | None:
    """`node` is an opened recipe. Returns None unless it is made of codes of at most 8 bits, or of 16-bit floats."""
    found = None if node.dtype.is_float8 or _may_wrap(node, spans) else _from_operands(node, spans)
    if found:
        return found
    span = spans.of(node)
    if span.is_whole and span.high - span.low < _LEVELS and not isinstance(node.op, g.Full):
        return Dequantization(node, is_whole=True)
    return Dequantization(node, is_whole=False) if node.dtype.is_narrow_float else None


def _may_wrap(node: Node, spans: Spans) -> bool:
    """A replaceable zero point may be any int32 or int64, but none is so far out that a code less it would wrap."""
    is_shift = node.op == g.Pointwise("sub") and node.dtype in (DType.I32, DType.I64)
    return spans.may_wrap(node) and not (is_shift and spans.of(node.args[0]).lies_in(-_LEVELS, _LEVELS))


def _from_operands(node: Node, spans: Spans) -> Dequantization | None:
    op, r = node.op, Builder()
    if is_unmasked_view(node):
        assert isinstance(op, g.View)
        inner, index = read_dequantization(node.args[0], spans), op.index
        return inner and inner.mapped(lambda x: r.view(x, node.shape, index))
    if isinstance(op, g.Concat):
        parts = [part for arg in node.args if (part := read_dequantization(arg, spans))]
        return _joined(r, parts, op.dim) if len(parts) == len(node.args) else None
    if op == g.Pointwise("cast"):
        if node.dtype is DType.BOOL or (node.dtype.is_int and node.args[0].dtype.is_float):
            return None
        inner = read_dequantization(node.args[0], spans)
        if inner and node.dtype.is_half and not (inner.is_bare and _holds(node.dtype, inner, spans)):
            return None if inner.has_half_codes else replace(inner, roundings=inner.roundings | {node.dtype})
        return inner
    if isinstance(op, g.Pointwise) and op.name in ("add", "sub", "mul", "div"):
        return _arithmetic(r, node, op.name, spans)
    return None


def _holds(half: DType, form: Dequantization, spans: Spans) -> bool:
    if form.is_whole:
        return spans.of(form.codes).lies_in(-_LEVELS, _LEVELS)
    return form.codes.dtype is half or form.codes.dtype.is_float8


def _arithmetic(r: Builder, node: Node, name: str, spans: Spans) -> Dequantization | None:
    first, second = node.args
    counts = variety(first), variety(second)
    is_swapped = counts[1] > counts[0]
    if (is_swapped and name == "div") or (node.dtype.is_int and max(counts) < _CODES_PER_SHIFT * min(counts)):
        return None
    if (form := read_dequantization(second if is_swapped else first, spans)) is None:
        return None
    form = form.mapped(lambda x: r.expand(x, node.shape))
    side = r.expand(r.cast(first if is_swapped else second, DType.F32), node.shape)
    if name == "sub" and is_swapped:
        form, name = _scaled(r, form, "mul", r.full(-1, DType.F32, node.shape)), "add"
    if name in ("mul", "div"):
        return _scaled(r, form, name, side)
    if form.scale is None:
        return replace(form, zero=_moved(r, form.zero, "add" if name == "sub" else "sub", side))
    return replace(form, offset=_moved(r, form.offset, name, side))


def _moved(r: Builder, shift: Node | None, name: str, by: Node) -> Node:
    if shift is None:
        return by if name == "add" else r.pointwise("sub", 0, by)
    return r.pointwise(name, shift, by)


def _scaled(r: Builder, form: Dequantization, name: str, by: Node) -> Dequantization:
    scale = by if form.scale is None and name == "mul" else r.pointwise(name, form.scale or 1, by)
    return replace(form, scale=scale, offset=form.offset and r.pointwise(name, form.offset, by))


def _joined(r: Builder, parts: Sequence[Dequantization], dim: int) -> Dequantization | None:
    if len({None if part.is_whole else part.codes.dtype for part in parts}) > 1:
        return None
    is_uniform = len({part.codes.dtype for part in parts}) == 1
    codes = r.concat([part.codes if is_uniform else r.cast(part.codes, DType.I32) for part in parts], dim)
    sides = {
        name: r.concat([getattr(part, name) or r.full(neutral, DType.F32, part.codes.shape) for part in parts], dim)
        for name, neutral in _NEUTRAL
        if any(getattr(part, name) for part in parts)
    }
    roundings = frozenset[DType]().union(*(part.roundings for part in parts))
    return Dequantization(codes, parts[0].is_whole, roundings=roundings, **sides)
