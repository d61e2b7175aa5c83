"""Operators that rest on the order of elements: searches, order statistics, distinct values and counts."""

import math
from collections.abc import Callable
from typing import Any

import torch

from toolchain.compiler.frontend.core.op_builder import OpCall, wrap_dim
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Operand, Refusal, promoted
from toolchain.compiler.frontend.ops.indexing import at_least_1d, compacted, coordinates
from toolchain.compiler.frontend.ops.support.looping import repeated, while_any
from toolchain.compiler.frontend.ops.support.terms import Term, counting
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.shapes import replaced
from toolchain.compiler.ir.sym import Sym

ops = Table()
_COUNTER_COPIES = 256


def _flat(c: OpCall, x: Node) -> Node:
    return c.reshape(x, [sym.product(x.shape)])


def bisect(rows: Term, values: Term, right: bool) -> Term:
    """Where `values` belong in the last dimension of `rows`, which has their rank. It probes where eager does."""
    c, length = rows.c, rows.shape[-1]

    def halve(low: Term, high: Term) -> list[Term]:
        middle = (low + high).apply("shr", 1)
        probe = rows.take(-1, middle)
        left = (probe > values if right else probe >= values) | low.equals(high)
        return [left.where(low, middle + 1), left.where(middle, high)]

    ends = [Term(c, c.iota(end, values.shape)) for end in (0, length)]
    most = sym.bounds(length)[1]
    if math.isinf(most):
        return while_any(c, lambda low, high: low < high, halve, *ends)[0]
    return repeated(c, int(most).bit_length(), lambda _, *ends: halve(*ends), *ends, unroll=64)[0]


@ops.lower("searchsorted")
def searchsorted(
    c: OpCall, rows: Node, values: Operand, *, out_int32: bool, right: bool, side: Any = None, sorter: Any = None
) -> Node:
    dtype = promoted(rows, values)
    rows, values = (c.widen(c.tensor(x, dtype), dtype) for x in (rows, values))
    if sorter is not None:
        rows = c.take(rows, len(rows.shape) - 1, c.checked(sorter, rows.shape[-1]))
    values = _flat(c, values) if len(rows.shape) == 1 else c.fit(values, (*rows.shape[:-1], values.shape[-1]))
    return bisect(Term(c, rows), Term(c, values), right or side == "right").reshape(c.shape).node


ops.lower("bucketize")(lambda c, values, boundaries, **options: searchsorted(c, boundaries, values, **options))


@ops.lower("isin")
def isin(c: OpCall, x: Operand, candidates: Operand, *, assume_unique: bool, invert: bool) -> Node:
    dtype = promoted(x, candidates)
    x, candidates = (_flat(c, c.widen(c.tensor(operand, dtype), dtype)) for operand in (x, candidates))
    if sym.bounds(candidates.shape[0])[1] <= 64:
        found = Term(c, c.compare("eq", c.unsqueeze(x, 1), candidates)).reduce("max", 1)
    else:
        ordered = Term(c, c.take(candidates, 0, c.argsort(candidates, 0, False)))
        place = bisect(ordered.is_nan().where(dtype.highest, ordered), Term(c, x), right=False)
        found = ordered.take(0, place).equals(x) & (place < ordered.shape[0])
    return (~found if invert else found).reshape(c.shape).node


def _order_statistic(c: OpCall, x: Node, dim: int, choose: Callable[[Term, int], Term]) -> list[Node]:
    """`choose` gives a position in the sorted rows."""
    rows = Term(c, c.widen(at_least_1d(c, x), x.dtype))
    dim = wrap_dim(dim, len(x.shape))
    c.require(sym.le(1, rows.shape[dim]), f"at least one element is needed, so {rows.shape[dim]} must not be 0")
    order = Term(c, c.argsort(rows.node, dim, False))
    index = order.take(dim, choose(rows.take(dim, order), dim))
    return [result.reshape(c.shape).node for result in (rows.take(dim, index), index)]


@ops.lower("kthvalue")
def kthvalue(c: OpCall, x: Node, k: Sym, dim: int, keepdim: bool) -> list[Node]:
    length = (x.shape or (1,))[dim]
    c.require(sym.within(k - 1, length), f"element number {k} does not exist in a dimension of size {length}")
    return _order_statistic(c, x, dim, lambda *_: Term(c, c.iota(k - 1)))


