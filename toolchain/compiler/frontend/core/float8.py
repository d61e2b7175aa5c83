"""What eager PyTorch does when a value is too large for float8_e4m3fn: 2.11 gives NaN, and 2.13 the largest value."""

import math
from functools import cache

import torch
from torch.utils._python_dispatch import _disable_current_modes

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.graph import Node

E4M3_OVERFLOW = 464.0  # the largest magnitude that rounds to a finite value


@cache
def e4m3_overflows_to_nan() -> bool:
    with _disable_current_modes():
        return math.isnan(torch.tensor(2 * E4M3_OVERFLOW, device="cpu").to(torch.float8_e4m3fn).item())


def fits_e4m3(x: Node) -> bool:
    """Whether `x` is clamped to the type's range, as a quantiser's values are."""
    limits = set()
    while isinstance(x.op, g.Pointwise) and x.dtype.is_float:
        literal = x.args[-1].op
        if x.op.name in ("minimum", "maximum") and isinstance(literal, g.Full) and abs(literal.value) <= E4M3_OVERFLOW:
            limits.add(x.op.name)
        elif x.op.name != "cast":
            break
        x = x.args[0]
    return len(limits) == 2
