"""Turns the samples in each statement into the part of a launch's time that each statement takes."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from toolchain.trace.record.record import LaunchRecord, Provenance

_ENOUGH_ALONE = 200  # a launch with fewer samples shares those of the launches that run the same code
_FEWEST = 8  # and with fewer than this in all, its split stays an estimate
_DRIVEN = frozenset(
    {"dot", "attend", "fourier", "factored", "ranking", "sorted", "merged"}
)  # what shared code computes


class Split(NamedTuple):
    shares: list[float]  # by statement
    samples: int


def measured_splits(record: Provenance, counts: Mapping[int, Mapping[int, int]]) -> dict[str, Split]:
    """`counts` has each handle's samples by statement. A position that is none stands for drivers and loops."""
    pooled: dict[object, Counter[int]] = defaultdict(Counter)
    for launch in record.launches:
        pooled[launch.name, launch.statements].update(counts.get(launch.handle, {}))
    splits = {}
    for launch in record.launches:
        own = counts.get(launch.handle, {})
        weights = _weights(
            launch, own if sum(own.values()) >= _ENOUGH_ALONE else pooled[launch.name, launch.statements]
        )
        if (total := sum(weights)) >= _FEWEST:
            splits[launch.key] = Split([round(weight / total, 5) for weight in weights], round(total))
    return splits


def _weights(launch: LaunchRecord, counts: Mapping[int, int]) -> list[float]:
    """A driver's samples go to what it computes. In a kernel with no driver, those of the loops count for nothing."""
    weights = [float(counts.get(position, 0)) for position in range(len(launch.statements))]
    driven = [position for position, statement in enumerate(launch.statements) if statement.op in _DRIVEN]
    rest = sum(counts.values()) - sum(weights)
    for position in driven:
        weights[position] += rest / len(driven)
    return weights
