"""Matrix factorisations and solvers. QR is a loop of whole-matrix updates in float64, which suits small matrices."""

from toolchain.compiler.frontend.core.functionalize import Ref
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.ops.support import blocked
from toolchain.compiler.frontend.ops.support.looping import counted_loop, repeated
from toolchain.compiler.frontend.ops.support.terms import Term, counting
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.pytorch.fakes import is_dense

ops = Table()
_SWAPS_IN_A_TRIP = 16


def precise(c: OpCall, x: Node) -> Term:
    return Term(c, c.cast(x, DType.F64))


def _matrix(c: OpCall, x: Node) -> Term:
    return Term(c, c.cast(x, blocked.working_type(x)))


def identity(c: OpCall, shape: Shape) -> Term:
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


def _broadcast(b: Term, a: Term) -> Term:
    return b.expand((*b.c.broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]))


def _substituted(a: Term, b: Term, upper: bool, unit: bool = False) -> Term:
    """Solves `a x = b`, reading one triangle of `a`."""
    b = _broadcast(b, a).to(a.dtype)
    return blocked.solve_triangular(a.expand((*b.shape[:-1], b.shape[-2])), b, upper, unit)


def _lu_solve(factors: Term, sources: Term, b: Term, left: bool = True, adjoint: bool = False) -> Term:
    """`sources` has the row of the matrix that each row of its factors came from."""
    if not left:
        return _lu_solve(factors, sources, b.transposed(), True, not adjoint).transposed()
    c, b, rows = b.c, _broadcast(b, factors), sources.reshape((*sources.shape, 1))
    if not adjoint:
        return _substituted(factors, _substituted(factors, b.take(-2, rows), False, unit=True), True)
    flipped = factors.transposed()
    x = _substituted(flipped, _substituted(flipped, b, False), True, unit=True)
    *batch, _, column = shapes.axes(x.shape)
    place = (*batch, g.looked_up(0), column)
    return Term(c, c.scatter(c.full(0, x.dtype, x.shape), x.node, place, [rows.node]))


def _singular(factors: Term) -> Node:
    return _first_failure(_diagonal(factors).equals(0))


@ops.lower("_linalg_check_errors")
def check_errors(c: OpCall, info: Node, name: str, *, is_matrix: bool = False) -> None:
    trouble = "is not positive-definite" if "cholesky" in name else "is singular"
    c.ensure(c.compare("eq", info, 0), f"{name}: a matrix {trouble}")


def _checked(c: OpCall, info: Node, name: str, check: bool) -> Node:
    if check:
        check_errors(c, info, name)
    return info


@ops.lower("linalg_lu_factor_ex")
def lu_factor(c: OpCall, x: Node, *, pivot: bool, check_errors: bool) -> list[Node]:
    if not pivot:
        raise Refusal("LU without pivoting is not supported")
    factors, pivots, _ = blocked.lu(_matrix(c, x))
    return [factors.node, (pivots + 1).node, _checked(c, _singular(factors), "linalg.lu_factor_ex", check_errors)]


def _sources(c: OpCall, factors: Node, pivots: Node) -> Term:
    """The row of the matrix that each row of its factors came from, by following that row back through the swaps."""
    shape, count = factors.shape[:-1], pivots.shape[-1]
    swaps = Term(c, c.checked(c.minus(pivots, 1), shape[-1]))
    trips = sym.ceildiv(count, _SWAPS_IN_A_TRIP)

    def undo(trip: Sym, rows: Term) -> list[Term]:
        for k in range(int(min(sym.bounds(count)[1], _SWAPS_IN_A_TRIP))):
            step = count - 1 - trip * _SWAPS_IN_A_TRIP - k
            batch = shapes.axes((*shape[:-1], 1))[:-1]
            other = Term(c, c.view(swaps.node, (*shape[:-1], 1), (*batch, step), sym.nonneg(step), -1))
            rows = rows.equals(step).where(other, rows.equals(other).where(rows.like(step), rows))
        return [rows]

    return counted_loop(c, trips, undo, counting(c, shape[-1]).expand(shape))[0]


@ops.lower("lu_unpack")
def lu_unpack(c: OpCall, x: Node, pivots: Node, data: bool = True, swaps: bool = True) -> list[Node]:
    results = [c.full(0, c.dtype, meta.shape) for meta in c.metas]
    if swaps:
        sources = _sources(c, x, pivots).reshape((*x.shape[:-2], 1, x.shape[-2]))
        results[0] = sources.equals(counting(c, x.shape[-2]).reshape((x.shape[-2], 1))).node
    if data:
        lower, upper = (_leading(precise(c, x), meta.shape) for meta in c.metas[1:])
        results[1] = (lower.positions(-2) > lower.positions(-1)).where(lower, identity(c, lower.shape)).node
        results[2] = _upper_triangle(upper).node
    return results


def _upper_triangle(a: Term) -> Term:
    return (a.positions(-2) <= a.positions(-1)).where(a, 0)


