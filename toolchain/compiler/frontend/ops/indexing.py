"""Gathers and scatters by indices from the data, and results whose size depends on the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from toolchain.compiler.frontend.core.op_builder import OpCall, wrap_dim
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Operand, Refusal
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import scalars, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.shapes import replaced
from toolchain.compiler.ir.sym import Shape, Sym

ops = Table()
_COMPACTED_CHUNK = 2048


@dataclass(frozen=True)
class Selection:
    """Elements of a tensor, arranged in `shape`: each lies at `index`, a formula of its position and of `lookups`."""

    shape: Shape
    index: Shape
    lookups: tuple[Node, ...]

    def read(self, c: OpCall, x: Node) -> Node:
        return c.view(x, self.shape, self.index, lookups=self.lookups)

    def write(self, c: OpCall, x: Node, source: Operand, combine: str = "set") -> Node:
        if x.dtype is DType.BOOL:
            combine = {"sum": "max", "prod": "min"}.get(combine, combine)
        return c.scatter(x, c.expand(c.tensor(source, x.dtype), self.shape), self.index, self.lookups, combine)


def position_formula(node: Node) -> Sym | None:
    """An int64 tensor's elements in terms of their position, where it is made from `arange` and sizes alone."""
    op = node.op
    if node.dtype is not DType.I64:
        return None
    if isinstance(op, g.Iota | g.Full):
        return op.value if isinstance(op, g.Iota) else int(op.value)
    if isinstance(op, g.View) and op.mask == 1 and len(node.args) == 1:
        inner = position_formula(node.args[0])
        return None if inner is None else sym.substitute(inner, shapes.bind(op.index))
    if (
        isinstance(op, g.Pointwise)
        and op.name in ("add", "sub")
        and (a := _formula_at(node.args[0], node.shape)) is not None
    ):
        b = _formula_at(node.args[1], node.shape)
        return None if b is None else a + b if op.name == "add" else a - b
    return None


def _formula_at(node: Node, shape: Shape) -> Sym | None:
    value = position_formula(node)
    point = shapes.broadcast_index(node.shape, shapes.axes(shape))
    return None if value is None else sym.substitute(value, shapes.bind(point))


def select_by(
    c: OpCall, x: Node, shape: Shape, index: Sequence[Sym | Node], wrap: bool, check: bool = True
) -> Selection:
    """Each item of `index` is a formula over `shape`, or an integer tensor that broadcasts to it."""
    formulas, lookups = [], []
    for item, extent in zip(index, x.shape, strict=True):
        if isinstance(item, Node):
            item = c.broadcastable(item, shape)
            known = _formula_at(item, shape)
            if known is not None and sym.proves_within(known, extent):
                item = known
            else:
                wrapped = wrap and not check
                item = c.checked(item, extent, wrap) if check and 0 not in shape else c.cast(item, DType.I64)
                lookups.append(c.where(c.compare("lt", item, 0), c.plus(item, extent), item) if wrapped else item)
                item = g.looked_up(len(lookups) - 1)
        formulas.append(item)
    return Selection(shape, tuple(formulas), tuple(lookups))


def _trailing(c: OpCall, index: Node, count: int) -> Node:
    return c.reshape(index, (*index.shape, *[1] * count))


def compacted(c: OpCall, mask: Node, sources: Sequence[Node]) -> list[Node]:
    """For each source, which has the mask's shape, the elements at which the mask is true, in order.

    The true elements of each chunk are counted first. A second pass then knows where each chunk's elements go.
    """
    total = sym.product(mask.shape)
    if total == 0:
        return [c.full(0, source.dtype, (0,)) for source in sources]
    size = int(min(sym.bounds(total)[1], _COMPACTED_CHUNK))

    def in_chunks(x: Node) -> Node:
        return c.chunks(c.reshape(x, (total,)), size, 0)

    counts = c.cast(c.reduce("sum", c.cast(in_chunks(c.cast(mask, DType.BOOL)), DType.I32), [1]), DType.I64)
    ends, chunks = c.scan("sum", counts, 0), counts.shape[0]
    count = c.new_size(c.view(ends, (), (chunks - 1, 0), sym.le(1, chunks)), total)
    last_slots = c.minus(c.minus(ends, counts), 1)  # of the chunks before
    flags = in_chunks(c.cast(mask, DType.BOOL))
    ranks = c.cast(c.scan("sum", c.cast(flags, DType.I32), 1), DType.I64)
    slots = c.where(flags, c.plus(ranks, last_slots), -1)  # a scatter skips -1
    return [
        c.scatter(c.full(0, source.dtype, (count,)), in_chunks(source), (g.looked_up(0),), [slots], one_to_one=True)
        for source in sources
    ]


def coordinates(c: OpCall, mask: Node) -> list[Node]:
    """The positions of the true elements, one int64 tensor per dimension."""
    return compacted(c, mask, [c.iota(position, mask.shape) for position in shapes.axes(mask.shape) or (0,)])


