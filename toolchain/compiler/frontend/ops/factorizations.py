"""Matrix factorisations and solvers, as loops of whole-matrix updates in float64. They suit small matrices."""

from toolchain.compiler.frontend.core.op_builder import OpCall as Call
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.ops.support.looping import repeated
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape, Sym

ops = Table()


def precise(c: Call, x: Node) -> Term:
    return Term(c, c.cast(x, DType.F64))


def identity(c: Call, shape: Shape) -> Term:
    return Term(c, c.iota(sym.eq(*shapes.axes(shape)[-2:]), shape)).to(DType.F64)


def _diagonal(a: Term) -> Term:
    shape = (*a.shape[:-2], sym.minimum(*a.shape[-2:]))
    point = shapes.axes(shape)
    return Term(a.c, a.c.view(a.node, shape, (*point, point[-1])))


def _leading(a: Term, shape: Shape) -> Term:
    return Term(a.c, a.c.view(a.node, shape, shapes.axes(shape)))


def _first_failure(failed: Term) -> Node:
    """LAPACK's `info`: the first position along the last dimension that failed, counted from 1; or 0."""
    first = failed.where(failed.positions(-1) + 1, DType.I64.highest).reduce("min", -1)
    return first.equals(DType.I64.highest).where(0, first).reshape(failed.shape[:-1]).node


def _swapped(a: Term, first: Term, second: Term) -> Term:
    rows = a.positions(-2)
    return a.take(-2, rows.equals(first).where(second, rows.equals(second).where(first, rows)))


def _lu(a: Term) -> tuple[Term, Term]:
    """L and U in one matrix, and the row, counted from 0, that each step swapped in."""
    c, steps = a.c, sym.minimum(*a.shape[-2:])

    def eliminate(k: Term, a: Term, pivots: Term) -> list[Term]:
        rows, columns = a.positions(-2), a.positions(-1)
        best = (rows >= k).where(abs(a.take(-1, k)), -1).reduce("argmax", -2)
        a = _swapped(a, k, best)
        row, column = a.take(-2, k), a.take(-1, k)
        pivot = row.take(-1, k)
        factors = pivot.equals(0).where(column, column / pivot)
        below = columns.equals(k).where(factors, (columns > k).where(a - factors * row, a))
        return [(rows > k).where(below, a), pivots.positions(-1).equals(k).where(best.reshape(best.shape[:-1]), pivots)]

    factors, pivots = repeated(c, steps, eliminate, a, Term(c, c.full(0, DType.I64, (*a.shape[:-2], steps))))
    return factors, pivots


def _permuted(b: Term, pivots: Term, backward: bool = False) -> Term:
    count = pivots.shape[-1]

    def swap(k: Term, b: Term) -> list[Term]:
        k = k.like(count - 1) - k if backward else k
        return [_swapped(b, k, pivots.take(-1, k).reshape((*pivots.shape[:-1], 1, 1)))]

    return repeated(b.c, count, swap, b)[0]


def _broadcast(b: Term, a: Term) -> Term:
    return b.expand((*b.c.broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))


def _substituted(a: Term, b: Term, upper: bool, unit: bool = False) -> Term:
    """Solves `a x = b`, reading one triangle of `a`."""

    def solve_row(k: Term, b: Term) -> list[Term]:
        k = k.like(a.shape[-1] - 1) - k if upper else k
        rows, column = b.positions(-2), a.take(-1, k)
        solved = b.take(-2, k) if unit else b.take(-2, k) / column.take(-2, k)
        return [rows.equals(k).where(solved, (rows < k if upper else rows > k).where(b - column * solved, b))]

    return repeated(a.c, a.shape[-1], solve_row, _broadcast(b, a))[0]


def _lu_solve(factors: Term, pivots: Term, b: Term, left: bool = True, adjoint: bool = False) -> Term:
    if not left:
        return _lu_solve(factors, pivots, b.transposed(), True, not adjoint).transposed()
    b = _broadcast(b, factors)
    if adjoint:
        flipped = factors.transposed()
        return _permuted(_substituted(flipped, _substituted(flipped, b, False), True, unit=True), pivots, backward=True)
    return _substituted(factors, _substituted(factors, _permuted(b, pivots), False, unit=True), True)


def _singular(factors: Term) -> Node:
    return _first_failure(_diagonal(factors).equals(0))


@ops.lower("_linalg_check_errors")
def check_errors(c: Call, info: Node, name: str, *, is_matrix: bool = False) -> None:
    trouble = "is not positive-definite" if "cholesky" in name else "is singular"
    c.ensure(c.compare("eq", info, 0), f"{name}: a matrix {trouble}")