@ops.lower("linalg_lu")
def lu(c: OpCall, x: Node, *, pivot: bool) -> list[Node]:
    factors, pivots, _ = lu_factor(c, x, pivot=pivot, check_errors=False)
    return lu_unpack(c, factors, pivots)


@ops.lower("linalg_lu_solve")
def lu_solve(c: OpCall, factors: Node, pivots: Node, b: Node, *, left: bool, adjoint: bool) -> Node:
    return _lu_solve(_matrix(c, factors), _sources(c, factors, pivots), precise(c, b), left, adjoint).node


@ops.lower("_linalg_solve_ex")
def solve(c: OpCall, a: Node, b: Node, *, left: bool, check_errors: bool) -> list[Node]:
    factors, pivots, sources = blocked.lu(_matrix(c, a))
    vectors = len(b.shape) == 1 or b.shape == a.shape[:-1]
    solution = _lu_solve(factors, sources, precise(c, c.unsqueeze(b, -1) if vectors else b), left).reshape(c.shape)
    return [
        solution.node,
        factors.node,
        (pivots + 1).node,
        _checked(c, _singular(factors), "linalg.solve", check_errors),
    ]


@ops.lower("linalg_inv_ex")
def inverse(c: OpCall, a: Node, *, check_errors: bool) -> list[Node]:
    factors, _, sources = blocked.lu(_matrix(c, a))
    result = _lu_solve(factors, sources, identity(c, a.shape))
    return [result.node, _checked(c, _singular(factors), "linalg.inv_ex", check_errors)]


def _determinant_factors(c: OpCall, given: Ref) -> tuple[Term, list[Node]]:
    """As in eager, the factors of a contiguous matrix are those of its transpose. The gradient relies on that."""
    a = given.read(c)
    if not isinstance(a, Node):
        raise Refusal("it has no lowering for complex tensors")
    factors, pivots, _ = blocked.lu(_matrix(c, c.transpose(a) if is_dense(*given.meta.example) else a))
    diagonal = _diagonal(factors).to(DType.F64)
    return pivots.equals(pivots.positions(-1)).where(diagonal, -diagonal), [factors.node, (pivots + 1).node]


@ops.alias("_linalg_det")
def determinant(c: OpCall, a: Ref) -> list[Node]:
    parts, saved = _determinant_factors(c, a)
    return [parts.reduce("prod", -1).reshape(c.shape).node, *saved]


@ops.alias("_linalg_slogdet")
def log_determinant(c: OpCall, a: Ref) -> list[Node]:
    parts, saved = _determinant_factors(c, a)
    sign = ((parts > 0).to(DType.F64) - (parts < 0).to(DType.F64)).reduce("prod", -1)
    return [*(x.reshape(c.shape).node for x in (sign, abs(parts).apply("log").reduce("sum", -1))), *saved]


@ops.lower("linalg_solve_triangular")
def solve_triangular(c: OpCall, a: Node, b: Node, *, upper: bool, left: bool, unitriangular: bool) -> Node:
    if left:
        return _substituted(_matrix(c, a), precise(c, b), upper, unitriangular).node
    return (
        _substituted(_matrix(c, a).transposed(), precise(c, b).transposed(), not upper, unitriangular).transposed().node
    )


@ops.lower("triangular_solve")
def triangular_solve(c: OpCall, b: Node, a: Node, upper: bool, transpose: bool, unit: bool) -> list[Node]:
    matrix = _matrix(c, c.transpose(a) if transpose else a)
    return [_substituted(matrix, precise(c, b), upper != transpose, unit).node, c.expand(a, c.metas[1].shape)]


def _lower_factor(c: OpCall, x: Node, upper: bool) -> Term:
    return _matrix(c, c.transpose(x) if upper else x)


@ops.lower("linalg_cholesky_ex")
def cholesky(c: OpCall, x: Node, *, upper: bool, check_errors: bool) -> list[Node]:
    factor = _upper_triangle(blocked.cholesky(_lower_factor(c, x, upper)).transposed())
    info = _checked(c, _first_failure(~(_diagonal(factor) > 0)), "linalg.cholesky", check_errors)
    return [(factor if upper else factor.transposed()).node, info]


ops.lower("cholesky")(lambda c, x, upper: cholesky(c, x, upper=upper, check_errors=True)[0])


@ops.lower("cholesky_solve")
def cholesky_solve(c: OpCall, b: Node, factor: Node, upper: bool) -> Node:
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
def ormqr(c: OpCall, x: Node, scales: Node, b: Node, left: bool, transpose: bool) -> Node:
    result = _times_q(precise(c, x), precise(c, scales), precise(c, b if left else c.transpose(b)), transpose == left)
    return (result if left else result.transposed()).node


@ops.lower("linalg_qr")
def qr(c: OpCall, x: Node, mode: str) -> list[Node]:
    stored, scales = _householder(precise(c, x))
    q = c.full(0, c.dtype, c.shape) if mode == "r" else _times_q(stored, scales, identity(c, c.shape)).node
    return [q, _upper_triangle(_leading(stored, c.metas[1].shape)).node]
