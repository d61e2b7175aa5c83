"""The constants with which schedules estimate a product's time, for each architecture.

`python -m benchmarks.tiling` times products on the GPU at hand, fits a record to them, and prints it.
"""

from dataclasses import dataclass
from types import MappingProxyType


@dataclass(frozen=True)
class LoopRates:
    """Of the kernels in which every warp loads and multiplies. Times are microseconds, on one multiprocessor."""

    bytes_alone: float  # loaded in a microsecond, with one program on the multiprocessor
    bytes_with_two: float
    bytes_with_more: float
    narrow_tile: float  # the speed of a tile of under 64 rows, whose operands pass through registers
    wave: float
    epilogue: float  # for each element and instruction
    split: float
    partial_sum: float


@dataclass(frozen=True)
class SpecialisedRates:
    """Of the warp-specialised kernels, in the same units."""

    start: float
    products: float  # multiply-adds in a microsecond
    bytes: float  # loaded in a microsecond
    tile: float
    epilogue: float  # for each element and instruction
    alone: float  # how many times as long an epilogue takes when one consumer runs it
    memory: float  # bytes in a microsecond between the whole GPU and its memory


@dataclass(frozen=True)
class Rates:
    looped: LoopRates
    specialised: SpecialisedRates | None = None  # None where there are no such kernels


_HOPPER = Rates(
    LoopRates(85e3, 105e3, 125e3, 0.77, 0.25, 4e-6, 0.9, 6e-5),
    SpecialisedRates(4.93, 3.2e6, 7.94e4, 0.745, 3.48e-6, 2.45, 2.2e6),
)
_NOT_FITTED = Rates(_HOPPER.looped)
RATES = MappingProxyType(
    {80: _NOT_FITTED, 86: _NOT_FITTED, 87: _NOT_FITTED, 89: _NOT_FITTED, 90: _HOPPER}
    | {100: _NOT_FITTED, 103: _NOT_FITTED, 120: _NOT_FITTED, 121: _NOT_FITTED}
)
