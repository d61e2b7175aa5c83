"""Restates a post-grad graph in the operators that map to one loop kernel each, by the rules of `algorithms/`.

In the result, a node's one origin is the post-grad node that it is part of.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.lowering.algorithms import attention, images, panels, products, reductions, sorting
from toolchain.compiler.lowering.algorithms.fourier import Signal, Transforms
from toolchain.compiler.passes.rewriting import prune, rewrite, with_subgraphs
from toolchain.compiler.target import Target


def _sorts_of_integers(graph: Graph, target: Target) -> dict[Node, Node]:
    """Finds long sorts of signed integers that need the sorted values and not their positions.

    Returns a map from the gather that reads the values to its `ArgSort`.
    """
    users, results = graph.users(), set(graph.results())
    found = {}
    for node in graph.nodes:
        if not isinstance(node.op, g.ArgSort) or len(users[node]) != 1 or node in results:
            continue
        (x,), (gather,) = node.args, users[node]
        index = tuple(g.looked_up(0) if d == node.op.dim else i for d, i in enumerate(shapes.axes(x.shape)))
        in_order = isinstance(gather.op, g.View) and (gather.op.index, gather.args) == (index, (x, node))
        signed = x.dtype.is_int and not x.dtype.is_unsigned
        whole = gather.shape == node.shape == x.shape
        if in_order and signed and whole and sorting.is_long(x, node.op.dim, target.sort_run):
            found[gather] = node
    return found


def expand(graph: Graph, names: Mapping[Node, str], target: Target) -> Graph:
    gathers = _sorts_of_integers(graph, target)
    value_sorts = set(gathers.values())
    transforms: dict[Hashable, Signal] = {}  # the real and imaginary nodes share one computation

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node.subgraphs:
            return b.effect(with_subgraphs(node, lambda region: expand(region, names, target)), *args)
        match op := node.op:
            case g.Reduce(kind="sum") if image := images.as_image(target, node.args[0], op.dims):
                return b.reshape(images.total(b, args[0], image), node.shape)
            case g.Norm(centered=True) if image := images.as_image(target, node.args[0], op.dims):
                return images.norm(b, op, args[0], image)
            case g.Reduce():
                return reductions.reduce(b, target, op.kind, args[0], op.dims)
            case g.Scan():
                return reductions.scan(b, target, op, args[0])
            case g.Softmax():
                return reductions.softmax(b, target, op, args[0])
            case g.Norm():
                return reductions.norm(b, target, op, args[0])
            case g.ArgSort() if node in value_sorts:
                return sorting.sorted_integers(b, op, args[0], target.sort_run)
            case g.View() if node in gathers:
                return b.alias(args[1])
            case g.ArgSort() if sorting.is_long(args[0], op.dim, target.sort_run):
                return sorting.argsort(b, op, args[0], node.shape[op.dim], target.sort_run)
            case g.Fourier():
                whole = replace(op, imaginary=False)
                if (key := (whole, args, node.shape)) not in transforms:
                    transforms[key] = Transforms(b, target).transform(whole, args, node.shape[-1])
                return b.alias(transforms[key][op.imaginary])
            case g.Lu() if 0 < target.tallest_panel < sym.bounds(node.shape[-2])[1]:
                return panels.lu_by_columns(b, args[0])
            case g.Conv():
                return products.conv(b, target, op, node, *args)
            case g.Matmul() if not isinstance(op, g.GroupedMatmul):
                return products.matmul(b, target, op, node, *args)
            case g.Attention():
                return attention.with_heads_as_rows(b, op, node, args)
        return None

    return prune(rewrite(graph, rule, {node: (names[node],) for node in graph.nodes}))