def _checked(c: Call, info: Node, name: str, check: bool) -> Node:
    if check:
        check_errors(c, info, name)
    return info


@ops.lower("linalg_lu_factor_ex")
def lu_factor(c: Call, x: Node, *, pivot: bool, check_errors: bool) -> list[Node]:
    if not pivot:
        raise Refusal("LU without pivoting is not supported")
    factors, pivots = _lu(precise(c, x))
    return [factors.node, (pivots + 1).node, _checked(c, _singular(factors), "linalg.lu_factor_ex", check_errors)]


def _given_pivots(c: Call, pivots: Node, rows: Sym) -> Term:
    return Term(c, c.checked(c.minus(pivots, 1), rows))


@ops.lower("lu_unpack")
def lu_unpack(c: Call, x: Node, pivots: Node, data: bool = True, swaps: bool = True) -> list[Node]:
    results = [c.full(0, c.dtype, meta.shape) for meta in c.metas]
    if swaps:
        results[0] = _permuted(identity(c, c.shape), _given_pivots(c, pivots, x.shape[-2]), backward=True).node
    if data:
        lower, upper = (_leading(precise(c, x), meta.shape) for meta in c.metas[1:])
        results[1] = (lower.positions(-2) > lower.positions(-1)).where(lower, identity(c, lower.shape)).node
        results[2] = _upper_triangle(upper).node
    return results


def _upper_triangle(a: Term) -> Term:
    return (a.positions(-2) <= a.positions(-1)).where(a, 0)


@ops.lower("linalg_lu")
def lu(c: Call, x: Node, *, pivot: bool) -> list[Node]:
    factors, pivots, _ = lu_factor(c, x, pivot=pivot, check_errors=False)
    return lu_unpack(c, factors, pivots)


@ops.lower("linalg_lu_solve")
def lu_solve(c: Call, factors: Node, pivots: Node, b: Node, *, left: bool, adjoint: bool) -> Node:
    return _lu_solve(
        precise(c, factors), _given_pivots(c, pivots, factors.shape[-1]), precise(c, b), left, adjoint
    ).node


@ops.lower("_linalg_solve_ex")
def solve(c: Call, a: Node, b: Node, *, left: bool, check_errors: bool) -> list[Node]:
    factors, pivots = _lu(precise(c, a))
    vectors = len(b.shape) == 1 or b.shape == a.shape[:-1]
    solution = _lu_solve(factors, pivots, precise(c, c.unsqueeze(b, -1) if vectors else b), left).reshape(c.shape)
    return [
        solution.node,
        factors.node,
        (pivots + 1).node,
        _checked(c, _singular(factors), "linalg.solve", check_errors),
    ]


@ops.lower("linalg_inv_ex")
def inverse(c: Call, a: Node, *, check_errors: bool) -> list[Node]:
    factors, pivots = _lu(precise(c, a))
    result = _lu_solve(factors, pivots, identity(c, a.shape))
    return [result.node, _checked(c, _singular(factors), "linalg.inv_ex", check_errors)]


def _determinant_factors(c: Call, a: Node) -> tuple[Term, list[Node]]:
    factors, pivots = _lu(precise(c, a))
    diagonal = _diagonal(factors)
    return pivots.equals(pivots.positions(-1)).where(diagonal, -diagonal), [factors.node, (pivots + 1).node]


@ops.lower("_linalg_det")
def determinant(c: Call, a: Node) -> list[Node]:
    parts, saved = _determinant_factors(c, a)
    return [parts.reduce("prod", -1).reshape(c.shape).node, *saved]


@ops.lower("_linalg_slogdet")
def log_determinant(c: Call, a: Node) -> list[Node]:
    parts, saved = _determinant_factors(c, a)
    sign = ((parts > 0).to(DType.F64) - (parts < 0).to(DType.F64)).reduce("prod", -1)
    return [*(x.reshape(c.shape).node for x in (sign, abs(parts).apply("log").reduce("sum", -1))), *saved]


@ops.lower("linalg_solve_triangular")
def solve_triangular(c: Call, a: Node, b: Node, *, upper: bool, left: bool, unitriangular: bool) -> Node:
    if left:
        return _substituted(precise(c, a), precise(c, b), upper, unitriangular).node
    return (
        _substituted(precise(c, a).transposed(), precise(c, b).transposed(), not upper, unitriangular).transposed().node
    )


