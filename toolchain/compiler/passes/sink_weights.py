"""Moves weights from the operands of a branch or loop into its regions, where they can be folded and packed."""

from collections.abc import Mapping
from dataclasses import replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import rewrite, with_subgraphs
from toolchain.compiler.passes.weights import is_weight


def _cloned(b: Builder, weight: Node) -> Node:
    args = [_cloned(b, arg) for arg in weight.args]
    b.origins = weight.origins
    return b.add(weight.op, args, weight.dtype, weight.shape)


def _with_weights(region: Graph, weights: Mapping[int, Node]) -> Graph:
    """Returns the region with copies of `weights` in place of the inputs at their positions."""
    known = {region.inputs[position]: weight for position, weight in weights.items()}
    without = replace(region, inputs=tuple(node for node in region.inputs if node not in known))
    return sink_weights(rewrite(without, lambda b, node, _: _cloned(b, known[node]) if node in known else None))


def sink_weights(graph: Graph) -> Graph:
    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not isinstance(node.op, g.Cond | g.While | g.Repeat):
            return None
        if isinstance(node.op, g.Cond):  # the first operand is the predicate, which the regions do not take
            first_input, first_fixed = 1, 1
        else:  # the first operands are carried, and so change from trip to trip
            first_input, first_fixed = 0, len(node.op.results)
        weights = {k - first_input: arg for k, arg in enumerate(args) if k >= first_fixed and is_weight(arg)}
        op = with_subgraphs(node, lambda region: _with_weights(region, weights))
        return b.effect(op, *(arg for k, arg in enumerate(args) if k - first_input not in weights))

    return rewrite(graph, rule) if any(node.subgraphs for node in graph.nodes) else graph
