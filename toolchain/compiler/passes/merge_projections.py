"""Merges matrix products that share their left operand, such as Q, K and V, into one wider product.

A gate and up pair is left as two nodes: fusion gives both one kernel, whose epilogue can then combine them.
"""

from dataclasses import dataclass

from toolchain.compiler.ir import data, sym
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import joined, prune, rewrite
from toolchain.compiler.passes.weights import is_weight, store, weight_name, weight_origins

_GATE_SEARCH_DEPTH = 24  # pointwise operators after a product


@dataclass(frozen=True)
class _Projection:
    """A product with the bias and the cast that follow it, where it has them."""

    product: Node
    biased: Node | None
    cast: Node | None


def _projection(product: Node, users: dict[Node, list[Node]], results: set[Node]) -> _Projection:
    def only_user(node: Node, name: str) -> Node | None:
        user = users[node][0] if len(users[node]) == 1 and node not in results else None
        return user if user and user.op == g.Pointwise(name) and user.args[0] is node else None

    biased = only_user(product, "add")
    if biased and not (is_weight(biased.args[1]) and biased.args[1].shape == product.shape[-1:]):
        biased = None
    return _Projection(product, biased, only_user(biased or product, "cast"))


def _is_gated_pair(products: list[Node], users: dict[Node, list[Node]]) -> bool:
    """Whether there are two products of one shape, and pointwise operators combine their results."""
    reached: list[set[Node]] = []
    for product in products:
        seen, frontier = set[Node](), {product}
        for _ in range(_GATE_SEARCH_DEPTH):
            frontier = {user for node in frontier for user in users[node] if isinstance(user.op, g.Pointwise)} - seen
            seen |= frontier
        reached.append(seen)
    return len(products) == 2 and products[0].shape == products[1].shape and not reached[0].isdisjoint(reached[1])


def _merge(b: Builder, x: Node, members: list[_Projection]) -> dict[Node, tuple[Node, sym.Sym]]:
    """Builds the wide product. Returns, for the last node of each member, the wide result and its first column."""
    weights = [m.product.args[1] for m in members]
    b.origins = weight_origins(*weights)
    r = Builder()
    stacked = r.permute(r.concat([r.permute(w, (1, 0)) for w in weights], 0), (1, 0))
    wide_weight = store(b, stacked, "+".join(map(weight_name, weights)))
    b.origins = joined(*(m.product.origins for m in members))
    wide = b.matmul(x, wide_weight)
    ends = [m.biased or m.product for m in members]
    if biased := [m.biased for m in members if m.biased]:
        b.origins = weight_origins(*(node.args[1] for node in biased))
        # Adding -0.0 changes no value, not even a zero's sign.
        parts = [m.biased.args[1] if m.biased else r.full(-0.0, wide.dtype, m.product.shape[-1:]) for m in members]
        bias = store(b, r.concat(parts, 0))
        b.origins = joined(*(node.origins for node in biased))
        wide = b.pointwise("add", wide, bias)
    casts = [m.cast for m in members if m.cast]
    if len(casts) == len(members) and len({cast.dtype for cast in casts}) == 1:
        b.origins = joined(*(cast.origins for cast in casts))
        wide, ends = b.cast(wide, casts[0].dtype), casts
    starts = [sym.total(w.shape[1] for w in weights[:k]) for k in range(len(weights))]
    return {end: (wide, start) for end, start in zip(ends, starts)}


def merge_projections(graph: Graph, kept_float: frozenset[str] = frozenset()) -> Graph:
    """Products whose weights are made from the tensors `kept_float` merge only with each other."""
    users, results = graph.users(), set(graph.results())
    siblings: dict[tuple[Node, bool], list[Node]] = {}
    products = [n for n in graph.nodes if isinstance(n.op, g.Matmul) and len(n.args[1].shape) == 2]
    for node in products:
        # A weight that several products use would be stored once for each merge.
        if node.dtype.is_float and is_weight(node.args[1]) and len(users[node.args[1]]) == 1:
            is_kept = not kept_float.isdisjoint(data.parameters_of(data.leaves(node.args[1])))
            siblings.setdefault((node.args[0], is_kept), []).append(node)
    groups = {nodes[0]: nodes for nodes in siblings.values() if len(nodes) > 1 and not _is_gated_pair(nodes, users)}
    columns: dict[Node, tuple[Node, sym.Sym]] = {}

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node in groups:
            columns.update(_merge(b, args[0], [_projection(product, users, results) for product in groups[node]]))
            b.origins = node.origins
        if node not in columns:
            return None
        wide, start = columns[node]
        return b.slice(wide, len(node.shape) - 1, start, node.shape[-1])

    return prune(rewrite(graph, rule))
