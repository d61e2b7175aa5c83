"""Loops inside one operator's lowering. The body is compiled once, however many times it runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple, cast

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.sym import Expr, Sym

Body = Callable[..., Sequence[Term]]


def _input(position: int, like: Node) -> Node:
    return Node(g.Input(f"operand{position}"), (), like.type, ())


class _Traced(NamedTuple):
    """The nodes that a loop's condition or body built."""

    inputs: list[Node]
    nodes: list[Node]
    results: list[Node]

    def captured(self) -> list[Node]:
        """The nodes that it reads from the graph around it."""
        own = {*self.inputs, *self.nodes}
        return [x for x in (*(arg for node in self.nodes for arg in node.args), *self.results) if x not in own]

    def graph(self, fixed: Sequence[Node]) -> Graph:
        """Returns it as a region whose inputs are the carried values and then `fixed`. Other captures are copied in."""
        new = {x: x for x in self.inputs} | {x: _input(k, x) for k, x in enumerate(fixed, len(self.inputs))}
        inputs = tuple(new.values())
        for node in (*self.captured(), *self.nodes):
            if node not in new:
                new[node] = replace(node, args=tuple(new[arg] for arg in node.args))
        return Graph(tuple(new.values()), inputs, tuple(g.Output(new[x]) for x in self.results))


def _trace(c: OpCall, function: Body, carried: Sequence[Term]) -> _Traced:
    """Calls `function` on placeholders for `carried`, and collects the nodes that it builds apart from `c`'s own."""
    outer, c.nodes = c.nodes, []
    try:
        inputs = [_input(k, x.node) for k, x in enumerate(carried)]
        results = function(*(Term(c, x) for x in inputs))
        return _Traced(inputs, c.nodes, [x.node for x in results])
    finally:
        c.nodes = outer


def _captured_operands(*regions: _Traced) -> list[Node]:
    """Returns the outer nodes to pass to the loop. Literals and iotas are copied into its regions instead."""
    captured = dict.fromkeys(x for region in regions for x in region.captured())
    return [x for x in captured if not isinstance(x.op, g.Full | g.Iota)]


def _trace_trip(c: OpCall, body: Body, carried: Sequence[Term]) -> _Traced:
    return _trace(c, lambda *values: [new.expand(old.shape) for new, old in zip(body(*values), values)], carried)


def while_any(c: OpCall, unfinished: Callable[..., Term], body: Body, *carried: Term) -> list[Term]:
    """Replaces `carried` by `body(*carried)` while any element of `unfinished(*carried)` is true.

    Both functions may read terms from outside the loop.
    """
    test = _trace(c, lambda *values: [unfinished(*values).reduce("max").reshape(())], carried)
    trip = _trace_trip(c, body, carried)
    fixed = _captured_operands(test, trip)
    op = g.While(tuple(x.node.type for x in carried), test.graph(fixed), trip.graph(fixed))
    return [Term(c, x) for x in c.results(op, *(x.node for x in carried), *fixed)]


def counted_loop(c: OpCall, count: Sym, body: Body, *carried: Term) -> list[Term]:
    """Replaces `carried` by `body(step, *carried)`, `count` times, and returns the last values.

    `step` is a size, so index formulas can read it.
    """
    most = sym.bounds(count)[1]
    if most <= 0:
        return list(carried)
    if count == 1:
        return [new.expand(old.shape) for new, old in zip(body(0, *carried), carried)]
    step = c.sizes.symbols.new("step", 0, max(most - 1, 1))
    if most > 1:  # sizes that depend on the step are then bounded by the actual count
        step = cast(Expr, sym.axis(min(step.names), count))
    trip = _trace_trip(c, partial(body, step if most > 1 else 0), carried)
    fixed = _captured_operands(trip)
    op = g.Repeat(tuple(x.node.type for x in carried), trip.graph(fixed), step, count)
    return [Term(c, x) for x in c.results(op, *(x.node for x in carried), *fixed)]


def repeated(c: OpCall, count: Sym | Term, body: Body, *carried: Term, unroll: int = 1) -> list[Term]:
    """As `counted_loop`, but `step` is a 0-d int64 tensor, and `count` may be a tensor too.

    A constant count of at most `unroll` is unrolled.
    """
    if isinstance(count, int) and count <= unroll:
        for step in range(count):
            carried = tuple(body(Term(c, c.full(step, DType.I64)), *carried))
        return list(carried)
    if not isinstance(count, Term):
        return counted_loop(c, count, lambda step, *values: body(Term(c, c.iota(step)), *values), *carried)
    start = Term(c, c.full(0, DType.I64))
    _, *results = while_any(c, lambda k, *_: k < count, lambda k, *values: [k + 1, *body(k, *values)], start, *carried)
    return results
