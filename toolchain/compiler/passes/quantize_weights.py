"""Rounds the weights of matrix products to 8 bits, with one scale for each output. Activations stay as they are.

The scale is applied to the sums, so the kernel only converts each weight as it reads it. An embedding table that is
tied to such weights is looked up in the rounded copy, and so stays stored once.
"""

import torch

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.pack_weights import tied_tables
from toolchain.compiler.passes.rewriting import prune, rewrite
from toolchain.compiler.passes.weights import is_weight, store, weight_name, weight_origins, weight_value
from toolchain.compiler.target import Target

_LEVELS = 127
_FEWEST_WEIGHTS = 4096  # rounding fewer would lose accuracy and save nothing


def _rounded(b: Builder, weight: Node) -> tuple[Node, Node] | None:
    """Returns int8 weights [K, N] and their scales [N], or None if the weights are too few or not finite."""
    if shapes.estimate(sym.product(weight.shape)) < _FEWEST_WEIGHTS:
        return None
    if (value := weight_value(weight)) is not None and not all(end.isfinite() for end in value.aminmax()):
        return None
    r = Builder()
    rows = r.cast(r.permute(weight, (1, 0)), DType.F32)
    largest = r.reduce("max", r.pointwise("abs", rows), (1,))
    scales = r.pointwise("maximum", r.pointwise("div", largest, _LEVELS), torch.finfo(torch.float32).tiny)
    integers = store(b, r.cast(r.pointwise("round", r.pointwise("div", rows, scales)), DType.I8), weight_name(weight))
    return b.permute(integers, (1, 0)), store(b, r.reshape(scales, rows.shape[:1]), f"{weight_name(weight)}.scale")


def quantize_weights(graph: Graph, target: Target) -> Graph:
    if not target.int8_weights:
        return graph
    done: dict[Node, tuple[Node, Node] | None] = {}
    tables = tied_tables(graph)

    def rounded_for(b: Builder, product: Node) -> tuple[Node, Node] | None:
        weight, origins = product.args[1], b.origins
        if product.dtype is not DType.F32 or len(weight.shape) != 2 or not is_weight(weight):
            return None
        if weight not in done:
            b.origins = weight_origins(weight) or product.origins
            done[weight] = _rounded(b, weight)
            b.origins = origins
        return done[weight]

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        op = node.op
        if isinstance(op, g.Matmul) and (found := rounded_for(b, node)):
            return b.pointwise("mul", b.matmul(args[0], found[0]), found[1])
        lookup = isinstance(op, g.View) and len(args) > 1 and node.args[0] in tables and op.fill.value == 0
        if isinstance(op, g.View) and lookup and (found := rounded_for(b, tables[node.args[0]])):
            table = found[0].args[0]
            spread = b.view(found[1], table.shape, shapes.axes(table.shape)[:1])
            integers, scales = (b.view(x, node.shape, op.index, op.mask, lookups=args[1:]) for x in (table, spread))
            return b.cast(b.pointwise("mul", b.cast(integers, DType.F32), scales), node.dtype)
        return None

    return prune(rewrite(graph, rule))
