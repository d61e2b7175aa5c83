"""Random operators that draw again until a candidate is accepted. They compute in float64."""

from collections.abc import Callable

import torch

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.ops.random_numbers import draws
from toolchain.compiler.frontend.ops.support.draws import Draws
from toolchain.compiler.frontend.ops.support.looping import while_any
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node

ops = Table()

_LARGE_MEAN = 10  # from here the transformed rejection methods hold; below it, counting takes few steps


def _parameter(c: OpCall, x: Node) -> Term:
    return Term(c, c.expand(c.cast(x, DType.F64), c.shape))


def _log(x: Term) -> Term:
    return x.apply("log")


def _log_factorial(x: Term) -> Term:
    return (x + 1).apply("lgamma")


def _first_accepted(wanted: Term, attempt: Callable[[Draws], tuple[Term, Term]]) -> Term:
    """`attempt` gives candidates, and which of them it accepts. Elements that are not `wanted` are zero."""
    c = wanted.c

    def trip(number: Term, is_open: Term, value: Term) -> list[Term]:
        candidate, accepted = attempt(Draws(c, c.shape, number))
        return [number + 1, is_open & ~accepted, is_open.where(candidate, value)]

    start = Term(c, c.full(0, DType.I64)), wanted, Term(c, c.full(0, DType.F64, c.shape))
    return while_any(c, lambda number, is_open, value: is_open, trip, *start)[2]


def _arrivals(limit: Term, wait: Callable[[Draws], Term]) -> Term:
    """Counts the waiting times that end by `limit`."""
    c = limit.c

    def trip(number: Term, time: Term, count: Term) -> list[Term]:
        time = time + wait(Draws(c, c.shape, number))
        return [number + 1, time, count + (time <= limit).to(DType.F64)]

    zeros = Term(c, c.full(0, DType.F64, c.shape))
    return while_any(c, lambda number, time, count: time < limit, trip, Term(c, c.full(0, DType.I64)), zeros, zeros)[2]


def _log_gamma_variate(c: OpCall, concentration: Node, generator: object) -> Term:
    """Marsaglia and Tsang's method. A shape under 1 is raised by 1, and a power of a uniform number undoes that."""
    shape = _parameter(c, concentration)
    is_small = shape < 1
    d = is_small.where(shape + 1, shape) - 1 / 3

    def attempt(draw: Draws) -> tuple[Term, Term]:
        x = draw.normal(DType.F64)
        root = 1 + x / (9 * d).apply("sqrt")
        v = root * root * root
        return d * v, (root > 0) & (-draw.exponential(DType.F64) < x * x / 2 + d * (1 - v + _log(v)))

    is_valid = (shape >= 0) & (shape < float("inf"))
    value = is_valid.where(_first_accepted(is_valid, attempt), shape)
    return _log(value) - is_small.where(draws(c, generator).exponential(DType.F64) / shape, 0)


@ops.lower("_standard_gamma")
def standard_gamma(c: OpCall, concentration: Node, generator: object) -> Node:
    value = _log_gamma_variate(c, concentration, generator).apply("exp")
    return value.clamp(torch.finfo(c.dtype.torch).tiny, None).node


@ops.lower("_sample_dirichlet")
def dirichlet(c: OpCall, concentration: Node, generator: object) -> Node:
    shares = c.softmax(_log_gamma_variate(c, concentration, generator).node, len(c.shape) - 1)
    limits = torch.finfo(c.dtype.torch)
    return c.clamp(shares, limits.tiny, 1 - limits.eps / 2)


def _hat(draw: Draws, a: Term, b: Term, middle: Term) -> tuple[Term, Term]:
    """Draws a candidate of Hörmann's transformed rejection, and the logarithm of a height under its hat."""
    u = draw.open_uniform(DType.F64) - 0.5
    edge = 0.5 - abs(u)
    return ((2 * a / edge + b) * u + middle).apply("floor"), -draw.exponential(DType.F64) - _log(a / (edge * edge) + b)


@ops.lower("poisson")
def poisson(c: OpCall, rates: Node, generator: object) -> Node:
    draws(c, generator)
    rate = _parameter(c, rates)
    c.ensure(((rate >= 0) & (rate < 2.0**63)).node, "poisson expects every rate to be from 0 to 2**63")
    b = 0.931 + 2.53 * rate.apply("sqrt")

    def attempt(draw: Draws) -> tuple[Term, Term]:
        k, height = _hat(draw, 0.02483 * b - 0.059, b, rate + 0.43)
        return k, (k >= 0) & (height + _log(1.1239 + 1.1328 / (b - 3.4)) <= k * _log(rate) - rate - _log_factorial(k))

    is_small = rate < _LARGE_MEAN
    counted = _arrivals(is_small.where(rate, 0), lambda draw: draw.exponential(DType.F64))
    return is_small.where(counted, _first_accepted(~is_small & (rate < 2.0**63), attempt)).node


@ops.lower("binomial")
def binomial(c: OpCall, counts: Node, chances: Node, generator: object) -> Node:
    draws(c, generator)
    n, given = _parameter(c, counts).clamp(0, None), _parameter(c, chances).clamp(0, 1)
    p = given.apply("minimum", 1 - given)
    deviation, mode = (n * p * (1 - p)).apply("sqrt"), ((n + 1) * p).apply("floor")
    b = 1.15 + 2.53 * deviation

    def log_weight(k: Term) -> Term:
        return k * _log(p / (1 - p)) - _log_factorial(k) - _log_factorial(n - k)

    def attempt(draw: Draws) -> tuple[Term, Term]:
        k, height = _hat(draw, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5)
        is_under = height + _log((2.83 + 5.1 / b) * deviation) <= log_weight(k) - log_weight(mode)
        return k, (k >= 0) & (k <= n) & is_under

    def trials_to_success(draw: Draws) -> Term:
        return (draw.exponential(DType.F64) / abs((-p).apply("log1p"))).apply("ceil")

    is_small = n * p < _LARGE_MEAN
    drawn = _first_accepted(~is_small & (n * p < 2.0**63), attempt)
    rarer = is_small.where(_arrivals(is_small.where(n, 0), trials_to_success), drawn)
    return (n * p).is_nan().where(n * p, (given > 0.5).where(n - rarer, rarer)).node
