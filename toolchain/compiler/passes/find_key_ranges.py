"""Gives an attention the range of keys that its mask leaves to each query, so that it visits no others.

The range is computed from the bias, on the device and in each call, once for all the layers that share the mask. So one
rule serves a cache that is partly filled, padding and sliding windows, however the model writes them.
"""

import math
from collections.abc import Iterable

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node, recipe_nodes
from toolchain.compiler.passes.rewriting import rewrite
from toolchain.compiler.passes.weights import behind_views, is_static, store, weight_value
from toolchain.compiler.target import Target

_FEWEST_KEYS = 256  # fewer take one or two steps of a kernel, so skipping would not pay for the launch
_MOST_KEYS = 2**31 - 1
_MOST_PREPARED = 2**30  # elements of a mask that a build goes through
_FIXED = (g.Constant, g.Full, g.Iota)


def hiding_gap(scores: DType) -> float:
    """Returns how far below its row's greatest a bias must be to hide its key. It is half of float16's range."""
    return 2.0**15 if scores is DType.F16 else 2.0**100


def _masks(graph: Graph, attentions: Iterable[Node], gap: float) -> set[Node]:
    """Returns the nodes that are made from a literal which is low enough to hide a key, or from a folded mask."""
    biases = (behind_views(node.args[3]) for node in attentions)
    values = {bias: weight_value(bias) for bias in set(biases) if isinstance(bias.op, g.Constant)}
    found = {bias for bias, value in values.items() if value is not None and bool((value <= -gap).any())}
    for node in graph.nodes:
        op = node.op
        literal = op if isinstance(op, g.Full) else op.fill if isinstance(op, g.View) else None
        passes_on = isinstance(op, g.Pointwise | g.View | g.Concat | g.Relayout) and not found.isdisjoint(node.args)
        if node.dtype.is_float and (passes_on or (literal is not None and literal.value <= -gap)):
            found.add(node)
    return found


def _is_cache(node: Node) -> bool:
    """Whether the node is state, perhaps with some new rows, seen through views and casts."""
    while isinstance(node.op, g.View | g.Scatter) or node.op == g.Pointwise("cast"):
        node = node.args[0]
    return isinstance(node.op, g.State)


def _may_skip(node: Node, inside: set[Node]) -> bool:
    """Attention that is written out passes on a NaN in a hidden value, as eager does, unless that lies in a cache."""
    if not isinstance(node.op, g.Attention) or len(node.mask_operands) != 1 or node.op.causal:
        return False
    keys, bias = node.args[1].shape[-2], node.args[3]
    if bias.shape[-1:] != (keys,):
        return False
    if _is_function(bias, inside):  # its positions are 32-bit in any case
        return sym.bounds(keys)[1] >= _FEWEST_KEYS
    if sym.bounds(keys)[0] < 1:
        return False
    if isinstance(node.op, g.WrittenAttention):
        steps = node.op.steps
        if not _is_cache(node.args[2]) or "scale" in steps[steps.index("add" if "add" in steps else "fill") :]:
            return False
    return _FEWEST_KEYS <= sym.bounds(keys)[1] <= _MOST_KEYS


def _only_hides(bias: Node, masks: set[Node]) -> bool:
    """Whether no other tensor is added to the mask, so that the bias is likely to be zero wherever it hides no key."""
    pending, seen = [bias], set()
    while pending:
        seen.add(node := pending.pop())
        is_sum = node.op in (g.Pointwise("add"), g.Pointwise("sub"))
        if is_sum and not masks.issuperset(node.args):
            return False
        pending += masks.intersection(node.args) - seen
    return True


