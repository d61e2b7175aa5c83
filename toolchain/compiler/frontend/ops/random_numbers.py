"""Random operators whose elements are formulas of uniform and normal numbers."""

import math

import torch
from torch import Tensor

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Complex, Operand, Refusal
from toolchain.compiler.frontend.ops.support.draws import Draws, dropped_out
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

ops = Table()
aten = torch.ops.aten


def draws(c: OpCall, generator: object = None) -> Draws:
    if generator is not None:
        raise Refusal("an artifact has one generator, which model.seed sets: leave out the `generator` argument")
    return Draws(c, c.shape)


def _wide(c: OpCall, x: Operand) -> Term:
    return Term(c, c.tensor(x, c.dtype.compute if c.dtype.is_float else DType.F64))


def _require(condition: Term, message: str) -> None:
    condition.c.ensure(condition.node, message)


@ops.lower("rand rand_like")
def rand(c: OpCall, _: object, *, generator: object = None, names: object = None) -> Node:
    return draws(c, generator).uniform(c.dtype).node


@ops.lower("randn randn_like")
def randn(c: OpCall, _: object, *, generator: object = None, names: object = None) -> Node:
    return draws(c, generator).normal(c.dtype).node


@ops.complex("rand rand_like")
def complex_rand(c: OpCall, like: object, **named: object) -> Complex:
    return Complex(rand(c, like, **named), rand(c, like, **named))


@ops.complex("randn randn_like")
def complex_randn(c: OpCall, like: object, **named: object) -> Complex:
    return Complex(*(c.times(randn(c, like, **named), math.sqrt(0.5)) for _ in range(2)))


@ops.lower("uniform")
def uniform(c: OpCall, _: Node, low: Operand, high: Operand, *, generator: object) -> Node:
    start, end = _wide(c, low), _wide(c, high)
    value = (draws(c, generator).uniform(c.dtype) * (end - start) + start).to(c.dtype).to(start.dtype)
    return (value < end.to(c.dtype).to(end.dtype)).where(value, start).node  # rounding must not reach the end


@ops.lower("normal")
def normal(c: OpCall, mean: Operand, std: Operand, size: object = None, *, generator: object) -> Node:
    if isinstance(std, Node):
        _require(_wide(c, std) >= 0, "normal expects all elements of std >= 0.0")
    return (draws(c, generator).normal(c.dtype) * _wide(c, std) + _wide(c, mean)).node


ops.lower("normal_functional")(lambda c, x, mean, std, *, generator: normal(c, mean, std, generator=generator))
ops.decompose("normal_.default")(lambda x, *args, **named: x.copy_(aten.normal_functional(x, *args, **named)))


@ops.lower("log_normal")
def log_normal(c: OpCall, _: Node, mean: Operand, std: Operand, *, generator: object) -> Node:
    return c.pointwise("exp", normal(c, mean, std, generator=generator))


@ops.lower("exponential")
def exponential(c: OpCall, _: Node, rate: Operand, *, generator: object) -> Node:
    return (draws(c, generator).exponential(c.dtype) / rate).node


@ops.lower("cauchy")
def cauchy(c: OpCall, _: Node, median: Operand, scale: Operand, *, generator: object) -> Node:
    return (((draws(c, generator).open_uniform(c.dtype) - 0.5) * math.pi).apply("tan") * scale + median).node


@ops.lower("geometric")
def geometric(c: OpCall, _: Node, p: Operand, *, generator: object) -> Node:
    chance = _wide(c, p)
    return (draws(c, generator).exponential(chance.dtype) / -(-chance).apply("log1p")).apply("ceil").node


@ops.lower("bernoulli")
def bernoulli(c: OpCall, x: Node, p: Operand | None = None, *, generator: object) -> Node:
    p = x if p is None else p
    chance = Term(c, c.tensor(p, p.dtype.compute if isinstance(p, Node) and p.dtype.is_float else DType.F32))
    if isinstance(p, Node):
        _require((chance >= 0) & (chance <= 1), "bernoulli expects every probability to be from 0 to 1")
    return (draws(c, generator).open_uniform(chance.dtype) < chance).node


