"""Grouped matrix products, which mixture-of-experts layers use."""

from typing import Any

from toolchain.compiler.frontend.core.op_builder import OpCall as Call
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node

ops = Table()


@ops.lower("_grouped_mm transformers::grouped_mm_fallback")
def grouped_matmul(c: Call, x: Node, weights: Node, ends: Node | None, bias: Any = None, out_dtype: Any = None) -> Any:
    """Rows up to `ends[e]` meet the weights of expert `e`, and rows after the last end give zeros.

    Each row looks its own expert up, so the work does not grow with the number of experts.
    """
    if ends is None or bias is not None or (len(x.shape), len(weights.shape)) != (2, 3):
        return NotImplemented
    rows, (_, depth, columns) = x.shape[0], weights.shape
    passed = c.compare("le", c.cast(ends, DType.I64), c.iota(shapes.axes((rows, 1))[0], (rows, 1)))
    expert = c.reshape(c.reduce("sum", c.cast(passed, DType.I64), [1]), (rows, 1, 1))
    shape = (rows, columns, depth)
    _, column, k = shapes.axes(shape)
    chosen = c.view(weights, shape, (g.looked_up(0), k, column), lookups=[expert])
    products = c.times(c.cast(c.unsqueeze(x, 1), x.dtype.compute), c.cast(chosen, x.dtype.compute))
    return c.reshape(c.reduce("sum", products, [2]), c.shape)