def _median(skip_nan: bool) -> Callable[..., Any]:
    def middle(ordered: Term, dim: int) -> Term:
        numbers = (~ordered.is_nan()).to(DType.I64).reduce("sum", dim)
        lower_middle = (numbers - 1).clamp(0, None).apply("shr", 1)
        return lower_middle if skip_nan else (numbers < ordered.shape[dim]).where(numbers, lower_middle)

    def lower(c: OpCall, x: Node, dim: int | None = None, keepdim: bool = False) -> Any:
        if dim is not None:
            return _order_statistic(c, x, dim, middle)
        if 0 in x.shape:
            return c.full(math.nan, DType.F32)
        x = _flat(c, x)
        if x.dtype.is_float:  # the median of no elements is NaN
            x = c.pad(x, [0], [sym.maximum(x.shape[0], 1)], math.nan)
        return _order_statistic(c, x, 0, middle)[0]

    return lower


ops.lower("median")(_median(skip_nan=False))
ops.lower("nanmedian")(_median(skip_nan=True))


def _changes(x: Term, dim: int) -> Term:
    """Where an element differs from the one before it. The first always does."""
    before = x.c.pad(x.node, [int(d == dim) for d in range(len(x.shape))], x.shape)
    return x.apply("ne", before) | x.positions(dim).equals(0)


@ops.lower("mode")
def mode(c: OpCall, x: Node, dim: int, keepdim: bool) -> list[Node]:
    def end_of_longest_run(ordered: Term, dim: int) -> Term:
        place = ordered.positions(dim)
        return (place - c.scan("max", _changes(ordered, dim).where(place, 0).node, dim)).reduce("argmax", dim)

    return _order_statistic(c, x, dim, end_of_longest_run)


def _counts(c: OpCall, bins: Node, length: Sym, weights: Node) -> Node:
    """The weights summed by bin. Bins that are out of range are left out."""
    weights = c.expand(weights, bins.shape)
    if sym.bounds(length)[1] * _COUNTER_COPIES * 16 > shapes.estimate(bins.shape[0]):
        return c.scatter(c.full(0, weights.dtype, [length]), weights, [g.looked_up(0)], [bins], "sum")
    # Many elements meet in each bin, so neighbours count in separate copies of the bins.
    bins, weights = c.chunks(bins, _COUNTER_COPIES, -1), c.chunks(weights, _COUNTER_COPIES, 0)
    place = (g.looked_up(0), shapes.axes(bins.shape)[1])
    copies = c.scatter(c.full(0, weights.dtype, [length, _COUNTER_COPIES]), weights, place, [bins], "sum")
    return c.reshape(c.reduce("sum", copies, [1]), [length])


def _distinct_elements(c: OpCall, x: Node, sort: bool) -> list[Node]:
    """The distinct elements; which of them each element is; and how often each occurs."""
    source = _flat(c, c.widen(x, x.dtype))
    (count,) = source.shape
    order = c.argsort(source, 0, False) if sort and count != 0 else counting(c, count).node
    ordered = c.take(source, 0, order) if sort and count != 0 else source
    starts = _changes(Term(c, ordered), 0)
    values, firsts = compacted(c, starts.node, [ordered, counting(c, count).node])
    groups = c.minus(c.scan("sum", starts.to(DType.I64).node, 0), 1)
    inverse = c.scatter(c.full(0, DType.I64, [count]), groups, [g.looked_up(0)], [order], one_to_one=True)
    following = c.pad(firsts, [-1], firsts.shape, -1)
    counts = c.minus(c.where(c.compare("lt", following, 0), count, following), firsts)
    return [values, c.reshape(inverse, x.shape), counts]


def _distinct_slices(c: OpCall, x: Node, dim: int, sort: bool) -> list[Node]:
    """As `_distinct_elements`, for the slices along `dim`."""
    source, along = at_least_1d(c, x), wrap_dim(dim, len(x.shape))
    count, others = source.shape[along], replaced(source.shape, along)
    moved = c.permute(source, [along, *(d for d in range(len(source.shape)) if d != along)])
    rows = Term(c, c.widen(c.reshape(moved, (count, sym.product(others))), x.dtype))
    order = counting(c, count).reshape((count, 1))

    def by_column(k: Term, order: Term) -> list[Term]:  # stable sorts, from the last column to the first
        column = rows.take(1, k.like(rows.shape[1] - 1) - k).take(0, order)
        return [order.take(0, Term(c, c.argsort(column.node, 0, False)))]

    if sort and count != 0:
        (order,) = repeated(c, rows.shape[1], by_column, order)
    starts = _changes(rows.take(0, order), 0).reduce("max", 1).reshape([count])
    order, (firsts,) = order.reshape([count]), coordinates(c, starts.node)
    groups = c.minus(c.scan("sum", starts.to(DType.I64).node, 0), 1)
    values = c.take(source, along, c.along(c.take(order.node, 0, firsts), along, len(source.shape)))
    inverse = c.scatter(c.full(0, DType.I64, [count]), groups, [g.looked_up(0)], [order.node])
    counts = _counts(c, groups, firsts.shape[0], c.full(1, DType.I64))
    return [values, inverse, counts]


