"""What a machine can do at best, and from that the least time that a launch could take."""

import math
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from toolchain.trace.profile.work import Work


@dataclass(frozen=True)
class Peak:
    flops_per_s: float
    instructions: str


@dataclass(frozen=True)
class Bandwidth:
    bytes: int  # the working set
    bytes_per_s: float


class Floor(NamedTuple):
    microseconds: float
    bound: str  # "compute" or "bandwidth"


@dataclass(frozen=True)
class Ceilings:
    processor: str
    compute: Mapping[str, Peak]  # by `Work.arithmetic`
    bandwidth: Sequence[Bandwidth]  # smallest working set first

    def bandwidth_at(self, working_set: int) -> float:
        """Between two measured sizes, the rate is interpolated on logarithmic scales."""
        above = bisect_left(self.bandwidth, working_set, key=lambda point: point.bytes)
        low, high = self.bandwidth[max(above - 1, 0)], self.bandwidth[min(above, len(self.bandwidth) - 1)]
        part = math.log(working_set / low.bytes, high.bytes / low.bytes) if low is not high else 0
        return low.bytes_per_s ** (1 - part) * high.bytes_per_s**part

    def floor(self, work: Work, footprint: int) -> Floor:
        """A launch's operands may at best lie in the cache that holds just them. Its weights were last read a whole run
        ago, so they come from the level that holds the run's `footprint`."""
        computing = work.flops / self.compute[work.arithmetic].flops_per_s
        moving = max(work.bytes / self.bandwidth_at(work.bytes), work.weight_bytes / self.bandwidth_at(footprint))
        return Floor(1e6 * max(computing, moving), "compute" if computing > moving else "bandwidth")


def working_sets(smallest: int, footprint: int, largest: int) -> list[int]:
    """Doublings of `smallest`, up to the first that holds the footprint."""
    sizes = [smallest]
    while sizes[-1] < min(footprint, largest):
        sizes.append(2 * sizes[-1])
    return sizes


def bandwidth_curve(rates: Mapping[int, float]) -> list[Bandwidth]:
    """A smaller working set is never slower than a larger one, so a dip is noise."""
    return [Bandwidth(size, max(rate for other, rate in rates.items() if other >= size)) for size in sorted(rates)]
