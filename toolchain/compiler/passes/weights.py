"""Reads and prepares operands that are known at build time."""

from collections.abc import Callable

import torch

from toolchain.compiler.ir import data, shapes, sym
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.evaluation import constant_value
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import has_effect, joined


def is_static(node: Node) -> bool:
    """Whether neither the node's shape nor its formulas read a size symbol."""
    op = node.op
    if not all(isinstance(extent, int) for extent in node.shape):
        return False
    if isinstance(op, g.Fourier):
        return isinstance(op.length, int)
    if not isinstance(op, g.View | g.Scatter | g.Iota):
        return True
    formulas = (op.value,) if isinstance(op, g.Iota) else (*op.index, op.mask)
    domain = node.args[1].shape if isinstance(op, g.Scatter) else node.shape
    positions = {*shapes.bind(domain), *(g.lookup_name(k) for k in range(len(node.args)))}
    return sym.names(*formulas) <= positions


def constant_nodes(graph: Graph, fits: Callable[[Node], bool] = lambda node: True) -> set[Node]:
    """Returns the nodes that depend on constants alone, by way of nodes that `fits` accepts."""
    found: set[Node] = set()
    for node in graph.nodes:
        is_computable = not (isinstance(node.op, g.Input | g.State | g.Position | g.Scores) or has_effect(node))
        if is_computable and found.issuperset(node.args) and is_static(node) and fits(node):
            found.add(node)
    return found


def is_widened(byte_count: int, stored_bytes: int) -> bool:
    """Whether a weight would take clearly more room than what it is made from."""
    return 4 * byte_count > 5 * stored_bytes


def is_plain_view(node: Node) -> bool:
    """Whether the node is a view with no index tensors, and so not a gather."""
    return isinstance(node.op, g.View) and len(node.args) == 1


def is_unmasked_view(node: Node) -> bool:
    return isinstance(node.op, g.View) and is_plain_view(node) and node.op.mask == 1


def behind_views(node: Node) -> Node:
    """Returns the node that a chain of plain views reads, or the node itself if it is no plain view."""
    while is_plain_view(node):
        node = node.args[0]
    return node


def is_weight(node: Node) -> bool:
    """Whether the node is a constant, or a view of one."""
    while is_plain_view(node) and is_static(node):
        node = node.args[0]
    return isinstance(node.op, g.Constant | g.Full) and is_static(node)


def weight_value(node: Node) -> torch.Tensor | None:
    """Evaluates a node for which `is_weight` holds, unless it is replaceable: no code may depend on its value then."""
    return None if data.is_replaceable(node) else constant_value(node)


def store(b: Builder, recipe: Node, name: str = "") -> Node:
    """Returns a constant with the value of `recipe`, which reads only constants and is no part of the graph."""
    return b.stored(data.prepared(recipe, name))


def weight_origins(*nodes: Node) -> tuple[str, ...]:
    """Returns the origins of these weights and of the views on the way to them."""
    return joined(*(joined(weight_origins(*node.args), node.origins) for node in nodes))


def weight_name(node: Node) -> str:
    """Returns the name of the constant that the node views, or "" if it has none."""
    if isinstance(node.op, g.Constant):
        return node.op.data.name
    return weight_name(node.args[0]) if node.args else ""
