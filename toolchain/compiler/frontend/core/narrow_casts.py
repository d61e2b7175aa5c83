"""What the casts with which a model quantises its values need to know."""

import math
from functools import cache

import torch
from torch.utils._python_dispatch import _disable_current_modes

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.graph import Node

E4M3_OVERFLOW = 464.0  # the largest magnitude that rounds to a finite value
_BOUNDS = (g.Pointwise("minimum"), g.Pointwise("maximum"))
_KEEPING_BOUNDS = (g.Pointwise("cast"), g.Pointwise("round"))


@cache
def e4m3_overflows_to_nan() -> bool:
    """PyTorch 2.11 gives NaN for a value that is too large, and 2.13 the largest value."""
    with _disable_current_modes():
        return math.isnan(torch.tensor(2 * E4M3_OVERFLOW, device="cpu").to(torch.float8_e4m3fn).item())


def is_clamped(x: Node, limit: float) -> bool:
    """Whether literals keep the magnitudes of a float within `limit`, as a quantiser's do. It may still be NaN."""
    ends = set()
    while x.dtype.is_float and x.args:
        op, literal = x.op, x.args[-1].op
        if op in _BOUNDS and isinstance(literal, g.Full) and abs(literal.value) <= limit:
            ends.add(op)
        elif op not in _KEEPING_BOUNDS and not (isinstance(op, g.View) and op.mask == 1):
            break
        x = x.args[0]
    return len(ends) == len(_BOUNDS)
