"""Cholesky and LU factorisations and triangular solves, by blocks. One kernel does a block, and products do the rest.

A matrix gets leading rows and columns of the identity until its blocks are whole. They change nothing in the result.
"""

from toolchain.compiler.frontend.ops.support.looping import counted_loop
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

_BLOCK = 32
_LU_BLOCK = _BLOCK - 2  # its kernel holds two more columns


def working_type(x: Node) -> DType:
    """Returns the dtype to factorise `x` in.

    That is float64, which costs little for up to two blocks. A matrix that is always larger uses eager's type.
    """
    return x.dtype.compute if sym.bounds(sym.minimum(*x.shape[-2:]))[0] > 2 * _BLOCK else DType.F64


def _submatrix(a: Term, row: Sym, rows: Sym, column: Sym, columns: Sym) -> Term:
    shape = (*a.shape[:-2], rows, columns)
    *batch, i, j = shapes.axes(shape)
    return Term(a.c, a.c.view(a.node, shape, (*batch, row + i, column + j)))


def _with_submatrix(a: Term, row: Sym, column: Sym, part: Term) -> Term:
    """Returns `a` with `part` written from (`row`, `column`) on."""
    *batch, i, j = shapes.axes(part.shape)
    return Term(a.c, a.c.scatter(a.node, part.node, (*batch, row + i, column + j)))


def _padding(count: Sym, block: int) -> tuple[Sym, Sym]:
    """How many blocks cover `count`, and by how much they exceed it."""
    blocks = sym.ceildiv(count, block)
    return blocks, blocks * block - count


def _padded_with_identity(a: Term, extra: Sym) -> Term:
    """Returns the block diagonal matrix of an identity of size `extra` and `a`."""
    if extra == 0:
        return a
    c, shape = a.c, (*a.shape[:-2], a.shape[-2] + extra, a.shape[-1] + extra)
    row, column = shapes.axes(shape)[-2:]
    ones = Term(c, c.iota(sym.eq(row, column) * sym.lt(row, extra), shape)).to(DType.BOOL)
    return ones.where(1, c.pad(a.node, (*[0] * (len(shape) - 2), extra, extra), shape))


def _factor_block(op: g.Factor, x: Term, *others: Term) -> Term:
    """Adds the node that factorises or solves one block."""
    shape = (*x.shape[:-1], x.shape[-1] + 2) if isinstance(op, g.Lu) else x.shape
    return Term(x.c, x.c.add(op, [operand.node for operand in (x, *others)], x.dtype, shape))


def solve_triangular(a: Term, b: Term, upper: bool, unit: bool) -> Term:
    """The x for which `a x = b`. Only one triangle of `a` is read. Both have the same batch dimensions."""
    c, op, (count, width) = a.c, g.SolveTriangular(upper, unit), b.shape[-2:]
    if sym.bounds(count)[1] <= _BLOCK:
        return _factor_block(op, b, a)
    blocks, extra = _padding(count, _BLOCK)
    a = _padded_with_identity(a, extra)

    def solve_block(step: Sym, x: Term) -> list[Term]:
        at = (blocks - 1 - step if upper else step) * _BLOCK
        first_solved = at + _BLOCK if upper else 0
        solved = step * _BLOCK
        # A contiguous copy takes fewer cache lines than the block does inside the matrix.
        diagonal_block = Term(c, c.relayout(_submatrix(a, at, _BLOCK, at, _BLOCK).node, len(a.shape) - 1))
        known = _submatrix(a, at, _BLOCK, first_solved, solved) @ _submatrix(x, first_solved, solved, 0, width)
        rest = _submatrix(x, at, _BLOCK, 0, width) - known
        return [_with_submatrix(x, at, 0, _factor_block(op, rest, diagonal_block))]

    padded = c.pad(b.node, (*[0] * (len(b.shape) - 2), extra, 0), (*b.shape[:-2], count + extra, width))
    return _submatrix(counted_loop(c, blocks, solve_block, Term(c, padded))[0], extra, count, 0, width)


