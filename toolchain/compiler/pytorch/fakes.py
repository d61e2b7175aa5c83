"""The fake tensors and symbolic numbers that export records for each node, in `meta["val"]`."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import sympy
import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from toolchain.compiler.ir import shapes

SymNumber: TypeAlias = torch.SymInt | torch.SymFloat | torch.SymBool
# What export records as the result of a node.
Fake: TypeAlias = "torch.Tensor | SymNumber | int | float | Sequence[Fake] | None"

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


TYPICAL_SIZE = 3  # stands for a size that depends on the data, wherever layouts are compared by example


def is_dense(shape: Sequence[int], strides: Sequence[int], order: Sequence[int] | None = None) -> bool:
    """Whether the layout has no gaps, with the dimensions in that order from the outermost. By default row-major."""
    return all(n == 1 or a == b for n, a, b in zip(shape, strides, shapes.dense_strides(shape, order)))


def dense_order(shape: Sequence[int], strides: Sequence[int]) -> list[int] | None:
    """Returns the dimensions from outermost to innermost, or None if the layout has gaps or overlaps."""
    order = sorted(range(len(shape)), key=lambda d: (-strides[d], shape[d] == 1))
    return order if is_dense(shape, strides, order) else None


def expression_of(value: SymNumber | int | float) -> sympy.Basic:
    """Returns a symbolic or a plain number as a SymPy expression."""
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


def is_wrapper(x: object) -> bool:
    """Whether `x` is of a tensor subclass that holds other tensors, and says which."""
    return isinstance(x, torch.Tensor) and is_traceable_wrapper_subclass(x)


def plain_tensors(x: Any) -> list[torch.Tensor]:
    """Returns the tensors inside a wrapper subclass, or any other tensor alone."""
    if not is_wrapper(x):
        return [x]
    parts = (getattr(x, name) for name in x.__tensor_flatten__()[0])
    return [tensor for part in parts if isinstance(part, torch.Tensor) for tensor in plain_tensors(part)]


def storage_id(x: torch.Tensor) -> int:
    """Returns a number that is equal for two live tensors exactly if they share their memory."""
    has_storage = x.layout is torch.strided and not torch.nn.parameter.is_lazy(x)
    return x.untyped_storage()._cdata if has_storage else id(x)
