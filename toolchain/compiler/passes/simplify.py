"""Local identities that hold bit for bit, empty tensors, and attention masks that are known at build time."""

from dataclasses import replace

import torch

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import scalars
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import Fates, has_effect, prune, rewrite, settle
from toolchain.compiler.passes.weights import is_weight, weight_origins, weight_value
from toolchain.trace.record.origins import Fate


def _literal(node: Node) -> int | float | None:
    return node.op.value if isinstance(node.op, g.Full) else None


def _passed_through(name: str, args: tuple[Node, ...]) -> Node | None:
    """Returns the operand that a pointwise operator leaves unchanged, such as `x` in `x * 1`, or None."""
    if name == "where" and _literal(args[0]) is not None:
        return args[1] if _literal(args[0]) else args[2]
    dtype = args[0].dtype
    neutral = {"mul": 1, "div": 1} | ({} if dtype.is_float else {"add": 0, "sub": 0, "or": 0})
    if dtype is DType.BOOL:
        neutral["and"] = 1
    if name in neutral and _literal(args[1]) == neutral[name]:
        return args[0]
    if name in neutral and name not in ("div", "sub") and _literal(args[0]) == neutral[name]:
        return args[1]
    return None


def _fold_empty(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
    """Returns a constant in place of a node that reads or gives an empty tensor, and None for other nodes."""
    op = node.op
    if has_effect(node) or not args or isinstance(op, g.Result):
        return None
    if 0 in node.shape:
        return b.full(0, node.dtype, node.shape)
    if isinstance(op, g.View) and (op.mask == 0 or 0 in args[0].shape):
        return b.full(op.fill.value, node.dtype, node.shape)
    if isinstance(op, g.Reduce) and 0 in args[0].shape:
        value = 0 if op.kind in scalars.ARG_REDUCTIONS else scalars.identity(op.kind, node.dtype)
        return b.full(value, node.dtype, node.shape)
    if isinstance(op, g.ReduceSegments) and 0 in args[0].shape:
        return b.full(scalars.identity(op.kind, node.dtype), node.dtype, node.shape)
    if isinstance(op, g.Matmul | g.Conv | g.Attention) and 0 in args[1].shape:
        return b.full(0, node.dtype, node.shape)
    return None


def _without_bias(op: g.Attention, args: tuple[Node, ...]) -> g.Attention | None:
    """Returns an equal operator that takes no bias, if the bias is all zeros or the causal mask, or None."""
    bias, queries, keys = args[3], args[0].shape[-2], args[1].shape[-2]
    if _literal(bias) == 0:
        return op
    if not is_weight(bias) or (value := weight_value(bias)) is None:
        return None
    if not value.any():
        return op
    if bias.shape[-2:] != (queries, keys):
        return None
    future = torch.full(value.shape[-2:], -torch.inf, dtype=value.dtype).triu(1)
    return replace(op, causal=True) if bool((value == future).all()) else None


def simplify(graph: Graph, fates: Fates) -> Graph:
    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        op = node.op
        if empty := _fold_empty(b, node, args):
            return empty
        if isinstance(op, g.View) and op.mask == 1 and (value := _literal(args[0])) is not None:
            settle(fates, args[0].origins, Fate.FOLDED)
            return b.full(value, node.dtype, node.shape)
        if isinstance(op, g.Pointwise) and (same := _passed_through(op.name, args)):
            settle(fates, node.origins, Fate.VIEW)
            return b.expand(same, node.shape)
        if isinstance(op, g.Scatter) and (0 in args[1].shape or op.mask == 0):
            settle(fates, node.origins, Fate.VIEW)
            return args[0]
        if isinstance(op, g.Assert) and (0 in args[0].shape or _literal(args[0])):
            settle(fates, node.origins, Fate.FOLDED)
            return b.full(0, node.dtype, node.shape)
        if type(op) is g.Attention and len(args) == 4 and (plain := _without_bias(op, args)):
            settle(fates, weight_origins(args[3]), Fate.FOLDED)
            return b.add(plain, args[:3], node.dtype, node.shape)
        return None

    return prune(rewrite(graph, rule), fates)
