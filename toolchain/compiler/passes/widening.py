"""Finds where folding would store a large weight wider than the model does. The kernels widen it as they read it."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass

from toolchain.compiler.ir import data
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Data, Graph, Node
from toolchain.compiler.passes.weights import behind_views, is_weight, is_widened

_LARGE_BYTES = 1 << 13
_LARGE_VECTOR_BYTES = 1 << 19  # of floats: a bias is added in float32, however many columns its product has
_UNPACKING = (g.Pointwise("shr"), g.Pointwise("and"))


@dataclass(frozen=True)
class _Source:
    """The large tensors that a constant is made from."""

    tensors: frozenset[Data]
    has_codes: bool  # 8-bit values, 16-bit integers, or integers that are unpacked
    has_halves: bool  # 16-bit floats

    def is_narrower_than(self, node: Node) -> bool:
        return self.has_codes or (self.has_halves and node.dtype.size > 2)

    def is_exceeded_by(self, byte_count: int) -> bool:
        return is_widened(byte_count, sum(map(data.byte_count, self.tensors)))


def _bytes(node: Node) -> int:
    return node.numel * node.dtype.size


def _source(node: Node, operands: list[_Source], is_in_weights: bool) -> _Source:
    """Booleans count only as a part of a product's weights. Elsewhere they are masks, whose values passes must see."""
    dtype, is_mask = node.dtype, node.dtype is DType.BOOL and not is_in_weights
    least = _LARGE_VECTOR_BYTES if dtype.is_float and len(node.shape) < 2 else _LARGE_BYTES
    if isinstance(node.op, g.Constant) and not is_mask and _bytes(node) >= least:
        return _Source(frozenset([node.op.data]), dtype.size <= 2 and not dtype.is_half, dtype.is_half)
    tensors = frozenset[Data]().union(*(one.tensors for one in operands))
    if is_mask or not tensors:
        return _Source(frozenset(), False, False)
    has_codes = node.op in _UNPACKING or any(one.has_codes for one in operands)
    return _Source(tensors, has_codes, any(one.has_halves for one in operands))


def _stored_nodes(graph: Graph, foldable: Set[Node]) -> set[Node]:
    """Returns the computed values that folding would store, but for the masks of attentions."""
    readers = (node for node in graph.nodes if node not in foldable)
    read = [arg for node in readers for arg in (node.args[:3] if isinstance(node.op, g.Attention) else node.args)]
    return {node for node in map(behind_views, (*read, *graph.results())) if node in foldable and node.args}


def _is_spread(node: Node) -> bool:
    """Whether a large value is made from clearly fewer bytes, as scales that are looked up for every weight are."""
    stored = sum(map(data.byte_count, data.leaves(node))) if _bytes(node) >= _LARGE_BYTES else 0
    return stored > 0 and is_widened(_bytes(node), stored)


def widening_nodes(graph: Graph, foldable: Set[Node]) -> set[Node]:
    """Returns the widened values that folding would store, and the steps that lead to them from the narrow ones."""
    sources: dict[Node, _Source] = {}
    in_weights = {node.args[1] for node in graph.nodes if isinstance(node.op, g.Matmul | g.Conv)} & set(foldable)
    for node in reversed(graph.nodes):
        in_weights.update(node.args if node in in_weights else ())
    for node in (node for node in graph.nodes if node in foldable):
        sources[node] = _source(node, [sources[arg] for arg in node.args], node in in_weights)
    wider = {node for node in _stored_nodes(graph, foldable) if sources[node].is_narrower_than(node)}
    totals = Counter[_Source]()  # parts that are each small may be wide together, as the two halves of each byte are
    for node in wider:
        totals[sources[node]] += _bytes(node)
    found = {node for node in wider if sources[node].is_exceeded_by(totals[sources[node]])}
    for node in reversed(graph.nodes):
        for arg in node.args if node in found else ():
            is_compact = arg.dtype.is_narrow_float and not sources[arg].is_exceeded_by(_bytes(arg))
            if (sources[arg].is_narrower_than(arg) or _is_spread(arg)) and not is_weight(arg) and not is_compact:
                found.add(arg)
    return found
