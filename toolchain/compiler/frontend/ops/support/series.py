"""Chebyshev series for smooth functions, fitted at build time to eager's float64 values."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import _disable_current_modes

from toolchain.compiler.frontend.ops.support.terms import Term

Curve = Callable[[torch.Tensor], torch.Tensor]
_NODES = 48


@cache
def _coefficients(curve: Curve, low: float, high: float, epsilon: float) -> tuple[float, ...]:
    def sampled(t: Any) -> Any:  # both are arrays, but NumPy declares a function of scalars
        return curve(torch.from_numpy(low + (t + 1) * (high - low) / 2)).numpy()

    with _disable_current_modes():
        found = np.polynomial.chebyshev.chebinterpolate(sampled, _NODES - 1)
    significant = np.flatnonzero(abs(found) > max(epsilon / 4, 2e-15) * abs(found).max())
    return tuple(found[: significant[-1] + 1].tolist())


def fitted(curve: Curve, low: float, high: float, x: Term) -> Term:
    """Approximates `curve(x)` between `low` and `high`, to the precision of `x`'s type, by Clenshaw's recurrence."""
    first, *rest = _coefficients(curve, low, high, torch.finfo(x.dtype.torch).eps)
    twice = (x - (low + high) / 2) * (4 / (high - low))
    current, previous = x.like(0), x.like(0)
    for coefficient in reversed(rest):
        current, previous = twice * current - previous + coefficient, current
    return twice * current * 0.5 - previous + first
