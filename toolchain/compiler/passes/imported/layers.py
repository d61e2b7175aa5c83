"""The two passes for a model that arrives quantised.

`hold_quantized_weights` runs before constants are folded. It makes each dequantised weight of a product or an embedding
one constant, whose recipe the passes in between move and merge like any other. `use_quantized_kernels` then reads the
codes and the scales out of the recipes, and builds the layers on those. No float copy of such a weight is ever made.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node, recipe_nodes
from toolchain.compiler.passes.imported.inputs import DequantizedInput, find_input
from toolchain.compiler.passes.imported.matrices import Found, find_weight
from toolchain.compiler.passes.matrices import as_matrices
from toolchain.compiler.passes.pack_weights import is_direct
from toolchain.compiler.passes.quantization.operands import QuantizedInput
from toolchain.compiler.passes.quantization.products import LONGEST_INTEGER_SUM, QuantizedLayers
from toolchain.compiler.passes.rewriting import Fates, joined, prune_as_folded, rewrite, settle
from toolchain.compiler.passes.weights import constant_nodes, is_weight, store, weight_name
from toolchain.compiler.target import Target
from toolchain.trace.record.origins import Fate


@dataclass(frozen=True)
class _Layer:
    found: Found
    left: DequantizedInput | None = None  # if the product reads its input's codes


def _weight_position(node: Node) -> int | None:
    """Returns which operand holds the weights, if the node is a product or a lookup in a table."""
    op = node.op
    if isinstance(op, g.View) and len(node.args) > 1 and len(op.index) == 2 and op.fill.value == 0:
        return 0 if node.dtype.is_float or node.dtype is DType.I8 else None
    return 1 if isinstance(op, g.Matmul | g.Conv) else None


class _Finder:
    """Finds the quantised form of the layers of one graph. Layers that share a weight share its description."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self._weights: dict[Hashable, Found | None] = {}

    def layer(self, node: Node) -> _Layer | None:
        """`node` has a `_weight_position`, and that operand depends on constants alone."""
        if node.dtype is DType.F64:
            return None
        if isinstance(node.op, g.View):
            r = Builder()
            found = self._weight((node.args[0],), as_matrices(r, g.Matmul(), r.permute(node.args[0], (1, 0))), False)
            return _Layer(found) if found and not found.row_scales and found.weight.bits <= 8 else None
        if isinstance(node.op, g.Conv) and is_direct(node, self._target):
            return None
        if (left := find_input(node)) and (found := self._product_weight(node, True)) and self._multiplies(left, found):
            has_scale = left.scale or found.weight.column_scales
            if node.dtype.is_float or not has_scale:
                return _Layer(found, left)
        found = self._product_weight(node, False) if node.dtype.is_float else None
        if found is None or (found.weight.bits > 8 and self._target.device != "cpu"):
            return None
        # A row's scale goes into the input, where float16 could underflow.
        takes_row_scales = isinstance(node.op, g.Matmul) and node.args[0].dtype is not DType.F16
        return _Layer(found) if takes_row_scales or not found.row_scales else None

    def _product_weight(self, product: Node, prefers_bytes: bool) -> Found | None:
        op, weight = product.op, product.args[1]
        assert isinstance(op, g.Matmul | g.Conv)
        key = (weight, op.groups if isinstance(op, g.Conv) else 0, prefers_bytes)
        return self._weight(key, as_matrices(Builder(), op, weight), prefers_bytes)

    def _weight(self, key: Hashable, matrices: Node, prefers_bytes: bool) -> Found | None:
        if key not in self._weights:
            self._weights[key] = find_weight(matrices, prefers_bytes)
        return self._weights[key]

    def _multiplies(self, left: DequantizedInput, found: Found) -> bool:
        """Whether a kernel multiplies the codes of both."""
        codes, own = found.weight.codes, left.codes.node.dtype
        if found.weight.group or found.row_scales:
            return False
        if own.is_float8:
            return codes.dtype.is_float8 and "fp8" in self._target.quantize_modes
        return codes.dtype is DType.I8 and shapes.estimate(codes.shape[1]) <= LONGEST_INTEGER_SUM


def weight_kind(product: Node, target: Target) -> Hashable:
    """Returns what is equal for two products whose weights can be stored as one. It is None for plain floats."""
    layer = _Finder(target).layer(product)
    return layer and (layer.found.kind, layer.left is None)


