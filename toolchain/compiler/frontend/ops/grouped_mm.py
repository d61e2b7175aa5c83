"""Grouped matrix products, which mixture-of-experts layers use."""

from types import NotImplementedType

from toolchain.compiler.frontend.core.op_builder import OpCall, static
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.ops.products import matmul
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node

ops = Table()


@ops.lower("_grouped_mm transformers::grouped_mm_fallback")
def grouped_matmul(
    c: OpCall, x: Node, weights: Node, ends: Node | None, bias: Node | None = None, out_dtype: object = None
) -> Node | NotImplementedType:
    """Rows up to `ends[e]` meet the weights of expert `e`, and rows after the last end give zeros."""
    if ends is None and bias is None and len(x.shape) == len(weights.shape) == 3:
        return matmul(c, x, weights)
    if ends is None or bias is not None or (len(x.shape), len(weights.shape)) != (2, 3):
        return NotImplemented
    groups, _, columns = weights.shape
    static(groups)
    return c.grouped_matmul(x, c.fit(weights, (groups, x.shape[1], columns)), c.fit(c.cast(ends, DType.I64), (groups,)))
