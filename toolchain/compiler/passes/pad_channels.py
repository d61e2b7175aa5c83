"""Pads the input channels of a convolution with zeros to a multiple of four, for the GPU.

A GPU loads aligned vectors, and a pixel of three channels is never aligned. The input of such a convolution is an
image that gets copied into channels-last order anyway, so the padding costs no launch.
"""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import rewrite
from toolchain.compiler.passes.weights import is_weight
from toolchain.compiler.target import Target

_VECTOR = 4


def pad_channels(graph: Graph, target: Target) -> Graph:
    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if not (isinstance(node.op, g.Conv) and node.op.groups == 1 and node.dtype.is_float and is_weight(args[1])):
            return None
        if node.op.encoding:  # the weights are laid out already
            return None
        channels = args[1].shape[1]
        if channels == 1 or channels % _VECTOR == 0:  # a single channel would cost four times the work
            return None
        rounded_up = channels + -channels % _VECTOR
        padded = [b.pad(x, [0] * len(x.shape), (x.shape[0], rounded_up, *x.shape[2:])) for x in args]
        return b.add(node.op, padded, node.dtype, node.shape)

    return rewrite(graph, rule) if target.device == "cuda" else graph
