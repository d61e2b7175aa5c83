"""Interval arithmetic: bounds on the result of a scalar operator, from those of its operands."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from toolchain.compiler.ir.dtypes import DType


@dataclass(frozen=True)
class Span:
    """Every value lies from `low` to `high`."""

    low: float = -math.inf
    high: float = math.inf
    is_whole: bool = False

    @staticmethod
    def of_type(dtype: DType) -> "Span":
        return Span(dtype.lowest, dtype.highest, not dtype.is_float)

    def lies_in(self, low: float, high: float) -> bool:
        return low <= self.low and self.high <= high

    def fits(self, dtype: DType) -> bool:
        return self.is_whole and self.lies_in(dtype.lowest, dtype.highest)


def single(value: float) -> Span:
    return Span(value, value, value == int(value)) if math.isfinite(value) else Span()


def union(*spans: Span) -> Span:
    return Span(min(s.low for s in spans), max(s.high for s in spans), all(s.is_whole for s in spans))


def pointwise_span(name: str, args: Sequence[Span], dtype: DType) -> Span:
    """Returns the span that the result would have if `dtype` held any number."""
    a, b = args[0], args[-1]
    is_whole = a.is_whole and b.is_whole
    match name:
        case "cast" if dtype is DType.BOOL:
            return a if a.fits(dtype) else Span()
        case "cast":
            return a if dtype.is_float or a.is_whole else _rounded(a)
        case "round" | "floor" | "ceil" | "trunc":
            return _rounded(a)
        case "where":
            return union(*[args[1]] * bool(a.high), *[args[2]] * (not a.low))
        case "lt" | "le" | "eq" | "ne":
            return _compared(name, a, b) if is_whole else Span()
        case "minimum":
            return Span(min(a.low, b.low), min(a.high, b.high), is_whole)
        case "maximum":
            return Span(max(a.low, b.low), max(a.high, b.high), is_whole)
        case "add":
            return Span(a.low + b.low, a.high + b.high, is_whole)
        case "sub":
            return Span(a.low - b.high, a.high - b.low, is_whole)
    if dtype is DType.BOOL:
        return _logical(name, a, b)
    return Span() if dtype.is_float else _on_integers(name, a, b, dtype)


def _compared(name: str, a: Span, b: Span) -> Span:
    if name == "lt":
        return Span(a.high < b.low, a.low < b.high, is_whole=True)
    if name == "le":
        return Span(a.high <= b.low, a.low <= b.high, is_whole=True)
    equal = Span(a.low == a.high == b.low == b.high, a.low <= b.high and b.low <= a.high, is_whole=True)
    return equal if name == "eq" else _logical("not", equal, equal)


def _logical(name: str, a: Span, b: Span) -> Span:
    if name == "not":
        return Span(1 - a.high, 1 - a.low, is_whole=True)
    if name == "xor":
        return _compared("ne", a, b)
    return pointwise_span("minimum" if name == "and" else "maximum", [a, b], DType.BOOL)


def _rounded(span: Span) -> Span:
    low = math.floor(span.low) if math.isfinite(span.low) else span.low
    return Span(low, math.ceil(span.high) if math.isfinite(span.high) else span.high, is_whole=True)


def _on_integers(name: str, a: Span, b: Span, dtype: DType) -> Span:
    corners = [(int(x), int(y)) for x in (a.low, a.high) for y in (b.low, b.high)] if a.is_whole and b.is_whole else []
    if not corners:
        return Span()
    if name == "mul":
        ends = [x * y for x, y in corners]
    elif name == "neg":
        ends = [-x for x, _ in corners]
    elif name == "abs":
        ends = [0, *(abs(x) for x, _ in corners)]
    elif name in ("shr", "shl") and b.lies_in(0, 8 * dtype.size):
        ends = [x >> y if name == "shr" else x << y for x, y in corners]
    elif name == "truncdiv" and b.low > 0:
        ends = [x // y if x >= 0 else -(-x // y) for x, y in corners]
    elif name == "fmod" and b.low > 0:
        ends = [max(min(int(a.low), 0), 1 - int(b.high)), min(max(int(a.high), 0), int(b.high) - 1)]
    elif name == "and" and max(a.low, b.low) >= 0:
        ends = [0, min(int(span.high) for span in (a, b) if span.low >= 0)]
    elif name in ("and", "or", "xor"):
        lowest, highest = int(min(a.low, b.low)), int(max(a.high, b.high))
        power = 2 ** max(~lowest, highest).bit_length()
        ends = [-power if lowest < 0 else 0, power - 1]
    else:
        return Span()
    return Span(min(ends), max(ends), is_whole=True)
