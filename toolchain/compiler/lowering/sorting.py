"""Sorts long rows with kernels that sort short ones: in runs, which are then merged, or thinned if few are wanted."""

import math

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

_FAN = 16  # runs that one round merges
_ROUNDS = 3  # the last one merges all that are left
_FEW_PAIRS = 64  # times the square of a run: up to here, comparing every pair in one launch costs less than rounds


def is_long(x: Node, dim: int, run: int) -> bool:
    length, elements = (sym.bounds(n)[1] for n in (x.shape[dim], sym.product(x.shape)))
    return 0 < run < length and length * elements > _FEW_PAIRS * run * run


def sort_in_runs(b: Builder, op: g.ArgSort, x: Node, count: Sym, run: int) -> Node:
    """The first `count` positions of `op`'s order."""
    order = [*(d for d in range(len(x.shape)) if d != op.dim), op.dim]
    positions = _first(b, _keys(b, b.permute(x, order), op.descending), count, run)
    return b.permute(positions, [order.index(d) for d in range(len(order))])


def _keys(b: Builder, x: Node, descending: bool) -> Node:
    """Integers whose ascending order is the order wanted."""
    keys = x = b.cast(x, DType.I32 if x.dtype is DType.BOOL else x.dtype.compute)
    if x.dtype.is_float:
        bits = b.bitcast(x, DType(f"int{8 * x.dtype.size}"))
        signed = b.pointwise("where", b.pointwise("lt", bits, 0), b.pointwise("sub", bits.dtype.lowest, bits), bits)
        keys = b.pointwise("where", b.pointwise("eq", x, x), signed, bits.dtype.highest)
    return b.pointwise("not", keys) if descending else keys


def _take(b: Builder, x: Node, positions: Node) -> Node:
    """Along rows. Past their end lies the largest value, which a stable sort leaves last."""
    outer = shapes.axes(positions.shape)[: len(x.shape) - 1]
    return b.view(x, positions.shape, (*outer, g.looked_up(0)), fill=x.dtype.highest, lookups=[positions])


def _sorted_runs(b: Builder, keys: Node, run: int, kept: int) -> Node:
    """The positions in the row of each run's first `kept` keys, one run after the other."""
    runs, dim = b.chunks(keys, run, keys.dtype.highest), len(keys.shape) - 1
    inside = b.argsort(runs, dim + 1, False, kept)
    starts = b.iota(shapes.axes(inside.shape)[dim] * run, inside.shape)
    return b.reshape(b.pointwise("add", inside, starts), (*keys.shape[:-1], runs.shape[dim] * kept))


def _first(b: Builder, keys: Node, count: Sym, run: int) -> Node:
    dim, length = len(keys.shape) - 1, keys.shape[-1]
    most, wanted = sym.bounds(length)[1], sym.bounds(count)[1]
    if not is_long(keys, dim, run):
        return b.argsort(keys, dim, False, count)
    if 1 <= wanted <= run // 4 and math.isfinite(most):
        survivors = _sorted_runs(b, keys, run, int(wanted))
        return _take(b, survivors, _first(b, _take(b, keys, survivors), count, run))
    order = b.slice(_sorted_runs(b, keys, run, run), dim, 0, length)
    for k, width in enumerate(run * _FAN**k for k in range(_ROUNDS)):
        if width < most:
            last = k == _ROUNDS - 1 or width * _FAN >= most
            ranks = _ranks(b, _take(b, keys, order), width, last)
            place = (*shapes.axes(keys.shape)[:-1], g.looked_up(0))
            order = b.scatter(b.full(0, DType.I64, keys.shape), order, place, [ranks])
    return b.slice(order, dim, 0, count)


def _ranks(b: Builder, keys: Node, width: int, last: bool) -> Node:
    """Where each key goes as sorted runs of `width` merge: it counts, by bisection, the keys ahead of it in each."""
    runs = sym.ceildiv(keys.shape[-1], width)
    shape = (*keys.shape, runs if last else sym.minimum(runs, _FAN))
    *outer, own, which = shapes.axes(shape)
    group = 0 if last else own // (width * _FAN) * (width * _FAN)
    key, start = b.view(keys, shape, (*outer, own)), b.iota(group + which * width, shape)
    at = start
    for step in (*(width >> k for k in range(1, width.bit_length())), 1):
        probe = b.pointwise("add", at, step - 1)
        rival, earlier = _take(b, keys, probe), b.pointwise("lt", probe, b.iota(own, shape))
        ahead = b.pointwise("where", earlier, b.pointwise("le", rival, key), b.pointwise("lt", rival, key))
        at = b.pointwise("where", ahead, b.pointwise("add", at, step), at)
    counted = b.reduce("sum", b.pointwise("sub", at, start), [len(keys.shape)])
    return b.reshape(b.pointwise("add", counted, b.iota(group, counted.shape)), keys.shape)
