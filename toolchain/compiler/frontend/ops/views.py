"""Operators whose result aliases their argument, always or when the layout allows."""

import math
from collections.abc import Sequence
from itertools import accumulate
from types import NotImplementedType
from typing import cast

import torch

from toolchain.compiler.frontend.core.functionalize import Recast, Ref, Reindex, steps_between
from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall, wrap_dim
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Complex, Refusal, Value, each_part
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.shapes import replaced
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.pytorch.fakes import dense_order

ops = Table()


@ops.view("alias detach lift_fresh positive resolve_conj resolve_neg prims::view_of")
def same(c: OpCall, x: Node) -> Node:
    return x


def _reshaped(c: OpCall, x: Node, requested: Sequence[Sym] = ()) -> Node:
    for raw, extent in zip(c.metas[0].raw_shape, requested):
        if isinstance(raw, torch.SymInt) and not raw.node.expr.is_Atom and sym.proves_nonneg(extent):
            c.sizes.known.setdefault(raw.node.expr, extent)  # export may know the size by a clumsier formula
    have, need = sym.product(x.shape), sym.product(c.shape)
    c.require(sym.eq(have, need), f"{have} elements cannot take the shape {list(c.shape)}")
    return c.reshape(x, c.shape)


ops.view("view.default _unsafe_view")(_reshaped)
ops.view("unsqueeze unflatten view_as _reshape_alias prims::split_dim prims::collapse_view")(
    lambda c, x, *_: _reshaped(c, x)
)


@ops.view("squeeze prims::squeeze")
def squeeze(c: OpCall, x: Node, dims: int | Sequence[int] | None = None) -> Node:
    if dims is None or not x.shape:
        dims = range(len(x.shape))
    for dim in [dims] if isinstance(dims, int) else dims:
        if not isinstance(x.shape[dim], int):
            message = f"squeeze was exported as keeping a dimension of size {x.shape[dim]}, so that must not be 1"
            c.require(1 - sym.eq(x.shape[dim], 1), message)
    return _reshaped(c, x)


def _merged_dimensions(shape: Sequence[int], strides: Sequence[int]) -> list[tuple[int, int]]:
    """Returns (size, stride) pairs, with neighbouring dimensions merged wherever they can be.

    Two layouts give the same pairs if they visit the same addresses in the same order.
    """
    runs: list[tuple[int, int]] = []
    for extent, stride in zip(shape, strides):
        if runs and runs[-1][1] == extent * stride and extent != 1:
            runs[-1] = (runs[-1][0] * extent, stride)
        elif extent != 1:
            runs.append((extent, stride))
    return runs


def _same_addresses(c: OpCall, x: Ref) -> bool:
    return _merged_dimensions(*x.meta.example) == _merged_dimensions(*c.metas[0].example)


def _view_or_copy(c: OpCall, x: Ref, requested: Sequence[Sym] = ()) -> Ref | Value:
    """Lowers `reshape` and its kin, which alias their argument exactly if they did in the example."""
    before = x.read(c)
    after = each_part(lambda part: _reshaped(c, part, requested), before)
    if not _same_addresses(c, x):
        return after
    old, new = (v.re if isinstance(v, Complex) else v for v in (before, after))
    return x.viewed(steps_between(old, new), c.metas[0], after)


ops.alias("reshape")(_view_or_copy)
ops.alias("flatten reshape_as contiguous")(lambda c, x, *_: _view_or_copy(c, x))


def converted(c: OpCall, value: Value) -> Value:
    """Prepares `value` for the cast to the result's type. A complex number is true if either part is."""
    if isinstance(value, Complex) and c.dtype is DType.BOOL:
        return c.pointwise("or", c.cast(value.re, DType.BOOL), c.cast(value.im, DType.BOOL))
    return value


def _to(c: OpCall, x: Ref, copy: bool) -> Ref | Value:
    copy = copy or x.meta.device != c.metas[0].device
    kept = not copy and x.meta.torch_dtype is c.metas[0].torch_dtype and _same_addresses(c, x)
    return x if kept else converted(c, x.read(c))


