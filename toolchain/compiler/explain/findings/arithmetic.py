"""Findings about what is computed: float64, and operators that have no fast form."""

from collections import defaultdict
from collections.abc import Iterator

from toolchain.compiler.explain.estimates import is_scalar
from toolchain.compiler.explain.findings.evidence import WHEN_COSTLY, WHEN_NOTICEABLE, Evidence
from toolchain.compiler.explain.slow_operators import why_slow
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.trace.record.operators import operator_name
from toolchain.trace.record.statements import RecordedFinding

_CASTS = ("to", "to_copy", "type_as", "double")


def accidental_float64(evidence: Evidence) -> Iterator[RecordedFinding]:
    """Finds where the model widens a tensor to float64. What is float64 from the inputs on is meant to be."""
    returns_float64 = any(output.dtype is DType.F64 for output in evidence.plan.outputs)
    sources: dict[Node, Node] = {}  # for each float64 node: the cast that made it so
    affected: dict[Node, list[Node]] = defaultdict(list)
    for node in evidence.names:
        source = next((sources[arg] for arg in node.args if arg in sources), None)
        if source is None and _widens(evidence, node, returns_float64):
            source = node
        if source is not None:
            affected[source] += [node, *(inner for region in node.subgraphs for inner in region.walk())]
            if node.dtype is DType.F64:
                sources[node] = source
    for source, nodes in affected.items():
        origin = evidence.origin(source)
        assert origin is not None
        is_cast = operator_name(evidence.operator(origin)) in _CASTS
        others = evidence.operators(n for n in nodes if n.dtype is DType.F64 and not (is_cast and n is source))
        if is_cast:
            advice = "Remove the cast, or write `.float()` in its place."
        elif "torch.float64" in evidence.record.pre_grad[origin].arguments:
            advice = "Leave out the `dtype` argument, or make it `torch.float32`."
        else:
            advice = (
                "Make the float64 operand float32, with `.float()` or `dtype=torch.float32`. "
                "NumPy's default is float64."
            )
        yield RecordedFinding(
            "float64",
            origin,
            "This line widens a tensor to float64" + (f", which makes {others} float64 too." if others else "."),
            advice,
            evidence.statements(nodes),
            WHEN_NOTICEABLE,
        )


def _widens(evidence: Evidence, node: Node, returns_float64: bool) -> bool:
    """Some operators work in float64 inside, to be accurate. That is not the model's doing."""
    if node.op != g.Pointwise("cast") or node.dtype is not DType.F64 or not (origin := evidence.origin(node)):
        return False
    is_mask_or_count = not node.args[0].dtype.is_float
    return evidence.record.pre_grad[origin].result.startswith("f64") and not (is_mask_or_count and returns_float64)


def slow_operators(evidence: Evidence) -> Iterator[RecordedFinding]:
    for node in evidence.names:
        if (origin := evidence.origin(node)) and (why := why_slow(node, evidence.operator(origin), evidence.device)):
            nodes = [node, *(inner for region in node.subgraphs for inner in region.walk())]
            name = operator_name(evidence.operator(origin))
            advice = "Compute it outside the model, or on a smaller tensor, or write it in other operators."
            message = f"`{name}` is slow, since {why}."
            yield RecordedFinding("slow_path", origin, message, advice, evidence.statements(nodes), WHEN_COSTLY)


def integer_division(evidence: Evidence) -> Iterator[RecordedFinding]:
    message = "This line divides integers or raises them to a power, which a processor does one element at a time."
    advice = "For a power of two, use `>>` and `&`. Otherwise work in float32, if the values are under 2**24."
    for site, launch in evidence.launches():
        for position, value in enumerate(site.kernel.body):
            if value.dtype.is_int and is_scalar(value, evidence.device):
                for origin in evidence.record.causes_of(launch, position)[:1]:
                    yield RecordedFinding("slow_path", origin, message, advice, {site.handle: (position,)}, WHEN_COSTLY)
