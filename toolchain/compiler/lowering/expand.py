"""Restates a post-grad graph in the operators that map to one loop kernel each.

Softmax and norms become reductions, contractions that no matrix tile suits become sums of products, long
reductions with few rows are split in two, and long sorts into runs. In the result, a node's one origin is the post-grad
node that it is part of.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import scalars, shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.lowering.sorting import is_long, sort_in_runs
from toolchain.compiler.passes.pack_weights import is_depthwise
from toolchain.compiler.passes.rewriting import rewrite, with_subgraphs
from toolchain.compiler.passes.weights import is_plain_view
from toolchain.compiler.target import Target

FEW_CHANNELS = 16


@dataclass(frozen=True)
class ChannelsLast(g.Op):
    """The operand, stored with dimension 1 innermost."""


def conv_source(op: g.Conv, x: Shape, positions: Shape, window: Shape) -> tuple[Shape, Sym]:
    """The input position that a window element reads, and the condition that it is not padding."""
    index = tuple(p * s - pad + w * d for p, w, s, pad, d in zip(positions, window, op.stride, op.padding, op.dilation))
    return index, sym.product(map(sym.within, index, x[2:]))


class _Expander:
    def __init__(self, b: Builder, target: Target) -> None:
        self.b, self.target = b, target

    def reduce(self, kind: str, x: Node, dims: tuple[int, ...]) -> Node:
        b, target = self.b, self.target
        kept = [d for d in range(len(x.shape)) if d not in dims]
        rows, length = sym.product(x.shape[d] for d in kept), sym.product(x.shape[d] for d in dims)
        long = target.split_length * (1 if isinstance(length, int) else 16)
        if shapes.estimate(rows) >= target.min_rows or sym.bounds(length)[1] < long:
            return b.reduce(kind, x, dims)

        chunk = max(target.split_length // 4, 2)
        lined = b.reshape(b.permute(x, [*kept, *dims]), [*(x.shape[d] for d in kept), length])
        chunks = b.chunks(lined, chunk, scalars.identity(kind, x.dtype))
        partial = b.reduce(scalars.ARG_REDUCTIONS.get(kind, kind), chunks, [len(kept) + 1])
        result = b.reduce(kind, partial, [len(kept)])
        if kind in scalars.ARG_REDUCTIONS:
            inside = b.reduce(kind, chunks, [len(kept) + 1])
            outer = shapes.axes(lined.shape[:-1])
            picked = b.view(inside, result.shape, (*outer, g.looked_up(0), 0), lookups=[result])
            result = b.pointwise("add", b.pointwise("mul", result, chunk), picked)
        return b.reshape(result, [1 if d in dims else extent for d, extent in enumerate(x.shape)])

    def mean(self, x: Node, dims: tuple[int, ...]) -> Node:
        count = sym.product(x.shape[d] for d in dims)
        divisor = count if isinstance(count, int) else self.b.cast(self.b.iota(count), x.dtype)
        return self.b.pointwise("div", self.reduce("sum", x, dims), divisor)

    def softmax(self, op: g.Softmax, x: Node) -> Node:
        apply = self.b.pointwise
        shifted = apply("sub", x, self.reduce("max", x, (op.dim,)))
        powers = apply("exp", shifted)
        total = self.reduce("sum", powers, (op.dim,))
        return apply("sub", shifted, apply("log", total)) if op.log else apply("mul", powers, apply("div", 1, total))

    def norm(self, op: g.Norm, x: Node) -> Node:
        apply = self.b.pointwise
        if op.centered:
            x = apply("sub", x, self.mean(x, op.dims))
        return apply("mul", x, apply("rsqrt", apply("add", self.mean(apply("mul", x, x), op.dims), op.eps)))

    def sum_of_products(self, left: Node, right: Node, node: Node) -> Node:
        """Sums over the dimensions that the operands have beyond those of `node`."""
        b, logical = self.b, node.dtype is DType.BOOL
        products = b.pointwise("and" if logical else "mul", b.cast(left, node.dtype), b.cast(right, node.dtype))
        dims = tuple(range(len(node.shape), len(left.shape)))
        return b.reshape(self.reduce("max" if logical else "sum", products, dims), node.shape)

    def matmul_as_sum(self, node: Node, a: Node, w: Node) -> Node:
        shape = (*node.shape, a.shape[-1])
        *outer, column, depth = shapes.axes(shape)
        right = self.b.view(w, shape, (*outer[: len(w.shape) - 2], depth, column))
        return self.sum_of_products(self.b.view(a, shape, (*outer, depth)), right, node)

    def conv_as_sum(self, op: g.Conv, node: Node, x: Node, w: Node) -> Node:
        shape = (*node.shape, *w.shape[1:])
        point = shapes.axes(shape)
        (batch, out, *positions), (channel, *window) = point[: len(node.shape)], point[len(node.shape) :]
        index, mask = conv_source(op, x.shape, tuple(positions), tuple(window))
        group = out // (node.shape[1] // op.groups)
        left = self.b.view(x, shape, (batch, group * w.shape[1] + channel, *index), mask)
        return self.sum_of_products(left, self.b.view(w, shape, (out, channel, *window)), node)

    def conv(self, op: g.Conv, node: Node, x: Node, w: Node) -> Node:
        b, source = self.b, x
        while is_plain_view(source):
            source = source.args[0]
        scattered = isinstance(source.op, g.Input) and (source is not x or (source.op.strides or (0, 0))[1] != 1)
        if op.groups == 1 and shapes.estimate(x.shape[1]) < FEW_CHANNELS and w.shape[-1] != 1:
            # With the padding in memory, a row of the window and its few channels form one contiguous run.
            reach = [
                (n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(node.shape[2:], op.stride, w.shape[2:], op.dilation)
            ]
            x = b.pad(x, (0, 0, *op.padding), (*x.shape[:2], *reach))
            op, scattered = replace(op, padding=(0,) * len(reach)), True
        if scattered:
            x = b.add(ChannelsLast(), (x,), x.dtype, x.shape)
        if is_depthwise(node) or not node.dtype.is_float:
            return self.conv_as_sum(op, node, x, w)
        return b.add(op, (x, w), node.dtype, node.shape)


def expand(graph: Graph, names: Mapping[Node, str], target: Target) -> Graph:
    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        op, expander = node.op, _Expander(b, target)
        if node.subgraphs:
            return b.effect(with_subgraphs(node, lambda region: expand(region, names, target)), *args)
        if isinstance(op, g.Reduce):
            return expander.reduce(op.kind, args[0], op.dims)
        if isinstance(op, g.ArgSort) and is_long(args[0], op.dim, target.sort_run):
            return sort_in_runs(b, op, args[0], node.shape[op.dim], target.sort_run)
        if isinstance(op, g.Softmax):
            return expander.softmax(op, args[0])
        if isinstance(op, g.Norm):
            return expander.norm(op, args[0])
        if isinstance(op, g.Conv):
            return expander.conv(op, node, *args)
        if isinstance(op, g.Matmul) and (not node.dtype.is_float or (node.shape[-1] == 1 and not op.panel)):
            return expander.matmul_as_sum(node, *args)
        return None

    return rewrite(graph, rule, {node: (names[node],) for node in graph.nodes})
