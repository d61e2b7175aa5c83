"""Arithmetic on `flex_attention`'s positions is in int64, as in eager. What cannot leave int32 is done in that."""

import itertools
import operator
from collections.abc import Sequence
from types import MappingProxyType

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.scalars import SCALAR_OPS

_Span = tuple[int, int]  # the least and the greatest value
_INT32: _Span = (-(2**31), 2**31 - 1)
_EXTREME_AT_CORNERS = MappingProxyType(
    {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")} | {"minimum": min, "maximum": max}
)


def _span_of_result(name: str, spans: Sequence[_Span]) -> _Span | None:
    if name in _EXTREME_AT_CORNERS:
        corners = [_EXTREME_AT_CORNERS[name](*corner) for corner in itertools.product(*spans)]
        return min(corners), max(corners)
    lowest, highest = min(span[0] for span in spans), max(span[1] for span in spans)
    if name == "where":
        return lowest, highest
    if name == "abs":
        return 0, max(-lowest, highest)
    if name in ("and", "or", "xor"):
        power = 2 ** max(~lowest, highest).bit_length()
        return (-power if lowest < 0 else 0), power - 1
    if name in ("truncdiv", "fmod") and spans[1][0] > 0:
        (low, high), (least, most) = spans
        if name == "fmod":
            return max(min(low, 0), 1 - most), min(max(high, 0), most - 1)
        return min(low, 0) // least, max(high, 0) // least
    return None


class NarrowPositions:
    """Knows the int64 nodes that are casts of int32 ones, and the span of each."""

    def __init__(self, arguments: Sequence[Node]) -> None:
        self._spans: dict[Node, _Span] = {}
        for node in arguments:
            if node.dtype is DType.I64:
                self._spans[node] = (0, int(min(sym.bounds(sym.product(node.shape))[1], _INT32[1])))

    def _span(self, node: Node) -> _Span | None:
        if isinstance(node.op, g.Full) and node.dtype is DType.I64 and _INT32[0] <= node.op.value <= _INT32[1]:
            return int(node.op.value), int(node.op.value)
        return self._spans.get(node)

    def _widened(self, b: Builder, narrow: Node, span: _Span) -> Node:
        wide = b.cast(narrow, DType.I64)
        self._spans[wide] = span
        return wide

    def narrowed(self, b: Builder, node: Node) -> Node:
        """Returns a node with the same type and value, from int32 operands if that is exact."""
        if not isinstance(node.op, g.Pointwise):
            return node
        name = node.op.name
        if name == "cast" and (node.args[0].dtype, node.dtype) == (DType.BOOL, DType.I64):
            return self._widened(b, b.cast(node.args[0], DType.I32), (0, 1))
        tests, operands = (node.args[:1], node.args[1:]) if name == "where" else ((), node.args)
        spans = [span for x in operands if (span := self._span(x))]
        if len(spans) < len(operands):
            return node
        span = None
        if name != "cast" and not SCALAR_OPS[name].compares:
            span = _span_of_result(name, spans)
            if span is None or span[0] < _INT32[0] or span[1] > _INT32[1]:
                return node
        args = [b.full(x.op.value, DType.I32, x.shape) if isinstance(x.op, g.Full) else x.args[0] for x in operands]
        if name == "cast":
            return b.cast(args[0], node.dtype)
        result = b.pointwise(name, *tests, *args)
        return self._widened(b, result, span) if span else result
