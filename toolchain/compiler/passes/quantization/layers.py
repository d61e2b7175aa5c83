"""Finds the layers that `--quantize` may round: products with float weights, and embeddings."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, replace

import torch

from toolchain.compiler.ir import data, shapes, sym
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.pack_weights import is_direct, repeats_elements, tied_tables
from toolchain.compiler.passes.quantization.products import LONGEST_INTEGER_SUM
from toolchain.compiler.passes.quantization.request import Quantization
from toolchain.compiler.passes.weights import behind_views, is_weight
from toolchain.compiler.target import Target
from toolchain.trace.record.origins import PreGradNode

_FEWEST_WEIGHTS = 4096  # rounding fewer would lose accuracy and save nothing
_SHORTEST_SUM = 8  # the scales and the padding of a shorter one would outweigh its floats
_NARROWEST_TABLE = 16  # a shorter row would be mostly its scale


@dataclass(frozen=True)
class Layer:
    node: Node  # a product, or a gather from a table [*rows, width]
    weight: Node
    tensors: frozenset[str]  # the model's tensors that the weight is made from
    tied: Node | None = None  # of a gather: the product whose weights are the same table
    siblings: tuple[Node, ...] = ()  # of a matrix product: the weights of all the layers that read its input

    @property
    def is_lookup(self) -> bool:
        return isinstance(self.node.op, g.View)


def embedding_names(pre_grad: Iterable[PreGradNode]) -> frozenset[str]:
    """Returns the calls that look up embeddings. Other gathers read tables that must stay exact, such as of angles."""
    return frozenset(node.name for node in pre_grad if "embedding" in node.op)


def find_layers(graph: Graph, embeddings: Container[str]) -> list[Layer]:
    """Returns the layers of one graph, not those of its regions. `embeddings` is from `embedding_names`."""
    tables, layers = tied_tables(graph), []
    picked = {behind_views(arg) for node in graph.nodes if isinstance(node.op, g.Matmul) for arg in node.args[:2]}
    for node in graph.nodes:
        op = node.op
        if isinstance(op, g.Matmul | g.Conv):
            weight = node.args[1]
        elif isinstance(op, g.View) and len(node.args) > 1 and len(op.index) >= 2 and op.fill.value == 0:
            weight = node.args[0]
            is_expert = len(op.index) > 2 and node in picked
            if not (is_expert or weight in tables or any(name in embeddings for name in node.origins)):
                continue
        else:
            continue
        is_float = weight.dtype.is_half or weight.dtype in (DType.F32, DType.F64)
        if is_float and is_weight(weight) and (tensors := data.parameters_of(data.leaves(weight))):
            layers.append(Layer(node, weight, tensors, tables.get(weight) if isinstance(op, g.View) else None))
    readers: dict[Node, dict[Node, None]] = defaultdict(dict)
    for layer in layers:
        if isinstance(layer.node.op, g.Matmul) and layer.weight.dtype is not DType.F64:
            readers[layer.node.args[0]][layer.weight] = None
    return [replace(layer, siblings=tuple(readers[layer.node.args[0]])) for layer in layers]


def _fixed_tensors(node: Node) -> Iterator[torch.Tensor]:
    for leaf in data.leaves(node):
        if isinstance(leaf.source, Node):
            yield from _fixed_tensors(leaf.source)
        elif not leaf.is_replaceable and leaf.source.numel() and leaf.source.element_size() > 1:
            yield leaf.source


def reason_to_stay_float(layer: Layer, request: Quantization, target: Target) -> str | None:
    node, count = layer.node, layer.weight.numel
    if not request.kept.isdisjoint(layer.tensors):
        return "it is kept in float"
    if layer.weight.dtype is DType.F64:
        return "it is float64"
    if layer.tensors <= request.tables:
        return "it reads a computed table, such as a filter bank, and no learned weights"
    if isinstance(node.op, g.Conv) and request.mode in ("int8", "int4"):
        return f"{request.mode} leaves convolutions as they are"
    if isinstance(node.op, g.Conv) and is_direct(node, target):
        return "its groups have too few outputs for a matrix kernel"
    if count < _FEWEST_WEIGHTS:
        return f"it has fewer than {_FEWEST_WEIGHTS} weights"
    if layer.is_lookup and not layer.tied and shapes.estimate(layer.weight.shape[-1]) < _NARROWEST_TABLE:
        return f"its rows have fewer than {_NARROWEST_TABLE} weights"
    if isinstance(node.op, g.Matmul) and repeats_elements(layer.weight):
        return "its weights are a broadcast of fewer"
    if request.mode != "int8" and 0 < _sum_length(layer.tied or node) < _SHORTEST_SUM:
        return f"its sums have fewer than {_SHORTEST_SUM} terms"
    if request.mode == "w8a8" and _sum_length(layer.tied or node) > LONGEST_INTEGER_SUM:
        return "its sums could overflow 32 bits"
    if not all(end.isfinite() for tensor in _fixed_tensors(layer.weight) for end in tensor.aminmax()):
        return "its weights are not all finite"
    return None


def _sum_length(node: Node) -> int:
    if isinstance(node.op, g.View):
        return 0
    shape = node.args[1].shape
    return shapes.estimate(sym.product(shape[1:]) if isinstance(node.op, g.Conv) else shape[-2])