@ops.lower("native_dropout")
def native_dropout(c: OpCall, x: Node, p: float, train: bool | None) -> tuple[Node, Node]:
    return dropped_out(c, x, p) if train is not False and p else (x, c.full(True, DType.BOOL, x.shape))


def _integers(c: OpCall, low: Operand, high: Operand, generator: object) -> Node:
    if isinstance(low, int) and isinstance(high, int):
        if low >= high:
            raise Refusal(f"its lowest value, {low}, must be less than its limit, {high}")
        return (draws(c, generator).below(high - low) + low).node
    start, end = (Term(c, c.tensor(x, DType.I64)) for x in (low, high))
    _require(start < end, "random integers need a lowest value that is less than their limit")
    return (draws(c, generator).below(end - start) + start).node


def _natural_limit(dtype: DType) -> int:
    """Returns one more than the greatest number up to which the type holds every integer."""
    return int(2 / torch.finfo(dtype.torch).eps if dtype.is_float else dtype.highest) + 1


@ops.lower("randint")
def randint(c: OpCall, *args: Operand, generator: object = None) -> Node:
    return _integers(c, args[0] if len(args) == 3 else 0, args[-2], generator)


@ops.lower("randint_like random")
def randint_like(c: OpCall, _: Node, *limits: Operand | None, generator: object = None) -> Node:
    low = limits[0] if len(limits) == 2 else 0
    high = limits[-1] if limits else None
    assert low is not None
    return _integers(c, low, _natural_limit(c.dtype) if high is None else high, generator)


@ops.lower("randperm")
def randperm(c: OpCall, count: Sym, *, generator: object = None) -> Node:
    return c.argsort(draws(c, generator).bits().node, 0, descending=False)


@ops.decompose("multinomial")
def multinomial(
    weights: Tensor, count: int, replacement: bool = False, *, generator: torch.Generator | None = None
) -> Tensor:
    """Without replacement it is a race of exponential waiting times, and with it a search in the running sums."""
    wide = weights.to(torch.promote_types(weights.dtype, torch.float32))
    aten._assert_async(((wide >= 0) & (wide < math.inf)).all(), "multinomial was given inf, nan or a negative weight")
    greatest = wide.amax(-1, keepdim=True)
    aten._assert_async((greatest > 0).all(), "multinomial was given a row of weights that are all zero")
    if replacement and not (isinstance(count, int) and count == 1):
        sums = wide.double().cumsum(-1)
        places = sums.new_empty((*sums.shape[:-1], count)).uniform_(generator=generator) * sums[..., -1:]
        return torch.searchsorted(sums, places, right=True).clamp(max=weights.shape[-1] - 1)
    speeds = wide / torch.empty_like(wide).exponential_(generator=generator)
    return speeds.argmax(-1, keepdim=True) if isinstance(count, int) and count == 1 else speeds.topk(count).indices


@ops.decompose("rrelu_with_noise_functional")
def rrelu_with_slopes(
    x: Tensor,
    _: Tensor,
    low: float = 1 / 8,
    high: float = 1 / 3,
    training: bool = False,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    slope = torch.empty_like(x).uniform_(low, high, generator=generator) if training else (low + high) / 2
    slopes = torch.where(x <= 0, slope, torch.ones_like(x))
    return x * slopes, slopes


@ops.decompose("rrelu_with_noise.default")
def rrelu(x: Tensor, noise: Tensor, *args: float, **named: float) -> Tensor:
    result, slopes = aten.rrelu_with_noise_functional(x, noise, *args, **named)
    noise.copy_(slopes)
    return result


ops.decompose("rrelu_with_noise_.default")(lambda x, *args, **named: x.copy_(rrelu(x, *args, **named)))
