"""Estimates the time of each statement from its operator, its dtype and its strides.

The rates are nominal: those of two AVX-512 cores, and of an H100. Only the ratios between estimates mean anything.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from types import MappingProxyType

from toolchain.compiler.ir import loops
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.scalars import SCALAR_OPS
from toolchain.trace.record.statements import Access


@dataclass(frozen=True)
class Rates:
    """Nanoseconds of the whole device."""

    instruction: float  # a simple operator on one 32-bit element
    scalar: float  # an operator that has no vector form
    multiply_add: Mapping[int, float]  # in a matrix kernel, by the operands' size in bytes
    cached_byte: float
    byte: float
    cache_bytes: int  # the largest access that counts as cached
    apart: float  # what a strided or gathered element costs beyond its bytes
    sorted: float  # one element of a sort
    wide_series: float  # how much longer a float64 series is than a float32 one
    launch: float


RATES = MappingProxyType(
    {
        "cpu": Rates(0.01, 1.5, {1: 0.003, 2: 0.011, 4: 0.01, 8: 0.02}, 0.01, 0.035, 1 << 20, 0.6, 3.0, 3.0, 500),
        "cuda": Rates(4e-5, 1e-3, {1: 2e-6, 2: 3e-6, 4: 2e-5, 8: 4e-5}, 2e-4, 3.6e-4, 24 << 20, 2e-3, 3e-2, 3.0, 1500),
    }
)
CALLBACK = 100_000  # a call back into PyTorch
HOST_WAIT = 15_000  # the host waits for a GPU, and reads a value
UNRECORDED_LAUNCH = 2_000  # what a launch costs more outside a CUDA graph
WINOGRAD = 0.6  # the part of a 3x3 convolution's time that is left by Winograd's method

_ELEMENTARY = 16  # the `ScalarOp.cost` of a series, or of an integer division


def is_scalar(value: loops.Statement, device: str) -> bool:
    """Whether the device computes the value one element at a time."""
    if device != "cpu" or not isinstance(value, loops.Apply):
        return False
    return value.name in (("truncdiv", "fmod", "pow") if value.dtype.is_int else ("lgamma",))


def access_time(rates: Rates, dtype: DType, access: Access, visits: int, elements: int) -> float:
    """`visits` counts each time that an element is loaded or stored, and `elements` those of the buffer."""
    moved = min(visits, elements) * dtype.size
    time = moved * (rates.cached_byte if moved <= rates.cache_bytes else rates.byte)
    return time if access == "contiguous" else time + visits * rates.apart


def operator_time(rates: Rates, value: loops.Apply, operand: DType, points: int, scalar: bool) -> float:
    cost, size = SCALAR_OPS[value.name].cost, max(value.dtype.size, operand.size, 4)
    if scalar:
        return points * rates.scalar * (4 if value.dtype.is_float else 1)
    longer = rates.wide_series if value.dtype is DType.F64 and cost >= _ELEMENTARY else 1
    return points * rates.instruction * cost * size / 4 * longer


def aggregate_time(
    rates: Rates, value: loops.Aggregate, operand: DType, points: int, extents: list[int], columns: int
) -> float:
    """`points` is the number of its results, in rows of `columns`. `extents` are those of the reduce and depth axes."""
    terms, multiply_add = math.prod(extents), rates.multiply_add[operand.size]
    if isinstance(value, loops.Dot):
        is_grouped = len(value.args) == 3
        return points * math.prod(extents[:-1] if is_grouped else extents) * multiply_add
    if isinstance(value, loops.Attend):
        scores = points / max(columns, 1) * extents[0] * (0.5 if value.causal else 1)
        return scores * (2.75 * columns * multiply_add + _ELEMENTARY * rates.instruction)
    if isinstance(value, loops.Fourier):
        return points * terms.bit_length() * 4 * rates.instruction
    if isinstance(value, loops.Factored):
        return points * max(terms, math.isqrt(points), 1) * 2 * multiply_add
    if isinstance(value, loops.Ranking | loops.Sorted | loops.Merged):
        return points * rates.sorted
    if isinstance(value, loops.Running):
        return points * 16 * rates.instruction
    if isinstance(value, loops.SegmentReduction | loops.RowGroup):
        return (points + terms) * rates.instruction
    return points * terms * rates.instruction * max(operand.size, 4) / 4
