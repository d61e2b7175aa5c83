"""The values that operator lowerings take and return, and PyTorch's rules for promoting their types."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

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
ComplexOperand: TypeAlias = Operand | Complex | complex


def each_part(function: Callable[..., Node], *values: Value) -> Value:
    """Applies `function` to real values, or first to the real and then to the imaginary parts of complex ones."""
    if isinstance(values[0], Complex):
        pairs = cast(Sequence[Complex], values)
        return Complex(function(*(z.re for z in pairs)), function(*(z.im for z in pairs)))
    return function(*values)


def part_dtype(dtype: torch.dtype) -> DType:
    """Returns the element type of a real tensor, or that of each part of a complex one."""
    try:
        return DType.of(dtype.to_real() if dtype.is_complex else dtype)
    except ValueError:
        advice = "; convert them to float8_e4m3fn, float8_e5m2 or a wider float" if dtype.is_floating_point else ""
        raise Refusal(f"tensors of type {dtype} are not supported{advice}") from None


def _category(dtype: torch.dtype) -> int:
    """Orders the kinds of type: bool, integer, floating point, complex."""
    if dtype.is_complex:
        return 3
    if dtype.is_floating_point:
        return 2
    return 0 if dtype is torch.bool else 1


def _ranked(x: ComplexOperand) -> tuple[int, torch.dtype]:
    """Returns an operand's priority in type promotion, and its type. Tensors are 0, 0-d tensors 1 and numbers 2."""
    if isinstance(x, Node | Complex):
        dtype = x.dtype.torch if isinstance(x, Node) else x.re.dtype.torch.to_complex()
        return (0 if x.shape else 1), dtype
    if isinstance(x, Number):
        return 2, torch.float32 if x.node.dtype.is_float else x.node.dtype.torch
    kinds = {bool: torch.bool, float: torch.float32, complex: torch.complex64}
    return 2, kinds.get(type(x), torch.int64)


def promoted(*operands: ComplexOperand) -> DType:
    """Returns the type that eager PyTorch converts these operands to. For a complex type, it is that of the parts."""
    ranks: dict[int, torch.dtype] = {}
    for rank, dtype in map(_ranked, operands):
        ranks[rank] = torch.promote_types(ranks.get(rank, dtype), dtype)
    result, *weaker = (ranks[rank] for rank in sorted(ranks))
    for dtype in weaker:
        if _category(dtype) > _category(result) and not result.is_floating_point:
            result = dtype
    return part_dtype(result)
