"""Small 16-bit products, in Gluon. A program holds its weights in registers before its inputs are ready.

Its warps share out the reduce block, in `slices`, and the columns. Operands are loaded just as the matrix instructions
take them, so the weights never pass through shared memory. The slices' sums meet there once.
"""

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.layouts import by_rows
from toolchain.compiler.codegen.triton.emit.prologue import emit_prologue, load_held
from toolchain.compiler.codegen.triton.emit.scope import Scope, program_ids, span
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count, doublings, extent
from toolchain.compiler.ir.loops import Dot, Kernel, Reduction, Role, values_of
from toolchain.compiler.ir.sym import Sym


def _operand_layouts(s: Schedule) -> tuple[str, str]:
    """Returns how the matrix instructions want a step's left and right operand to lie."""
    sharers, run = s.warps // s.slices, s.reduce // s.slices // 4
    own, across, by_slice = doublings(1, run), [run, 2 * run], doublings(4 * run, s.reduce)
    left: tuple[list, ...] = (
        [[0, k] for k in own] + [[row, 0] for row in doublings(8, s.rows)],
        [[0, k] for k in across] + [[row, 0] for row in (1, 2, 4)],
        [[0, 0] for _ in doublings(1, sharers)] + [[0, k] for k in by_slice],
        [],
        [s.rows, s.reduce],
    )
    right: tuple[list, ...] = (
        [[k, 0] for k in own] + [[0, column] for column in doublings(8 * sharers, s.columns)],
        [[k, 0] for k in across] + [[0, column] for column in (1, 2, 4)],
        [[0, column] for column in doublings(8, 8 * sharers)] + [[k, 0] for k in by_slice],
        [],
        [s.reduce, s.columns],
    )
    return f"gl.DistributedLinearLayout{left}", f"gl.DistributedLinearLayout{right}"


def emit_held(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    batch, rows, columns, reduce = map(kernel.with_role, (Role.PARALLEL, Role.ROW, Role.COLUMN, Role.REDUCE))
    dots = values_of(kernel, Dot)
    steps, column_blocks = block_count(reduce, schedule.reduce), block_count(columns, schedule.columns)
    assert isinstance(steps, int)
    left = next(iter(dots.values())).args[0]
    dtype, writer.rank = kernel.body[left].dtype, 2
    grid, (number, column_block, row_block) = program_ids(
        writer, batch=extent(batch), column_block=column_blocks, row_block=block_count(rows, schedule.rows)
    )
    of_left, of_right = (writer.constant("layout", text) for text in _operand_layouts(schedule))
    # Rows that are reduced, or that several warps read, are computed once and handed on through shared memory.
    is_staged = schedule.slices < schedule.warps or bool(values_of(kernel, Reduction))
    of_rows = writer.constant("layout", by_rows(schedule, schedule.reduce)) if is_staged else of_left
    of_slices = writer.constant("layout", by_rows(schedule, schedule.columns, schedule.slices))
    of_result = writer.constant("layout", f"gl.SliceLayout(0, {of_slices})")

    def scope(with_rows: str = "", with_columns: str = "") -> Scope:
        spans = [span(batch, 1, number, 0)]
        if with_rows:
            spans.append(span(rows, schedule.rows, row_block, writer.lane("row", schedule.rows, 0, with_rows)))
        if with_columns:
            lane = writer.lane("column", schedule.columns, 1, with_columns)
            spans.append(span(columns, schedule.columns, column_block, lane))
        return Scope(writer, kernel, *spans)

    def each_step(outer: Scope, dimension: int, layout: str) -> list[Scope]:
        lane = writer.lane("point", schedule.reduce, dimension, layout)
        return [outer.within(span(reduce, schedule.reduce, step, lane)) for step in range(steps)]

    def operand(step: Scope, k: int) -> str:
        return step.tile(k, dtype, step.lanes, step.spans[-1].inside, 0)

    own_rows, result = scope(with_rows=of_rows), scope(of_result, of_result)
    lefts, rights = each_step(own_rows, 1, of_rows), each_step(scope(with_columns=of_right), 0, of_right)
    load_held(lefts, rights, result, schedule)
    emit_prologue(own_rows, lefts, column_block, column_blocks)
    tiles = [operand(step, left) for step in lefts]
    if is_staged:
        shape = [steps, schedule.rows, schedule.reduce]
        swizzle = f"gl.SwizzledSharedLayout({min(32, schedule.reduce // 2)}, 1, 2, [1, 0])"
        staging = writer.let("staging", f"gl.allocate_shared_memory({operators.type_name(dtype)}, {shape}, {swizzle})")
        for step, tile in enumerate(tiles):
            writer.line(f"{staging}.index({step}).store({tile})")
        tiles = [f"{staging}.index({step}).load({of_left})" for step in range(steps)]
    warps = [schedule.slices, 1, schedule.warps // schedule.slices]
    of_sums = writer.constant("layout", f"gl.NVMMADistributedLayout([2, 0], {warps}, [1, 16, 8])")
    zeros = f"{[schedule.slices, schedule.rows, schedule.columns]}, 0, tl.float32, {of_sums}"
    totals = {k: writer.let("total", f"gl.full({zeros})") for k in dots}
    for tile, right in zip(tiles, rights):
        tile = writer.let("left", tile)
        for k, total in totals.items():
            weights = operand(right, dots[k].args[1])
            with writer.statement(k):
                writer.line(f"{total} = add_by_slices({tile}, {weights}, {total}, {of_sums})")
    for k, total in totals.items():
        result.define(k, f"gl.sum(gl.convert_layout({total}, {of_slices}), 0)", result.lanes)
    result.run_effects(inner=False)
    return grid
