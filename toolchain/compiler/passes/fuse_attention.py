"""Turns attention that is written out as product, scale, bias or mask, softmax and product into one node.

The scores are then never stored. Nothing else may read them, or the weights that softmax makes of them.
"""

from dataclasses import dataclass, field

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import joined, prune, rewrite
from toolchain.compiler.target import Target

_WIDEST_HEAD = 256
_FEWEST_KEYS = 16  # fewer would leave most of the kernel's tiles empty


@dataclass
class _Scores:
    """The operators between the two products, collected by walking from the second product back to the first."""

    nodes: list[Node] = field(default_factory=list)  # the last is the first product
    steps: list[str] = field(default_factory=list)
    scale: float = 1.0
    bias: Node | None = None  # what is added, or the mask
    fill: float = 0.0
    fills_where: bool = True  # the mask's value at which it fills


def _is_batched_product(node: Node) -> bool:
    return node.op == g.Matmul() and node.dtype.is_float and len(node.args[0].shape) == len(node.args[1].shape)


def _literal(node: Node) -> float | None:
    return float(node.op.value) if isinstance(node.op, g.Full) else None


def _comes_from_product(node: Node) -> bool:
    """Whether the node is a product, cast or scaled. In a sum, that tells the scores from the bias."""
    pointwise = isinstance(node.op, g.Pointwise) and node.op.name in ("cast", "mul", "div")
    return any(map(_comes_from_product, node.args)) if pointwise else _is_batched_product(node)


def _step_back(node: Node, found: _Scores) -> Node | None:
    """Records in `found` what `node` does to the scores, and returns the operand that holds the scores.

    Returns None if the attention kernel cannot do the same.
    """
    name = node.op.name if isinstance(node.op, g.Pointwise) else ""
    if name == "cast":
        if node.dtype.is_half:
            found.steps.append("round")
        return node.args[0]
    if name in ("mul", "div") and "scale" not in found.steps:
        scores, factor = node.args[::-1] if name == "mul" and _literal(node.args[0]) else node.args
        if number := _literal(factor):
            found.steps.append("scale")
            found.scale = number if name == "mul" else 1 / number
            return scores
    if name == "add" and found.bias is None:
        found.steps.append("add")
        scores, found.bias = node.args if _comes_from_product(node.args[0]) else node.args[::-1]
        return scores
    if name == "where" and found.bias is None:
        found.steps.append("fill")
        found.bias, found.fills_where = node.args[0], _literal(node.args[1]) is not None
        fill, scores = node.args[1:] if found.fills_where else (node.args[2], node.args[1])
        found.fill = _literal(fill) or 0.0
        return scores if found.fill else None
    return None


def _match(product: Node, single_use: set[Node], target: Target) -> _Scores | None:
    """Returns what lies before `product`, if that is the second product of an attention, or else None.

    `single_use` holds the nodes that have one reader.
    """
    (weights, v), found = product.args, _Scores()
    if weights.op == g.Pointwise("cast") and weights in single_use:
        found.nodes.append(weights)
        weights = weights.args[0]
    if weights.op != g.Softmax(len(weights.shape) - 1) or weights not in single_use:
        return None
    found.nodes.append(weights)
    node: Node | None = weights.args[0]
    while node and node in single_use and node.shape == weights.shape and node.dtype in (v.dtype, v.dtype.compute):
        found.nodes.append(node)
        if _is_batched_product(node):
            found.steps.reverse()
            return found if node.args[0].dtype is v.dtype and _has_kernel(node.args[0], v, found, target) else None
        node = _step_back(node, found)
    return None


def _has_kernel(q: Node, v: Node, found: _Scores, target: Target) -> bool:
    """Whether the target's attention kernel supports these sizes and steps, and is worth using for them."""
    widths = (sym.bounds(x.shape[-1]) for x in (q, v))
    if not all(least >= 1 and most <= _WIDEST_HEAD for least, most in widths) or sym.bounds(v.shape[-2])[0] < 1:
        return False
    if shapes.estimate(v.shape[-2]) < _FEWEST_KEYS:
        return False
    # The CPU's kernel scales the queries, and does not round the scores.
    return target.device != "cpu" or ("round" not in found.steps and "scale" not in found.steps[1:])


def fuse_attention(graph: Graph, target: Target) -> Graph:
    results = set(graph.results())
    single_use = {node for node, users in graph.users().items() if len(users) == 1 and node not in results}
    products = (node for node in graph.nodes if _is_batched_product(node))
    matches = {node: found for node in products if (found := _match(node, single_use, target))}
    rebuilt: dict[Node, tuple[Node, ...]] = {}  # the operands of each node, in the new graph

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        rebuilt[node] = args
        found = matches.get(node)
        if found is None or found.nodes[-1] in matches:  # a product cannot end one attention and begin another
            return None
        b.origins = joined(*(part.origins for part in reversed(found.nodes)), node.origins)
        q, transposed = rebuilt[found.nodes[-1]]
        operands = [q, b.transpose(transposed), args[1]]
        if found.bias:
            reader = next(part for part in found.nodes if found.bias in part.args)
            bias = rebuilt[reader][reader.args.index(found.bias)]
            if "fill" in found.steps:
                choices = [b.full(value, node.dtype) for value in (found.fill, 0)]
                bias = b.pointwise("where", bias, *(choices if found.fills_where else choices[::-1]))
            operands.append(bias)
        return b.add(g.WrittenAttention(found.scale, False, tuple(found.steps)), operands, node.dtype, node.shape)

    return prune(rewrite(graph, rule)) if matches else graph
