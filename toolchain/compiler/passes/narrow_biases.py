"""Stores the bias of a 16-bit product in that type again, where folding widened it and nothing is lost.

That is the form in which cuBLASLt takes a bias.
"""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import prune, rewrite
from toolchain.compiler.passes.weights import is_weight, weight_name, weight_origins, weight_value
from toolchain.compiler.target import Target


def narrow_biases(graph: Graph, target: Target) -> Graph:
    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.op != g.Pointwise("add") or not isinstance(args[0].op, g.Matmul) or not is_weight(args[1]):
            return None
        (product, bias), dtype = args, args[0].args[0].dtype
        if not dtype.is_half or bias.shape != product.shape[-1:]:
            return None
        wide = weight_value(bias)
        narrow = wide.to(dtype.torch)
        if not narrow.to(wide.dtype).equal(wide):
            return None
        b.origins = weight_origins(bias) or node.origins
        stored = b.constant(narrow, weight_name(bias))
        b.origins = node.origins
        return b.pointwise("add", product, b.cast(stored, bias.dtype))

    return prune(rewrite(graph, rule)) if target.device == "cuda" else graph
