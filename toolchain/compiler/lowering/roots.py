"""Chooses the roots: the nodes that get a loop of their own. Every other node is computed inside its readers.

A root is not yet a launch or a buffer. Fusion later puts roots that share a loop into one kernel, and stores only
those that something outside the kernel reads.
"""

from collections.abc import Hashable
from dataclasses import dataclass, field

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.scalars import SCALAR_OPS
from toolchain.compiler.passes.weights import is_plain_view, is_weight

CHEAP = 8  # the cost up to which a value made of inputs and weights alone is recomputed wherever it is read
DEEPEST = 48  # operators in a row inside one root
MASKED_PARTS = 4  # a concatenation of more parts is stored part by part
FEW_QUERIES = 128  # up to here attention reads each key about once, so keys and values can be computed as it goes

_STORED = (g.Input, g.Constant, g.State, g.Result)
_INLINABLE = (g.Pointwise, g.View, g.Concat, g.Full, g.Iota)


@dataclass
class Roots:
    reasons: dict[Node, str] = field(default_factory=dict)  # why each root is one; "" if its operator demands it
    orders: dict[Node, tuple[int, ...]] = field(default_factory=dict)  # the layout that a reader wants, outermost first


def _is_slice(node: Node) -> bool:
    """Whether the node is a plain view, or a part of the state that one index picks, as a row of a cache is."""
    if is_plain_view(node):
        return True
    if not isinstance(node.op, g.View) or any(sym.product(lookup.shape) != 1 for lookup in node.args[1:]):
        return False
    source = node.args[0]
    while isinstance(source.op, g.Scatter):
        source = source.args[0]
    return isinstance(source.op, g.State)


def _is_free(node: Node) -> bool:
    """Whether recomputing the node costs nothing: it is a widening cast, a slice, a literal or an iota."""
    widening = node.op == g.Pointwise("cast") and node.dtype.size > node.args[0].dtype.size
    return widening or _is_slice(node) or isinstance(node.op, g.Full | g.Iota)


def _cheap_nodes(graph: Graph) -> set[Node]:
    """Returns the nodes that can be recomputed from stored values at a cost of at most `CHEAP`."""
    costs: dict[Node, int] = {}
    for node in graph.nodes:
        if isinstance(node.op, _STORED):
            costs[node] = 2
        elif (isinstance(node.op, g.Pointwise) or _is_free(node)) and all(arg in costs for arg in node.args):
            own = SCALAR_OPS[node.op.name].cost if isinstance(node.op, g.Pointwise) else 0
            if (cost := own + sum(costs[arg] for arg in node.args)) <= CHEAP:
                costs[node] = cost
    return set(costs)


def _buffer_operands(node: Node) -> list[tuple[Node, tuple[int, ...] | None]]:
    """The operands that a matrix kernel reads many times over, with the layout that suits it."""
    rank = len(node.shape)
    if isinstance(node.op, g.Matmul | g.Conv):
        left = node.args[0], tuple(range(rank)) if isinstance(node.op, g.Matmul) else (0, *range(2, rank), 1)
        return [left] if node.op.encoding else [left, (node.args[1], None)]  # the kernel decodes weights as it goes
    if isinstance(node.op, g.Attention) and sym.bounds(node.shape[-2])[1] > FEW_QUERIES:
        return [(node.args[1], None), (node.args[2], None)]
    return []


def _is_scale(node: Node, sums: Node, depth: int = 2) -> bool:
    """Whether the node is made of weights and of values that whole rows or images of the sums share."""
    if is_weight(node) or node.numel < sums.numel:
        return True
    is_inlined = depth > 0 and isinstance(node.op, g.View | g.Pointwise)
    return is_inlined and all(_is_scale(arg, sums, depth - 1) for arg in node.args)


def _with_bias_and_cast(product: Node, users: dict[Node, list[Node]]) -> Node:
    """Returns the last of the product, its scales, its bias and its cast. These always stay in the product's kernel."""
    assert isinstance(product.op, g.Matmul | g.Conv)
    end, is_quantized = product, product.op.encoding is not None

    for name in (*(("sub", "cast", "mul", "mul") if is_quantized else ()), "add", "cast"):
        if len(users[end]) != 1:
            break
        (user,) = users[end]
        fits = user.op == g.Pointwise(name) and user.shape == end.shape and not _is_free(user)
        if fits and all(arg is end or is_weight(arg) or (is_quantized and _is_scale(arg, end)) for arg in user.args):
            end = user
    return end


