"""Arithmetic, comparisons and logic, with eager's type promotion."""

import math
from collections.abc import Callable
from types import NotImplementedType
from typing import cast

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Operand, promoted
from toolchain.compiler.frontend.ops.support.looping import while_any
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node

ops = Table()


def _float_function(name: str) -> Callable[..., Node]:
    return lambda c, *operands: c.pointwise(name, *c.promote(*operands, to_float=True))


def _promoting(name: str) -> Callable[..., Node]:
    return lambda c, *operands: c.pointwise(name, *c.promote(*operands))


def _rounding(name: str) -> Callable[..., Node]:
    return lambda c, x: c.pointwise(name, c.widen(x)) if x.dtype.is_float else x


def _comparison(name: str) -> Callable[..., Node]:
    def lower(c: OpCall, a: Operand, b: Operand) -> Node:
        dtype = promoted(a, b)  # here a number rounds to the tensor's type too
        return c.compare(name, *(c.widen(c.tensor(x, dtype), dtype) for x in (a, b)))

    return lower


def _logical(name: str) -> Callable[..., Node]:
    return lambda c, *operands: c.pointwise(name, *(c.cast(x, DType.BOOL) for x in operands))


_ALGEBRAIC = "exp exp2 expm1 log log2 log10 log1p sigmoid erf erfc lgamma sqrt rsqrt hypot copysign"
_TRIGONOMETRIC = "sin cos tan asin acos atan atan2 sinh cosh tanh asinh acosh atanh"
for _name in (*_ALGEBRAIC.split(), *_TRIGONOMETRIC.split()):
    ops.lower(_name)(_float_function(_name))
for _name in ("floor", "ceil", "trunc"):
    ops.lower(_name)(_rounding(_name))
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    ops.lower(_name)(_comparison(_name))
for _name in ("and", "or", "xor", "not"):
    ops.lower(f"logical_{_name}")(_logical(_name))
    ops.lower(f"bitwise_{_name}" if _name == "not" else f"bitwise_{_name} __{_name}__")(_promoting(_name))
ops.lower("round.default")(_rounding("round"))
ops.lower("bitwise_left_shift __lshift__")(_promoting("shl"))
ops.lower("bitwise_right_shift __rshift__")(_promoting("shr"))
ops.lower("maximum max.other")(_promoting("maximum"))
ops.lower("minimum min.other")(_promoting("minimum"))
ops.linear("neg")(_promoting("neg"))


def _ignoring_nan(name: str) -> Callable[..., Node]:
    def lower(c: OpCall, a: Node, b: Node) -> Node:
        x, y = (Term(c, operand) for operand in c.promote(a, b))
        return x.is_nan().where(y, y.is_nan().where(x, x.apply(name, y))).node

    return lower


ops.lower("fmax")(_ignoring_nan("maximum"))
ops.lower("fmin")(_ignoring_nan("minimum"))


@ops.lower("frexp")
def frexp(c: OpCall, given: Node) -> list[Node]:
    x = Term(c, c.cast(given, DType.F64))
    subnormal = abs(x) < 2.0**-1022
    bits = Term(c, c.bitcast(subnormal.where(x * 2.0**64, x).node, DType.I64))
    exponent = bits.apply("shr", 52).apply("and", 0x7FF) - subnormal.where(bits.like(1022 + 64), 1022)
    fraction = c.bitcast(bits.apply("and", ~(0x7FF << 52)).apply("or", 1022 << 52).node, DType.F64)
    regular = (abs(x) > 0) & (abs(x) < math.inf)
    return [regular.where(fraction, x).node, regular.where(exponent, 0).node]


@ops.lower("gcd")
def gcd(c: OpCall, a: Node, b: Node) -> Node:
    def step(x: Term, y: Term) -> list[Term]:
        return [y.equals(0).where(x, y), x.apply("fmod", y)]

    start = [abs(Term(c, operand)).expand(c.shape) for operand in c.promote(a, b)]
    return while_any(c, lambda x, y: ~y.equals(0), step, *start)[0].node


