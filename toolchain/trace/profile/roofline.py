"""The roofline model: a machine's peak rates (its ceilings), and from them the least time that a launch could take."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import msgspec

from toolchain.trace.profile.work import Work
from toolchain.trace.record.json_io import Count, Quantity

Bound = Literal["compute", "bandwidth"]


class Peak(msgspec.Struct, frozen=True):
    flops_per_s: Quantity
    instructions: str


class Bandwidth(msgspec.Struct, frozen=True):
    bytes: Count  # the working set
    bytes_per_s: Quantity


class Floor(NamedTuple):
    microseconds: float
    bound: Bound


class Ceilings(msgspec.Struct, frozen=True):
    processor: str
    compute: Mapping[str, Peak]  # by a launch's `arithmetic`
    bandwidth: Sequence[Bandwidth]  # smallest working set first

    def bandwidth_at(self, working_set: int) -> float:
        """Returns bytes per second. Between two measured sizes, the rate is interpolated on logarithmic scales."""
        above = bisect_left(self.bandwidth, working_set, key=lambda point: point.bytes)
        low, high = self.bandwidth[max(above - 1, 0)], self.bandwidth[min(above, len(self.bandwidth) - 1)]
        part = math.log(working_set / low.bytes, high.bytes / low.bytes) if low is not high else 0
        return low.bytes_per_s ** (1 - part) * high.bytes_per_s**part

    def floor(self, work: Work, footprint: int) -> Floor:
        """Returns the least time that a launch could take.

        Its operands may at best lie in the smallest cache that holds them. Its weights were last read a whole run ago,
        so they come from the level that holds the run's `footprint`.
        """
        computing = work.flops / self.compute[work.arithmetic].flops_per_s
        moving = max(work.bytes / self.bandwidth_at(work.bytes), work.weight_bytes / self.bandwidth_at(footprint))
        return Floor(1e6 * max(computing, moving), "compute" if computing > moving else "bandwidth")


def working_sets(smallest: int, footprint: int, largest: int) -> list[int]:
    """Returns doublings of `smallest`, up to the first that holds the footprint."""
    sizes = [smallest]
    while sizes[-1] < min(footprint, largest):
        sizes.append(2 * sizes[-1])
    return sizes


def bandwidth_curve(rates: Mapping[int, float]) -> list[Bandwidth]:
    """Returns the rates with dips levelled: a smaller working set is never slower, so a dip is noise."""
    return [Bandwidth(size, max(rate for other, rate in rates.items() if other >= size)) for size in sorted(rates)]
