"""Depthwise convolutions and pools. A thread takes a strip of neighbouring windows, and loads each element once."""

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.reduction import identity_of, working_type
from toolchain.compiler.codegen.triton.emit.scope import Scope, Span, emit_dependency_wait, program_ids, span
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count, extent
from toolchain.compiler.codegen.triton.scheduling.windows import sliding_window
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import Apply, Axis, Kernel, Reduction, Role, values_of
from toolchain.compiler.ir.sym import Sym

_UNROLLED_POINTS = 9  # of a window. A larger one has a loop over its rows.


def emit_strips(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    window = sliding_window(kernel)
    assert window is not None
    writer.reuses_values = True
    strips = Axis("strip", sym.ceildiv(window.along.extent, schedule.strip), Role.PARALLEL)
    # Strips that lie one above the other are in one program, and so share their rows in the L1 cache.
    order = (*window.others[:-1], strips, *window.others[-1:], window.channels)
    grid, (block,) = program_ids(writer, block=block_count(order, schedule.rows))
    points = span(order, schedule.rows, block, writer.lane("point", schedule.rows, 0))
    last = window.along.extent - schedule.strip  # the last strip ends with the axis, and may repeat some windows
    first = points.coordinates()[strips.name] * schedule.strip
    if window.along.extent % schedule.strip != 0:
        first = sym.axis(writer.let("first", writer.integer(sym.minimum(first, last)), points.lanes), last + 1)
    places = [Span((window.along,), first + k, points.lanes, 1) for k in range(schedule.strip)]
    scopes = [Scope(writer, kernel, points, place) for place in places]
    emit_dependency_wait(writer, schedule)

    ((position, reduction),) = values_of(kernel, Reduction).items()
    dtype = working_type(kernel, reduction)
    start = operators.constant(identity_of(kernel, reduction), dtype, [schedule.rows])
    totals = [writer.let("total", start, points.lanes) for _ in scopes]
    *outer, _ = kernel.with_role(Role.REDUCE)
    rows, width = extent(tuple(outer)), int(sym.bounds(window.across.extent)[1])
    unroll = rows if isinstance(rows, int) and rows * width <= _UNROLLED_POINTS else 1
    with writer.loop("step", rows, unroll=unroll) as step, writer.statement(position):
        for column in range(width):
            for scope, total in zip(scopes, totals):
                point = scope.within(span(tuple(outer), 1, step, 0), span((window.across,), 1, column, 0))
                writer.line(f"{total} = {_with_term(point, reduction, total)}")
    for scope, total in zip(scopes, totals):
        scope.define(position, operators.cast(total, dtype, reduction.dtype), scope.lanes)
        scope.run_effects(inner=False)
    return grid


def _with_term(point: Scope, reduction: Reduction, total: str) -> str:
    """Returns source for `total` combined with one point's term. A sum of products is fused, as in a contraction."""
    term = point.kernel.body[reduction.args[0]]
    if reduction.kind == "sum" and isinstance(term, Apply) and term.name == "mul" and term.dtype.is_float:
        return f"tl.fma({', '.join(map(point.value, term.args))}, {total})"
    value = operators.cast(point.value(reduction.args[0]), term.dtype, working_type(point.kernel, reduction))
    return f"combine_{reduction.kind}({total}, {value})"
