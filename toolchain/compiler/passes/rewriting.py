"""The machinery under every graph pass: rebuild a graph node by node, and drop what nothing uses."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.trace.record.origins import Fate

# Given a node and its rebuilt operands, a rule builds its replacement, or returns None to keep it.
Rule = Callable[[Builder, Node, tuple[Node, ...]], Node | None]
# What became of pre-grad nodes whose graph nodes are gone. A pass that removes a node without passing on its origins
# and without an entry here leaves a hole, which the build reports.
Fates = dict[str, Fate]


def settle(fates: Fates, origins: Iterable[str], fate: Fate) -> None:
    """Records `fate` for these pre-grad nodes, in place of any earlier one."""
    fates.update(dict.fromkeys(origins, fate))


def joined(*origins: Iterable[str]) -> tuple[str, ...]:
    """Returns the origins of all the groups, in order and without repeats."""
    return tuple(dict.fromkeys(name for group in origins for name in group))


def rewrite(graph: Graph, rule: Rule, origins: Mapping[Node, tuple[str, ...]] | None = None) -> Graph:
    """Apply `rule` to each node in order. New nodes inherit the old node's origins, or those given for it."""
    b = Builder()
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        b.origins = origins.get(node, node.origins) if origins else node.origins
        args = tuple(new[arg] for arg in node.args)
        result = rule(b, node, args)
        if result is None:
            unchanged = args == node.args and b.origins == node.origins
            result = node if unchanged else Node(node.op, args, node.type, b.origins)
            b.nodes.append(result)
        new[node] = result
    outputs = [replace(output, node=new[output.node]) for output in graph.outputs]
    return b.finish([new[x] for x in graph.inputs], outputs, [(new[t], new[v]) for t, v in graph.updates])


def with_subgraphs(node: Node, transform: Callable[[Graph], Graph]) -> g.Op:
    """The operator of a branch or loop, with its regions transformed."""
    if isinstance(node.op, g.Repeat):
        return replace(node.op, body=transform(node.op.body))
    first, second = map(transform, node.subgraphs)
    if isinstance(node.op, g.Cond):
        return replace(node.op, then=first, otherwise=second)
    assert isinstance(node.op, g.While)
    return replace(node.op, test=first, body=second)


def in_every_graph(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Apply `transform` to each subgraph, innermost first, and then to the graph itself."""

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not node.subgraphs:
            return None
        return b.effect(with_subgraphs(node, lambda subgraph: in_every_graph(subgraph, transform)), *args)

    return transform(rewrite(graph, rule) if any(node.subgraphs for node in graph.nodes) else graph)


def has_effect(node: Node) -> bool:
    """Whether the node must run even if no result needs it. Regions and callbacks may assert or bind a size."""
    return isinstance(node.op, (*g.EFFECTS, g.MultiResult))


def prune(graph: Graph, fates: Fates | None = None) -> Graph:
    """Drops unused nodes, and marks their origins as dead in `fates` unless they have a fate already.

    A pass that gives no `fates` must have moved those origins to nodes that remain.
    """
    live = {*graph.inputs, *graph.results(), *(target for target, _ in graph.updates)}
    for node in reversed(graph.nodes):
        if node in live or has_effect(node):
            live.add(node)
            live.update(node.args)
        elif fates is not None:
            for name in node.origins:
                fates.setdefault(name, Fate.DEAD)
    return replace(graph, nodes=tuple(node for node in graph.nodes if node in live))


def prune_as_folded(graph: Graph, fates: Fates) -> Graph:
    """Drops the nodes that a pass left unused because it worked out their values at build time."""
    gone: Fates = {}
    pruned = prune(graph, gone)
    settle(fates, gone, Fate.FOLDED)
    return pruned