def _unique(c: OpCall, x: Node, dim: int | None, sort: bool) -> list[Node]:
    """Results that were not asked for are empty."""
    if misrecorded := [m.torch_dtype for m in c.metas[1:] if m.dtype is not DType.I64 and m.example[0] != (0,)]:
        raise Refusal(
            f"export recorded its inverse or its counts as {misrecorded[0]}, but they are int64; "
            "give tc the module itself, or export with torch 2.13 or later"
        )
    results = _distinct_elements(c, x, sort) if dim is None else _distinct_slices(c, x, dim, sort)
    return [c.full(0, m.dtype, [0]) if m.example[0] == (0,) else r for r, m in zip(results, c.metas)]


ops.lower("_unique _unique2")(lambda c, x, *_: _unique(c, x, None, sort=True))
ops.lower("unique_dim")(lambda c, x, dim, *_: _unique(c, x, dim, sort=True))
ops.lower("unique_consecutive")(lambda c, x, inverse, counts, dim: _unique(c, x, dim, sort=False))


def _stated_size(c: OpCall, dim: int, count: Term) -> Sym:
    """A size of the result that only the data decides, and that the model must therefore bound."""
    raw, count = c.metas[0].raw_shape[dim], count.reshape(())
    if not isinstance(raw, torch.SymInt) or not c.sizes.is_new(raw.node.expr):
        message = f"the result has size {{value}}, but {c.shape[dim]} was stated"
        c.ensure(count.equals(c.shape[dim]).node, message, count.node)
        return c.shape[dim]
    most = c.sizes.range(raw.node.expr)[1]
    if math.isinf(most) and (stated := c.sizes.upper_bound(raw.node.expr)) is not None:
        c.ensure((count <= stated).node, f"the result has size {{value}}, but at most {stated} was stated", count.node)
        return c.new_size(count.node, stated)
    if math.isinf(most):
        raise Refusal("its size depends on the data and has no upper bound; state one with torch._check(size <= N)")
    return c.new_size(count.node, int(most))


def _repeated_positions(c: OpCall, repeats: Node, dim: int) -> Node:
    times = Term(c, repeats).to(DType.I64)
    c.ensure((times >= 0).node, "a number of repeats is {value}, but must not be negative", times.node)
    length = _stated_size(c, dim, times.reduce("sum"))
    return bisect(Term(c, c.scan("sum", times.node, 0)), counting(c, length), right=True).node


ops.lower("repeat_interleave.Tensor")(lambda c, repeats, *, output_size: _repeated_positions(c, repeats, 0))


@ops.linear("repeat_interleave.self_Tensor")
def repeat_slices(c: OpCall, x: Node, repeats: Node, dim: int | None, *, output_size: Sym | None) -> Node:
    x, dim = (_flat(c, x), 0) if dim is None or not x.shape else (x, wrap_dim(dim, len(x.shape)))
    positions = _repeated_positions(c, c.expand(repeats, [x.shape[dim]]), dim)
    return c.take(x, dim, c.along(positions, dim, len(x.shape)))


@ops.lower("bincount")
def bincount(c: OpCall, x: Node, weights: Node | None, least: Sym) -> Node:
    bins = Term(c, x).to(DType.I64)
    c.ensure((bins >= 0).node, "bincount met {value}, but takes no negative values", bins.node)
    length = _stated_size(c, 0, (bins.reduce("max") + 1).clamp(least, None))
    return _counts(c, bins.node, length, c.widen(1 if weights is None else weights))


@ops.lower("histc")
def histc(c: OpCall, x: Node, bins: int, lowest: Operand, highest: Operand) -> Node:
    values = Term(c, _flat(c, c.cast(x, x.dtype.compute if x.dtype.is_float else DType.F64)))
    low, high = values.like(lowest), values.like(highest)
    if 0 in x.shape:
        return c.full(0, c.dtype, c.shape)
    if lowest == highest:
        low, high = values.reduce("min"), values.reduce("max")
        c.ensure((abs(high - low) < math.inf).node, "histc needs values whose range is finite")
        low, high = low.equals(high).where(low - 1, low), low.equals(high).where(high + 1, high)
    place = ((values - low) * bins / (high - low)).to(DType.I64).clamp(None, bins - 1)
    return _counts(c, ((values >= low) & (values <= high)).where(place, -1).node, bins, c.full(1, DType.I64))


@ops.lower("nonzero_static")
def nonzero_static(c: OpCall, x: Node, *, size: Sym, fill_value: int) -> Node:
    if not x.shape or 0 in x.shape:
        return c.full(fill_value, DType.I64, c.shape)
    found = c.stack(coordinates(c, x), 1)
    return c.pad(found, (0, 0), c.shape, fill_value)
