"""Folds a per-channel scale and shift, such as an inference batch norm, into the convolution before it."""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.passes.rewriting import joined, prune, rewrite
from toolchain.compiler.passes.weights import is_weight, store, weight_name, weight_origins, weight_value


def _is_per_channel_weight(node: Node, conv: Node) -> bool:
    """Whether `node` is a constant that varies only along the channels of `conv`, and is not known to be infinite."""
    shape = (1,) * (len(conv.shape) - len(node.shape)) + node.shape
    fits = len(shape) == len(conv.shape) and shape[1] in (1, conv.shape[1])
    flat = all(extent == 1 for d, extent in enumerate(shape) if d != 1)
    return fits and flat and is_weight(node) and ((value := weight_value(node)) is None or bool(value.isfinite().all()))


def _is_pointwise(node: Node, name: str) -> bool:
    return node.op == g.Pointwise(name)


def _chain(conv: Node, users: dict[Node, list[Node]], results: set[Node]) -> list[Node]:
    """Returns the convolution, and then the per-channel `mul` and `add` nodes that each alone read the one before."""
    chain = [conv]
    while len(users[chain[-1]]) == 1 and chain[-1] not in results:
        user = users[chain[-1]][0]
        is_affine = _is_pointwise(user, "mul") or _is_pointwise(user, "add")
        if not (is_affine and user.args[0] is chain[-1] and _is_per_channel_weight(user.args[1], conv)):
            break
        chain.append(user)
    return chain


def _fold(b: Builder, x: Node, chain: list[Node]) -> Node:
    """Builds a convolution of `x` with scaled weights, and at most one addition, in place of `chain`."""
    conv, steps = chain[0], chain[1:]
    r, weight = Builder(), conv.args[1]
    scale, shift = r.full(1, DType.F64, (1,)), r.full(0, DType.F64, (1,))
    for step in steps:
        value = r.cast(r.reshape(step.args[1], (sym.product(step.args[1].shape),)), DType.F64)
        if _is_pointwise(step, "mul"):
            scale, shift = r.pointwise("mul", scale, value), r.pointwise("mul", shift, value)
        else:
            shift = r.pointwise("add", shift, value)

    def per_channel(x: Node, rank: int) -> Node:
        return r.reshape(r.cast(x, weight.dtype), (x.shape[0], *[1] * (rank - 1)))

    b.origins = joined(weight_origins(weight, *(s.args[1] for s in steps)), *(s.origins for s in steps))
    new_weight = store(b, r.pointwise("mul", weight, per_channel(scale, len(weight.shape))), weight_name(weight))
    bias = store(b, per_channel(shift, len(weight.shape) - 1))
    b.origins = conv.origins
    result = b.add(conv.op, (x, new_weight), conv.dtype, conv.shape)
    b.origins = joined(*(step.origins for step in steps if _is_pointwise(step, "add")))
    return b.pointwise("add", result, bias) if any(_is_pointwise(step, "add") for step in steps) else result


def fold_affine(graph: Graph) -> Graph:
    """Returns the graph with each such scale folded into the weights, and the shifts made one bias.

    16-bit weights are left alone: scaling would round them again, and the epilogue applies a scale at no cost.
    """
    users, results = graph.users(), set(graph.results())
    convs = [n for n in graph.nodes if isinstance(n.op, g.Conv) and n.args[1].dtype is n.dtype and n.dtype.is_float]
    chains = [_chain(conv, users, results) for conv in convs if is_weight(conv.args[1])]
    by_end = {chain[-1]: chain for chain in chains if any(_is_pointwise(step, "mul") for step in chain)}
    inputs: dict[Node, Node] = {}

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if isinstance(node.op, g.Conv):
            inputs[node] = args[0]
        return _fold(b, inputs[by_end[node][0]], by_end[node]) if node in by_end else None

    return prune(rewrite(graph, rule))
