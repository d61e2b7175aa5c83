"""Elementary functions of complex tensors, from the exponential, the logarithm and the square root."""

import math
from collections.abc import Callable

import torch

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Complex, ComplexOperand
from toolchain.compiler.frontend.ops import complex_numbers as arithmetic
from toolchain.compiler.frontend.ops.support.terms import Term

ops = Table()
Parts = tuple[Term, Term]
Function = Callable[[Term, Term], Parts]  # of the real and the imaginary part


def _parts(c: OpCall, z: ComplexOperand) -> Parts:
    z = arithmetic.pair(c, z, c.dtype)
    return Term(c, z.re), Term(c, z.im)


def _times(a: Parts, b: Parts) -> Parts:
    return a[0] * b[0] - a[1] * b[1], a[0] * b[1] + a[1] * b[0]


def _reciprocal(x: Term, y: Term) -> Parts:
    return _parts(x.c, arithmetic.divide(x.c, 1, Complex(x.node, y.node)))


def _exp(x: Term, y: Term) -> Parts:
    size = x.apply("exp")
    return size * y.apply("cos"), y.equals(0).where(y, size * y.apply("sin"))


def _expm1(x: Term, y: Term) -> Parts:
    half = (y * 0.5).apply("sin")
    return x.apply("expm1") * y.apply("cos") - 2 * half * half, _exp(x, y)[1]


def _log(x: Term, y: Term, base: float = math.e) -> Parts:
    return x.apply("hypot", y).apply("log") / math.log(base), y.apply("atan2", x) / math.log(base)


def _log1p(x: Term, y: Term) -> Parts:
    re, im = _log(x + 1, y)
    return (x.apply("hypot", y) < 0.5).where((x * (x + 2) + y * y).apply("log1p") * 0.5, re), im


def _sqrt(x: Term, y: Term) -> Parts:
    larger = (x.apply("hypot", y) * 0.5 + abs(x) * 0.5).apply("sqrt")
    smaller = larger.equals(0).where(0, abs(y) / (2 * larger))
    return (x < 0).where(smaller, larger), (x < 0).where(larger, smaller).apply("copysign", y)


def _sinh(x: Term, y: Term) -> Parts:
    return x.apply("sinh") * y.apply("cos"), x.apply("cosh") * y.apply("sin")


def _cosh(x: Term, y: Term) -> Parts:
    return x.apply("cosh") * y.apply("cos"), x.apply("sinh") * y.apply("sin")


def _tanh(x: Term, y: Term) -> Parts:
    t, s, cosh = x.apply("tanh"), y.apply("tan"), x.apply("cosh")
    size = 1 + t * t * s * s
    return t * (1 + s * s) / size, s / (cosh * cosh) / size


def _asin(x: Term, y: Term) -> Parts:
    """Kahan's form, which is right on both sides of the branch cuts."""
    (a, b), (p, q) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return x.apply("atan2", a * p - b * q), (a * q - b * p).apply("asinh")


def _acos(x: Term, y: Term) -> Parts:
    (a, b), (p, q) = _sqrt(1 - x, -y), _sqrt(1 + x, y)
    return 2 * a.apply("atan2", p), (b * p - a * q).apply("asinh")


def _acosh(x: Term, y: Term) -> Parts:
    re, im = _acos(x, y)
    return abs(im), re.apply("copysign", y)


def _atanh(x: Term, y: Term) -> Parts:
    (a, b), (p, q) = _log1p(x, y), _log1p(-x, -y)
    return (a - p) * 0.5, (b - q) * 0.5


def _turned(function: Function) -> Function:
    """Returns -i f(i z), which turns a hyperbolic function into the circular one, and back."""

    def turned(x: Term, y: Term) -> Parts:
        re, im = function(-y, x)
        return im, -re

    return turned


def _sigmoid(x: Term, y: Term) -> Parts:
    re, im = _exp(-x, -y)
    return _reciprocal(re + 1, im)


def _direction(x: Term, y: Term) -> Parts:
    size = x.apply("hypot", y)
    return size.equals(0).where(0, x / size), size.equals(0).where(0, y / size)


def _register(name: str, function: Function) -> None:
    ops.complex(name)(lambda c, z: Complex(*(part.node for part in function(*_parts(c, z)))))


for _name, _function in {
    "exp": _exp,
    "exp2": lambda x, y: _exp(x * math.log(2), y * math.log(2)),
    "expm1": _expm1,
    "log": _log,
    "log2": lambda x, y: _log(x, y, 2),
    "log10": lambda x, y: _log(x, y, 10),
    "log1p": _log1p,
    "sqrt": _sqrt,
    "rsqrt": lambda x, y: _reciprocal(*_sqrt(x, y)),
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "sin": _turned(_sinh),
    "cos": lambda x, y: _cosh(-y, x),
    "tan": _turned(_tanh),
    "asin": _asin,
    "acos": _acos,
    "atan": _turned(_atanh),
    "asinh": _turned(_asin),
    "acosh": _acosh,
    "atanh": _atanh,
    "sigmoid": _sigmoid,
    "sgn": _direction,
}.items():
    _register(_name, _function)


def _in_polar_form(
    multiply: Callable[..., torch.Tensor], add: Callable[..., torch.Tensor]
) -> Callable[..., torch.Tensor]:
    """A product of many complex numbers multiplies their magnitudes and adds their angles, here in double precision."""

    def decomposition(
        z: torch.Tensor, *args: object, dtype: torch.dtype | None = None, **kwargs: object
    ) -> torch.Tensor:
        wide = z.to(torch.complex128)
        length = multiply(wide.abs(), *args, **kwargs)
        angle = add(wide.angle(), *args, **kwargs)
        return torch.polar(length, angle).to(dtype or z.dtype)

    return decomposition


ops.decompose("prod")(_in_polar_form(torch.prod, torch.sum))
ops.decompose("cumprod")(_in_polar_form(torch.cumprod, torch.cumsum))


@ops.complex("pow")
def power(c: OpCall, base: ComplexOperand, exponent: ComplexOperand) -> Complex:
    z, w = _parts(c, base), _parts(c, exponent)
    if isinstance(exponent, int | float) and exponent in (1, 2, 3):
        result = z
        for _ in range(int(exponent) - 1):
            result = _times(result, z)
    else:
        re, im = _exp(*_times(w, _log(*z)))
        one, zero = w[0].equals(0) & w[1].equals(0), z[0].equals(0) & z[1].equals(0) & (w[0] > 0)
        result = one.where(1, zero.where(0, re)), (one | zero).where(0, im)
    return Complex(*(part.expand(c.shape).node for part in result))
