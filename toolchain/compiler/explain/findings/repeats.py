"""Findings about work that is done more than once: on the copies of a tensor, or in every trip of a loop."""

from collections import defaultdict
from collections.abc import Iterator

from toolchain.compiler.explain.findings.evidence import WHEN_COSTLY, Evidence
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.passes.weights import is_plain_view, is_static, is_unmasked_view, is_weight
from toolchain.trace.record import operators
from toolchain.trace.record.operators import operator_name
from toolchain.trace.record.statements import RecordedFinding


def work_on_copies(evidence: Evidence) -> Iterator[RecordedFinding]:
    """Finds layers that take a tensor whose rows were repeated, and nothing else but weights."""
    repeated: dict[Node, Node] = {}  # for each such node: the view that repeats
    layers: dict[Node, list[Node]] = defaultdict(list)
    for node in evidence.names:
        if _repeating_origin(evidence, node):
            repeated[node] = node
        elif view := _inherited(evidence, node, repeated):
            repeated[node] = view
            if not is_plain_view(node):
                layers[view].append(node)
    for view, nodes in layers.items():
        origin, copies = _repeating_origin(evidence, view), evidence.elements(view) / evidence.elements(view.args[0])
        assert origin is not None
        name, users = operator_name(evidence.operator(origin)), evidence.operators(nodes)
        message = f"`{name}` makes {copies:.0f} copies of each row, so the work of {users} is done for each copy."
        advice = f"Move `{name}` after {users}."
        yield RecordedFinding(
            "recomputation", origin, message, advice, evidence.statements(nodes), WHEN_COSTLY, 1 - 1 / copies
        )


def _repeating_origin(evidence: Evidence, node: Node) -> str | None:
    """Returns the pre-grad node by which a view repeats whole rows, or None if it does not."""
    if not is_unmasked_view(node):
        return None
    source = node.args[0]
    if node.shape[-1:] != source.shape[-1:] or not 0 < 2 * evidence.elements(source) <= evidence.elements(node):
        return None
    return next((name for name in node.origins if operators.repeats(evidence.operator(name))), None)


def _inherited(evidence: Evidence, node: Node, repeated: dict[Node, Node]) -> Node | None:
    data = [arg for arg in node.args if not is_weight(arg)]
    views = {repeated.get(arg) for arg in data}
    if len(views) != 1 or (view := views.pop()) is None:
        return None
    op, first = node.op, node.args[0]
    if isinstance(op, g.Conv):
        keeps_rows = first in data and first.shape[1:] == view.args[0].shape[-len(first.shape) + 1 :]
    elif isinstance(op, g.Matmul):
        keeps_rows = data == [first]
    elif isinstance(op, g.View):
        keeps_rows = is_plain_view(node) and node.shape[-1:] == first.shape[-1:]
    elif isinstance(op, g.Softmax):
        keeps_rows = op.dim == len(node.shape) - 1
    else:
        keeps_rows = isinstance(op, g.Pointwise | g.Norm)
    return view if keeps_rows else None


def loop_invariants(evidence: Evidence) -> Iterator[RecordedFinding]:
    """Finds work in the model's own loops that reads nothing which the loop changes."""
    for loop in evidence.names:
        if not isinstance(loop.op, g.While | g.Repeat) or evidence.operator(loop.origins[0]).startswith("aten."):
            continue
        fixed = set(loop.op.body.inputs[len(loop.op.results) :])
        for node in loop.op.body.nodes:
            if isinstance(node.op, g.Input) or not (is_static(node) and fixed.issuperset(node.args)):
                continue
            fixed.add(node)
            if (origin := evidence.origin(node)) and (statements := evidence.statements([node])):
                message = "This line computes the same value in every trip of the loop."
                advice = "Compute it once, before the loop."
                yield RecordedFinding("recomputation", origin, message, advice, statements, WHEN_COSTLY)