@ops.lower("nextafter")
def nextafter(c: OpCall, a: Node, b: Node) -> Node:
    x, y = c.promote(a, b)
    if not c.dtype.is_half:
        return c.pointwise("nextafter", x, y)
    # A 16-bit float's neighbour is one step away in its bits: up if that leads away from zero, and otherwise down.
    away = c.compare("eq", c.compare("lt", x, y), c.compare("gt", x, 0))
    bits = c.plus(c.bitcast(c.cast(a, c.dtype), DType.I16), c.where(away, c.full(1, DType.I16), -1))
    smallest = c.where(c.compare("lt", y, 0), c.full(-0x7FFF, DType.I16), 1)
    step = c.widen(c.bitcast(c.where(c.compare("eq", x, 0), smallest, bits), c.dtype))
    differ = c.pointwise("or", c.compare("lt", x, y), c.compare("gt", x, y))
    return c.where(differ, step, c.where(c.compare("eq", x, y), y, math.nan))


@ops.lower("round.decimals")
def round_decimals(c: OpCall, x: Node, *, decimals: int) -> Node:
    if not x.dtype.is_float:
        return x
    up, down = (c.times, c.over) if decimals >= 0 else (c.over, c.times)
    return down(c.pointwise("round", up(c.widen(x), 10.0 ** abs(decimals))), 10.0 ** abs(decimals))


@ops.lower("abs")
def absolute(c: OpCall, x: Node) -> Node:
    return x if x.dtype is DType.BOOL else c.pointwise("abs", c.widen(x))


@ops.lower("sign sgn")
def sign(c: OpCall, x: Node) -> Node:
    if x.dtype is DType.BOOL:
        return x
    x = c.widen(x)
    return c.minus(c.cast(c.compare("gt", x, 0), x.dtype), c.cast(c.compare("lt", x, 0), x.dtype))


@ops.lower("signbit")
def signbit(c: OpCall, x: Node) -> Node:
    x = c.widen(x, x.dtype)
    return c.compare("lt", c.pointwise("copysign", 1, x) if x.dtype.is_float else x, 0)


@ops.lower("isnan")
def isnan(c: OpCall, x: Node) -> Node:
    x = c.widen(x, x.dtype)
    return c.compare("ne", x, x)


@ops.lower("isinf")
def isinf(c: OpCall, x: Node) -> Node:
    if not x.dtype.is_float:
        return c.full(False, DType.BOOL, x.shape)
    return c.compare("eq", c.pointwise("abs", c.widen(x, x.dtype)), math.inf)


@ops.lower("reciprocal")
def reciprocal(c: OpCall, x: Node) -> Node:
    return c.over(1, c.widen(x))


def _narrowed(c: OpCall, *operands: Operand, on_cuda: bool = False) -> list[Operand]:
    """Rounds the numbers among the operands to a 16-bit result's type, as eager does on the CPU or `on_cuda`."""
    rounds = c.dtype.is_half and (on_cuda or c.metas[0].device == "cpu")

    def narrowed(x: Operand) -> Operand:
        return c.dtype.convert(x) if isinstance(x, int | float) else c.tensor(x, c.dtype)

    return [narrowed(x) if rounds and not isinstance(x, Node) else x for x in operands]


@ops.lower("add")
def add(c: OpCall, a: Operand, b: Operand, alpha: Operand = 1) -> Node:
    x, y = c.promote(*_narrowed(c, a, b))
    if x.dtype is DType.BOOL:
        return c.pointwise("or", x, y if alpha == 1 else c.pointwise("and", y, alpha))
    return c.plus(x, c.scaled(y, alpha))


@ops.lower("sub")
def subtract(c: OpCall, a: Operand, b: Operand, alpha: Operand = 1) -> Node:
    x, y = c.promote(*_narrowed(c, a, b))
    return c.minus(x, c.scaled(y, alpha))


