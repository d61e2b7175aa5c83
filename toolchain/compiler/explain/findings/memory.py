"""Findings about how data moves: copies, strided accesses, and results that go through memory needlessly."""

from collections import Counter
from collections.abc import Iterator, Sequence

from toolchain.compiler.explain.findings.evidence import WHEN_COSTLY, Evidence
from toolchain.compiler.ir import loops, plan, shapes
from toolchain.compiler.ir.plan import Buffer, Launch, Space, Step
from toolchain.trace.record import operators
from toolchain.trace.record.operators import operator_name
from toolchain.trace.record.record import LaunchRecord
from toolchain.trace.record.statements import RecordedFinding, only_moves_data

_KEEP_THE_LAYOUT = "Leave the tensor in the layout in which it is computed, and change the `dim` of what reads it."
_RETURN_AS_COMPUTED = "Return the tensor in the layout in which it is computed, and let the caller transpose its view."
_SLICE_EARLIER = "Take neighbouring elements, or slice the weights of the layer before, so that it computes only these."
_PERMUTE_WEIGHTS = "Index whole rows, or put the weights of the layer before or after in this order instead."


def layout_copies(evidence: Evidence) -> Iterator[RecordedFinding]:
    """Finds launches that compute nothing, and are there for a transpose, a concatenation or a repeat."""
    for site, launch in evidence.launches():
        if not only_moves_data(launch.statements) or not (charges := evidence.record.charges(launch)):
            continue
        node = charges[0][0]
        name = operator_name(node.op)
        if operators.reorders(node.op):
            advice = _RETURN_AS_COMPUTED if _writes_output(site) else _KEEP_THE_LAYOUT
        elif operators.joins(node.op):
            advice = "Keep the parts apart: return each, or give each its own slice of the next layer's weights."
        elif operators.repeats(node.op):
            advice = "Leave the tensor small, and let the operator that reads it broadcast."
        else:
            continue
        message = f"`{name}` makes a launch that only copies the tensor into another layout."
        yield RecordedFinding("layout_copy", node.name, message, advice, {site.handle: ()}, WHEN_COSTLY)


def strided_accesses(evidence: Evidence) -> Iterator[RecordedFinding]:
    for site, launch in evidence.launches():
        for position, statement in enumerate(launch.statements):
            if statement.access in (None, "contiguous") or statement.operand is None:
                continue
            for origin in evidence.record.causes_of(launch, position)[:1]:
                if words := _strided(evidence.operator(origin), site, launch, position, statement.operand):
                    yield RecordedFinding("strided_access", origin, *words, {site.handle: (position,)}, WHEN_COSTLY)


def _strided(op: str, site: Launch, launch: LaunchRecord, position: int, operand: int) -> tuple[str, str] | None:
    """Returns the message and the advice, or None if the access is how the operator works."""
    name, buffer, verb = operator_name(op), site.buffers[operand], launch.statements[position].op
    if position not in launch.layouts:
        if buffer.space is Space.INPUT and not _is_row_major(buffer):
            message = "This line reads an input with a stride, because the example input is not contiguous."
            return message, "Build with a contiguous example, and pass contiguous inputs."
    elif operators.reorders(op) and not only_moves_data(launch.statements):
        message = f"`{name}` forces a transposed {verb}: neighbouring elements lie far apart in memory."
        return message, _RETURN_AS_COMPUTED if _writes_output(site) else _KEEP_THE_LAYOUT
    elif operators.skips(op):
        return f"`{name}` forces a strided {verb}, which skips elements.", _SLICE_EARLIER
    elif operators.gathers(op):
        return f"`{name}` picks elements along the innermost dimension, one at a time.", _PERMUTE_WEIGHTS
    return None


def _is_row_major(buffer: Buffer) -> bool:
    point = shapes.axes(buffer.shape)
    return shapes.flatten(point, buffer.strides) == shapes.flatten(point, shapes.dense_strides(buffer.shape))


def _writes_output(launch: Launch) -> bool:
    return any(written and buffer.space is Space.OUTPUT for buffer, written in plan.accesses(launch))


def broken_fusions(evidence: Evidence) -> Iterator[RecordedFinding]:
    """Finds pointwise launches that alone read a result, and that the model keeps from joining the launch before."""
    readers = Counter(buffer for step in plan.walk(evidence.plan.steps) for buffer in plan.buffers_read(step))
    regions = [evidence.plan.steps, *(one for step in plan.walk(evidence.plan.steps) for one in plan.regions(step))]
    for region in regions:
        for site, operand, barrier in _sole_readers(region, readers):
            launch = evidence.record.launch(site.handle)
            if only_moves_data(launch.statements):
                continue
            moves = tuple(k for k, one in enumerate(launch.statements) if one.access == "contiguous")
            if moves and (found := _obstacle(evidence, site, operand, barrier)):
                yield RecordedFinding("broken_fusion", *found, {site.handle: moves}, WHEN_COSTLY)


def _sole_readers(region: Sequence[Step], readers: Counter[Buffer]) -> Iterator[tuple[Launch, int, Step | None]]:
    """Yields a pointwise launch, its operand, and the last step other than a launch since that was written."""
    written_at: dict[Buffer, int] = {}
    last_barrier = -1
    for position, step in enumerate(region):
        if not isinstance(step, Launch):
            last_barrier = position
            continue
        made = {k: b for k, b in enumerate(step.buffers) if b in written_at and b.space is Space.ARENA}
        if step.kernel.kind is loops.Kind.POINTWISE and not step.failures:
            for operand, buffer in made.items():
                if readers[buffer] == 1 and not step.kernel.params[operand].written:
                    yield step, operand, region[last_barrier] if last_barrier > written_at[buffer] else None
        written_at |= {buffer: position for buffer, written in plan.accesses(step) if written}


def _obstacle(evidence: Evidence, site: Launch, operand: int, barrier: Step | None) -> tuple[str, str, str] | None:
    """Returns the pre-grad node that is in the way, the message and the advice."""
    record, consequence = evidence.record, "so a result is written to memory and read again by a launch of its own."
    if barrier is not None:
        for origin in record.charged_origins(node)[:1] if (node := _node_of(evidence, barrier)) else ():
            name = operator_name(evidence.operator(origin))
            advice = "Move this line before the step whose result is written, or after the one that reads it."
            return origin, f"`{name}` stands between two steps that would fuse, {consequence}", advice
        return None
    for load in loops.values_of(site.kernel, loops.Load).values():
        view = record.reordering_origin(load.origin.layout) if load.param == operand else None
        if view and operators.reorders(evidence.operator(view)):
            message = f"`{operator_name(evidence.operator(view))}` moves elements between two steps, {consequence}"
            return view, message, "Do the elementwise steps first, and reorder their result where it is next read."
    return None


def _node_of(evidence: Evidence, step: Step) -> str | None:
    """Returns the post-grad node of a step that is no launch, if the plan names it."""
    if isinstance(step, plan.ReadSize | plan.CheckSizes):
        return step.node
    if isinstance(step, plan.External):
        return step.costs[0][0]
    inside = {name for inner in plan.walk([step]) if isinstance(inner, plan.Site) for name, _ in inner.costs}
    return next((name for name, names in evidence.control_flow.items() if not inside.isdisjoint(names)), None)