def _key_range(b: Builder, bias: Node, gap: float, with_zeros: bool) -> tuple[Node, ...]:
    """A row in which every key is hidden, or which holds a NaN, gets all the keys."""
    b.origins = behind_views(bias).origins or b.origins
    last, keys = (len(bias.shape) - 1,), bias.shape[-1]
    hidden = b.pointwise("lt", bias, b.pointwise("sub", b.reduce("max", bias, last), gap))
    position = b.cast(b.iota(shapes.axes((keys,))[0], (keys,)), DType.I32)
    first = b.reduce("min", b.pointwise("where", hidden, _MOST_KEYS, position), last)
    stop = b.reduce("max", b.pointwise("where", hidden, 0, b.pointwise("add", position, 1)), last)
    if not with_zeros:
        return first, stop
    passed = b.pointwise("or", b.pointwise("lt", position, first), b.pointwise("eq", bias, 0))
    first_nonzero = b.reduce("min", b.pointwise("where", passed, _MOST_KEYS, position), last)
    return first, stop, b.pointwise("minimum", first_nonzero, stop)


def _range_of_condition(b: Builder, seen: Node, with_zeros: bool) -> tuple[Node, ...]:
    """Reads a mask function's result once. A row that sees no key gets a first key after its last."""
    last, keys = (len(seen.shape) - 1,), seen.shape[-1]
    position = b.add(g.Position(shapes.axes((keys,))[0]), (), DType.I32, (keys,))
    count = b.cast(b.iota(keys), DType.I32)
    first = b.reduce("min", b.pointwise("where", seen, position, count), last)
    stop = b.reduce("max", b.pointwise("where", seen, b.pointwise("add", position, 1), 0), last)
    if sym.bounds(keys)[0] < 1:
        first, stop = b.pointwise("minimum", first, count), b.pointwise("maximum", stop, 0)
    if not with_zeros:
        return first, stop
    has_no_hole = b.pointwise("eq", b.reduce("sum", b.cast(seen, DType.I32), last), b.pointwise("sub", stop, first))
    return first, stop, b.pointwise("where", has_no_hole, stop, first)


def _range_of_function(b: Builder, bias: Node, with_zeros: bool) -> tuple[Node, ...]:
    """The range of a mask function that reads nothing but constants is stored with the weights."""
    b.origins, seen = bias.origins, bias.args[0]
    is_fixed = all(is_static(node) and (node.args or isinstance(node.op, _FIXED)) for node in recipe_nodes(seen))
    if not is_fixed or seen.numel > _MOST_PREPARED:
        return _range_of_condition(b, seen, with_zeros)
    recipes = Builder()
    recipes.origins = b.origins
    return tuple(store(b, recipe) for recipe in _range_of_condition(recipes, seen, with_zeros))


def _is_function(bias: Node, inside: set[Node]) -> bool:
    """Whether the bias is that of a mask function, which has its condition as the first operand."""
    choices = [arg.op for arg in bias.args[1:]]
    return bias in inside and bias.op == g.Pointwise("where") and choices == [g.Full(0.0), g.Full(-math.inf)]


def find_key_ranges(graph: Graph, target: Target) -> Graph:
    inside = graph.inside_attention()
    gaps = {node: hiding_gap(node.args[0].dtype) for node in graph.nodes if _may_skip(node, inside)}
    masks = {gap: _masks(graph, gaps, gap) for gap in set(gaps.values())}
    ranges: dict[tuple[Node, float], tuple[Node, ...]] = {}

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in gaps or node.args[3] not in masks[gaps[node]]:
            return None
        if (key := (args[3], gaps[node])) not in ranges:
            skips_zeros = target.uses_gluon and node.args[0].dtype.is_half and sym.bounds(node.shape[-2])[1] > 64
            if _is_function(node.args[3], inside):
                ranges[key] = _range_of_function(b, args[3], skips_zeros)
            else:
                ranges[key] = _key_range(b, *key, skips_zeros and _only_hides(node.args[3], masks[gaps[node]]))
        b.origins = node.origins
        return b.add(node.op, (*args[:4], *ranges[key], *args[4:]), node.dtype, node.shape)

    return rewrite(graph, rule) if gaps else graph