def cholesky(a: Term) -> Term:
    """The lower factor, in the lower triangle of the result. Only that triangle of `a` is read."""
    count = a.shape[-1]
    if sym.bounds(count)[1] <= _BLOCK:
        return _factor_block(g.Cholesky(), a)
    blocks, extra = _padding(count, _BLOCK)

    def factor_panel(step: Sym, a: Term) -> list[Term]:
        at, height = step * _BLOCK, (blocks - step) * _BLOCK
        known = _submatrix(a, at, _BLOCK, 0, at) @ _submatrix(a, at, height, 0, at).transposed()
        panel = _submatrix(a, at, height, at, _BLOCK).transposed() - known
        diagonal_block = _factor_block(g.Cholesky(), _submatrix(panel, 0, _BLOCK, 0, _BLOCK).transposed())
        solved = _factor_block(g.SolveTriangular(upper=False, unit=False), panel, diagonal_block)
        return [_with_submatrix(a, at, at, solved.transposed())]

    (factor,) = counted_loop(a.c, blocks, factor_panel, _padded_with_identity(a, extra))
    return _submatrix(factor, extra, count, extra, count)


def _row_numbers(column: Term) -> Term:
    return column.to(DType.I64).reshape(column.shape[:-1])


def lu(a: Term) -> tuple[Term, Term, Term]:
    """Returns three terms: L and U in one matrix, the row that each step swapped in, and each row's position in `a`."""
    c, (rows, columns) = a.c, a.shape[-2:]
    steps = sym.minimum(rows, columns)
    if sym.bounds(columns)[1] <= _LU_BLOCK:
        result, extra = _factor_block(g.Lu(), a), sym.total(())
    else:
        blocks, extra = _padding(steps, _LU_BLOCK)
        a = _padded_with_identity(a, extra)
        numbers = a.positions(-2).to(a.dtype).expand((*a.shape[:-1], 2))
        start = Term(c, c.concat([a.node, numbers.node], len(a.shape) - 1))
        (result,) = counted_loop(c, blocks, _eliminate_panel, start)
    sources = _submatrix(result, extra, rows, extra + columns, 1)
    swaps = _submatrix(result, extra, steps, extra + columns + 1, 1)
    return _submatrix(result, extra, rows, extra, columns), _row_numbers(swaps) - extra, _row_numbers(sources) - extra


def _eliminate_panel(step: Sym, a: Term) -> list[Term]:
    """One step of the blocked LU factorisation. `a` has two further columns, as the result of `graph.Lu` has."""
    at, columns = step * _LU_BLOCK, a.shape[-1] - 2
    after, height = at + _LU_BLOCK, a.shape[-2] - at
    panel = _factor_block(g.Lu(), _submatrix(a, at, height, at, _LU_BLOCK))
    moved = _submatrix(a, at, height, 0, columns + 1).take(-2, _submatrix(panel, 0, height, _LU_BLOCK, 1).to(DType.I64))
    diagonal_block = _submatrix(panel, 0, _LU_BLOCK, 0, _LU_BLOCK)
    below = _submatrix(panel, _LU_BLOCK, height - _LU_BLOCK, 0, _LU_BLOCK)
    right = _submatrix(moved, 0, _LU_BLOCK, after, columns - after)
    upper = _factor_block(g.SolveTriangular(upper=False, unit=True), right, diagonal_block)
    rest = _submatrix(moved, _LU_BLOCK, height - _LU_BLOCK, after, columns - after) - below @ upper
    a = _with_submatrix(_with_submatrix(a, at, 0, moved), at, at, _submatrix(panel, 0, height, 0, _LU_BLOCK))
    a = _with_submatrix(_with_submatrix(a, at, after, upper), after, after, rest)
    return [_with_submatrix(a, at, columns + 1, _submatrix(panel, 0, _LU_BLOCK, _LU_BLOCK + 1, 1) + at)]
