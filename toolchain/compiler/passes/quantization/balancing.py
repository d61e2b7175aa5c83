"""Moves a factor for each input channel from a product's weights to its input, before the weights get 4 bits.

The weights of a group belong to 32 channels, and share one scale. A channel whose weights are large in every output
would so cost its neighbours their precision, and one whose inputs are large deserves more than they do. The input is
multiplied by the factor, in the kernel that computes it. No factor is above 1, so no input can overflow.
"""

from collections.abc import Sequence
from functools import reduce

import torch

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.passes.matrices import as_matrices
from toolchain.compiler.passes.quantization.rounding import clamped, float_columns, scale_for

_LEAST_FACTOR = 1 / 64
_STEPS = 1024  # in which a weight's size is counted, since integers give the same sum in any order
_INPUT_POWER = 0.2  # of the mean square: a little under an equal share for the two operands, as in AWQ


def _channel_sizes(r: Builder, weight: Node) -> Node:
    """Returns int64 [K]: the sum over the outputs of each channel's weight, relative to that output's largest."""
    sizes = r.pointwise("abs", float_columns(r, as_matrices(r, g.Matmul(), weight)))
    steps = r.pointwise("div", sizes, scale_for(r, r.reduce("max", sizes, (2,)), _STEPS))
    counted = r.cast(r.cast(r.pointwise("where", r.pointwise("le", steps, 2 * _STEPS), steps, 0), DType.I32), DType.I64)
    return r.reshape(r.reduce("sum", counted, (0, 1)), sizes.shape[2:])


def factors_from_weights(weights: Sequence[Node]) -> Node:
    """Returns a recipe of float32 [K] that evens out the channels. `weights` are all those that read one input."""
    r = Builder()
    total = reduce(lambda a, b: r.pointwise("add", a, b), (_channel_sizes(r, weight) for weight in weights))
    sizes = r.cast(r.pointwise("maximum", total, 1), DType.F32)
    return clamped(r, r.pointwise("div", sizes, r.reduce("max", sizes, (0,))), _LEAST_FACTOR, 1)


def factors_from_inputs(mean_square: torch.Tensor) -> torch.Tensor:
    """Returns float32 [K], which is least for the channels whose inputs were largest in calibration."""
    energy = mean_square.double() + 0.01 * mean_square.median() + torch.finfo(torch.float32).tiny
    return ((energy.min() / energy) ** _INPUT_POWER).clamp(min=_LEAST_FACTOR).float()
