"""Reductions over runs of rows: embedding bags and segments."""

import math
from typing import Any

from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall, wrap_dim
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.ops import indexing
from toolchain.compiler.frontend.ops.ordering import bisect
from toolchain.compiler.frontend.ops.support.terms import Term, counting
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import scalars, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.shapes import replaced
from toolchain.compiler.ir.sym import Sym

ops = Table()
_MEAN, _MAX = 1, 2


def _by_segment(kind: str, x: Term, dim: int, segments: Term, count: Sym, initial: float | None = None) -> Term:
    """`segments` broadcasts to `x`, and says which of `count` results along `dim` each element goes to, if any."""
    c = x.c
    base = c.full(
        scalars.identity(kind, x.dtype) if initial is None else initial, x.dtype, replaced(x.shape, dim, count)
    )
    index = replaced(shapes.axes(x.shape), dim, g.looked_up(0))
    return Term(c, c.scatter(base, x.node, index, [segments.node], kind))


def _common_length(offsets: Node, total: Sym, bags: Sym) -> Sym | None:
    """The length of every bag, if the offsets are known to be evenly spaced. That is how a 2-d input arrives."""
    formula = indexing.position_formula(offsets)
    line = None if formula is None else sym.linear(formula, "i0")
    return line[0] if line and line[1] == 0 and line[0] * bags == total else None


@ops.lower("_embedding_bag _embedding_bag_forward_only")
def embedding_bag(c: OpCall, weight: Node, ids: Node, offsets: Node, _: bool, mode: int, *rest: Any) -> list[Node]:
    _, scales, _, padding = rest
    total, bags = ids.shape[0], c.shape[0]
    length = _common_length(offsets, total, bags)
    starts = Term(c, offsets).to(DType.I64)
    if length is None:
        before = c.pad(starts.node, [1], starts.shape)
        valid = (starts >= before) & (starts <= total) & ((starts.positions(0) > 0) | starts.equals(0))
        c.ensure(valid.node, f"offsets must rise from 0 to at most {total}, but one is {{value}}", starts.node)
        firsts, stops = c.slice(starts.node, 0, 0, bags), c.pad(starts.node, [-1], [bags], -1)
        stops = c.where(c.compare("lt", stops, 0), total, stops)  # the last bag may have no end of its own
        owners = (bisect(starts, counting(c, total), right=True) - 1).reshape((total, 1))
    else:
        owners = counting(c, total).apply("truncdiv", length).reshape((total, 1))

    def reduced(kind: str, x: Term) -> Term:
        if length is None:
            return Term(c, c.reduce_segments(kind, x.node, firsts, stops))
        return x.reshape((bags, length, x.shape[1])).reduce(kind, 1).reshape((bags, x.shape[1]))

    rows = Term(c, c.widen(indexing.embedding(c, weight, ids)))
    if scales is not None:
        rows = rows * c.unsqueeze(c.widen(scales), 1)
    counted = Term(c, c.full(True, DType.BOOL, (total, 1)))
    if padding >= 0:
        counted = Term(c, ids).apply("ne", padding).reshape((total, 1))
        rows = counted.where(rows, -math.inf if mode == _MAX else 0)
    if length is None and padding < 0:
        sizes = (Term(c, stops) - firsts).reshape((bags, 1))
    else:
        sizes = reduced("sum", counted.to(DType.I64))
    divisors = sizes.clamp(1, None).to(rows.dtype)
    result = reduced("max" if mode == _MAX else "sum", rows)
    winners = sizes = sizes if mode in (_MEAN, _MAX) else sizes.like(0).expand(sizes.shape)
    if mode == _MEAN:
        result = result / divisors
    elif mode == _MAX:
        places = (rows.equals(result.take(0, owners)) & counted).where(rows.positions(0), total)
        winners = Term(c, ids).reshape((total, 1)).expand(rows.shape).take(0, reduced("min", places))
        result = (sizes > 0).where(result, 0)
    return [result.node, *map(_saved, (owners, sizes, winners), c.metas[1:])]


def _saved(value: Term, meta: Meta) -> Node:
    """A result for the backward pass: eager leaves it empty where it is not needed, and may give it a spare element."""
    c = value.c
    node = value.node if len(meta.shape) == 2 else c.reshape(value.node, value.shape[:1])
    return c.pad(node, [0] * len(meta.shape), meta.shape)


@ops.lower("embedding_bag")
def public_embedding_bag(c: OpCall, weight: Node, *args: Any) -> list[Node]:
    """Here the padding index may be absent, or count from the end."""
    padding = args[7] if len(args) > 7 else None
    return embedding_bag(c, weight, *args[:7], -1 if padding is None else padding % weight.shape[0])


@ops.lower("segment_reduce")
def segment_reduce(
    c: OpCall, x: Node, kind: str, *, lengths: Any, offsets: Any, axis: int, initial: Any, **_: Any
) -> Node:
    dim, data = wrap_dim(axis, len(x.shape)), Term(c, c.widen(x))
    if offsets is None:
        ends = c.scan("sum", c.cast(lengths, DType.I64), dim)
        offsets = c.pad(ends, [0] * dim + [1], replaced(ends.shape, dim, ends.shape[dim] + 1))
    places = counting(c, x.shape[dim]).expand(x.shape[: dim + 1])
    segments = bisect(Term(c, offsets).to(DType.I64), places, right=True) - 1
    segments = segments.reshape((*segments.shape, *[1] * (len(x.shape) - dim - 1)))
    combine = {"mean": "sum", "amax": "max", "amin": "min"}.get(kind, kind)
    result = _by_segment(combine, data, dim, segments, c.shape[dim], initial)
    if kind != "mean":
        return result.node
    sizes = _by_segment("sum", data.like(1).expand(segments.shape), dim, segments, c.shape[dim])
    return (result / (sizes if initial is None else sizes.clamp(1, None))).node
