"""Constant folding. Views of weights stay views, and a result far larger than its sources is left to the kernels.

What is made of large or replaceable weights is not evaluated here. It becomes the recipe of a constant.
A large weight that is stored narrow is not widened either: see `widening.py`.
"""

import math

import torch

from toolchain.compiler.ir import data
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.evaluation import evaluate_node
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import Fates, joined, prune, rewrite, settle
from toolchain.compiler.passes.weights import constant_nodes, is_plain_view, store, weight_name
from toolchain.compiler.passes.widening import widening_nodes
from toolchain.trace.record.origins import Fate

ALWAYS_FOLDED = 1 << 20  # elements


def _is_small_enough(node: Node) -> bool:
    return isinstance(node.op, g.Constant) or node.numel <= max(ALWAYS_FOLDED, 2 * sum(arg.numel for arg in node.args))


def _foldable_nodes(graph: Graph) -> set[Node]:
    """Returns the nodes that depend on constants alone, and are small enough to store."""
    foldable = constant_nodes(graph, _is_small_enough)
    while widening := widening_nodes(graph, foldable):
        foldable = constant_nodes(graph, (foldable - widening).__contains__)
    return foldable


def _uniform_value(tensor: torch.Tensor) -> int | float | None:
    """Returns the value that all elements share, bit for bit. Otherwise, or if it is NaN, returns None."""
    if tensor.numel() == 0 or tensor.numel() > ALWAYS_FOLDED:
        return None
    bits = tensor.contiguous().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
    rows = bits.view(tensor.numel(), -1)
    value = tensor.flatten()[0].item()
    return value if not math.isnan(value) and bool((rows == rows[0]).all()) else None


def fold_constants(graph: Graph, fates: Fates) -> Graph:
    foldable = _foldable_nodes(graph)
    values: dict[Node, torch.Tensor] = {}
    folded_origins: dict[Node, tuple[str, ...]] = {}  # of each evaluated node and of all that went into it
    users = graph.users()
    results = set(graph.results())

    # The nodes whose value leaves the foldable part of the graph, directly or through views.
    wanted: set[Node] = set()
    computed: set[Node] = set()  # the nodes to evaluate: what `wanted` needs, and assertions on constants
    for node in reversed(graph.nodes):
        if node in foldable:
            if node in results or any(u not in foldable or (u in wanted and is_plain_view(u)) for u in users[node]):
                wanted.add(node)
            if (node in wanted and node.args and not is_plain_view(node)) or not computed.isdisjoint(users[node]):
                computed.add(node)
        elif isinstance(node.op, g.Assert) and node.args[0] in foldable:
            computed.add(node)

    unread: set[Node] = set()  # the nodes whose value may not be looked at
    parameters: dict[Node, frozenset[str]] = {}
    for node in (node for node in graph.nodes if node in foldable):
        own = node.op.data if isinstance(node.op, g.Constant) else None
        if (own and data.is_left_unread(own)) or not unread.isdisjoint(node.args):
            unread.add(node)
        parameters[node] = own.parameters if own else frozenset[str]().union(*(parameters[arg] for arg in node.args))
    recipes: dict[Node, Node] = {}

    def recipe(node: Node) -> Node:
        """Returns an unread node's recipe, or a constant with the value of any other."""
        if node not in recipes:
            known = (
                node
                if isinstance(node.op, g.Full)
                else Builder().stored(g.Data(values[node], "", False, parameters[node]))
            )
            recipes[node] = known
        return recipes[node]

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in computed:
            return None
        if isinstance(node.op, g.Assert):
            if node.args[0] in unread or not bool(values[node.args[0]].all()):
                return None  # it fails at run time, as eager does
            settle(fates, joined(node.origins, *(folded_origins.get(arg, ()) for arg in node.args)), Fate.FOLDED)
            return b.full(0, node.dtype, node.shape)
        if node in unread:
            recipes[node] = Node(node.op, tuple(map(recipe, node.args)), node.type, node.origins)
        else:
            values[node] = evaluate_node(node, [values[arg] for arg in node.args])
        # CSE may have merged this node's literal with other layers' literals. Their origins are left out.
        operands = (arg for arg in node.args if arg.args or set(arg.origins).isdisjoint(node.origins))
        folded_origins[node] = joined(*(folded_origins[arg] for arg in operands), node.origins)
        if node not in wanted or not node.args or is_plain_view(node):
            return None
        b.origins = folded_origins[node]
        if node in unread:
            return store(b, recipes[node], weight_name(node) if len(parameters[node]) == 1 else "")
        uniform = _uniform_value(values[node])
        if uniform is None:
            return b.stored(g.Data(values[node], parameters=parameters[node]))
        return b.full(uniform, node.dtype, node.shape)

    folded = rewrite(graph, rule)
    settle(fates, joined(*(node.origins for node in computed if node in foldable)), Fate.FOLDED)
    return prune(folded, fates)
