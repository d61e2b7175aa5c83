"""Operators that only `expand` makes. Each maps to one loop kernel."""

from dataclasses import dataclass

from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Node, Op


@dataclass(frozen=True)
class Relayout(Op):
    """The operand, stored with its dimensions in `order`, outermost first."""

    order: tuple[int, ...]


@dataclass(frozen=True)
class SortKeys(Op):
    """(int64 keys) in ascending order along the last dimension, which is short enough for registers."""


@dataclass(frozen=True)
class MergeRuns(Op):
    """(int64 keys, 0-d int64 width): `loops.Merged` along the last dimension."""

    unit: int


def relayout(b: Builder, x: Node, innermost: int) -> Node:
    """`x`, stored with that dimension innermost and the others in their order."""
    order = (*(d for d in range(len(x.shape)) if d != innermost), innermost)
    return b.add(Relayout(order), (x,), x.dtype, x.shape)
