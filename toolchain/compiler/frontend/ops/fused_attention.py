"""PyTorch's fused attention kernels and their gradients, as a trace below autograd records them.

The result is tc's own attention. The gradients work the weights out again, and are four matrix products on them.
"""

import math
from collections.abc import Callable
from types import NotImplementedType
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.ops.products import attention, matmul, shared_heads
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.pytorch.arguments import by_name

ops = Table()
_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")


class _Call(NamedTuple):
    """The arguments that all the kernels have, under one name or another."""

    q: Node
    k: Node
    v: Node
    bias: Node | None
    causal: bool
    scale: float | None

    @staticmethod
    def of(given: dict[str, Any]) -> "_Call":
        bias = given.get("attn_mask") or given.get("attn_bias")
        return _Call(given["query"], given["key"], given["value"], bias, given["is_causal"], given["scale"])

    def factor(self, c: OpCall) -> Node | float:
        if self.scale is not None:
            return self.scale
        return c.pointwise("rsqrt", c.tensor(self.q.shape[-1], self.q.dtype.compute))

    def for_each_query_head(self, c: OpCall, x: Node) -> Node:
        return shared_heads(c, x, self.q.shape[-3])

    def scores(self, c: OpCall) -> Node:
        scores = c.times(matmul(c, self.q, c.transpose(self.for_each_query_head(c, self.k))), self.factor(c))
        if self.bias:
            scores = c.plus(scores, c.cast(self.bias, scores.dtype))
        if not self.causal:
            return scores
        query, key = shapes.axes(scores.shape[-2:])
        return c.where(c.cast(c.iota(sym.le(key, query), scores.shape[-2:]), DType.BOOL), scores, -math.inf)


def _exponentials(c: OpCall, scores: Node) -> tuple[Node, Node, Node]:
    """Returns exp(scores - top), its sum in each row, and top. A row that sees no key has zeros, and a sum of 1."""
    last = len(scores.shape) - 1
    top = c.reduce("max", scores, (last,))
    is_blind = c.compare("eq", top, -math.inf)
    top = c.where(is_blind, 0, top)
    powers = c.pointwise("exp", c.minus(scores, top))
    return powers, c.where(is_blind, 1, c.reduce("sum", powers, (last,))), top


def _forward(op: OpOverload) -> Callable[..., list[Node | None] | NotImplementedType]:
    def lower(c: OpCall, *args: Any, **kwargs: Any) -> list[Node | None] | NotImplementedType:
        given = by_name(op, args, kwargs)
        if given["dropout_p"] or given.get("return_debug_mask"):
            return NotImplemented
        call, metas = _Call.of(given), iter(c.metas[2:])
        result = attention(c, *call[:4], 0.0, call.causal, scale=call.scale, enable_gqa=True)
        _, total, top = _exponentials(c, call.scores(c))
        logarithms, shape = c.plus(c.pointwise("log", total), top), c.metas[1].shape
        if len(shape) < len(logarithms.shape):
            logarithms = c.pad(c.select(logarithms, len(shape), 0), (0,) * len(shape), shape, math.inf)
        # The other results serve dropout and sequences of several lengths, and are unused here.
        others = [
            None if "cum_seq" in r.name or "Tensor" not in str(r.type) else next(metas, None)  # cuDNN's has no mask
            for r in op._schema.returns[2:]
        ]
        return [result, logarithms, *(c.full(0, meta.dtype, meta.shape) if meta else None for meta in others)]

    return lower


def _summed_over_shared_heads(c: OpCall, weights: Node, x: Node, heads: sym.Sym) -> Node:
    """Returns weights' x. The rows of the query heads that share a key head are one sum."""
    weights, x = (
        c.reshape(t, (*t.shape[:-3], heads, t.shape[-3] // heads * t.shape[-2], t.shape[-1])) for t in (weights, x)
    )
    return matmul(c, c.transpose(weights), x)


def _backward(op: OpOverload) -> Callable[..., list[Node | None] | NotImplementedType]:
    def lower(c: OpCall, gradient: Node, *args: Any, **kwargs: Any) -> list[Node | None] | NotImplementedType:
        given = by_name(op, (gradient, *args), kwargs)
        if given["dropout_p"]:
            return NotImplemented
        call = _Call.of(given)
        powers, total, _ = _exponentials(c, call.scores(c))
        weights = c.times(powers, c.over(1, total))
        row_terms = c.reduce("sum", c.times(c.widen(gradient), c.widen(given["out"])), (len(gradient.shape) - 1,))
        of_weights = matmul(c, gradient, c.transpose(call.for_each_query_head(c, call.v)))
        of_scores = c.times(weights, c.minus(of_weights, row_terms))
        narrow = c.cast(of_scores, call.q.dtype)
        results: list[Node | None] = [
            c.times(matmul(c, narrow, call.for_each_query_head(c, call.k)), call.factor(c)),
            c.times(_summed_over_shared_heads(c, narrow, call.q, call.k.shape[-3]), call.factor(c)),
            _summed_over_shared_heads(c, c.cast(weights, call.v.dtype), gradient, call.v.shape[-3]),
        ]
        if "grad_input_mask" in given:
            results.append(of_scores if call.bias and given["grad_input_mask"][3] else None)
        return results

    return lower


for _name in (f"_scaled_dot_product_{kernel}" for kernel in _KERNELS):
    ops.lower(f"{_name}.default")(_forward(getattr(torch.ops.aten, _name).default))
    ops.lower(f"{_name}_backward.default")(_backward(getattr(torch.ops.aten, f"{_name}_backward").default))
