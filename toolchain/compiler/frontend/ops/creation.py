"""New tensors from numbers, and operators that only move elements about."""

from collections.abc import Callable, Sequence
from types import NotImplementedType

import torch

from toolchain.compiler.frontend.core.functionalize import Ref
from toolchain.compiler.frontend.core.op_builder import OpCall, wrap_dim
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Complex, Number, Operand, Value, each_part
from toolchain.compiler.frontend.ops import views
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.shapes import replaced
from toolchain.compiler.ir.sym import Expr, Sym

ops = Table()


def filled(c: OpCall, value: Ref | Operand | complex) -> Value:
    """Returns a tensor of the result's shape, filled with a number or with a tensor's broadcast elements."""
    if isinstance(value, Ref):
        return each_part(lambda part: c.expand(c.cast(part, c.dtype), c.shape), views.converted(c, value.read(c)))
    if isinstance(value, complex):
        return Complex(c.full(value.real, c.dtype, c.shape), c.full(value.imag, c.dtype, c.shape))
    if isinstance(value, int | float):
        return c.full(value, c.dtype, c.shape)
    return c.expand(c.tensor(value, c.dtype), c.shape)


ops.alias(
    "zeros zeros_like new_zeros zero empty empty_like new_empty empty_strided new_empty_strided empty_permuted "
    "_efficientzerotensor prims::empty_strided prims::empty_permuted"
)(lambda c, *_, **__: filled(c, 0))
ops.alias("ones ones_like new_ones")(lambda c, *_: filled(c, 1))
ops.alias("full full_like new_full fill scalar_tensor prims::fill")(lambda c, *args: filled(c, args[-1]))
ops.alias("copy")(lambda c, x, source, non_blocking: filled(c, source))


def _arange(c: OpCall, start: Operand, step: Operand) -> Node:
    (position,) = shapes.axes(c.shape)
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return c.iota(start + step * position, c.shape)
    wide = DType.F64 if c.dtype.is_float else DType.I64
    return c.plus(c.scaled(c.cast(c.iota(position, c.shape), wide), step), start)


ops.lower("arange.default")(lambda c, end: _arange(c, 0, 1))
ops.lower("arange.start arange.start_step")(lambda c, start, end, step=1: _arange(c, start, step))
ops.lower("prims::iota")(lambda c, length, *, start, step, requires_grad: _arange(c, start, step))


