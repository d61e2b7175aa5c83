"""Finds the calls that only make a `BlockMask`'s lists of blocks, which no result of `flex_attention` depends on.

They use `torch.vmap`, sorts and scatters. Left out, they cost neither a second trace nor index checks at run time.
"""

import torch
from torch import fx
from torch._functorch import predispatch
from torch._ops import OpOverload

_MASK_ARGUMENT = 4
_VMAP_LEVELS = (
    predispatch.lazy_load_decompositions,
    predispatch._vmap_increment_nesting,
    predispatch._vmap_decrement_nesting,
)


def _nodes_in(arguments: object) -> set[fx.Node]:
    found: set[fx.Node] = set()
    fx.node.map_arg(arguments, found.add)  # type: ignore[type-var]
    return found


def _checks_type(node: fx.Node) -> bool:
    return node.target is torch.ops.aten._assert_tensor_metadata.default


def _may_alias(node: fx.Node) -> bool:
    """Whether the node's result may lie in the memory of its first operand."""
    if isinstance(node.target, OpOverload):
        return any(result.alias_info for result in node.target._schema.returns)
    return node.op == "call_function" and bool(node.all_input_nodes)


def _writes_outside(node: fx.Node, unread: set[fx.Node]) -> bool:
    if not (isinstance(node.target, OpOverload) and node.target._schema.is_mutable):
        return False
    while node in unread and _may_alias(node):
        node = node.all_input_nodes[0]
    return node not in unread


def _only_for_lists(graph: fx.Graph, calls: set[fx.Node], kept: set[fx.Node]) -> set[fx.Node]:
    unread: set[fx.Node] = set()

    def ignores(user: fx.Node, node: fx.Node) -> bool:
        if user in calls:
            return node not in _nodes_in([*user.args[:_MASK_ARGUMENT], *user.args[_MASK_ARGUMENT + 1 :]])
        return user in unread

    for node in reversed(graph.nodes):
        users = [user for user in node.users if not _checks_type(user)]
        is_tensor = node.op == "call_function" and isinstance(node.meta.get("val"), torch.Tensor)
        is_view = node.target is predispatch._add_batch_dim or getattr(node.target, "is_view", False)
        if is_tensor and node not in kept and (users or is_view) and all(ignores(user, node) for user in users):
            unread.add(node)
    return unread


def block_list_nodes(graph: fx.Graph) -> set[fx.Node]:
    calls = set(graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention))
    if not calls:
        return set()
    kept: set[fx.Node] = set()
    unread = _only_for_lists(graph, calls, kept)
    while writers := {node for node in unread if _writes_outside(node, unread)}:
        kept |= writers
        unread = _only_for_lists(graph, calls, kept)
    checks = {user for node in unread for user in node.users if _checks_type(user)}
    return unread | checks | {node for node in graph.nodes if node.target in _VMAP_LEVELS}
