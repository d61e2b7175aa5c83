"""Reductions over segments whose ends come from the data. A program loops for as long as its longest segment lasts."""

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.reduction import RowBlock, identity_of, working_type
from toolchain.compiler.codegen.triton.emit.scope import Span
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Kernel, SegmentReduction, values_of
from toolchain.compiler.ir.sym import Sym


def emit_segments(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    ((k, reduction),) = values_of(kernel, SegmentReduction).items()
    rows = RowBlock(writer, kernel, schedule)
    outer, lanes = rows.outer, rows.first.lanes
    outer.begin(schedule)
    outer.hoist(reduction.args)

    def limit(stem: str, position: int) -> str:
        tile = outer.tile(position, DType.I64, outer.lanes, outer.inside(outer.lanes), 0)
        return writer.let(stem, tile, outer.lanes, wide=True)

    start, stop = limit("start", reduction.args[1]), limit("stop", reduction.args[2])
    longest = f"tl.max({stop} - {start})" if outer.lanes else f"{stop} - {start}"
    dtype, identity = working_type(kernel, reduction), identity_of(kernel, reduction)
    total = writer.let("total", operators.constant(identity, dtype, rows.shape))
    with writer.block(f"for passed in range(0, {longest}, {schedule.reduce})"), writer.statement(k):
        position = sym.size(writer.let("position", f"{start} + passed + {writer.integer(rows.lane)}", lanes, wide=True))
        inside = sym.lt(position, sym.size(stop))
        terms = outer.within(Span(rows.axes, position, lanes, inside)).tile(
            reduction.args[0], dtype, lanes, inside, identity
        )
        writer.line(f"{total} = combine_{reduction.kind}({total}, {terms})")
    outer.define(k, operators.cast(rows.across_lanes(total, reduction.kind), dtype, reduction.dtype), outer.lanes)
    outer.run_effects(inner=False)
    return rows.grid
