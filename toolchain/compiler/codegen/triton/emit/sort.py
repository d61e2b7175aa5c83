"""Sort kernels. Short rows go through a sorting network in registers.

In longer ones, and with 64-bit keys, each element finds its rank by counting the elements ahead of it. That is
quadratic work, so lowering/algorithms/sorting.py leaves it only the rows for which one launch is still the cheaper way.
"""

from dataclasses import replace

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.reduction import RowBlock
from toolchain.compiler.codegen.triton.emit.scope import Scope, program_ids, span
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Kernel, Ranking, Role, values_of
from toolchain.compiler.ir.sym import Sym


def emit_sort(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    return (_count_ranks if schedule.by_counting else _sort_in_registers)(writer, kernel, schedule)


def _keys(scope: Scope, ranking: Ranking) -> str:
    """Signed integers whose ascending order is the order wanted. Lanes past the end get the largest."""
    writer, points = scope.writer, scope.spans[-1]
    dtype = operators.widened(scope.kernel.body[ranking.args[0]].dtype)
    signed = DType(f"int{8 * dtype.size}")
    text = scope.tile(ranking.args[0], dtype, scope.lanes, 1, 0)
    if dtype.is_float:
        text = f"float_order({text}, {operators.type_name(signed)}, {signed.highest})"
    elif dtype.is_unsigned:
        text = f"({operators.cast(text, dtype, signed)} ^ {signed.lowest})"
    if ranking.descending:
        text += " ^ -1"
    if points.inside != 1:
        text = f"tl.where({writer.condition(points.inside)}, {text}, {signed.highest})"
    return writer.let("keys", text, scope.lanes)


def _sort_in_registers(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    ((k, ranking),) = values_of(kernel, Ranking).items()
    rows = RowBlock(writer, kernel, schedule)
    rows.begin(schedule)
    scope = rows.first
    # With the position in the low half, no two keys are equal, and so the sort is stable.
    tagged = writer.let("tagged", f"({_keys(scope, ranking)}.to(tl.int64) << 32) | {writer.integer(rows.lane)}")
    scope.define(k, f"tl.sort({tagged}) & {2**31 - 1}", scope.lanes)
    scope.run_effects(inner=True)
    return rows.grid


def _count_ranks(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    ((k, ranking),) = values_of(kernel, Ranking).items()
    parallel, axes = kernel.with_role(Role.PARALLEL), kernel.with_role(Role.REDUCE)
    writer.rank = 2
    grid, (row, number) = program_ids(writer, row=block_count(parallel, 1), block=block_count(axes, schedule.rows))
    outer = Scope(writer, kernel, span(parallel, 1, row, 0))
    own = span(axes, schedule.rows, number, writer.lane("own", schedule.rows, 0))
    other = writer.lane("other", schedule.reduce, 1)
    outer.begin(schedule)
    keys = _keys(outer.within(own), ranking)
    position = writer.let("position", writer.integer(own.position), own.lanes)
    ahead = writer.let("ahead", f"tl.full([{schedule.rows}, {schedule.reduce}], 0, {writer.index_type})")
    with writer.loop("step", block_count(axes, schedule.reduce)) as step:
        others = span(axes, schedule.reduce, step, other)
        rivals = _keys(outer.within(others), ranking)
        earlier = f"{writer.integer(others.position)} < {position}"
        writer.line(f"{ahead} += tl.where({earlier}, {rivals} <= {keys}, {rivals} < {keys}).to({writer.index_type})")
    rank = writer.let("rank", f"tl.sum({ahead}, 1, keep_dims=True)", own.lanes)
    scope = outer.within(replace(own, position=sym.axis(rank, axes[0].extent)))
    scope.define(k, f"{position}.to(tl.int64)", own.lanes)
    scope.run_effects(inner=True)
    return grid
