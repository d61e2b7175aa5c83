"""Turns the recipe of a constant into a graph that can be compiled."""

from collections.abc import Callable

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Data, Graph, Node, recipe_nodes
from toolchain.compiler.ir.plan import Plan
from toolchain.compiler.target import Target

Planner = Callable[[Graph, Target], Plan]  # lowers a graph that has no provenance


def recipe_graph(data: Data, is_opened: Callable[[Data], bool] = lambda _: False) -> tuple[Graph, list[Data]]:
    """Returns a graph that makes the data, and what its inputs are. The recipe of an opened leaf is a part of it."""
    b, inputs = Builder(), dict[Data, Node]()
    b.origins = ("prepare",)
    copies: dict[Node, Node] = {}

    def copy(made: Data) -> Node:
        assert isinstance(made.source, Node)
        for node in (node for node in recipe_nodes(made.source) if node not in copies):
            if not isinstance(node.op, g.Constant):
                copies[node] = b.add(node.op, [copies[arg] for arg in node.args], node.dtype, node.shape)
            elif is_opened(own := node.op.data):
                copies[node] = copy(own)
            else:
                if own not in inputs:
                    inputs[own] = b.input(f"in{len(inputs)}", node.dtype, node.shape, shapes.dense_strides(node.shape))
                copies[node] = inputs[own]
        return copies[made.source]

    result = copy(data)
    return b.finish(list(inputs.values()), [g.Output(result, shapes.dense_strides(result.shape))]), list(inputs)
