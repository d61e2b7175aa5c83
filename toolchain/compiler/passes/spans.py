"""Bounds on the values of nodes, from those of their operands."""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.intervals import Span, pointwise_span, single, union
from toolchain.compiler.passes.weights import weight_value

_COMPARABLE = (DType.BOOL, DType.U8, DType.I8, DType.I16, DType.I32, DType.I64)  # PyTorch has `min` for these
_WHOLE_IN_ANY_FLOAT = 256  # bfloat16 holds every integer up to here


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
                return single(op.value)
            case g.Iota():
                low, high = sym.bounds(op.value)
                return Span(max(low, DType.I64.lowest), min(high, DType.I64.highest), is_whole=True)
            case g.Constant() if node.dtype in _COMPARABLE and (value := weight_value(node)) is not None:
                return Span(int(value.min()), int(value.max()), is_whole=True)
            case g.ArgSort():
                last = sym.bounds(node.args[0].shape[op.dim])[1] - 1
                return Span(0, min(max(last, 0), DType.I64.highest), is_whole=True)
            case g.View():
                return union(self.of(node.args[0]), *([] if op.mask == 1 else [single(op.fill.value)]))
            case g.Concat() | g.Scatter(combine="set"):
                return union(*map(self.of, node.args if isinstance(op, g.Concat) else node.args[:2]))
            case g.Pointwise():
                return pointwise_span(op.name, [self.of(arg) for arg in node.args], node.dtype)
        return Span()
