"""Builds tensor graphs. Every node takes the builder's current `origins`, so provenance cannot be forgotten.

Dimensions are non-negative and operands already have the types that the operator needs. A call that would change
nothing, such as a reshape to the same shape, returns its operand.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import scalars, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node, Output, TensorType
from toolchain.compiler.ir.sym import Expr, Sym
from toolchain.errors import InternalError


def _lookups_in_range(index: Sequence[Sym], shape: Sequence[Sym], count: int) -> Sym:
    """Returns the condition that the indices which read one of `count` index tensors lie inside `shape`."""
    data = {g.lookup_name(k) for k in range(count)}
    return sym.product(sym.within(i, extent) for i, extent in zip(index, shape) if sym.names(i) & data)


class Builder:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.origins: tuple[str, ...] = ()

    def add(self, op: g.Op, args: Sequence[Node], dtype: DType, shape: Sequence[Sym]) -> Node:
        node = Node(op, tuple(args), TensorType(dtype, tuple(shape)), self.origins)
        self.nodes.append(node)
        return node

    def finish(
        self, inputs: Sequence[Node], outputs: Sequence[Output], updates: Sequence[tuple[Node, Node]] = ()
    ) -> Graph:
        return Graph(tuple(self.nodes), tuple(inputs), tuple(outputs), tuple(updates))

    def input(self, name: str, dtype: DType, shape: Sequence[Sym], strides: Sequence[Sym] | None = None) -> Node:
        return self.add(g.Input(name, None if strides is None else tuple(strides)), (), dtype, shape)

    def constant(self, tensor: torch.Tensor, name: str = "") -> Node:
        return self.stored(g.Data(tensor.detach(), name))

    def stored(self, data: g.Data) -> Node:
        source = data.source
        dtype = source.dtype if isinstance(source, Node) else DType.of(source.dtype)
        return self.add(g.Constant(data), (), dtype, source.shape)

    def state(self, initial: torch.Tensor, name: str) -> Node:
        return self.add(g.State(g.Data(initial.detach(), name)), (), DType.of(initial.dtype), initial.shape)

    def full(self, value: int | float, dtype: DType, shape: Sequence[Sym] = ()) -> Node:
        return self.add(g.Full(dtype.convert(value)), (), dtype, shape)

    def iota(self, value: Sym, shape: Sequence[Sym] = ()) -> Node:
        """int64 elements from a formula over `shapes.axes(shape)` and sizes."""
        if isinstance(value, int):
            return self.full(value, DType.I64, shape)
        return self.add(g.Iota(value), (), DType.I64, shape)

    def pointwise(self, name: str, *operands: Node | int | float) -> Node:
        """A scalar operator other than a cast. Python numbers take the type of the tensor operands."""
        values = operands[1:] if name == "where" else operands
        dtype = next(x.dtype for x in values if isinstance(x, Node))
        args = [x if isinstance(x, Node) else self.full(x, dtype) for x in operands]
        result = DType.BOOL if scalars.SCALAR_OPS[name].compares else dtype
        if problem := scalars.type_problem(name, [x.dtype for x in args], result):
            raise InternalError(f"{problem} (from {', '.join(self.origins)})")
        return self.add(g.Pointwise(name), args, result, shapes.broadcast_shapes(*(x.shape for x in args)))

    def cast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self.add(g.Pointwise("cast"), (x,), dtype, x.shape)

    def bitcast(self, x: Node, dtype: DType) -> Node:
        return x if x.dtype is dtype else self.add(g.Pointwise("bitcast"), (x,), dtype, x.shape)

    def view(
        self,
        x: Node,
        shape: Sequence[Sym],
        index: Sequence[Sym],
        mask: Sym = 1,
        fill: int | float = 0,
        lookups: Sequence[Node] = (),
    ) -> Node:
        """See `graph.View`. A looked-up index that is out of range reads `fill`; reporting it is up to the caller."""
        mask = mask * _lookups_in_range(index, x.shape, len(lookups))
        if mask == 1 and not lookups and tuple(shape) == x.shape and tuple(index) == shapes.axes(shape):
            return x
        op = g.View(tuple(index), mask, g.Full(x.dtype.convert(fill)))
        return self.add(op, (x, *lookups), x.dtype, shape)

    def alias(self, x: Node) -> Node:
        """A view that changes nothing. It gives a value that has no origin of its own the builder's."""
        return self.add(g.View(shapes.axes(x.shape), 1, g.Full(x.dtype.convert(0))), (x,), x.dtype, x.shape)

    def reshape(self, x: Node, shape: Sequence[Sym]) -> Node:
        return x if tuple(shape) == x.shape else self.view(x, shape, shapes.reshape_index(x.shape, tuple(shape)))

    def permute(self, x: Node, order: Sequence[int]) -> Node:
        shape = [x.shape[d] for d in order]
        point = shapes.axes(shape)
        return self.view(x, shape, [point[list(order).index(d)] for d in range(len(order))])

    def transpose(self, x: Node, a: int = -2, b: int = -1) -> Node:
        order = list(range(len(x.shape)))
        order[a], order[b] = order[b], order[a]
        return self.permute(x, order)

    def expand(self, x: Node, shape: Sequence[Sym]) -> Node:
        return self.view(x, shape, shapes.broadcast_index(x.shape, shapes.axes(shape)))

    def slice(self, x: Node, dim: int, start: Sym, length: Sym, step: Sym = 1) -> Node:
        shape = shapes.replaced(x.shape, dim, length)
        point = shapes.axes(shape)
        return self.view(x, shape, shapes.replaced(point, dim, start + step * point[dim]))

    def pad(self, x: Node, before: Sequence[Sym], shape: Sequence[Sym], fill: int | float = 0) -> Node:
        """`x` placed at offset `before` in a tensor of `shape`. Negative amounts crop."""
        index = [i - offset for i, offset in zip(shapes.axes(shape), before)]
        return self.view(x, shape, index, sym.product(map(sym.within, index, x.shape)), fill)

    def relayout(self, x: Node, innermost: int) -> Node:
        """`x`, stored with that dimension innermost and the others in their order."""
        order = (*(d for d in range(len(x.shape)) if d != innermost), innermost)
        return self.add(g.Relayout(order), (x,), x.dtype, x.shape)

    def chunks(self, x: Node, size: int, fill: int | float) -> Node:
        """The last dimension cut into pieces of `size`, the last of them padded with `fill`."""
        shape = (*x.shape[:-1], sym.ceildiv(x.shape[-1], size), size)
        *outer, which, within = shapes.axes(shape)
        position = which * size + within
        return self.view(x, shape, (*outer, position), sym.lt(position, x.shape[-1]), fill)

    def concat(self, parts: Sequence[Node], dim: int) -> Node:
        """Joins the parts along `dim`. Empty parts are left out."""
        kept = [part for part in parts if part.shape[dim] != 0] or [parts[0]]
        shape = shapes.replaced(kept[0].shape, dim, sym.total(part.shape[dim] for part in kept))
        return kept[0] if len(kept) == 1 else self.add(g.Concat(dim), kept, kept[0].dtype, shape)

    def scatter(
        self,
        base: Node,
        source: Node,
        index: Sequence[Sym],
        lookups: Sequence[Node] = (),
        combine: str = "set",
        mask: Sym = 1,
        one_to_one: bool = False,
    ) -> Node:
        """See `graph.Scatter`. A looked-up index that is out of range is skipped; reporting it is up to the caller."""
        op = g.Scatter(tuple(index), mask * _lookups_in_range(index, base.shape, len(lookups)), combine, one_to_one)
        return self.add(op, (base, source, *lookups), base.dtype, base.shape)

    def reduce(self, kind: str, x: Node, dims: Sequence[int]) -> Node:
        """Reduces `x` over `dims`, which stay with size 1."""
        shape = [1 if d in dims else extent for d, extent in enumerate(x.shape)]
        positions = kind in scalars.ARG_REDUCTIONS
        if all(x.shape[d] == 1 for d in dims):
            return self.full(0, DType.I64, shape) if positions else x
        return self.add(g.Reduce(kind, tuple(sorted(dims))), (x,), DType.I64 if positions else x.dtype, shape)

    def scan(self, kind: str, x: Node, dim: int) -> Node:
        return x if x.shape[dim] == 1 else self.add(g.Scan(kind, dim), (x,), x.dtype, x.shape)

    def argsort(self, x: Node, dim: int, descending: bool, count: Sym | None = None) -> Node:
        shape = x.shape if count is None else shapes.replaced(x.shape, dim, count)
        if x.shape[dim] == 1:
            return self.full(0, DType.I64, shape)
        return self.add(g.ArgSort(dim, descending), (x,), DType.I64, shape)

    def softmax(self, x: Node, dim: int, log: bool = False) -> Node:
        return self.add(g.Softmax(dim, log), (x,), x.dtype, x.shape)

    def norm(self, x: Node, dims: Sequence[int], eps: float, centered: bool) -> Node:
        return self.add(g.Norm(tuple(sorted(dims)), eps, centered), (x,), x.dtype, x.shape)

    def matmul(self, a: Node, b: Node) -> Node:
        dtype = DType.I32 if a.dtype.size == 1 and b.dtype is DType.I8 and a.dtype.is_int else a.dtype.compute
        return self.add(g.Matmul(), (a, b), dtype, (*a.shape[:-1], b.shape[-1]))

    def grouped_matmul(self, a: Node, b: Node, ends: Node) -> Node:
        return self.add(g.GroupedMatmul(), (a, b, ends), a.dtype.compute, (a.shape[0], b.shape[-1]))

    def reduce_segments(self, kind: str, x: Node, starts: Node, stops: Node) -> Node:
        return self.add(g.ReduceSegments(kind), (x, starts, stops), x.dtype, (starts.shape[0], x.shape[1]))

    def fourier(self, op: g.Fourier, signal: Sequence[Node], kept: Sym) -> list[Node]:
        """The parts of the transform's first `kept` elements: the real one, and the imaginary one if there is any."""
        parts = [op] if op.hermitian else [replace(op, imaginary=False), replace(op, imaginary=True)]
        return [self.add(part, signal, signal[0].dtype, (*signal[0].shape[:-1], kept)) for part in parts]

    def conv(self, x: Node, weight: Node, op: g.Conv, space: Sequence[Sym]) -> Node:
        return self.add(op, (x, weight), x.dtype.compute, (x.shape[0], weight.shape[0], *space))

    def attention(self, q: Node, k: Node, v: Node, bias: Node | None, scale: float, causal: bool) -> Node:
        args = (q, k, v) if bias is None else (q, k, v, bias)
        return self.add(g.Attention(scale, causal), args, q.dtype.compute, (*q.shape[:-1], v.shape[-1]))

    def effect(self, op: g.Op, *args: Node) -> Node:
        """Adds a node that is not a tensor: an Assert, a Check, a ReadSize or a MultiResult."""
        return self.add(op, args, g.NOTHING.dtype, g.NOTHING.shape)

    def read_size(self, symbol: Expr, scalar: Node) -> Node:
        return self.effect(g.ReadSize(symbol), scalar)

    def results(self, op: g.MultiResult, *args: Node) -> list[Node]:
        """Adds an operator with several results, and returns a node for each result."""
        node = self.effect(op, *args)
        return [self.add(g.Result(k), (node,), t.dtype, t.shape) for k, t in enumerate(op.results)]