@ops.lower("nonzero")
def nonzero(c: OpCall, x: Node) -> Node:
    columns = c.stack(coordinates(c, x), 1)
    return columns if x.shape else c.slice(columns, 1, 0, 0)


@ops.lower("nonzero_numpy where.default")
def nonzero_columns(c: OpCall, x: Node) -> list[Node]:
    return coordinates(c, x)


def _is_mask(index: Node | None) -> bool:
    return index is not None and index.dtype in (DType.BOOL, DType.U8)


def _advanced(c: OpCall, x: Node, indices: Sequence[Node | None], check: bool) -> Selection:
    """NumPy's advanced indexing."""
    given: list[Node | None] = []
    for item in indices:
        if item is not None and _is_mask(item):
            if not item.shape:
                raise Refusal("indexing by a 0-d mask is not supported")
            given += coordinates(c, c.fit(item, x.shape[len(given) : len(given) + len(item.shape)]))
        else:
            given.append(item)
    tensors = {d: item for d, item in enumerate(given) if item is not None}
    block = c.broadcast(*(item.shape for item in tensors.values()))
    kept = [d for d in range(len(x.shape)) if d not in tensors]
    at = min(tensors) if max(tensors) - min(tensors) + 1 == len(tensors) else 0
    shape = (*(x.shape[d] for d in kept[:at]), *block, *(x.shape[d] for d in kept[at:]))
    point = shapes.axes(shape)
    free = dict(zip(kept, (*point[:at], *point[at + len(block) :])))
    index = [free[d] if d in free else _trailing(c, tensors[d], len(kept) - at) for d in range(len(x.shape))]
    return select_by(c, x, shape, index, wrap=True, check=check)


@ops.linear("index")
def indexed(c: OpCall, x: Node, indices: Sequence[Node | None]) -> Node:
    mask = indices[0]
    if mask is not None and len(indices) == 1 and _is_mask(mask) and len(mask.shape) == len(x.shape) > 0:
        return compacted(c, c.fit(mask, x.shape), [x])[0]
    return _advanced(c, x, indices, True).read(c, x)


ops.linear("_unsafe_index")(lambda c, x, indices: _advanced(c, x, indices, False).read(c, x))


def _index_put(check: bool) -> Callable[..., Node]:
    def lower(c: OpCall, x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool, *_: Any) -> Node:
        tensors = [(d, item) for d, item in enumerate(indices) if item is not None]
        dim, mask = tensors[0]
        after = len(x.shape) - dim - len(mask.shape)
        if len(tensors) == 1 and _is_mask(mask) and all(n == 1 for n in values.shape[: len(values.shape) - after]):
            # Every chosen position gets the same values, so their number does not matter.
            values = c.cast(c.reshape(values, values.shape[max(len(values.shape) - after, 0) :]), x.dtype)
            if accumulate:
                values = c.cast(c.pointwise("or" if x.dtype is DType.BOOL else "add", *c.promote(x, values)), x.dtype)
            return c.where(_trailing(c, c.cast(mask, DType.BOOL), after), values, x)
        chosen = _advanced(c, x, indices, check)
        values = c.reshape(values, values.shape[max(len(values.shape) - len(chosen.shape), 0) :])
        return chosen.write(c, x, values, "sum" if accumulate else "set")

    return lower


ops.linear("index_put _index_put_impl")(_index_put(check=True))
ops.linear("_unsafe_index_put")(_index_put(check=False))


@ops.linear("masked_select")
def masked_select(c: OpCall, x: Node, mask: Node) -> Node:
    shape = c.broadcast(x.shape, mask.shape)
    return compacted(c, c.expand(mask, shape), [c.expand(x, shape)])[0]


@ops.linear("masked_scatter")
def masked_scatter(c: OpCall, x: Node, mask: Node, source: Node) -> Node:
    total, available = sym.product(c.shape), sym.product(source.shape)
    flags = c.reshape(c.expand(mask, c.shape), (total,))
    ranks = c.scan("sum", c.cast(flags, DType.I64), 0)
    c.ensure(c.compare("le", ranks, available), f"the mask selects more elements than the source's {available}")
    taken = c.take(c.reshape(source, (available,)), 0, c.minus(ranks, 1))
    return c.where(mask, c.reshape(taken, c.shape), x)


@ops.lower("embedding")
def embedding(c: OpCall, weight: Node, ids: Node, *_: Any) -> Node:
    shape = (*ids.shape, weight.shape[1])
    return select_by(c, weight, shape, [_trailing(c, ids, 1), shapes.axes(shape)[-1]], wrap=False).read(c, weight)


