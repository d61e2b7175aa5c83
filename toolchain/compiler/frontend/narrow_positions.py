"""Arithmetic on `flex_attention`'s positions is in int64, as in eager. What cannot leave int32 is done in that."""

from collections.abc import Sequence

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.intervals import Span, pointwise_span, single
from toolchain.compiler.ir.scalars import SCALAR_OPS

_BOOLEAN = Span.of_type(DType.BOOL)


class NarrowPositions:
    """Knows the int64 nodes that are casts of int32 ones, and the span of each."""

    def __init__(self, arguments: Sequence[Node]) -> None:
        self._spans: dict[Node, Span] = {}
        for node in arguments:
            if node.dtype is DType.I64:
                most = min(sym.bounds(sym.product(node.shape))[1], DType.I32.highest)
                self._spans[node] = Span(0, most, is_whole=True)

    def _span(self, node: Node) -> Span | None:
        if isinstance(node.op, g.Full) and node.dtype is DType.I64 and single(node.op.value).fits(DType.I32):
            return single(node.op.value)
        return self._spans.get(node)

    def _widened(self, b: Builder, narrow: Node, span: Span) -> Node:
        wide = b.cast(narrow, DType.I64)
        self._spans[wide] = span
        return wide

    def narrowed(self, b: Builder, node: Node) -> Node:
        """Returns a node with the same type and value, from int32 operands if that is exact."""
        if not isinstance(node.op, g.Pointwise):
            return node
        name = node.op.name
        if name == "cast" and (node.args[0].dtype, node.dtype) == (DType.BOOL, DType.I64):
            return self._widened(b, b.cast(node.args[0], DType.I32), _BOOLEAN)
        tests, operands = (node.args[:1], node.args[1:]) if name == "where" else ((), node.args)
        spans = [span for x in operands if (span := self._span(x))]
        if len(spans) < len(operands):
            return node
        span = None
        if name != "cast" and not SCALAR_OPS[name].compares:
            span = pointwise_span(name, [_BOOLEAN] * len(tests) + spans, DType.I32)
            if not span.fits(DType.I32):
                return node
        args = [b.full(x.op.value, DType.I32, x.shape) if isinstance(x.op, g.Full) else x.args[0] for x in operands]
        if name == "cast":
            return b.cast(args[0], node.dtype)
        result = b.pointwise(name, *tests, *args)
        return self._widened(b, result, span) if span else result
