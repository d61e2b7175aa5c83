"""`flex_attention` as an attention whose mask and scores are computed inside its kernel.

As in eager, only the mask function decides which keys a query sees. A `BlockMask`'s lists of blocks are not read.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.dispatch import as_node, wrap_results
from toolchain.compiler.frontend.ops.products import shared_heads
from toolchain.compiler.frontend.scope import Scope
from toolchain.compiler.frontend.score_functions import lower_function
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node, Statistic, recipe_nodes
from toolchain.compiler.ir.sym import Shape
from toolchain.compiler.pytorch.arguments import OpValue, leaves
from toolchain.compiler.pytorch.fakes import Fake
from toolchain.trace.record.origins import PreGradNode


def _coordinates(c: OpCall, shape: Shape) -> list[Node]:
    """Returns the batch, the head, the query and the key of each score."""
    found = []
    for dim, extent in enumerate(shape):
        along = tuple(extent if d == dim else 1 for d in range(len(shape)))
        found.append(c.add(g.Position(shapes.axes(along)[dim]), (), DType.I32, along))
    return found


def _is_minus_infinity(node: Node) -> bool:
    while node.op == g.Pointwise("cast"):
        node = node.args[0]
    return node.op == g.Full(-math.inf)


def _without_hiding(c: OpCall, scores: Node, modified: Node) -> tuple[Node, list[Node]]:
    """Takes each final `where(seen, x, -inf)` off a score function. Returns the rest, and the conditions as masks."""
    masks, own = [], c.origins
    while modified.op == g.Pointwise("where"):
        test, kept, other = modified.args
        if _is_minus_infinity(kept) == _is_minus_infinity(other) or scores in recipe_nodes(test):
            break
        c.origins = modified.origins
        hides = _is_minus_infinity(kept)
        masks.append(c.pointwise("not", test) if hides else c.pointwise("and", test, True))
        modified = other if hides else kept
    c.origins = own
    return modified, masks


def _bias(c: OpCall, masks: Sequence[Node], dtype: DType) -> list[Node]:
    """Returns the bias that hides what any of the masks does, or nothing if they hide nothing."""
    hiding = [mask for mask in masks if mask.op != g.Full(True)]
    if not hiding:
        return []
    seen, *others = hiding
    for other in others:
        seen = c.pointwise("and", seen, other)
    return [c.where(seen, c.full(0, dtype), -math.inf)]


def flex_attention(outer: Scope, call: PreGradNode, args: Sequence[OpValue], fake: Fake) -> OpValue:
    """Returns the result, and each query's log-sum-exp and greatest score, both divided by log 2."""
    *tensors, score_function, block_mask, scale, _, score_captures, mask_captures = args
    c = OpCall(outer.sizes)
    if not isinstance(scale, int | float):
        raise Refusal("its scale must be known at build time; multiply by any other in the score function")
    q, k, v = (c.cast(as_node(c, x), DType.of(next(leaves(fake)).dtype)) for x in tensors)
    batch, heads, queries, depth = q.shape
    keys, compute = k.shape[-2], q.dtype.compute
    k, v = (c.expand(shared_heads(c, x, heads), (batch, heads, *x.shape[-2:])) for x in (k, v))
    k, v = c.fit(k, (batch, heads, keys, depth)), c.fit(v, (batch, heads, keys, v.shape[-1]))

    scores = c.add(g.Scores(float(scale)), (q, k), compute, (batch, heads, queries, keys))
    coordinates = _coordinates(c, scores.shape)
    score_scope, mask_scope = (replace(outer, prefix=f"{call.name}.{name}.", parent=call) for name in ("score", "mask"))
    modified = c.cast(lower_function(score_scope, score_function, [scores, *coordinates], score_captures), compute)
    mask = c.cast(lower_function(mask_scope, block_mask[-1], coordinates, mask_captures), DType.BOOL)
    modified, masks = _without_hiding(c, scores, modified)
    bias = _bias(c, [mask, *masks], compute)

    def attend(values: Node, statistic: Statistic | None = None) -> Node:
        op = g.FlexAttention(float(scale), False, statistic)
        return c.add(op, (q, k, values, *bias, modified), compute, (batch, heads, queries, values.shape[-1]))

    result = c.attention(q, k, v, next(iter(bias), None), float(scale), False) if modified is scores else attend(v)
    unread = c.full(0, v.dtype, (batch, heads, keys, 1))
    statistics = [c.reshape(attend(unread, kind), q.shape[:-1]) for kind in (Statistic.LOG_SUM_EXP, Statistic.MAXIMUM)]
    return wrap_results(c, [result, *(c.over(x, math.log(2)) for x in statistics)], fake)