def _evenly_spaced(c: OpCall, start: Operand, end: Operand, steps: Sym, dtype: DType) -> Node:
    """As in eager, the ends round to the result's type, and each half counts from its own end."""
    first, last = (c.cast(c.tensor(x, c.dtype), dtype) for x in (start, end))
    step = c.over(c.minus(last, first), sym.maximum(steps - 1, 1))
    position = c.cast(c.iota(shapes.axes(c.shape)[0], c.shape), dtype)
    rising = c.plus(first, c.times(step, position))
    falling = c.minus(last, c.times(step, c.minus(steps - 1, position)))
    return c.where(c.compare("lt", position, sym.maximum(steps // 2, 1)), rising, falling)


@ops.lower("linspace")
def linspace(c: OpCall, start: Operand, end: Operand, steps: Sym) -> Node:
    return _evenly_spaced(c, start, end, steps, c.dtype.compute if c.dtype.is_float else DType.F64)


@ops.lower("logspace")
def logspace(c: OpCall, start: Operand, end: Operand, steps: Sym, base: Operand) -> Node:
    return c.pointwise("pow", base, _evenly_spaced(c, start, end, steps, DType.F64))


@ops.lower("eye")
def eye(c: OpCall, *_: Sym) -> Node:
    return c.iota(sym.eq(*shapes.axes(c.shape)), c.shape)


def _triangle(keep: Callable[[Sym, Sym], Sym]) -> Callable[..., Node]:
    def lower(c: OpCall, x: Node, diagonal: Sym) -> Node:
        point = shapes.axes(x.shape)
        return c.view(x, x.shape, point, keep(point[-1] - point[-2], diagonal))

    return lower


ops.linear("tril")(_triangle(sym.le))
ops.linear("triu")(_triangle(lambda offset, diagonal: sym.le(diagonal, offset)))


@ops.linear("cat concat concatenate prims::cat")
def cat(c: OpCall, parts: Sequence[Node], dim: int) -> Node:
    kept = [c.cast(part, c.dtype) for part in parts if len(part.shape) == len(c.shape)]  # the rest are of shape [0]
    return c.concat(kept, wrap_dim(dim, len(c.shape)))


@ops.linear("stack")
def stack(c: OpCall, parts: Sequence[Node], dim: int) -> Node:
    return c.stack([c.cast(part, c.dtype) for part in parts], wrap_dim(dim, len(c.shape)))


@ops.linear("flip prims::rev")
def flip(c: OpCall, x: Node, dims: Sequence[int]) -> Node:
    flipped = {wrap_dim(d, len(x.shape)) for d in dims}
    return c.view(x, x.shape, [x.shape[d] - 1 - i if d in flipped else i for d, i in enumerate(shapes.axes(x.shape))])


@ops.linear("roll")
def roll(c: OpCall, x: Node, shifts: Sequence[Sym], dims: Sequence[int]) -> Node:
    if 0 in x.shape or not x.shape:
        return x
    if not dims:
        return c.reshape(roll(c, c.reshape(x, [sym.product(x.shape)]), shifts, [0]), x.shape)
    index = list(shapes.axes(x.shape))
    for shift, dim in zip(shifts, dims):
        index[dim] = (index[dim] - shift) % x.shape[dim]
    return c.view(x, x.shape, index)


@ops.linear("repeat")
def repeat(c: OpCall, x: Node, _: Sequence[Sym]) -> Node:
    point = shapes.axes(c.shape)[len(c.shape) - len(x.shape) :]
    return c.view(x, c.shape, [0 if extent == 0 else i % extent for i, extent in zip(point, x.shape)])


@ops.linear("repeat_interleave.self_int")
def repeat_interleave(c: OpCall, x: Node, repeats: Sym, dim: int | None, *, output_size: Sym | None) -> Node:
    if dim is None or not x.shape:
        x, dim = c.reshape(x, [sym.product(x.shape)]), 0
    dim, point = wrap_dim(dim, len(x.shape)), shapes.axes(c.shape)
    return c.view(x, c.shape, replaced(point, dim, 0 if repeats == 0 else point[dim] // repeats))


def _leading(x: Node, amounts: Sequence[Sym]) -> list[Sym]:
    """Returns the padding before each dimension. `amounts` holds (before, after) pairs, the last dimension's first."""
    before = list(reversed(amounts[::2]))
    unpadded = len(x.shape) - len(before)
    return [*[0] * unpadded, *before]


@ops.lower("constant_pad_nd")
def constant_pad(c: OpCall, x: Node, amounts: Sequence[Sym], value: Operand) -> Node:
    before = _leading(x, amounts)
    if isinstance(value, int | float):
        return c.pad(x, before, c.shape, value)
    inside = c.pad(c.full(True, DType.BOOL, x.shape), before, c.shape)
    return c.where(inside, c.pad(x, before, c.shape), value)


def _edge_pad(c: OpCall, x: Node, amounts: Sequence[Sym], mode: str) -> Node:
    index = []
    for i, before, extent, total in zip(shapes.axes(c.shape), _leading(x, amounts), x.shape, c.shape):
        position, last, after = i - before, extent - 1, total - extent - before
        if before == 0 and total == extent:
            index.append(i)
        elif mode == "replicate":
            c.require(sym.le(1, extent), "an empty dimension cannot be padded by replication")
            index.append(sym.minimum(sym.maximum(position, 0), last))
        else:
            most = last if mode == "reflect" else extent
            c.require(sym.le(before, most) * sym.le(after, most), f"{mode} padding is too wide for a size of {extent}")
            folded = sym.maximum(position, -position)
            index.append(sym.minimum(folded, 2 * last - folded) if mode == "reflect" else position % extent)
    return c.view(x, c.shape, index)


ops.linear("reflection_pad1d reflection_pad2d reflection_pad3d")(lambda c, x, n: _edge_pad(c, x, n, "reflect"))
ops.linear("replication_pad1d replication_pad2d replication_pad3d")(lambda c, x, n: _edge_pad(c, x, n, "replicate"))


@ops.lower("pad")
def pad(
    c: OpCall, x: Node, amounts: Sequence[Sym], mode: str, value: float | Number | None
) -> Node | NotImplementedType:
    if mode == "constant":
        return constant_pad(c, x, amounts, 0 if value is None else value)
    crops = mode == "circular" and not all(map(sym.proves_nonneg, amounts))
    return NotImplemented if crops else _edge_pad(c, x, amounts, mode)


def _scatter_into(view: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def decomposition(x: torch.Tensor, source: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
        result = x.clone()
        view(result, *args, **kwargs).copy_(source)
        return result

    return decomposition


for _name in ("slice", "select", "diagonal"):
    ops.decompose(f"{_name}_scatter")(_scatter_into(getattr(torch.ops.aten, _name)))
