"""Bessel functions of orders 0 and 1: one series near zero and one in 1/x, with the singular factors taken out."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, special

from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.ops.support.series import fitted
from toolchain.compiler.frontend.ops.support.terms import Term

ops = Table()


class _Order:
    """The functions of one order. Methods on tensors are the curves that get fitted, in x squared or in 1/x."""

    def __init__(self, order: int) -> None:
        self.order, self.phase = order, (2 * order + 1) * math.pi / 4

    def _eager(self, name: str, x: Tensor) -> Tensor:
        return getattr(special, name.format(self.order))(x)

    def _odd(self, x: Term, value: Term) -> Term:
        return x * value if self.order else value

    def _i_near(self, x: Tensor) -> Tensor:
        return self._eager("i{}e", x) / x**self.order

    def _i_far(self, t: Tensor) -> Tensor:
        return self._eager("i{}e", 1 / t) / t.sqrt()

    def scaled_i(self, x: Term) -> Term:
        size = abs(x)
        far = fitted(self._i_far, 0, 1 / 8, 1 / size) * size.apply("rsqrt")
        near = self._odd(x, fitted(self._i_near, 0, 8, size))
        return (size <= 8).where(near, far.apply("copysign", x) if self.order else far)

    def i(self, x: Term) -> Term:
        return self.scaled_i(x) * abs(x).apply("exp")

    def _k_near(self, square: Tensor) -> Tensor:
        x = square.sqrt()
        singular = (-1) ** self.order * (x / 2).log() * self._eager("i{}", x)
        return (self._eager("modified_bessel_k{}", x) + singular) * x**self.order

    def _k_far(self, t: Tensor) -> Tensor:
        return self._eager("scaled_modified_bessel_k{}", 1 / t) / t.sqrt()

    def scaled_k(self, x: Term) -> Term:
        smooth, singular = fitted(self._k_near, 0, 4, x * x), (x * 0.5).apply("log") * self.i(x)
        near = (smooth / x + singular if self.order else smooth - singular) * x.apply("exp")
        far = fitted(self._k_far, 0, 1 / 2, 1 / x) * x.apply("rsqrt")
        return x.equals(0).where(math.inf, (x <= 2).where(near, far))

    def k(self, x: Term) -> Term:
        return self.scaled_k(x) * (-x).apply("exp")

    def _envelope(self, t: Tensor) -> Tensor:
        """Returns J + iY, without its oscillation and its decay."""
        wave = torch.complex(self._eager("bessel_j{}", 1 / t), self._eager("bessel_y{}", 1 / t))
        return wave * torch.exp(-1j * (1 / t - self.phase)) / t.sqrt()

    def _in_phase(self, t: Tensor) -> Tensor:
        return self._envelope(t).real

    def _out_of_phase(self, t: Tensor) -> Tensor:
        return self._envelope(t).imag

    def _waves(self, x: Term) -> tuple[Term, Term]:
        p, q = (fitted(curve, 0, 1 / 5, 1 / x) * x.apply("rsqrt") for curve in (self._in_phase, self._out_of_phase))
        cos, sin = ((x - self.phase).apply(name) for name in ("cos", "sin"))
        return p * cos - q * sin, p * sin + q * cos

    def _j_near(self, square: Tensor) -> Tensor:
        return self._eager("bessel_j{}", square.sqrt()) / square.sqrt() ** self.order

    def j(self, x: Term) -> Term:
        far = self._odd(x.like(1).apply("copysign", x), self._waves(abs(x))[0])
        return (abs(x) <= 5).where(self._odd(x, fitted(self._j_near, 0, 25, x * x)), far)

    def _y_near(self, square: Tensor) -> Tensor:
        x = square.sqrt()
        return (self._eager("bessel_y{}", x) - 2 / math.pi * x.log() * self._eager("bessel_j{}", x)) * x**self.order

    def y(self, x: Term) -> Term:
        smooth = fitted(self._y_near, 0, 25, x * x)
        near = (smooth / x if self.order else smooth) + 2 / math.pi * x.apply("log") * self.j(x)
        return x.equals(0).where(-math.inf, (x <= 5).where(near, self._waves(x)[1]))


def _register(names: str, function: Callable[[Term], Term]) -> None:
    ops.lower(names)(lambda c, x: function(Term(c, c.widen(x))).node)


_register(
    "special_spherical_bessel_j0",
    lambda x: x.equals(0).where(1, (abs(x).equals(math.inf)).where(0, x.apply("sin") / x)),
)
for _n, _order in enumerate(map(_Order, (0, 1))):
    _register(f"{'special_i1' if _n else 'i0'} special_modified_bessel_i{_n}", _order.i)
    _register(f"special_i{_n}e", _order.scaled_i)
    _register(f"special_modified_bessel_k{_n}", _order.k)
    _register(f"special_scaled_modified_bessel_k{_n}", _order.scaled_k)
    _register(f"special_bessel_j{_n}", _order.j)
    _register(f"special_bessel_y{_n}", _order.y)