@ops.lower("rsub")
def subtract_from(c: OpCall, a: Operand, b: Operand, alpha: Operand = 1) -> Node:
    return subtract(c, b, a, alpha)


@ops.lower("mul")
def multiply(c: OpCall, a: Operand, b: Operand) -> Node:
    x, y = c.promote(a, b)
    return c.pointwise("and" if x.dtype is DType.BOOL else "mul", x, y)


def _quotient_operands(c: OpCall, a: Operand, b: Operand) -> list[Node]:
    """Promotes the operands of a division, and asserts that an integer divisor is not zero."""
    x, y = c.promote(a, b)
    if y.dtype.is_int and not (isinstance(y.op, g.Full) and y.op.value):
        c.ensure(c.compare("ne", y, 0), "ZeroDivisionError: integer division or remainder by zero")
    return [x, y]


@ops.lower("div true_divide")
def divide(c: OpCall, a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode is None:
        return c.over(*c.promote(a, b, to_float=True))
    x, y = _quotient_operands(c, a, b)
    if rounding_mode == "floor":
        return c.floor_divide(x, y)
    return c.pointwise("trunc", c.widen(c.over(x, y))) if x.dtype.is_float else c.pointwise("truncdiv", x, y)


@ops.lower("floor_divide")
def floor_divide(c: OpCall, a: Operand, b: Operand) -> Node:
    return divide(c, a, b, rounding_mode="floor")


@ops.lower("remainder")
def remainder(c: OpCall, a: Operand, b: Operand) -> Node:
    return c.remainder(*_quotient_operands(c, *_narrowed(c, a, b, on_cuda=True)))


@ops.lower("fmod")
def fmod(c: OpCall, a: Operand, b: Operand) -> Node:
    return c.pointwise("fmod", *_quotient_operands(c, *_narrowed(c, a, b, on_cuda=True)))


def power(c: OpCall, x: Node, exponent: Operand) -> Node:
    """Raises `x`, which is in its compute type, to a power. Small constant powers are products, as in eager."""
    if isinstance(exponent, int | float):
        if exponent in (0, 1):
            return x if exponent else c.full(1, x.dtype, x.shape)
        if exponent in (2, 3, 4):
            square = c.times(x, x)
            if exponent == 2:
                return square
            return c.times(square, x if exponent == 3 else square)
        if x.dtype.is_float and exponent in (0.5, -0.5):
            return c.pointwise("sqrt" if exponent > 0 else "rsqrt", x)
        if x.dtype.is_float and exponent in (-1, -2):
            return c.over(1, power(c, x, -exponent))
    return c.pointwise("pow", x, exponent)


@ops.lower("pow")
def pow_(c: OpCall, a: Operand, b: Operand) -> Node:
    a, b = _narrowed(c, a, b)
    x, y = c.promote(a, b)
    if x.dtype is DType.BOOL:
        return c.pointwise("or", x, c.pointwise("not", y))
    return power(c, x, b if isinstance(b, int | float) else y)


@ops.lower("clamp clip")
def clamp(c: OpCall, x: Node, low: Operand | None, high: Operand | None = None) -> Node:
    dtype = promoted(x, *(bound for bound in (low, high) if bound is not None))
    return c.clamp(c.widen(x, dtype), *(None if bound is None else c.widen(bound, dtype) for bound in (low, high)))


ops.lower("clamp_min hardtanh")(clamp)
ops.lower("clamp_max")(lambda c, x, high: clamp(c, x, None, high))


@ops.lower("masked_fill")
def masked_fill(c: OpCall, x: Node, mask: Node, value: Operand) -> Node:
    return c.where(mask, c.tensor(value, x.dtype), x)


@ops.lower("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(c: OpCall, test: Node, a: Operand, b: Operand) -> Node:
    return c.where(c.cast(test, DType.BOOL), c.tensor(a, c.dtype), c.tensor(b, c.dtype))


@ops.lower("relu")
def relu(c: OpCall, x: Node) -> Node:
    return c.clamp(c.widen(x), 0, None)


@ops.lower("leaky_relu")
def leaky_relu(c: OpCall, x: Node, slope: Operand) -> Node:
    x = c.widen(x)
    return c.where(c.compare("gt", x, 0), x, c.times(x, slope))


@ops.lower("rrelu")
def rrelu(
    c: OpCall, x: Node, lower: float, upper: float, training: bool, generator: object
) -> Node | NotImplementedType:
    return NotImplemented if training else leaky_relu(c, x, (lower + upper) / 2)


def _fake_quantized(c: OpCall, x: Node, scale: Node, zero: Node, lowest: int, highest: int) -> Node | list[Node]:
    """Returns `x` quantised and dequantised. A `cachemask` form also gives, for the gradient, what was not clipped."""
    step, origin = Term(c, c.cast(scale, c.dtype.compute)), c.cast(zero, c.dtype.compute)
    level = ((1 / step) * c.widen(x)).apply("round") + origin
    result = ((level.clamp(lowest, highest) - origin) * step).node
    return [result, ((level >= lowest) & (level <= highest)).node] if c.metas[1:] else result


@ops.lower("fake_quantize_per_tensor_affine fake_quantize_per_tensor_affine_cachemask")
def fake_quantize(c: OpCall, x: Node, scale: Operand, zero: Operand, lowest: int, highest: int) -> Node | list[Node]:
    step, origin = (c.reshape(c.tensor(number, DType.F32), ()) for number in (scale, zero))
    return _fake_quantized(c, x, step, origin, lowest, highest)


@ops.lower("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def fake_quantize_if_enabled(c: OpCall, x: Node, scale: Node, zero: Node, enabled: Node, *limits: int) -> list[Node]:
    is_on = c.compare("ge", c.reshape(enabled, ()), 1)
    result, is_inside = cast(list[Node], fake_quantize(c, x, scale, zero, *limits))
    return [c.where(is_on, result, c.widen(x)), c.where(is_on, is_inside, True)]


@ops.lower("fake_quantize_per_channel_affine fake_quantize_per_channel_affine_cachemask")
def fake_quantize_channels(
    c: OpCall, x: Node, scale: Node, zero: Node, dim: int, lowest: int, highest: int
) -> Node | list[Node] | NotImplementedType:
    if zero.dtype.is_float:
        return NotImplemented
    step, origin = (c.along(numbers, dim % len(x.shape), len(x.shape)) for numbers in (scale, zero))
    return _fake_quantized(c, x, step, origin, lowest, highest)


@ops.lower("silu")
def silu(c: OpCall, x: Node) -> Node:
    x = c.widen(x)
    return c.times(x, c.pointwise("sigmoid", x))


@ops.lower("gelu")
def gelu(c: OpCall, x: Node, *, approximate: str) -> Node:
    x = c.widen(x)
    if approximate == "tanh":
        scale = math.sqrt(2 / math.pi)
        curve = c.pointwise("tanh", c.times(x, c.plus(c.times(c.times(x, x), scale * 0.044715), scale)))
    else:
        curve = c.pointwise("erf", c.times(x, math.sqrt(0.5)))
    return c.times(c.times(x, 0.5), c.plus(curve, 1))


@ops.lower("hardsigmoid")
def hardsigmoid(c: OpCall, x: Node) -> Node:
    return c.over(c.clamp(c.plus(c.widen(x), 3), 0, 6), 6)


@ops.lower("hardswish")
def hardswish(c: OpCall, x: Node) -> Node:
    return c.times(c.widen(x), hardsigmoid(c, x))


@ops.lower("mish")
def mish(c: OpCall, x: Node) -> Node:
    """x tanh(log(1 + exp(x))), with one exponential. From 20 on, the factor rounds to 1."""
    x = c.widen(x)
    power = c.pointwise("exp", c.clamp(x, None, 20))
    numerator = c.times(power, c.plus(power, 2))
    return c.times(x, c.over(numerator, c.plus(numerator, 2)))
