"""Upper bounds on sizes from the data, in terms of other sizes, as in `torch._check(count <= x.shape[0])`.

Export's ranges hold only constant bounds. These formulas size the memory where a range has no end, and whoever uses
one also checks it at run time.
"""

from collections.abc import Iterator, Mapping

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols
from torch.utils._sympy.functions import FloorDiv
from torch.utils._sympy.value_ranges import ValueRanges

aten = torch.ops.aten


def _expr(x: object) -> sympy.Basic:
    x = x.meta.get("val") if isinstance(x, fx.Node) else x
    return x.node.expr if isinstance(x, torch.SymInt | torch.SymBool) else sympy.sympify(x)


def _conditions(graph: fx.Graph) -> Iterator[sympy.Basic]:
    for node in graph.nodes:
        if node.target is aten._assert_scalar.default:
            yield _expr(node.args[0])
        elif node.target is aten.narrow.default and len(node.args) == 4:
            yield _expr(node.args[3]) <= _expr(node.args[0].meta["val"].shape[node.args[1]])
        elif node.op == "placeholder" and isinstance(number := node.meta.get("val"), torch.SymInt):
            guards = (guard.expr for guard in number.node.shape_env.guards)
            yield from (guard for guard in guards if guard.has(number.node.expr))


def _slacks(condition: sympy.Basic) -> list[sympy.Expr]:
    """Returns expressions that are at least 0 wherever the condition holds."""
    if isinstance(condition, sympy.Eq) and all(isinstance(side, sympy.Expr) for side in condition.args):
        return [condition.lhs - condition.rhs, condition.rhs - condition.lhs]
    return [condition.gts - condition.lts] if isinstance(condition, sympy.Le | sympy.Lt | sympy.Ge | sympy.Gt) else []


def _negative_slopes(slack: sympy.Expr) -> dict[sympy.Symbol, sympy.Integer]:
    """Returns each symbol `s` that appears in `slack` only as a term `-a*s`, with its positive `a`."""
    slopes = {symbol: -slack.coeff(symbol) for symbol in sorted(slack.free_symbols, key=str)}
    return {s: a for s, a in slopes.items() if a.is_Integer and a > 0 and not (slack + a * s).has(s)}


def find_upper_bounds(
    module: fx.GraphModule, ranges: Mapping[sympy.Expr, ValueRanges]
) -> dict[sympy.Symbol, list[sympy.Expr]]:
    """Returns, for each symbol, the formulas that it may not exceed. Those that read the least data come first."""
    found: dict[sympy.Symbol, list[sympy.Expr]] = {}
    for part in (m for m in module.modules() if isinstance(m, fx.GraphModule)):
        # A branch may not be taken, so its checks say nothing about the numbers that it is given.
        given = [] if part is module else [node.meta.get("val") for node in part.graph.find_nodes(op="placeholder")]
        from_outside = free_symbols([x for x in given if isinstance(x, torch.Tensor | torch.SymInt)])
        for slack in (slack for condition in _conditions(part.graph) for slack in _slacks(condition)):
            slopes = _negative_slopes(slack)
            least = {s: sympy.Integer(0) for s in slopes if s in ranges and ranges[s].lower >= 0}
            for symbol in slopes.keys() - from_outside:
                rest = slack.xreplace({**least, symbol: sympy.Integer(0)})
                if rest.is_integer:
                    found.setdefault(symbol, []).append(FloorDiv(rest, slopes[symbol]))
    return {
        symbol: sorted(bounds, key=lambda bound: len(free_unbacked_symbols(bound))) for symbol, bounds in found.items()
    }
