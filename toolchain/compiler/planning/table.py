"""Describes a plan's buffers for the artifact, where profiles and `tc verify` read them."""

from collections.abc import Sequence

from toolchain.compiler.ir import loops, plan, sym
from toolchain.compiler.ir.plan import Buffer, External, Launch, Plan, Step
from toolchain.trace.record.buffers import BufferRecord, BufferTable, LaunchWork
from toolchain.trace.record.formulas import Size


def buffer_table(whole: Plan) -> BufferTable:
    """`whole` may be the joined plan of several functions."""
    spans = _spans(whole.steps)
    positions = {buffer: position for position, buffer in enumerate(spans)}
    buffers = [
        BufferRecord(
            buffer.name,
            buffer.space.value,
            buffer.dtype.value,
            list(map(_size, buffer.shape)),
            _size(sym.product(buffer.shape) * buffer.dtype.size),
            _size(whole.offsets.get(buffer, buffer.position)),
            buffer.node,
            *span,
        )
        for buffer, span in spans.items()
    ]
    launches = [
        LaunchWork(
            [positions[buffer] for buffer, _ in plan.accesses(site)],
            [k for k, (_, written) in enumerate(plan.accesses(site)) if written],
            _size(site.flops),
            _size(site.bytes),
            _matrix_type(site),
            _rounds_left(site),
        )
        for site in whole.sites()
    ]
    return BufferTable(buffers, launches)


def _size(e: sym.Sym) -> Size:
    return e if isinstance(e, int) and abs(e) < 2**63 else str(e)


def _spans(steps: Sequence[Step]) -> dict[Buffer, tuple[int, int]]:
    """Returns the first and last handle at which each buffer is needed.

    A buffer from before a loop that is used inside it is needed until the loop ends.
    """
    spans: dict[Buffer, tuple[int, int]] = {}
    now = 1

    def use(buffers: Sequence[Buffer]) -> None:
        spans.update({buffer: (spans.get(buffer, (now,))[0], now) for buffer in buffers})

    def visit(region: Sequence[Step]) -> None:
        nonlocal now
        for step in region:
            now = step.handle if isinstance(step, plan.Site) else now
            looped = plan.walk([step]) if isinstance(step, plan.Loop | plan.Repeat) else ()
            taken_in = [buffer for inner in looped for buffer, _ in plan.accesses(inner) if buffer in spans]
            use([buffer for buffer, _ in plan.accesses(step)])
            for nested in plan.regions(step):
                visit(nested)
            use(taken_in)

    visit(steps)
    return spans


def _rounds_left(site: Launch | External) -> bool:
    dots = loops.values_of(site.kernel, loops.Dot).values() if isinstance(site, Launch) else ()
    return any(dot.encoding and dot.encoding.rounds_left for dot in dots)


def _matrix_type(site: Launch | External) -> str | None:
    """Returns the dtype of the operands of the launch's product or attention, or None if it has neither."""
    body = site.kernel.body if isinstance(site, Launch) else ()
    products = (value for value in body if isinstance(value, loops.Dot | loops.Attend))
    return next((body[value.operands[0]].dtype.value for value in products), None)
