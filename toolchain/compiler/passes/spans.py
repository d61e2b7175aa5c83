"""Bounds on the values of nodes, from those of their operands."""

import math
from dataclasses import dataclass

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.passes.weights import weight_value

_COMPARABLE = (DType.BOOL, DType.U8, DType.I8, DType.I16, DType.I32, DType.I64)  # PyTorch has `min` for these
_WHOLE_IN_ANY_FLOAT = 256  # bfloat16 holds every integer up to here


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


class Spans:
    """Works out the spans of nodes, each once. It reads the integers of the model unless they are replaceable.

    Nothing is known of a float, which may be NaN, unless the caller vouches that all are `numbers`.
    """

    def __init__(self, numbers: bool = False) -> None:
        self._numbers = numbers
        self._known: dict[Node, Span] = {}

    def of(self, node: Node) -> Span:
        if node not in self._known:
            span, dtype = self._unbounded(node), node.dtype
            if not dtype.is_float:
                span = span if span.fits(dtype) else Span.of_type(dtype)
            elif dtype.is_float8 or (dtype.is_half and not span.lies_in(-_WHOLE_IN_ANY_FLOAT, _WHOLE_IN_ANY_FLOAT)):
                span = Span()
            self._known[node] = span
        return self._known[node]

    def may_wrap(self, node: Node) -> bool:
        return not node.dtype.is_float and not self._unbounded(node).fits(node.dtype)

    def _unbounded(self, node: Node) -> Span:
        """Returns the span that the node would have if its type held any number."""
        if 0 in node.shape or (node.dtype.is_float and not self._numbers):
            return Span()
        match op := node.op:
            case g.Full():
                return _single(op.value)
            case g.Iota():
                low, high = sym.bounds(op.value)
                return Span(max(low, DType.I64.lowest), min(high, DType.I64.highest), is_whole=True)
            case g.Constant() if node.dtype in _COMPARABLE and (value := weight_value(node)) is not None:
                return Span(int(value.min()), int(value.max()), is_whole=True)
            case g.ArgSort():
                last = sym.bounds(node.args[0].shape[op.dim])[1] - 1
                return Span(0, min(max(last, 0), DType.I64.highest), is_whole=True)
            case g.View():
                return _union(self.of(node.args[0]), *([] if op.mask == 1 else [_single(op.fill.value)]))
            case g.Concat() | g.Scatter(combine="set"):
                return _union(*map(self.of, node.args if isinstance(op, g.Concat) else node.args[:2]))
            case g.Pointwise():
                return _pointwise(op.name, [self.of(arg) for arg in node.args], node.dtype)
        return Span()


def _single(value: float) -> Span:
    return Span(value, value, value == int(value)) if math.isfinite(value) else Span()


def _union(*spans: Span) -> Span:
    return Span(min(s.low for s in spans), max(s.high for s in spans), all(s.is_whole for s in spans))


def _pointwise(name: str, args: list[Span], dtype: DType) -> Span:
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
            return _union(*[args[1]] * bool(a.high), *[args[2]] * (not a.low))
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
    return _pointwise("minimum" if name == "and" else "maximum", [a, b], DType.BOOL)


def _rounded(span: Span) -> Span:
    low = math.floor(span.low) if math.isfinite(span.low) else span.low
    return Span(low, math.ceil(span.high) if math.isfinite(span.high) else span.high, is_whole=True)


def _on_integers(name: str, a: Span, b: Span, dtype: DType) -> Span:
    """Knows the operators with which codes are unpacked."""
    corners = [(int(x), int(y)) for x in (a.low, a.high) for y in (b.low, b.high)] if a.is_whole and b.is_whole else []
    if not corners:
        return Span()
    if name == "mul":
        ends = [x * y for x, y in corners]
    elif name in ("shr", "shl") and b.lies_in(0, 8 * dtype.size):
        ends = [x >> y if name == "shr" else x << y for x, y in corners]
    elif name == "truncdiv" and b.low > 0:
        ends = [x // y if x >= 0 else -(-x // y) for x, y in corners]
    elif name == "fmod" and b.low > 0:
        ends = [max(min(int(a.low), 0), 1 - int(b.high)), min(max(int(a.high), 0), int(b.high) - 1)]
    elif name == "and" and max(a.low, b.low) >= 0:
        ends = [0, min(int(span.high) for span in (a, b) if span.low >= 0)]
    elif name in ("or", "xor") and min(a.low, b.low) >= 0:
        ends = [0, 2 ** int(max(a.high, b.high)).bit_length() - 1]
    else:
        return Span()
    return Span(min(ends), max(ends), is_whole=True)
