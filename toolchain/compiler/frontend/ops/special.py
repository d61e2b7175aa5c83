"""The gamma and error function families, and orthogonal polynomials."""

import math
from collections.abc import Callable
from fractions import Fraction
from functools import reduce

import torch

from toolchain.compiler.frontend.core.op_builder import OpCall, static
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Operand
from toolchain.compiler.frontend.ops.support.looping import repeated, while_any
from toolchain.compiler.frontend.ops.support.series import fitted
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node

ops = Table()
_SHIFT = 12  # terms that are summed one by one, after which the asymptotic series is exact to float64
_CORRECTIONS = 9


def _even_bernoulli_numbers() -> list[float]:
    """Returns the Bernoulli numbers B2, B4, and so on."""
    numbers = [Fraction(1)]
    for m in range(1, 2 * _CORRECTIONS + 1):
        numbers.append(-sum((math.comb(m + 1, k) * b for k, b in enumerate(numbers)), Fraction(0)) / (m + 1))
    return [float(b) for b in numbers[2::2]]


def _precise(c: OpCall, x: Operand) -> Term:
    return Term(c, c.widen(x)).to(DType.F64)


def _is_whole(x: Term) -> Term:
    return x.apply("floor").equals(x)


def _first_terms(term: Callable[[Term], Term], x: Term) -> Term:
    """Returns the sum term(x) + term(x + 1) + ... of `_SHIFT` terms."""
    return reduce(Term.__add__, (term(x + k) for k in reversed(range(_SHIFT))))


def _inverse_power(x: Term, s: Term | int) -> Term:
    """Returns x to the power of -s, by squaring if s is a whole number."""
    if isinstance(s, Term):
        return x.apply("pow", -s)
    result = inverse = 1 / x
    for bit in f"{s:b}"[1:]:
        result = result * result * inverse if bit == "1" else result * result
    return result


def _digamma(x: Term) -> Term:
    positive = (x > 0).where(x, 1 - x)
    far = positive + _SHIFT
    series, inverse_square = x.like(0), _inverse_power(far, 2)
    for k, bernoulli in reversed(list(enumerate(_even_bernoulli_numbers(), 1))):
        series = (series + bernoulli / (2 * k)) * inverse_square
    value = far.apply("log") - 0.5 / far - series - _first_terms(lambda t: 1 / t, positive)
    reflected = _is_whole(x).where(math.nan, value - math.pi / (math.pi * x.apply("fmod", 1)).apply("tan"))
    return (x > 0).where(value, x.equals(0).where(-1 / x, reflected))


def _positive_zeta(s: Term | int, q: Term) -> Term:
    """Euler-Maclaurin summation."""
    far = q + _SHIFT
    inverse = 1 / far
    tail, factor, inverse_square = far / (s - 1) + 0.5, inverse * s, inverse * inverse
    for k, bernoulli in enumerate(_even_bernoulli_numbers(), 1):
        tail = tail + factor * (bernoulli / math.factorial(2 * k))
        factor = factor * inverse_square * ((s + (2 * k - 1)) * (s + 2 * k))
    scale = _inverse_power(far, s)
    return _first_terms(lambda t: _inverse_power(t, s), q) + scale.equals(0).where(0, scale * tail)


def _zeta(s: Term | int, q: Term) -> Term:
    """For a negative `q`, the terms below zero are the difference of two positive sums. A whole `s` is at least 2."""
    part = q - q.apply("floor")
    upper = _positive_zeta(s, (q > 0).where(q, part))
    sign = s.like(-1).apply("pow", s) if isinstance(s, Term) else (-1) ** s
    lower = (_positive_zeta(s, 1 - part) - _positive_zeta(s, 1 + abs(q))) * sign
    value = (q > 0).where(upper, _is_whole(q).where(math.inf, upper + lower))
    return s.equals(1).where(math.inf, (s < 1).where(math.nan, value)) if isinstance(s, Term) else value


ops.lower("digamma")(lambda c, x: _digamma(_precise(c, x)).node)
ops.lower("special_zeta")(lambda c, s, q: _zeta(_precise(c, s), _precise(c, q)).node)


@ops.lower("polygamma")
def polygamma(c: OpCall, order: int, given: Node) -> Node:
    x = _precise(c, given)
    if static(order) == (0,):
        return _digamma(x).node
    if order == 1:  # as in eager, the reflection is in the result's precision, so negative integers are not poles
        sine = (math.pi * Term(c, c.widen(given))).apply("sin").to(DType.F64)
        value = _positive_zeta(2, (x < 0.5).where(1 - x, x))
        return (x < 0.5).where(math.pi**2 / (sine * sine) - value, value).node
    return (_zeta(order + 1, x) * float((-1) ** (order + 1) * math.factorial(order))).node


