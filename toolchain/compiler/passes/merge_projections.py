"""Merges matrix products that share their left operand, such as Q, K and V, into one wider product.

A gate and up pair is left as two nodes: fusion gives both one kernel, whose epilogue can then combine them.
"""

from collections.abc import Callable, Hashable, Sequence, Set

from toolchain.compiler.ir import data, shapes, sym
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.passes.rewriting import joined, prune, rewrite
from toolchain.compiler.passes.weights import is_weight, store, weight_name, weight_origins

_GATE_SEARCH_DEPTH = 24  # pointwise operators after a product


# One node for each product of a group, which all do the same to their own columns. None is a bias that a product lacks.
_Step = tuple[Node | None, ...]


def _is_per_column(operand: Node) -> bool:
    return is_weight(operand) and sym.product(operand.shape[:-1]) == 1


def _is_bias(step: Node) -> bool:
    return step.op == g.Pointwise("add") and is_weight(step.args[1]) and step.args[1].shape == step.shape[-1:]


def _regroups_rows(step: Node) -> bool:
    old, new = step.args[0].shape, step.shape
    if old[-1:] != new[-1:] or sym.product(old) != sym.product(new):
        return False
    return step.op == g.View(shapes.reshape_index(old, new), fill=g.Full(step.dtype.convert(0)))


def _scale_alike(steps: Sequence[Node]) -> bool:
    """Whether the steps are one conversion, one reshape of the rows, or one scaling of the rows or of the columns."""
    first = steps[0]
    if any((step.dtype, step.shape[:-1]) != (first.dtype, first.shape[:-1]) for step in steps):
        return False
    if all(step.op == g.Pointwise("mul") and step.shape == step.args[0].shape for step in steps):
        by_rows = all(step.args[1] is first.args[1] for step in steps) and first.args[1].shape[-1:] in ((), (1,))
        return by_rows or all(_is_per_column(step.args[1]) for step in steps)
    return all(step.op == g.Pointwise("cast") for step in steps) or all(map(_regroups_rows, steps))


def _steps(products: list[Node], users: dict[Node, list[Node]], results: set[Node], are_quantized: bool) -> list[_Step]:
    """Returns the products, and what follows each that is merged too: a quantiser's scales, a bias, and a cast."""
    found: list[_Step] = [tuple(products)]

    def following() -> list[Node | None]:
        ends = [next(node for node in reversed(own) if node) for own in zip(*found)]
        only = (users[end][0] if len(users[end]) == 1 and end not in results else None for end in ends)
        return [user if user and user.args[0] is end else None for user, end in zip(only, ends)]

    while are_quantized and all(steps := following()) and _scale_alike(list(filter(None, steps))):
        found.append(tuple(steps))
    if any(biases := tuple(step if step and _is_bias(step) else None for step in following())):
        found.append(biases)
    casts = [step for step in following() if step and step.op == g.Pointwise("cast")]
    return [*found, tuple(casts)] if len(casts) == len(products) and _scale_alike(casts) else found


def _is_gated_pair(products: list[Node], users: dict[Node, list[Node]]) -> bool:
    """Whether there are two products of one shape, and pointwise operators combine their results."""
    reached: list[set[Node]] = []
    for product in products:
        seen, frontier = set[Node](), {product}
        for _ in range(_GATE_SEARCH_DEPTH):
            readers = {user for node in frontier for user in users[node]} - seen
            frontier = {user for user in readers if isinstance(user.op, g.Pointwise) or _regroups_rows(user)}
            seen |= frontier
        reached.append(seen)
    return len(products) == 2 and products[0].shape == products[1].shape and not reached[0].isdisjoint(reached[1])


def _wide_step(b: Builder, step: _Step, widths: Sequence[Sym], wide: Node, args: Sequence[Node]) -> Node:
    """Builds a step on all the columns. `args` are the rebuilt operands of one of its nodes."""
    nodes, r = list(filter(None, step)), Builder()
    first, operands = nodes[0], [node.args[-1] for node in nodes]
    b.origins = origins = joined(*(node.origins for node in nodes))
    if isinstance(first.op, g.View):
        return b.reshape(wide, (*first.shape[:-1], wide.shape[-1]))
    if first.op == g.Pointwise("cast"):
        return b.cast(wide, first.dtype)
    if isinstance(first.op, g.Pointwise) and not _is_per_column(operands[0]):
        return b.pointwise(first.op.name, wide, args[1])
    b.origins = weight_origins(*operands)
    if isinstance(first.op, g.Pointwise):
        # Adding -0.0 changes no value, not even a zero's sign.
        given = [node.args[1] if node else r.full(-0.0, wide.dtype) for node in step]
        parts = [r.expand(r.reshape(x, (sym.product(x.shape),)), (width,)) for x, width in zip(given, widths)]
        columns = store(b, r.concat(parts, 0))
        b.origins = origins
        return b.pointwise(first.op.name, wide, columns)
    stacked = r.permute(r.concat([r.permute(w, (1, 0)) for w in operands], 0), (1, 0))
    weight = store(b, stacked, "+".join(map(weight_name, operands)))
    b.origins = origins
    return b.matmul(args[0], weight)


def merge_projections(
    graph: Graph, encoding_of: Callable[[Node], Hashable] = lambda product: None, kept: Set[str] = frozenset()
) -> Graph:
    """Only weights of one kind are merged.

    `encoding_of` tells apart the products whose weights are quantised already, and is None for the others. `kept` names
    the tensors that `--quantize` leaves in float.
    """
    users, results = graph.users(), set(graph.results())
    siblings: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        # A weight that several products use would be stored once for each merge.
        is_projection = isinstance(node.op, g.Matmul) and len(node.args[1].shape) == 2 and is_weight(node.args[1])
        if is_projection and len(users[node.args[1]]) == 1:
            siblings.setdefault(node.args[0], []).append(node)
    kinds: dict[tuple[Node, Hashable, bool], list[Node]] = {}
    for node in (node for nodes in siblings.values() if len(nodes) > 1 for node in nodes):
        if (encoding := encoding_of(node)) or node.dtype.is_float:
            is_kept = not kept.isdisjoint(data.parameters_of(data.leaves(node.args[1])))
            kinds.setdefault((node.args[0], encoding, is_kept), []).append(node)
    places: dict[Node, tuple[list[_Step], int, int]] = {}  # a node's group, its step, and its position in that
    for (_, encoding, _), products in kinds.items():
        if len(products) > 1 and not _is_gated_pair(products, users):
            steps = _steps(products, users, results, encoding is not None)
            places |= {node: (steps, k, at) for k, step in enumerate(steps) for at, node in enumerate(step) if node}
    merged: dict[_Step, Node] = {}

    def wide(b: Builder, steps: list[_Step], k: int, args: Sequence[Node]) -> Node:
        if steps[k] not in merged:
            widths = [product.shape[-1] for product in steps[0] if product]
            merged[steps[k]] = _wide_step(b, steps[k], widths, wide(b, steps, k - 1, ()) if k else args[0], args)
        return merged[steps[k]]

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in places:
            return None
        steps, k, position = places[node]
        result = wide(b, steps, k, args)
        if k + 1 < len(steps) and steps[k + 1][position] is None:  # so that only the biased sums are stored
            result = wide(b, steps, k + 1, ())
        b.origins = node.origins
        start = sym.total(product.shape[-1] for product in steps[0][:position] if product)
        return b.slice(result, len(node.shape) - 1, start, node.shape[-1])

    return prune(rewrite(graph, rule))