def _required_roots(graph: Graph, inside: set[Node]) -> Roots:
    """Returns the nodes that must be stored because of their operator or of their reader's."""
    roots, users = Roots(), graph.users()
    for node in (node for node in graph.nodes if node not in inside):
        if not isinstance(node.op, _INLINABLE) or (isinstance(node.op, g.Concat) and len(node.args) > MASKED_PARTS):
            roots.reasons[node] = ""
        if isinstance(node.op, g.MultiResult | g.ReadSize):
            for arg in node.args:
                roots.reasons.setdefault(arg, "control flow, a size, a callback or a custom kernel reads it")
        if isinstance(node.op, g.Matmul | g.Conv):
            roots.reasons.setdefault(_with_bias_and_cast(node, users), "it is a product's own bias or cast")
        for operand, order in _buffer_operands(node):
            source, single_use = operand, True
            while is_plain_view(source) or (isinstance(node.op, g.Attention) and _is_slice(source)):
                source = source.args[0]
                single_use = single_use and len(users[source]) == 1
            if isinstance(source.op, (*_STORED, g.Full)):
                continue
            # If the operand only rearranges a value that nothing else reads, that value is stored rearranged.
            if order and single_use and sym.product(source.shape) == sym.product(operand.shape):
                source = operand
                roots.orders.setdefault(operand, order)
            roots.reasons.setdefault(source, "a matrix kernel reads it many times")
    return roots


def _before_barriers(graph: Graph) -> list[Node]:
    """Returns the ends of pointwise chains whose readers all come after a branch, a loop, a callback or a size.

    No launch is fused across such a step. Computed in its reader, the chain would not join the launch that feeds it.
    """
    stretches: dict[Node, int] = {}
    users, count = graph.users(), 0
    for node in graph.nodes:
        count += isinstance(node.op, g.MultiResult | g.ReadSize)
        stretches[node] = count

    def continues_a_launch(node: Node) -> bool:
        fed = (arg for arg in node.args if arg.shape == node.shape and not isinstance(arg.op, _STORED))
        return any(stretches[arg] == stretches[node] and len(users[arg]) == 1 for arg in fed)

    return [
        node
        for node in graph.nodes
        if stretches[node] < count and isinstance(node.op, g.Pointwise) and not _is_free(node)
        if all(stretches[user] > stretches[node] for user in users[node]) and continues_a_launch(node)
    ]


def choose_roots(graph: Graph) -> Roots:
    """Returns the required roots, and the nodes that inlining would compute twice or nest too deeply."""
    inside = graph.inside_attention()
    roots, cheap = _required_roots(graph, inside), _cheap_nodes(graph) | inside
    for node in _before_barriers(graph):
        if node not in cheap:
            roots.reasons.setdefault(node, "its readers come after a step that ends fusion")
    # Each way in which a node is read: the path to it from a root, and whether that reads an element several times.
    readings: dict[Node, set[tuple[Hashable, bool]]] = {node: set() for node in graph.nodes}
    for k, node in enumerate(graph.results()):
        readings[node].add((k, False))
    for node in reversed(graph.nodes):
        ways = readings[node]
        if node not in roots.reasons and node not in cheap and not _is_free(node):
            if len(ways) > 1:
                roots.reasons[node] = "it has several readers"
            elif any(repeated for _, repeated in ways):
                roots.reasons[node] = "its reader would compute each element several times"
        if node in roots.reasons:
            # The two parts of a transform share a kernel, and so one reading of the signal.
            ways = {((node.args, node.shape) if isinstance(node.op, g.Fourier) else node, False)}
        for position, arg in enumerate(() if isinstance(node.op, g.Scores) else node.args):
            pointwise = isinstance(node.op, g.Pointwise)
            if isinstance(node.op, g.Attention):
                readings[arg].add(((node, position), position >= 3))  # heads share a bias and a range
                continue
            spread = isinstance(node.op, g.Pointwise | g.View) and node.numel > arg.numel
            if spread and is_plain_view(node) and _only_pads_or_shares_heads(node, ways):
                spread = False
            same_place = (pointwise and not spread) or isinstance(node.op, g.Fourier)
            for path, repeated in list(ways)[:2]:  # two are enough to show that there are several
                readings[arg].add((path if same_place else (path, node, position), repeated or spread))

    depths: dict[Node, int] = {}
    for node in graph.nodes:
        depth = 1 + max((depths[arg] for arg in node.args), default=0)
        if depth > DEEPEST and node not in inside:
            roots.reasons.setdefault(node, "the expression would grow too deep")
        depths[node] = 0 if node in roots.reasons or isinstance(node.op, g.Scores) else depth
    return roots


def _only_pads_or_shares_heads(view: Node, ways: set[tuple[Hashable, bool]]) -> bool:
    """Whether a view that is larger than its source still costs little to compute through."""
    assert isinstance(view.op, g.View)
    if view.op.mask != 1 and view.numel < 2 * view.args[0].numel:
        return True
    for way, _ in ways:
        while isinstance(way, tuple):
            way = way[0]
        if not (isinstance(way, Node) and isinstance(way.op, g.Attention)):
            return False
    return True
