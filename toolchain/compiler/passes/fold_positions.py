"""Works out the indices that a score or mask function computes from positions, as in `table[i - j]`.

An index with a formula makes an ordinary strided load in place of a gather, and often needs no check.
"""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node, recipe_nodes
from toolchain.compiler.passes.causal_masks import Formulas
from toolchain.compiler.passes.rewriting import Fates, joined, prune_as_folded, rewrite


def fold_positions(graph: Graph, fates: Fates) -> Graph:
    inside = graph.inside_attention()
    if not inside:
        return graph
    formulas = Formulas.of([node for node in inside if not node.dtype.is_float], graph, gap=float("inf")).known

    def as_position(b: Builder, lookup: Node, rebuilt: Node) -> Node:
        if lookup not in formulas or lookup not in inside:
            return rebuilt
        b.origins = joined(*(node.origins for node in recipe_nodes(lookup) if node.args), lookup.origins)
        return b.add(g.Position(formulas[lookup]), (), lookup.dtype, lookup.shape)

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if isinstance(node.op, g.Assert) and node.args[0] in inside and formulas.get(node.args[0]) == 1:
            return b.full(0, node.dtype, node.shape)
        if node not in inside or not isinstance(node.op, g.View) or len(args) == 1:
            return None
        lookups = [as_position(b, *pair) for pair in zip(node.args[1:], args[1:])]
        b.origins = node.origins
        return b.add(node.op, (args[0], *lookups), node.dtype, node.shape)

    return prune_as_folded(rewrite(graph, rule), fates)
