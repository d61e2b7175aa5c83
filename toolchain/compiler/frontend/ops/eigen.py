"""Singular values, symmetric eigenvalues and what follows from them; and the matrix exponential.

Singular and eigenvectors are refused: their signs are arbitrary, so they could not match eager's.
"""

import torch

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Operand
from toolchain.compiler.frontend.ops.factorizations import identity, precise
from toolchain.compiler.frontend.ops.support.looping import repeated, while_any
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node

ops = Table()
_MAX_SWEEPS = 60  # about 10 are usual
_TAYLOR_TERMS = 18  # enough for float64 at a norm of 1


def _orthogonalized(a: Term, *companions: Term) -> list[Term]:
    """Jacobi's method: rotates pairs of columns until all are orthogonal. `companions` get the same rotations."""
    c, count = a.c, a.shape[-1]
    negligible = (a * a).reduce("sum", -2, -1) * 1e-32

    def rotate(k: Term, moved: Term, a: Term, *companions: Term) -> list[Term]:
        own = a.positions(-1)
        partners = (k + count - own).apply("fmod", count)  # over `count` iterations, each column meets every other
        other = a.take(-1, partners)
        mine, theirs, shared = (x.reduce("sum", -2) for x in (a * a, other * other, a * other))
        skewed = (abs(shared) > (mine * theirs).apply("sqrt") * 1e-15 + negligible) & own.apply("ne", partners)
        first = own < partners
        ratio = first.where(theirs - mine, mine - theirs) / (2 * shared)
        tangent = skewed.where((1 / (abs(ratio) + ratio.apply("hypot", 1))).apply("copysign", ratio), 0)
        cosine = (1 + tangent * tangent).apply("rsqrt")
        sine = cosine * first.where(-tangent, tangent)
        rotated = [cosine * x + sine * x.take(-1, partners) for x in (a, *companions)]
        return [moved | skewed.reduce("max").reshape(()), *rotated]

    def sweep(done: Term, moved: Term, *matrices: Term) -> list[Term]:
        return [done + 1, *repeated(c, count, rotate, moved.like(False), *matrices)]

    start = Term(c, c.full(0, DType.I64)), Term(c, c.full(True, DType.BOOL))
    return while_any(c, lambda done, moved, *_: moved & (done < _MAX_SWEEPS), sweep, *start, a, *companions)[2:]


def _finite(c: OpCall, a: Term) -> Term:
    c.ensure((a - a).equals(0).node, "the matrix must not contain infinities or NaNs")
    return a


def _singular_values(a: Term, descending: bool) -> Term:
    (columns,) = _orthogonalized(a)
    norms = (columns * columns).reduce("sum", -2).apply("sqrt").reshape((*a.shape[:-2], a.shape[-1]))
    return norms.take(-1, Term(a.c, a.c.argsort(norms.node, len(norms.shape) - 1, descending)))


def _symmetric(c: OpCall, x: Node, triangle: str) -> Term:
    a = precise(c, x if triangle.upper() == "L" else c.transpose(x))
    return (a.positions(-2) >= a.positions(-1)).where(a, a.transposed())


def _is_wide(x: Node) -> bool:
    return sym.lt(*x.shape[-2:]) == 1


@ops.lower("linalg_svdvals")
def singular_values(c: OpCall, x: Node, *, driver: str | None) -> Node:
    if 0 in x.shape:
        return c.full(0, c.dtype, c.shape)
    values = _singular_values(_finite(c, precise(c, c.transpose(x) if _is_wide(x) else x)), descending=True)
    return c.slice(values.node, len(c.shape) - 1, 0, c.shape[-1])


@ops.lower("linalg_eigvalsh")
def eigenvalues(c: OpCall, x: Node, triangle: str) -> Node:
    """Once a matrix is shifted to have no negative eigenvalue, its eigenvalues are its singular values."""
    if 0 in x.shape:
        return c.full(0, c.dtype, c.shape)
    a = _finite(c, _symmetric(c, x, triangle))
    shift = abs(a).reduce("sum", -1).reduce("max", -2)
    values = _singular_values(a + shift * identity(c, a.shape[-2:]), descending=False)
    return (values - shift.reshape(shift.shape[:-1])).node


@ops.lower("linalg_pinv.atol_rtol_tensor")
def pseudo_inverse(c: OpCall, x: Node, *, atol: Node | None, rtol: Node | None, hermitian: bool) -> Node:
    if 0 in x.shape:
        return c.full(0, c.dtype, c.shape)

    def tolerance(given: Operand) -> Term:
        node = c.tensor(given, DType.F64)
        return Term(c, c.reshape(node, (*node.shape, 1, 1)))

    a = _symmetric(c, x, "L") if hermitian else precise(c, c.transpose(x) if _is_wide(x) else x)
    absolute = tolerance(atol or 0)
    usual = tolerance(sym.maximum(*x.shape[-2:])) * torch.finfo(x.dtype.torch).eps
    relative = tolerance(rtol) if rtol else (absolute > 0).where(0, usual)
    columns, basis = _orthogonalized(_finite(c, a), identity(c, (*a.shape[:-2], a.shape[-1], a.shape[-1])))
    squares = (columns * columns).reduce("sum", -2)
    values = squares.apply("sqrt")
    kept = values > absolute.apply("maximum", relative * values.reduce("max", -1))
    result = basis @ kept.where(columns / squares, 0).transposed()
    return (result.transposed() if _is_wide(x) else result).node


@ops.lower("linalg_matrix_exp")
def matrix_exp(c: OpCall, x: Node) -> Node:
    """Halves the matrix until a Taylor series converges quickly, and squares the sum as often."""
    if 0 in x.shape:
        return x
    a, one = precise(c, x), identity(c, x.shape)
    needed = abs(a).reduce("sum", -1).reduce("max", -2).apply("log2").apply("ceil")
    halvings = ((needed > 0) & (needed < 1024)).where(needed, 0)
    small = a * (-halvings).apply("exp2")
    (total,) = repeated(c, _TAYLOR_TERMS, lambda k, s: [one + (small @ s) / (_TAYLOR_TERMS - k).to(s.dtype)], one)
    halvings = halvings.to(DType.I64)
    return repeated(c, halvings, lambda k, power: [(k < halvings).where(power @ power, power)], total)[0].node
