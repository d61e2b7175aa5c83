"""Sorts long rows on a GPU: runs are sorted in registers, and merged in pairs.

A key is an int64 that holds an element's 32 bits above its position. No two are equal, so the sort is stable.
"""

from collections.abc import Callable

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.lowering.ops import MergeRuns, SortKeys

_LONGEST = 1 << 31
_POSITION_BITS = (1 << 32) - 1
_PADDING = DType.I64.highest
_LONGEST_PLANNED = 1 << 22  # a dynamic length is thinned as if it were at most this


def is_long(x: Node, dim: int, run: int) -> bool:
    """Whether one kernel is too little. It sorts an eighth of a run by a network, or a few runs by comparing pairs."""
    length, elements = (sym.bounds(n)[1] for n in (x.shape[dim], sym.product(x.shape)))
    return run > 0 and length > run // 8 and length * elements > run * run


def argsort(b: Builder, op: g.ArgSort, x: Node, count: Sym, run: int) -> Node:
    """The first `count` positions of `op`'s order."""

    def of_rows(rows: Node) -> Node:
        if rows.dtype.size <= 4:
            return _least_positions(b, lambda: _ordered(b, rows, op.descending), count, run)
        # Wide elements take two stable sorts: by their low halves, and then by their high halves.
        wide = _ordered(b, rows, op.descending)
        low = b.pointwise("add", b.pointwise("and", wide, _POSITION_BITS), DType.I32.lowest)
        by_low = _least_positions(b, lambda: low, rows.shape[-1], run)
        high = b.pointwise("shr", _take(b, wide, by_low), 32)
        return _take(b, by_low, _least_positions(b, lambda: high, count, run))

    return _along(b, x, op.dim, of_rows)


def sorted_integers(b: Builder, op: g.ArgSort, x: Node, run: int) -> Node:
    """Signed integers in `op`'s order. They are their own keys, as equal ones cannot be told apart."""

    def of_rows(rows: Node) -> Node:
        keys = _least(b, _ordered(b, rows, op.descending), rows.shape[-1], run)
        return b.cast(b.pointwise("not", keys) if op.descending else keys, x.dtype)

    return _along(b, x, op.dim, of_rows)


def _along(b: Builder, x: Node, dim: int, of_rows: Callable[[Node], Node]) -> Node:
    if sym.bounds(x.shape[dim])[1] > _LONGEST:
        message = f"a GPU sorts rows of at most {_LONGEST} elements, but these have {x.shape[dim]}"
        b.effect(g.Check(sym.le(x.shape[dim], _LONGEST), message))
    order = [*(d for d in range(len(x.shape)) if d != dim), dim]
    return b.permute(of_rows(b.permute(x, order)), [order.index(d) for d in range(len(order))])


def _ordered(b: Builder, x: Node, descending: bool) -> Node:
    """int64s whose ascending order is the order wanted. Those of narrower elements fit in an int32."""
    signed = DType.I64 if x.dtype.size == 8 else DType.I32
    if x.dtype.is_float:
        x = b.cast(x, x.dtype.compute)
        bits = b.bitcast(x, signed)
        numbers = b.pointwise("where", b.pointwise("lt", bits, 0), b.pointwise("sub", signed.lowest, bits), bits)
        x = b.pointwise("where", b.pointwise("eq", x, x), numbers, signed.highest)
    elif x.dtype.is_unsigned and x.dtype.size >= 4:
        x = b.pointwise("xor", b.bitcast(x, signed), signed.lowest)
    x = b.cast(x, signed)
    return b.cast(b.pointwise("not", x) if descending else x, DType.I64)


def _take(b: Builder, x: Node, positions: Node) -> Node:
    outer = shapes.axes(positions.shape)[:-1]
    return b.view(x, positions.shape, (*outer, g.looked_up(0)), lookups=[positions])


def _least(b: Builder, keys: Node, count: Sym, run: int) -> Node:
    """The least `count` keys of each row, in order. A shorter row is padded."""
    *outer, length = keys.shape
    most = min(sym.bounds(length)[1], _LONGEST)
    runs = keys if most <= run else b.chunks(keys, run, _PADDING)
    result = b.add(SortKeys(), (runs,), DType.I64, runs.shape)
    result = b.reshape(result, (*outer, sym.product(runs.shape[len(outer) :])))
    width = run
    while width < most:
        result = b.add(MergeRuns(run), (result, b.full(width, DType.I64)), DType.I64, result.shape)
        width *= 2
    return b.pad(result, [0] * len(keys.shape), (*outer, count), _PADDING)


def _least_positions(b: Builder, make_values: Callable[[], Node], count: Sym, run: int) -> Node:
    """Where the least `count` values of each row lie. They fit in an int32.

    If few are wanted, the row is thinned first. The least keys lie in the `count` chunks whose own minima are least, so
    only those chunks are sorted. The minima are selected in the same way. Each reader has its own copy of the keys'
    formula, so that they are never stored.
    """

    def make_keys() -> Node:
        values = make_values()
        position = b.iota(shapes.axes(values.shape[-1:])[0], values.shape[-1:])
        return b.pointwise("or", b.pointwise("shl", values, 32), position)

    def select(make: Callable[[], Node], level: int) -> Node:
        """An element of this level is the minimum of `2 ** (bits * level)` consecutive keys."""
        keys = make()
        *outer, length = keys.shape
        if min(sym.bounds(length)[1], _LONGEST_PLANNED >> bits * level) <= max(run, 2 * wanted << bits):
            return _least(b, keys, count, run)
        minima = b.reduce("min", b.chunks(keys, 1 << bits, _PADDING), [len(outer) + 1])
        best = select(lambda: b.reshape(minima, minima.shape[:-1]), level + 1)
        chunk = b.pointwise("shr", b.pointwise("and", best, _POSITION_BITS), bits * (level + 1))
        shape = (*outer, count, 1 << bits)
        *row, _, within = shapes.axes(shape)
        place = (*row, g.looked_up(0) * (1 << bits) + within)
        candidates = b.view(make(), shape, place, fill=_PADDING, lookups=[b.reshape(chunk, (*outer, count, 1))])
        return _least(b, b.reshape(candidates, (*outer, count * (1 << bits))), count, run)

    wanted = int(min(max(sym.bounds(count)[1], 1), _LONGEST))
    bits = min(
        max((run // wanted).bit_length() - 1, 2), 7
    )  # of a chunk's length, such that the candidates fit in a run
    return b.pointwise("and", select(make_keys, 0), _POSITION_BITS)
