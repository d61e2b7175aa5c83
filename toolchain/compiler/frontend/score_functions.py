"""Lowers the score and mask functions of `flex_attention`, which export traces for a single score.

A function is lowered as it was traced. Each node that depends on its arguments then gets four leading dimensions,
batch, head, query and key, of which those that it does not vary over have size 1.
"""

import copy
from collections.abc import Mapping, Sequence

import torch
from torch import fx

from toolchain.compiler.frontend.core.functionalize import Ref, stored
from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.dispatch import as_node
from toolchain.compiler.frontend.narrow_positions import NarrowPositions
from toolchain.compiler.frontend.pre_grad import place
from toolchain.compiler.frontend.scope import Scope
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.pytorch.arguments import OpValue, leaves

_LEADING = 4


def _with_plain_indexing(function: fx.GraphModule) -> fx.GraphModule:
    """Returns a copy that has `aten.index` where export wraps indexing in an autograd function."""
    graph = copy.deepcopy(function.graph)
    for node in graph.find_nodes(op="call_function", target=torch.ops.higher_order.flat_apply):
        specifications, (name, source, *indices) = node.args[:2], node.args[2:]
        if str(name).endswith(".ModIndex"):
            node.target, node.args = torch.ops.aten.index.Tensor, (source, indices)
            for specification in specifications:
                if not specification.users:
                    graph.erase_node(specification)
    return fx.GraphModule(function, graph)


def _retype(function: fx.GraphModule, dtypes: Sequence[torch.dtype]) -> None:
    """Records the types that follow from arguments of these types.

    Export traces with a score of the queries' type and positions in int32. Eager widens both.
    """
    arguments = dict(zip(function.graph.find_nodes(op="placeholder"), dtypes))
    changed = {x for x, dtype in arguments.items() if x.meta["val"].dtype is not dtype}
    with next(iter(arguments)).meta["val"].fake_mode:
        for x in changed:
            x.meta["val"] = x.meta["val"].to(arguments[x])
        for node in list(function.graph.nodes):
            if node.op != "call_function" or changed.isdisjoint(node.all_input_nodes):
                continue
            if node.target is torch.ops.aten._assert_tensor_metadata.default:
                function.graph.erase_node(node)
            elif not isinstance(node.target, torch._ops.HigherOrderOperator):
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
                node.meta["val"] = node.target(*args, **kwargs)
                changed.add(node)


def _for_every_score(b: Builder, node: Node, spread: Mapping[Node, Node]) -> Node | None:
    """Returns `node` with the leading dimensions that its operands have in `spread`, or None if it cannot be."""
    op = node.op
    leading = shapes.broadcast_shapes(*(spread[arg].shape[:_LEADING] for arg in node.args if arg in spread))
    shape = (*leading, *node.shape)

    def aligned(arg: Node) -> Node:
        if arg not in spread:
            return arg
        return b.reshape(
            spread[arg], (*spread[arg].shape[:_LEADING], *[1] * (len(node.shape) - len(arg.shape)), *arg.shape)
        )

    match op:
        case g.Pointwise():
            return b.add(op, [aligned(arg) for arg in node.args], node.dtype, shape)
        case g.View():
            (source, *lookups), point = node.args, shapes.axes(shape)
            own = shapes.bind(point[_LEADING:])
            index = tuple(sym.substitute(formula, own) for formula in op.index)
            if source in spread:
                source = spread[source]
                index = (*shapes.broadcast_index(source.shape[:_LEADING], point[:_LEADING]), *index)
            view = g.View(index, sym.substitute(op.mask, own), op.fill)
            return b.add(view, [source, *map(aligned, lookups)], node.dtype, shape)
        case g.Concat():
            return b.concat([b.expand(aligned(arg), (*leading, *arg.shape)) for arg in node.args], op.dim + _LEADING)
        case g.Reduce():
            return b.reduce(op.kind, spread[node.args[0]], [dim + _LEADING for dim in op.dims])
        case g.Assert():
            return b.effect(op, *(spread.get(arg, arg) for arg in node.args))
    return None


def _refusal(scope: Scope, node: Node, reads_score: bool) -> Refusal:
    culprit = next(record for record in reversed(scope.log.nodes) if record.name in node.origins)
    if reads_score:
        reason = "The score may only go through elementwise operators"
    else:
        reason = "Positions may go through elementwise operators, indexing and reductions"
    return Refusal(
        f"{culprit.op} cannot run inside the attention's kernel, at {place(culprit)}. {reason}; "
        "compute anything else before the call, and index the result in the function"
    )


def lower_function(
    scope: Scope, traced: fx.GraphModule, arguments: Sequence[Node], captured: Sequence[OpValue]
) -> Node:
    """Returns the function's result for every score. `arguments` have the four leading dimensions."""
    function, c = _with_plain_indexing(traced), OpCall(scope.sizes)
    _retype(function, [x.dtype.torch if isinstance(x.op, g.Scores) else torch.int64 for x in arguments])
    metas = [Meta(x.meta["val"], c.sizes) for x in function.graph.find_nodes(op="placeholder")[: len(arguments)]]
    spread = {Builder().input("", meta.dtype, ()): c.cast(x, meta.dtype) for meta, x in zip(metas, arguments)}
    of_score = {single for single, x in spread.items() if isinstance(x.op, g.Scores)}
    start = len(c.nodes)
    (returned,) = leaves([scope.run(function, [*map(stored, spread, metas), *captured])])
    result = as_node(c, returned) if isinstance(returned, Ref) else None

    dependent = dict.fromkeys(spread)
    for node in c.nodes[start:]:
        if any(arg in dependent for arg in node.args):
            dependent[node] = None
    c.nodes[start:] = [node for node in c.nodes[start:] if node not in dependent]
    if result is None or sym.product(result.shape) != 1:
        raise Refusal("its score function and its mask function must each give a tensor of one element")
    b, positions = Builder(), NarrowPositions(list(spread.values()))
    b.nodes = c.nodes
    for node in list(dependent)[len(arguments) :]:
        b.origins = node.origins
        if not of_score.isdisjoint(node.args):
            of_score.add(node)
        needs_launch = not isinstance(node.op, g.Pointwise | g.View | g.Concat)
        whole = None if needs_launch and node in of_score else _for_every_score(b, node, spread)
        if whole is None:
            raise _refusal(scope, node, node in of_score)
        spread[node] = positions.narrowed(b, whole)
    return c.reshape(spread[result], spread[result].shape[:_LEADING]) if result in spread else c.reshape(result, ())