def _incomplete_gamma(upper: bool) -> Callable[..., Node]:
    """A series gives the lower part where x < a + 1, and a continued fraction the upper part elsewhere."""

    def lower(c: OpCall, shape: Node, point: Node) -> Node:
        a, x = (_precise(c, t).expand(c.shape) for t in (shape, point))
        regular = (a > 0) & (x > 0) & (a < math.inf) & (x < math.inf)
        rising = x < a + 1

        def step(k: Term, change: Term, total: Term, u: Term, v: Term) -> list[Term]:
            term = u * x / (a + k)
            top, bottom = k * (a - k), x + 2 * k + 1 - a
            ratio, inverse = bottom + top / u, 1 / (bottom + top * v)
            total = rising.where(total + term, total * ratio * inverse)
            return [
                k + 1,
                rising.where(term / total, abs(ratio * inverse - 1)),
                total,
                rising.where(term, ratio),
                inverse,
            ]

        start = rising.where(1 / a, 1 / (x + 1 - a))
        carried = (a.like(1), regular.to(DType.F64), start, rising.where(start, math.inf), start)
        total = while_any(c, lambda k, change, *_: regular & (change > 1e-15) & (k < 1e5), step, *carried)[2]
        part = total * (a * x.apply("log") - x - a.apply("lgamma")).apply("exp")
        limit = (x > a).to(DType.F64)
        value = regular.where(rising.equals(upper).where(1 - part, part), 1 - limit if upper else limit)
        at_end = x.equals(0) | x.equals(math.inf)  # there eager does not look at a NaN in `a`
        defined = at_end.where(~(a < 0) & a.apply("ne", x), (a >= 0) & (x > 0))
        return defined.where(value, math.nan).node

    return lower


ops.lower("igamma")(_incomplete_gamma(upper=False))
ops.lower("igammac")(_incomplete_gamma(upper=True))


def _central_quantile(w: torch.Tensor) -> torch.Tensor:
    x = (-torch.expm1(-w)).sqrt()
    return -torch.special.ndtri(torch.exp(-w) / (2 * (1 + x))) / (x * math.sqrt(2))


def _tail_quantile(log_w: torch.Tensor) -> torch.Tensor:
    return _central_quantile(log_w.exp()) / (log_w / 2).exp()


def _inverse_erf(x: Term, w: Term) -> Term:
    """`w` is -log(1 - x*x), in which erfinv(x) / x is smooth."""
    tail = fitted(_tail_quantile, math.log(5), math.log(700), w.apply("log")) * w.apply("sqrt")
    return x * (w < 5).where(fitted(_central_quantile, 0, 5, w), w.equals(math.inf).where(w, tail))


@ops.lower("erfinv")
def erfinv(c: OpCall, given: Node) -> Node:
    x = Term(c, c.widen(given))
    return _inverse_erf(x, -((1 - x) * (1 + x)).apply("log")).node


@ops.lower("special_ndtri")
def ndtri(c: OpCall, given: Node) -> Node:
    p = Term(c, c.widen(given))
    return (math.sqrt(2) * _inverse_erf(2 * p - 1, -(4 * p * (1 - p)).apply("log"))).node


def _compressed_erfcx(t: torch.Tensor) -> torch.Tensor:
    return torch.special.erfcx(4 / t - 4) / t


@ops.lower("special_erfcx")
def erfcx(c: OpCall, given: Node) -> Node:
    x = Term(c, c.widen(given))
    t = 4 / (4 + abs(x))
    value = t * fitted(_compressed_erfcx, 0, 1, t)
    return (x < 0).where(2 * (x * x).apply("exp") - value, value).node


def _polynomial(first: Callable[[Term], Term], following: Callable[..., Term], shifted: bool) -> Callable[..., Node]:
    """`following(x, k, p[k], p[k - 1])` is p[k + 1], p[0] is 1 and p[1] is `first(x)`. Negative degrees give 0."""

    def lower(c: OpCall, point: Operand, degree: Operand) -> Node:
        x = _precise(c, point).expand(c.shape)
        x, degrees = 2 * x - 1 if shifted else x, Term(c, c.widen(degree)).to(DType.I64)

        def step(k: Term, value: Term, after: Term) -> list[Term]:
            return [(k < degrees).where(after, value), following(x, (k + 1).to(x.dtype), after, value)]

        value, _ = repeated(c, degrees, step, x.like(1).expand(c.shape), first(x))
        return (degrees < 0).where(0, value).node

    return lower


def _chebyshev(x: Term, k: Term, p: Term, q: Term) -> Term:
    return 2 * x * p - q


for _name, _first, _following in (
    ("chebyshev_polynomial_t", lambda x: x, _chebyshev),
    ("chebyshev_polynomial_u", lambda x: 2 * x, _chebyshev),
    ("chebyshev_polynomial_v", lambda x: 2 * x - 1, _chebyshev),
    ("chebyshev_polynomial_w", lambda x: 2 * x + 1, _chebyshev),
    ("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * (x * p - k * q)),
    ("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q),
    ("laguerre_polynomial_l", lambda x: 1 - x, lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1)),
    ("legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)),
):
    ops.lower(f"special_{_name}")(_polynomial(_first, _following, shifted=False))
    if _following is _chebyshev:
        ops.lower(f"special_shifted_{_name}")(_polynomial(_first, _following, shifted=True))