@ops.lower("one_hot")
def one_hot(c: OpCall, x: Node, num_classes: Sym = -1) -> Any:
    """The decomposition in torch 2.11 does not check the classes."""
    if num_classes == -1:
        return NotImplemented
    valid = c.pointwise("and", c.compare("ge", x, 0), c.compare("lt", x, num_classes))
    c.ensure(valid, f"one_hot: the class {{value}} is not one of {num_classes}", x)
    classes = c.iota(shapes.axes((num_classes,))[0], (num_classes,))
    return c.cast(c.compare("eq", _trailing(c, x, 1), classes), DType.I64)


def at_least_1d(c: OpCall, x: Node) -> Node:
    return c.reshape(x, x.shape or (1,))


def _slabs(c: OpCall, x: Node, dim: int, index: Node, wrap: bool = False) -> Selection:
    """Whole slices of `x` along `dim`."""
    dim = wrap_dim(dim, len(x.shape))
    index = c.along(index, dim, len(x.shape))
    shape = replaced(x.shape, dim, index.shape[0])
    return select_by(c, x, shape, [index if d == dim else i for d, i in enumerate(shapes.axes(shape))], wrap)


def _elements(c: OpCall, x: Node, dim: int, index: Node) -> Selection:
    """One element of `x` per element of `index`, which replaces the coordinate along `dim`."""
    dim, index = wrap_dim(dim, len(x.shape)), at_least_1d(c, index)
    if 0 in index.shape:
        return Selection((0,) * len(x.shape), (0,) * len(x.shape), ())
    for d, (extent, most) in enumerate(zip(index.shape, x.shape)):
        c.require(
            1 if d == dim else sym.le(extent, most), f"an index of size {extent} exceeds a dimension of size {most}"
        )
    point = shapes.axes(index.shape)
    return select_by(c, x, index.shape, [index if d == dim else i for d, i in enumerate(point)], wrap=False)


@ops.linear("index_select")
def index_select(c: OpCall, x: Node, dim: int, index: Node) -> Node:
    x = at_least_1d(c, x)
    return c.reshape(_slabs(c, x, dim, index).read(c, x), c.shape)


@ops.linear("gather")
def gather(c: OpCall, x: Node, dim: int, index: Node, *, sparse_grad: bool) -> Node:
    x = at_least_1d(c, x)
    return c.reshape(_elements(c, x, dim, index).read(c, x), c.shape)


def _update(
    c: OpCall, x: Node, chosen: Selection, source: Operand, how: str = "set", include_self: bool = True
) -> Node:
    """`how` is "set", or one of PyTorch's names for a scatter's reduction."""
    if 0 in chosen.shape:
        return c.reshape(x, c.shape)
    if isinstance(source, Node) and source.shape and source.shape != chosen.shape:  # a source may be larger
        for need, have in zip(chosen.shape, source.shape):
            c.require(sym.le(need, have), f"a source of size {have} is too small for an index of size {need}")
        source = c.view(source, chosen.shape, shapes.axes(chosen.shape))
    names = {"add": "sum", "mean": "sum", "multiply": "prod", "amax": "max", "amin": "min"}
    combine = names.get(how, how)
    if not include_self:
        x = chosen.write(c, x, scalars.identity(combine, x.dtype))
    if how != "mean":
        return c.reshape(chosen.write(c, x, source, combine), c.shape)
    total = chosen.write(c, c.widen(x), source, "sum")
    count = c.clamp(chosen.write(c, c.full(include_self, DType.I64, x.shape), 1, "sum"), 1, None)
    count = c.cast(count, total.dtype)
    return c.reshape(c.over(total, count) if total.dtype.is_float else c.floor_divide(total, count), c.shape)


@ops.lower("scatter scatter_reduce")
def scatter(
    c: OpCall, x: Node, dim: int, index: Node, source: Operand, reduce: str = "set", include_self: bool = True
) -> Node:
    x = at_least_1d(c, x)
    return _update(c, x, _elements(c, x, dim, index), source, reduce, include_self)


ops.linear("scatter_add")(lambda c, x, dim, index, source: scatter(c, x, dim, index, source, "sum"))


@ops.lower("index_reduce")
def index_reduce(
    c: OpCall, x: Node, dim: int, index: Node, source: Node, reduce: str, include_self: bool = True
) -> Node:
    x = at_least_1d(c, x)
    return _update(c, x, _slabs(c, x, dim, index), source, reduce, include_self)


ops.linear("index_copy")(lambda c, x, dim, index, source: index_reduce(c, x, dim, index, source, "set"))


@ops.lower("index_add")
def index_add(c: OpCall, x: Node, dim: int, index: Node, source: Node, *, alpha: Operand) -> Node:
    if alpha != 1:
        source = c.pointwise("and" if x.dtype is DType.BOOL else "mul", c.widen(source), alpha)
    return index_reduce(c, x, dim, index, source, "sum")


@ops.lower("index_fill")
def index_fill(c: OpCall, x: Node, dim: int, index: Node, value: Operand) -> Node:
    x = at_least_1d(c, x)
    return _update(c, x, _slabs(c, x, dim, index, wrap=True), value)
