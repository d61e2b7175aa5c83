"""Attention of few queries to many keys: heads that share their keys become rows of one head, to read them once."""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.passes.weights import is_plain_view

_MOST_ROWS = 64
_FEWEST_KEYS = 512  # fewer stay in the cache from head to head, and separate heads fill more of the machine


def _is_shared(x: Node, group: int) -> bool:
    """Whether each run of `group` heads of `x` views the same elements."""
    *batch, _, row, column = shapes.axes(x.shape)
    index = (*batch, sym.axis("run", x.shape[-3] // group) * group + sym.axis("member", group), row, column)
    masks = []
    while is_plain_view(x) and isinstance(x.op, g.View):
        point = shapes.bind(index)
        masks.append(sym.substitute(x.op.mask, point))
        index = tuple(sym.substitute(formula, point) for formula in x.op.index)
        x = x.args[0]
    return "member" not in sym.names(*index, *masks)


def with_heads_as_rows(b: Builder, op: g.Attention, node: Node, args: tuple[Node, ...]) -> Node | None:
    q, k, v, *by_query = args
    if op.causal or len(q.shape) < 3 or sym.bounds(k.shape[-2])[1] < _FEWEST_KEYS:
        return None
    *batch, heads, rows, _ = q.shape
    if not (isinstance(heads, int) and isinstance(rows, int) and rows):
        return None
    groups = (n for n in range(min(heads, _MOST_ROWS // rows), 1, -1) if heads % n == 0)
    group = next((n for n in groups if _is_shared(k, n) and _is_shared(v, n)), None)
    if group is None:
        return None

    def stacked(x: Node, width: sym.Sym) -> Node:
        return b.reshape(b.expand(x, (*batch, heads, rows, width)), (*batch, heads // group, group * rows, width))

    k, v = (b.slice(x, len(batch), 0, heads // group, group) for x in (k, v))
    q = stacked(q, q.shape[-1])
    widths = [1 if 0 < place < len(node.mask_operands) else k.shape[-2] for place in range(len(by_query))]  # 1: a range
    operands = (q, k, v, *map(stacked, by_query, widths))
    return b.reshape(b.add(op, operands, node.dtype, (*q.shape[:-1], v.shape[-1])), node.shape)
