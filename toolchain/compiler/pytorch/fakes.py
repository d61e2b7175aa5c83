"""The fake tensors and symbolic numbers that export records for each node, in `meta["val"]`."""

from collections.abc import Sequence

import torch

from toolchain.compiler.ir import shapes

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


TYPICAL_SIZE = 3  # stands for a size that depends on the data, wherever layouts are compared by example


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """The dimensions from outermost to innermost, if the layout has neither gaps nor overlaps."""
    order = sorted(range(len(shape)), key=lambda d: (-strides[d], shape[d] == 1))
    dense = shapes.dense_strides(shape, order)
    return order if all(n == 1 or a == b for n, a, b in zip(shape, strides, dense)) else None