ops.alias("to.dtype to.other")(lambda c, x, _, non_blocking, copy, memory_format: _to(c, x, copy))
ops.alias("to.device")(lambda c, x, device, dtype, non_blocking, copy, memory_format: _to(c, x, copy))
ops.alias("to.dtype_layout")(lambda c, x, *, copy: _to(c, x, copy))
ops.alias("type_as")(lambda c, x, _: _to(c, x, False))
ops.alias("_to_copy clone lift_fresh_copy prims::clone prims::convert_element_type prims::device_put")(
    lambda c, x, *_: _to(c, x, True)
)


@ops.alias("dropout feature_dropout alpha_dropout feature_alpha_dropout")
def dropout(c: OpCall, x: Ref, p: float, train: bool) -> Ref | NotImplementedType:
    return NotImplemented if train and p else x


@ops.view("permute prims::transpose")
def permute(c: OpCall, x: Node, order: Sequence[int]) -> Node:
    return c.permute(x, [wrap_dim(d, len(order)) for d in order])


ops.view("numpy_T")(lambda c, x: c.permute(x, range(len(x.shape))[::-1]))


@ops.view("transpose t")
def transpose(c: OpCall, x: Node, a: int = 0, b: int = -1) -> Node:
    return c.transpose(x, a, b) if x.shape else x


@ops.view("expand expand_as broadcast_to")
def expand(c: OpCall, x: Node, *_: object, implicit: bool = False) -> Node:
    return c.expand(x, c.shape)


@ops.view("prims::broadcast_in_dim")
def broadcast_in_dim(c: OpCall, x: Node, shape: Sequence[Sym], dims: Sequence[int]) -> Node:
    return c.expand(c.reshape(x, [x.shape[dims.index(d)] if d in dims else 1 for d in range(len(shape))]), c.shape)


def _from_end(position: Sym, extent: Sym) -> Sym:
    return position + sym.lt(position, 0) * extent


def _clamped(position: Sym, extent: Sym) -> Sym:
    if isinstance(position, int) and abs(position) >= 2**62:
        return extent if position > 0 else 0
    return sym.minimum(sym.maximum(_from_end(position, extent), 0), extent)


@ops.view("slice")
def slice_(c: OpCall, x: Node, dim: int, start: Sym | None, stop: Sym | None, step: Sym) -> Node:
    dim = wrap_dim(dim, len(x.shape))
    extent = x.shape[dim]
    first = _clamped(0 if start is None else start, extent)
    end = extent if stop is None else _clamped(stop, extent)
    length = sym.maximum(sym.ceildiv(end - first, step), 0)
    raw = c.metas[0].raw_shape[dim]
    if isinstance(raw, torch.SymInt) and c.sizes.is_new(raw.node.expr):
        if math.isinf(sym.bounds(length)[1]):  # memory is planned from a size's bound, which the formula hides
            length = c.new_size(c.iota(length), extent)
        return c.slice(x, dim, first, length, step)
    expected = c.shape[dim]
    c.require(sym.eq(length, expected), f"a slice of a dimension of size {extent} was exported with length {expected}")
    if start is not None and sym.proves_nonneg(start):  # if it lies past the end, nothing is read
        first = start if length != 0 else 0
    return c.slice(x, dim, first, expected, step)


