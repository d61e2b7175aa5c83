"""Guesses from a tensor graph which parts of `library/` its kernels will call, so that they compile during planning."""

from toolchain.compiler.codegen.cpp.products import WINOGRAD_CHANNELS
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node


def likely_files(graph: Graph) -> list[str]:
    """Returns the names of the files, for float32. A wrong guess costs only time."""
    nodes = [node for node in graph.walk() if isinstance(node.op, g.Matmul | g.Conv | g.Attention)]
    return list(dict.fromkeys(file for node in nodes if node.dtype is DType.F32 for file in _files(node)))


def _files(node: Node) -> tuple[str, ...]:
    if isinstance(node.op, g.Attention):
        return "panel", "attention"
    weights = node.args[1].shape
    slides_3x3 = isinstance(node.op, g.Conv) and weights[2:] == (3, 3) and node.op.stride == (1, 1)
    if slides_3x3 and min(map(shapes.estimate, weights[:2])) >= WINOGRAD_CHANNELS:
        return "panel", "winograd", "product"
    return "panel", "product"
