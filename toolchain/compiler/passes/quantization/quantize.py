"""`--quantize`: rounds the weights of products and embeddings, and for w8a8 and fp8 the products' inputs too.

An embedding table that is tied to a product's weights is looked up in the product's copy, and so stays stored once.
Such a table is a language model's output layer, whose errors reach the logits undiluted, so int4 gives it 8 bits.
"""

from collections.abc import Container, Hashable, Sequence
from dataclasses import replace

import torch

from toolchain.compiler.ir import data, shapes, sym
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.data import tensor_bytes
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.matrices import ProductOp, as_matrices
from toolchain.compiler.passes.quantization import activations, balancing, rounding
from toolchain.compiler.passes.quantization.layers import Layer, find_layers, reason_to_stay_float
from toolchain.compiler.passes.quantization.operands import QuantizedInput, QuantizedWeight
from toolchain.compiler.passes.quantization.products import QuantizedLayers, channel_dim, channels_summed
from toolchain.compiler.passes.quantization.request import InputStatistics, Quantization
from toolchain.compiler.passes.rewriting import prune, rewrite
from toolchain.compiler.passes.weights import weight_name
from toolchain.compiler.target import Target


class _Quantizer:
    """Builds the quantised form of some of one graph's `layers`."""

    def __init__(self, layers: Sequence[Layer], request: Quantization, target: Target) -> None:
        self._request, self._target, self._built = request, target, QuantizedLayers(target)
        self._tied = {layer.tied.args[1] for layer in layers if layer.tied}
        self._weights: dict[Hashable, QuantizedWeight] = {}
        self._inputs: dict[Hashable, QuantizedInput] = {}
        self._factors: dict[Hashable, g.Data] = {}
        self._balanced: dict[tuple[Node, g.Data], Node] = {}
        self._input_type = None  # of the codes, if inputs are quantised
        if request.mode == "w8a8":
            self._input_type = DType.U8 if target.unsigned_codes else DType.I8
        elif request.mode == "fp8":
            self._input_type = DType.F8E4M3

    def build(self, b: Builder, layer: Layer, args: Sequence[Node]) -> Node:
        """Returns what takes the place of the layer's node. `args` are its operands; its weight is not read there."""
        if layer.tied:
            table = self._weight(layer.tied, layer.tensors)
            left_type = self._input_type or layer.tied.args[0].dtype
            return self._built.lookup(b, layer.node, args[1:], table, (layer.tied, left_type))
        if layer.is_lookup:
            return self._built.lookup(b, layer.node, args[1:], self._table(layer.weight), None)
        if self._request.mode == "int4" and layer.weight not in self._tied:
            return self._in_nibbles(b, layer, args)
        left = self._input(b, layer, args[0]) if self._input_type else args[0]
        return self._built.product(b, layer.node, left, self._weight(layer.node, layer.tensors), args[2:])

    def _in_nibbles(self, b: Builder, layer: Layer, args: Sequence[Node]) -> Node:
        x, statistics, r = args[0], self._statistics(layer.node, layer.tensors), Builder()
        known = balancing.factors_from_inputs(statistics.mean_square) if statistics else None
        if (key := layer.siblings if known is None else bytes(tensor_bytes(known))) not in self._factors:
            recipe = balancing.factors_from_weights(layer.siblings) if known is None else r.constant(known)
            self._factors[key] = data.prepared(recipe, f"{weight_name(layer.weight)}.input_scale")
        factors = self._factors[key]
        if (x, factors) not in self._balanced:
            self._balanced[x, factors] = b.cast(b.pointwise("mul", b.cast(x, DType.F32), b.stored(factors)), x.dtype)
        if (layer.weight, factors) not in self._weights:
            matrices = r.cast(as_matrices(r, g.Matmul(), layer.weight), DType.F32)
            divided = r.pointwise("div", matrices, r.reshape(r.stored(factors), (matrices.shape[1], 1)))
            mean_square = statistics.mean_square * known**2 if statistics and known is not None else None
            rounded = rounding.to_int4(divided, self._target.weight_group, mean_square)
            self._weights[layer.weight, factors] = replace(rounded, name=weight_name(layer.weight))
        return self._built.product(
            b, layer.node, self._balanced[x, factors], self._weights[layer.weight, factors], args[2:]
        )

    def _statistics(self, product: Node, tensors: frozenset[str]) -> InputStatistics | None:
        """A tied table has none: its rows must not be scaled for the product's sake."""
        channels = shapes.estimate(product.args[0].shape[channel_dim(product)])
        return None if product.args[1] in self._tied else self._request.statistics_of(tensors, channels)

    def _input(self, b: Builder, layer: Layer, x: Node) -> QuantizedInput:
        dtype, dim = self._input_type, channel_dim(layer.node)
        assert dtype is not None
        if statistics := self._statistics(layer.node, layer.tensors):
            steps, zero = activations.calibrated_steps(statistics, dtype)
            key: Hashable = (x, dim, bytes(tensor_bytes(steps)), zero)
            if key not in self._inputs:
                self._inputs[key] = activations.by_calibration(b, x, dim, steps, zero, dtype)
            return self._inputs[key]
        method = activations.by_images if isinstance(layer.node.op, g.Conv) else activations.by_rows
        if (x, method) not in self._inputs:
            self._inputs[x, method] = method(b, x, dtype)
        return self._inputs[x, method]

    def _table(self, table: Node) -> QuantizedWeight:
        if table not in self._weights:
            r = Builder()
            matrices = as_matrices(
                r, g.Matmul(), r.permute(r.reshape(table, (sym.product(table.shape[:-1]), table.shape[-1])), (1, 0))
            )
            in_nibbles = self._request.mode == "int4"
            rounded = (
                rounding.to_int4(matrices, self._target.weight_group) if in_nibbles else rounding.to_int8(matrices)
            )
            self._weights[table] = replace(rounded, name=weight_name(table))
        return self._weights[table]

    def _weight(self, product: Node, tensors: frozenset[str]) -> QuantizedWeight:
        op, weight = product.op, product.args[1]
        assert isinstance(op, ProductOp)
        key = (weight, op.groups if isinstance(op, g.Conv) else 0)
        if key not in self._weights:
            rounded = self._rounded(product, as_matrices(Builder(), op, weight), self._statistics(product, tensors))
            self._weights[key] = replace(rounded, name=weight_name(weight))
        return self._weights[key]

    def _rounded(self, product: Node, matrices: Node, statistics: InputStatistics | None) -> QuantizedWeight:
        mode, target = self._request.mode, self._target
        if self._input_type is None:
            return rounding.to_int8(matrices)
        if statistics:
            matrices = _times_steps(product, matrices, activations.calibrated_steps(statistics, self._input_type)[0])
        if mode == "fp8":
            return rounding.to_float8(matrices)
        return rounding.to_int8(matrices, channels_summed(product) if target.unsigned_codes else 0)


def _times_steps(product: Node, matrices: Node, steps: torch.Tensor) -> Node:
    """Multiplies each weight by the step of the input channel that it reads."""
    r, channels = Builder(), channels_summed(product)
    batch, k, _ = shapes.axes(matrices.shape)
    channel = batch * channels + k % channels if isinstance(product.op, g.Conv) else k
    return r.pointwise("mul", r.cast(matrices, DType.F32), r.view(r.constant(steps), matrices.shape, (channel,)))


def quantize_layers(graph: Graph, layers: Sequence[Layer], request: Quantization, target: Target) -> Graph:
    quantizer, by_node = _Quantizer(layers, request, target), {layer.node: layer for layer in layers}
    return rewrite(graph, lambda b, node, args: quantizer.build(b, by_node[node], args) if node in by_node else None)


def quantize(graph: Graph, target: Target, request: Quantization | None, embeddings: Container[str]) -> Graph:
    if request is None:
        return graph
    layers = [layer for layer in find_layers(graph, embeddings) if not reason_to_stay_float(layer, request, target)]
    return prune(quantize_layers(graph, layers, request, target))
