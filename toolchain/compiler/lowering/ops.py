"""Operators that only `expand` makes. Each maps to one loop kernel."""

from dataclasses import dataclass

from toolchain.compiler.ir.graph import Op


@dataclass(frozen=True)
class SortKeys(Op):
    """(int64 keys) in ascending order along the last dimension, which is short enough for registers."""


@dataclass(frozen=True)
class MergeRuns(Op):
    """(int64 keys, 0-d int64 width): `loops.Merged` along the last dimension."""

    unit: int
