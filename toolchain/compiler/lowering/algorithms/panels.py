"""The LU factorisation of a panel that is too tall for one kernel's registers, as a loop over its columns."""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node


def lu_by_columns(outer: Builder, panel: Node) -> Node:
    """See `graph.Lu`."""
    *batch, height, width = panel.shape
    shape, last = (*batch, height, width + 2), len(batch) + 1
    *point, row, column = shapes.axes(shape)
    k = sym.size(f"{outer.origins[0]}_step", 0, max(sym.bounds(width)[1] - 1, 1))

    b = Builder()
    b.origins = outer.origins
    a = b.input("operand0", panel.dtype, shape)

    def where(condition: sym.Sym, if_true: Node, if_false: Node | int) -> Node:
        return b.pointwise("where", b.cast(b.iota(condition, shape), DType.BOOL), if_true, if_false)

    sizes = b.pointwise("abs", b.slice(a, last, k, 1))
    best = b.reduce("argmax", b.view(sizes, sizes.shape, shapes.axes(sizes.shape), sym.le(k, row), -1), [last - 1])
    rows = b.iota(row, shape)
    source = where(sym.eq(row, k), best, b.pointwise("where", b.pointwise("eq", rows, best), b.iota(k), rows))
    swapped = b.view(a, shape, (*point, g.looked_up(0), column), lookups=[source])
    top, below = b.slice(swapped, last - 1, k, 1), b.slice(swapped, last, k, 1)
    pivot = b.slice(top, last, k, 1)
    factors = b.pointwise("where", b.pointwise("eq", pivot, 0), below, b.pointwise("div", below, pivot))
    reduced = b.pointwise("sub", swapped, b.pointwise("mul", factors, top))
    result = where(sym.lt(k, row) * sym.lt(k, column) * sym.lt(column, width), reduced, swapped)
    result = where(sym.lt(k, row) * sym.eq(column, k), factors, result)
    result = where(sym.eq(column, width + 1), where(sym.eq(row, k), b.cast(best, a.dtype), a), result)

    numbers = outer.cast(outer.iota(row * sym.eq(column, width), shape), panel.dtype)
    start = outer.concat([panel, outer.slice(numbers, last, width, 2)], last)
    loop = g.Repeat((start.type,), b.finish([a], [g.Output(result)]), k, sym.minimum(height, width))
    return outer.results(loop, start)[0]