def hold_quantized_weights(graph: Graph, target: Target, fates: Fates) -> Graph:
    constants, finder = constant_nodes(graph), _Finder(target)
    held: dict[Node, Node] = {}

    def hold(b: Builder, weight: Node) -> Node:
        if weight not in held:
            # CSE may have merged a literal with other layers' literals. Their origins are left out.
            b.origins = joined(*(node.origins for node in recipe_nodes(weight) if node.args))
            settle(fates, b.origins, Fate.FOLDED)
            held[weight] = store(b, weight, weight_name(weight))
        return held[weight]

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        position = _weight_position(node)
        if position is None or node in constants or (weight := node.args[position]) not in constants:
            return None
        if is_weight(weight) or _reads_bare_codes(node) or not finder.layer(node):
            return None
        operands = (*args[:position], hold(b, weight), *args[position + 1 :])
        b.origins = node.origins
        return b.add(node.op, operands, node.dtype, node.shape)

    rewritten = rewrite(graph, rule)
    return prune_as_folded(rewritten, fates) if held else graph


def _reads_bare_codes(node: Node) -> bool:
    return isinstance(node.op, g.View) and node.dtype.size == 1


def _ties(layers: Mapping[Node, _Layer]) -> dict[Node, Node]:
    """Maps each lookup to a product that has the same codes, as a language model's output layer has."""
    lookups = {node: layer.found for node, layer in layers.items() if isinstance(node.op, g.View)}
    sizes = {found.weight.codes.shape for found in lookups.values()}
    candidates = (node for node, layer in layers.items() if layer.found.weight.codes.shape in sizes)
    products = {layers[node].found.identity: node for node in candidates if type(node.op) is g.Matmul}
    return {node: products[found.identity] for node, found in lookups.items() if found.identity in products}


def use_quantized_kernels(graph: Graph, target: Target, fates: Fates) -> Graph:
    finder, built = _Finder(target), QuantizedLayers(target)
    weights = {node: node.args[at] for node in graph.nodes if (at := _weight_position(node)) is not None}
    layers = {node: layer for node, weight in weights.items() if is_weight(weight) and (layer := finder.layer(node))}
    ties = _ties(layers)
    layers = {node: layer for node, layer in layers.items() if node in ties or not _reads_bare_codes(node)}
    if not layers:
        return graph
    new: dict[Node, Node] = {}
    inputs: dict[Node, QuantizedInput] = {}

    def lookup(b: Builder, node: Node, args: tuple[Node, ...]) -> Node:
        table = layers[node].found.weight
        if node not in ties:
            return built.lookup(b, node, args[1:], table, None)
        tied = layers[ties[node]]
        left = tied.left.codes.node if tied.left else ties[node].args[0]
        table = replace(tied.found.weight, column_scales=table.column_scales)
        return built.lookup(b, node, args[1:], table, (ties[node], left.dtype))

    def product_of_codes(b: Builder, node: Node, left: DequantizedInput, args: tuple[Node, ...]) -> Node:
        """What remains of the input's dequantisation is the last step, which so gets its origins."""
        x = node.args[0]
        if x not in inputs:
            b.origins = left.origins or node.origins
            inputs[x] = left.build(b, new, x.shape)
        scale = inputs[x].scale
        b.origins = node.origins if scale else joined(left.origins, node.origins)
        sums = built.product(b, node, replace(inputs[x], scale=None), layers[node].found.weight, args[2:])
        sums = b.cast(sums, node.dtype)
        b.origins = left.origins
        return b.pointwise("mul", sums, scale) if scale else sums

    def product(b: Builder, node: Node, args: tuple[Node, ...]) -> Node:
        layer, x = layers[node], node.args[0]
        if layer.left:
            return product_of_codes(b, node, layer.left, args)
        left = args[0]
        if row_scales := layer.found.row_scales:
            scales = store(b, row_scales, f"{layer.found.weight.name}.scale")
            left = b.cast(b.pointwise("mul", b.cast(args[0], DType.F32), scales), x.dtype)
        return b.cast(built.product(b, node, left, layer.found.weight, args[2:]), node.dtype)

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        new.update(zip(node.args, args))
        if node not in layers:
            return None
        return lookup(b, node, args) if isinstance(node.op, g.View) else product(b, node, args)

    return prune_as_folded(rewrite(graph, rule), fates)