@ops.linear("slice_backward")
def slice_gradient(c: OpCall, gradient: Node, _: object, dim: int, start: Sym, stop: Sym, step: Sym) -> Node:
    dim, point = wrap_dim(dim, len(c.shape)), shapes.axes(c.shape)
    distance = point[dim] - _clamped(start, c.shape[dim])
    is_taken = sym.within(distance, gradient.shape[dim] * step) * sym.eq(distance % step, 0)
    return c.view(gradient, c.shape, replaced(point, dim, distance // step), is_taken)


@ops.view("narrow.default")
def narrow(c: OpCall, x: Node, dim: int, start: Sym, length: Sym) -> Node:
    dim = wrap_dim(dim, len(x.shape))
    first, extent = _from_end(start, x.shape[dim]), x.shape[dim]
    fits = sym.nonneg(first) * sym.nonneg(length) * sym.le(first + length, extent)
    c.require(fits, f"{length} elements from position {start} do not fit in a dimension of size {extent}")
    return c.slice(x, dim, first, length)


@ops.view("select")
def select(c: OpCall, x: Node, dim: int, index: Sym) -> Node:
    dim = wrap_dim(dim, len(x.shape))
    extent = x.shape[dim]
    c.require(sym.within(index + extent, 2 * extent), f"index {index} is out of range for a dimension of size {extent}")
    return c.select(x, dim, _from_end(index, extent))


def _pieces(c: OpCall, x: Node, dim: int) -> list[Node]:
    dim = wrap_dim(dim, len(x.shape))
    lengths = [meta.shape[dim] for meta in c.metas]
    fits = sym.eq(sym.total(lengths), x.shape[dim]) * sym.product(map(sym.nonneg, lengths))
    c.require(fits, f"a dimension of size {x.shape[dim]} cannot be split into {lengths}")
    starts = accumulate(lengths, initial=0)
    return [c.slice(x, dim, start, length) for start, length in zip(starts, lengths)]


ops.view("split split_with_sizes chunk unsafe_split unsafe_split_with_sizes unsafe_chunk")(
    lambda c, x, _, dim: _pieces(c, x, dim)
)


@ops.view("unbind")
def unbind(c: OpCall, x: Node, dim: int) -> list[Node]:
    return [c.select(x, wrap_dim(dim, len(x.shape)), k) for k in range(len(c.metas))]


@ops.view("diagonal")
def diagonal(c: OpCall, x: Node, offset: Sym, first: int, second: int) -> Node:
    first, second = wrap_dim(first, len(x.shape)), wrap_dim(second, len(x.shape))
    *others, along = shapes.axes(c.shape)
    placed = {first: along + sym.maximum(-offset, 0), second: along + sym.maximum(offset, 0)}
    return c.view(x, c.shape, [placed[d] if d in placed else others.pop(0) for d in range(len(x.shape))])


@ops.view("unfold")
def unfold(c: OpCall, x: Node, dim: int, size: Sym, step: Sym) -> Node:
    if not x.shape:
        return c.view(x, c.shape, ())
    dim = wrap_dim(dim, len(x.shape))
    c.require(sym.le(size, x.shape[dim]), f"a window of {size} does not fit in a dimension of size {x.shape[dim]}")
    *point, inner = shapes.axes(c.shape)
    return c.view(x, c.shape, replaced(point, dim, point[dim] * step + inner))


def _index_in_storage_with_gaps(owner: Meta, start: Sym, shape: Shape, strides: Sequence[Sym]) -> Shape:
    """Returns the index of a strided view in `owner`. The view must not touch the gaps, whose contents tc lacks."""
    numbers = [start, *shape, *strides, *owner.shape, *owner.strides]
    if not all(isinstance(n, int) for n in numbers):
        raise Refusal("as_strided of a tensor whose storage has gaps needs static sizes")
    extents, steps = owner.example
    rest = start + shapes.flatten(shapes.axes(shape), strides)
    addresses = torch.tensor(start)
    for extent, stride in zip(cast(Sequence[int], shape), cast(Sequence[int], strides)):
        addresses = addresses[..., None] + torch.arange(extent) * stride
    index: list[Sym] = [0] * len(extents)
    inside = addresses >= 0
    for d in sorted((d for d, step in enumerate(steps) if step and extents[d] > 1), key=lambda d: -steps[d]):
        inside &= addresses // steps[d] < extents[d]
        index[d], rest, addresses = rest // steps[d], rest % steps[d], addresses % steps[d]
    if not (inside & (addresses == 0)).all():
        raise Refusal("as_strided reaches outside the tensor that it was given, or into the gaps of its storage")
    return tuple(index)


def _strided_as_other_type(c: OpCall, x: Ref, strides: Sequence[Sym], offset: Sym | None) -> Ref:
    """Lowers `as_strided` of a reinterpreted tensor: it flattens the storage, reinterprets that, and indexes it."""
    owner, new, root = x.storage.meta, x.meta, x.storage.value
    order = dense_order(*owner.example)
    if order is None or owner.is_lazy or new.is_lazy or new.sizes.ranges is not owner.sizes.ranges:
        raise Refusal("as_strided of a reinterpreted tensor needs a storage with no gaps and no pending conjugation")
    count, old_width, new_width = sym.product(owner.shape), owner.torch_dtype.itemsize, new.torch_dtype.itemsize
    skipped = owner.sizes.size(owner.raw_offset) * old_width
    length = count * old_width // new_width
    start = (new.sizes.size(new.raw_offset) if offset is None else offset) - skipped // new_width
    whole = sym.eq(count * old_width % new_width, 0) * sym.eq(skipped % new_width, 0)
    fits = sym.nonneg(start) * sym.le(start + shapes.span(c.shape, strides), length)
    c.require(whole * (1 if 0 in c.shape else fits), "as_strided reaches outside the tensor that it was given")
    digits = shapes.unflatten(shapes.axes([count])[0], [owner.shape[d] for d in order])
    steps = (
        *(x.steps[:1] if owner.is_complex and isinstance(root, Node) else ()),  # from stored pairs to numbers
        Reindex((count,), tuple(digits[order.index(d)] for d in range(len(order))), c.origins),
        _recast(c, owner, (count,), new, (length,)),
        Reindex(c.shape, (start + shapes.flatten(shapes.axes(c.shape), strides),), c.origins),
    )
    return Ref(x.storage, steps, c.metas[0])


@ops.alias("as_strided prims::as_strided")
def as_strided(c: OpCall, x: Ref, shape: Sequence[Sym], strides: Sequence[Sym], offset: Sym | None) -> Ref:
    """Addresses are counted in the storage, so the view is taken of the tensor that owns it."""
    owner = x.storage.meta
    order = dense_order(*owner.example)
    if x.reindexing is None or x.meta.torch_dtype is not owner.torch_dtype:
        return _strided_as_other_type(c, x, strides, offset)
    own = c.sizes.ranges is owner.sizes.ranges  # a decomposition counts from the owner
    start = x.offset() if offset is None else offset - (owner.sizes.size(owner.raw_offset) if own else 0)
    if order is None:
        index = _index_in_storage_with_gaps(owner, start, c.shape, strides)
        return Ref(x.storage, (Reindex(c.shape, index, c.origins),), c.metas[0])
    fits = sym.nonneg(start) * sym.le(start + shapes.span(c.shape, strides), sym.product(owner.shape))
    c.require(1 if 0 in c.shape else fits, "as_strided reaches outside the tensor that it was given")
    digits = shapes.unflatten(start + shapes.flatten(shapes.axes(c.shape), strides), [owner.shape[d] for d in order])
    index = tuple(digits[order.index(d)] for d in range(len(order)))
    return Ref(x.storage, (Reindex(c.shape, index, c.origins),), c.metas[0])


@ops.alias("resize_.default resize_as_.default")
def resize(c: OpCall, x: Ref, *_: object) -> Ref | Value:
    """Views the storage from the tensor's first element on. Past its end, eager's elements are undefined and tc's 0."""
    owner, start = x.storage.meta, x.offset()
    if x.meta.shape == c.shape:
        return x.viewed((), c.metas[0])
    stored = sym.product(owner.shape)
    if sym.le(start + sym.product(c.shape), stored) == 1:
        return as_strided(c, x, c.shape, c.metas[0].strides, None)
    if x.steps or dense_order(*owner.example) != list(range(len(owner.shape))):
        raise Refusal("only a contiguous tensor that owns its storage can be resized to a larger size")
    address = shapes.flatten(shapes.axes(c.shape), c.metas[0].strides)
    return each_part(
        lambda part: c.view(c.reshape(part, [stored]), c.shape, [address], sym.lt(address, stored)), x.read(c)
    )


ops.alias("set_.source_Tensor")(lambda c, x, source: source)
ops.decompose("resize")(lambda x, size, **options: x.clone().resize_(size, **options))


def _bits(size: int) -> DType:
    return {1: DType.U8, 2: DType.I16, 4: DType.I32, 8: DType.I64}[size]


def reinterpreted(c: OpCall, x: Node, dtype: DType) -> Node:
    """Reads the same little-endian bytes as elements of `dtype`. A change of width changes the last dimension."""
    if x.dtype is dtype:
        return x
    if x.dtype is DType.BOOL:
        return reinterpreted(c, c.cast(x, DType.U8), dtype)
    if dtype is DType.BOOL:
        return c.cast(reinterpreted(c, x, DType.U8), dtype)
    if x.dtype.size == dtype.size:
        return c.bitcast(x, dtype)
    bits, target = c.bitcast(x, _bits(x.dtype.size)), _bits(dtype.size)
    *lead, last = x.shape
    if x.dtype.size > dtype.size:
        ratio = x.dtype.size // dtype.size
        shape = (*lead, last * ratio)
        *point, inner = shapes.axes(shape)
        shift = c.cast(c.iota(shapes.axes(shape[-1:])[0] % ratio * 8 * dtype.size, shape[-1:]), bits.dtype)
        return c.bitcast(
            c.cast(c.pointwise("shr", c.view(bits, shape, (*point, inner // ratio)), shift), target), dtype
        )
    ratio, width = dtype.size // x.dtype.size, 8 * x.dtype.size
    whole = c.full(0, target)
    for k in range(ratio):
        piece = c.pointwise("and", c.cast(c.slice(bits, len(lead), k, last // ratio, ratio), target), 2**width - 1)
        whole = c.pointwise("or", whole, c.pointwise("shl", piece, k * width)) if k else piece
    return c.bitcast(whole, dtype)


def _as_dtype(c: OpCall, value: Value, dtype: DType, is_complex: bool, rank: int) -> Value:
    if isinstance(value, Complex):
        pairs = c.stack([value.re, value.im], len(value.shape))
        value = c.reshape(pairs, (*value.shape[:-1], 2 * sym.product(value.shape[-1:])))
    value = reinterpreted(c, value, dtype)
    if is_complex:
        last = len(value.shape) - 1
        value = Complex(*(c.slice(value, last, k, value.shape[-1] // 2, 2) for k in (0, 1)))
    return each_part(lambda part: part if rank else c.reshape(part, ()), value)


def _recast(c: OpCall, old: Meta, old_shape: Shape, new: Meta, new_shape: Shape) -> Recast:
    def seen_as(c: OpCall, value: Value, meta: Meta, shape: Shape) -> Value:
        return each_part(lambda part: c.fit(part, shape), _as_dtype(c, value, meta.dtype, meta.is_complex, len(shape)))

    return Recast(
        lambda c, value: seen_as(c, value, new, new_shape),
        lambda c, _, value: seen_as(c, value, old, old_shape),
        c.origins,
    )


@ops.alias("view.dtype prims::view_of_dtype")
def view_dtype(c: OpCall, x: Ref, _: torch.dtype) -> Ref:
    old, new = x.meta, c.metas[0]
    if new.torch_dtype.itemsize > old.torch_dtype.itemsize:
        ratio = new.torch_dtype.itemsize // old.torch_dtype.itemsize
        c.require(
            sym.eq(old.shape[-1] % ratio, 0), f"the last dimension, {old.shape[-1]}, must be a multiple of {ratio}"
        )
    return x.viewed([_recast(c, old, old.shape, new, new.shape)], new)