@ops.lower("triangular_solve")
def triangular_solve(c: Call, b: Node, a: Node, upper: bool, transpose: bool, unit: bool) -> list[Node]:
    matrix = precise(c, c.transpose(a) if transpose else a)
    return [_substituted(matrix, precise(c, b), upper != transpose, unit).node, c.expand(a, c.metas[1].shape)]


def _lower_factor(c: Call, x: Node, upper: bool) -> Term:
    return precise(c, c.transpose(x) if upper else x)


@ops.lower("linalg_cholesky_ex")
def cholesky(c: Call, x: Node, *, upper: bool, check_errors: bool) -> list[Node]:
    def eliminate(k: Term, a: Term) -> list[Term]:
        column = a.take(-1, k)
        column = column / column.take(-2, k).apply("sqrt")
        columns = a.positions(-1)
        return [columns.equals(k).where(column, (columns > k).where(a - column * column.transposed(), a))]

    (lower,) = repeated(c, x.shape[-1], eliminate, _lower_factor(c, x, upper))
    factor = _upper_triangle(lower.transposed())
    info = _checked(c, _first_failure(~(_diagonal(factor) > 0)), "linalg.cholesky", check_errors)
    return [(factor if upper else factor.transposed()).node, info]


ops.lower("cholesky")(lambda c, x, upper: cholesky(c, x, upper=upper, check_errors=True)[0])


@ops.lower("cholesky_solve")
def cholesky_solve(c: Call, b: Node, factor: Node, upper: bool) -> Node:
    lower = _lower_factor(c, factor, upper)
    return _substituted(lower.transposed(), _substituted(lower, precise(c, b), False), True).node


ops.lower("cholesky_inverse")(lambda c, x, upper: cholesky_solve(c, identity(c, x.shape).node, x, upper))


def _reflected(b: Term, stored: Term, k: Term, scale: Term) -> Term:
    """`b` after the Householder reflection whose vector is 1 in row `k`, and `stored` below that."""
    rows = stored.positions(-2)
    vector = (rows > k).where(stored, rows.equals(k).to(DType.F64))
    return b - scale * vector * (vector * b).reduce("sum", -2)


def _householder(a: Term) -> list[Term]:
    """R and the reflections in one matrix, and the reflections' scales, with LAPACK's choice of signs."""
    c, steps = a.c, sym.minimum(*a.shape[-2:])

    def reflect(k: Term, a: Term, scales: Term) -> list[Term]:
        rows, columns, column = a.positions(-2), a.positions(-1), a.take(-1, k)
        top, rest = column.take(-2, k), (rows > k).where(column * column, 0).reduce("sum", -2)
        done = rest.equals(0)
        peak = done.where(top, -(top * top + rest).apply("sqrt").apply("copysign", top))
        scale, stored = done.where(0, (peak - top) / peak), done.where(0, column / (top - peak))
        own = (rows > k).where(stored, rows.equals(k).where(peak, a))
        a = columns.equals(k).where(own, (columns > k).where(_reflected(a, stored, k, scale), a))
        return [a, scales.positions(-1).equals(k).where(scale.reshape(scale.shape[:-1]), scales)]

    return repeated(c, steps, reflect, a, Term(c, c.full(0, DType.F64, (*a.shape[:-2], steps))))


def _times_q(stored: Term, scales: Term, b: Term, transposed: bool = False) -> Term:
    count = scales.shape[-1]

    def reflect(k: Term, b: Term) -> list[Term]:
        k = k if transposed else k.like(count - 1) - k
        return [_reflected(b, stored.take(-1, k), k, scales.take(-1, k).reshape((*scales.shape[:-1], 1, 1)))]

    return repeated(b.c, count, reflect, b)[0]


ops.lower("geqrf")(lambda c, x: [result.node for result in _householder(precise(c, x))])
ops.lower("linalg_householder_product")(
    lambda c, x, scales: _times_q(precise(c, x), precise(c, scales), identity(c, x.shape)).node
)


@ops.lower("ormqr")
def ormqr(c: Call, x: Node, scales: Node, b: Node, left: bool, transpose: bool) -> Node:
    result = _times_q(precise(c, x), precise(c, scales), precise(c, b if left else c.transpose(b)), transpose == left)
    return (result if left else result.transposed()).node


@ops.lower("linalg_qr")
def qr(c: Call, x: Node, mode: str) -> list[Node]:
    stored, scales = _householder(precise(c, x))
    q = c.full(0, c.dtype, c.shape) if mode == "r" else _times_q(stored, scales, identity(c, c.shape)).node
    return [q, _upper_triangle(_leading(stored, c.metas[1].shape)).node]
