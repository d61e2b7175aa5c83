"""Stores the bias of a 16-bit product in that type again, where folding widened it and nothing is lost.

That is the form in which cuBLASLt takes a bias.
"""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import prune, rewrite
from toolchain.compiler.passes.weights import (
    is_unmasked_view,
    is_weight,
    store,
    weight_name,
    weight_origins,
    weight_value,
)
from toolchain.compiler.target import Target


def _is_widened(node: Node, dtype: DType) -> bool:
    """Whether `dtype` holds each element exactly. For a replaceable weight, that follows from how it is made."""
    if (wide := weight_value(node)) is not None:
        return wide.to(dtype.torch).to(wide.dtype).equal(wide)
    if isinstance(node.op, g.Constant) and isinstance(node.op.data.source, Node):
        return _is_widened(node.op.data.source, dtype)
    if node.op == g.Pointwise("cast"):
        return node.args[0].dtype is dtype
    moves = isinstance(node.op, g.Concat) or is_unmasked_view(node)
    return moves and all(_is_widened(arg, dtype) for arg in node.args)


def narrow_biases(graph: Graph, target: Target) -> Graph:
    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != g.Pointwise("add") or not isinstance(args[0].op, g.Matmul) or not is_weight(args[1]):
            return None
        (product, bias), dtype = args, args[0].args[0].dtype
        if not dtype.is_half or bias.shape != product.shape[-1:]:
            return None
        if not _is_widened(bias, dtype):
            return None
        b.origins = weight_origins(bias) or node.origins
        stored = store(b, Builder().cast(bias, dtype), weight_name(bias))
        b.origins = node.origins
        return b.pointwise("add", product, b.cast(stored, bias.dtype))

    return prune(rewrite(graph, rule)) if target.device == "cuda" else graph
