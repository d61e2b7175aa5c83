"""Common subexpressions: equal nodes become one, which carries the origins of all."""

from collections.abc import Hashable

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.data import Identities
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import Fates, joined, rewrite, settle
from toolchain.trace.record.origins import Fate


def merge_equal_nodes(graph: Graph, fates: Fates) -> Graph:
    identities = Identities()
    first: dict[Hashable, Node] = {}
    kept: dict[Node, Node] = {}
    copies: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        unique = isinstance(node.op, g.Input | g.State | g.MultiResult)
        op = identities.key(node.op.data) if isinstance(node.op, g.Constant) else node.op
        key = node if unique else (op, tuple(kept[arg] for arg in node.args), node.type)
        kept[node] = first.setdefault(key, node)
        copies.setdefault(kept[node], []).append(node)
    survivors = set(joined(*(node.origins for node in copies)))
    for node in graph.nodes:
        if kept[node] is not node and node.args:
            settle(fates, set(node.origins) - survivors, Fate.MERGED)
    rebuilt: dict[Node, Node] = {}

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node:
        if kept[node] is node:
            b.origins = joined(*(copy.origins for copy in copies[node]))
            rebuilt[node] = b.add(node.op, args, node.dtype, node.shape)
        return rebuilt[kept[node]]

    return rewrite(graph, rule)
