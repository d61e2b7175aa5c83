"""What flows between operator lowerings, and PyTorch's rules for its types."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Expr, Shape


class Refusal(Exception):
    """This call cannot be compiled. The importer adds the source line and reports all refusals together."""


@dataclass(frozen=True)
class Complex:
    """A complex tensor, as two real ones."""

    re: Node
    im: Node

    @property
    def shape(self) -> Shape:
        return self.re.shape


@dataclass(frozen=True)
class Number:
    """A Python number that is known only at run time, held in a 0-d node. It promotes as a number, not as a tensor."""

    node: Node


Value: TypeAlias = Node | Complex
Operand: TypeAlias = Node | Number | Expr | int | float


def each_part(function: Callable[..., Node], *values: Any) -> Value:
    """`function` of real values, or of the real and then the imaginary parts of complex ones."""
    if isinstance(values[0], Complex):
        return Complex(function(*(v.re for v in values)), function(*(v.im for v in values)))
    return function(*values)


def part_dtype(dtype: torch.dtype) -> DType:
    """The element type of a tensor, or of each part of a complex one."""
    try:
        return DType.of(dtype.to_real() if dtype.is_complex else dtype)
    except ValueError:
        raise Refusal(f"tensors of type {dtype} are not supported") from None


def _category(dtype: torch.dtype) -> int:
    return 3 if dtype.is_complex else 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1


def _ranked(x: Any) -> tuple[int, torch.dtype]:
    """An operand's type, and its say in promotion: tensors first, then 0-d tensors, then numbers."""
    if isinstance(x, Node | Complex):
        return (0 if x.shape else 1), x.dtype.torch if isinstance(x, Node) else x.re.dtype.torch.to_complex()
    if isinstance(x, Number):
        return 2, torch.float32 if x.node.dtype.is_float else x.node.dtype.torch
    kinds = {bool: torch.bool, float: torch.float32, complex: torch.complex64}
    return 2, kinds.get(type(x), torch.int64)


def promoted(*operands: Any) -> DType:
    """The type that eager PyTorch converts these operands to; that of the parts, if it is complex."""
    ranks: dict[int, torch.dtype] = {}
    for rank, dtype in map(_ranked, operands):
        ranks[rank] = torch.promote_types(ranks.get(rank, dtype), dtype)
    result, *weaker = (ranks[rank] for rank in sorted(ranks))
    for dtype in weaker:
        if _category(dtype) > _category(result) and not result.is_floating_point:
            result = dtype
    return part_dtype(result)
