"""Matrix products and convolutions. A convolution is the same loop: its window is part of the operand's offset."""

from toolchain.compiler.codegen.triton import operators
from toolchain.compiler.codegen.triton.schedule import Schedule, extent
from toolchain.compiler.codegen.triton.scope import (
    Scope,
    block_count,
    effect_roots,
    program_ids,
    span,
    values_of,
)
from toolchain.compiler.codegen.triton.writer import Writer
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Dot, Kernel, Role
from toolchain.compiler.ir.sym import Sym

# A split product's workspace starts with one int32 counter per tile, zero between launches. Partial sums follow.
SPLIT_TILES = 1024


def dot(a: str, b: str, total: str, dtype: DType, schedule: Schedule) -> str:
    """`total + a @ b` for operands of type `dtype`."""
    options = {DType.F32: f', input_precision="{schedule.precision}"', DType.F64: ", out_dtype=tl.float64"}
    return f"tl.dot({a}, {b}, {total}{options.get(dtype, '')})"


def workspace_bytes(kernel: Kernel, schedule: Schedule, programs: int) -> int:
    sums = sum(value.dtype.size for value in values_of(kernel, Dot).values())
    return 0 if schedule.split == 1 else 4 * SPLIT_TILES + programs * schedule.rows * schedule.columns * sums


def emit_contraction(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    parallel, rows, columns, reduce = map(kernel.with_role, (Role.PARALLEL, Role.ROW, Role.COLUMN, Role.REDUCE))
    writer.rank = 2
    tiles = {"row_block": block_count(rows, schedule.rows), "column_block": block_count(columns, schedule.columns)}
    order = dict(reversed(tiles.items())) if schedule.rows_first else tiles
    grid, (batch, slow, fast, part) = program_ids(writer, batch=extent(parallel), **order, part=schedule.split)
    row_block, column_block = (fast, slow) if schedule.rows_first else (slow, fast)
    row, column = writer.lane("row", schedule.rows, 0), writer.lane("column", schedule.columns, 1)
    row_span, column_span = (
        span(rows, schedule.rows, row_block, row),
        span(columns, schedule.columns, column_block, column),
    )
    tile = Scope(writer, kernel, span(parallel, 1, batch, 0), row_span, column_span)
    a_lane, b_lane = writer.lane("a_point", schedule.reduce, 1), writer.lane("b_point", schedule.reduce, 0)
    steps = block_count(reduce, schedule.reduce) // schedule.split
    dots = values_of(kernel, Dot)

    tile.begin(schedule, effect_roots(kernel) if schedule.early_epilogue else ())
    tile.hoist(k for value in dots.values() for k in value.args)
    shape = writer.shape(tile.lanes)
    totals = {k: writer.let("total", operators.constant(0, value.dtype, shape)) for k, value in dots.items()}
    with writer.loop("step", steps) as step:
        a_span, b_span = (span(reduce, schedule.reduce, part * steps + step, lane) for lane in (a_lane, b_lane))
        a_scope, b_scope = tile.within(a_span), tile.within(b_span)
        first = next(iter(dots.values())).args[0]
        dtype = kernel.body[first].dtype
        a = a_scope.tile(first, dtype, row_span.lanes | a_span.lanes, a_span.inside, 0)
        for k, value in dots.items():
            b = b_scope.tile(value.args[1], dtype, column_span.lanes | b_span.lanes, b_span.inside, 0)
            writer.line(f"{totals[k]} = {dot(a, b, totals[k], dtype, schedule)}")

    if schedule.split == 1:
        _finish(tile, totals)
    else:
        slow_count, fast_count = order.values()
        number = (batch * slow_count + slow) * fast_count + fast
        _join_parts(tile, totals, schedule, number, part, row * schedule.columns + column)
    return grid


def _finish(tile: Scope, totals: dict[int, str]) -> None:
    for k, total in totals.items():
        tile.define(k, total, tile.lanes)
    tile.run_effects(inner=False)


def _join_parts(tile: Scope, totals: dict[int, str], schedule: Schedule, number: Sym, part: Sym, lane: Sym) -> None:
    """Every part leaves its sums in the workspace. The last to arrive adds them in order, so results repeat."""
    writer, area = tile.writer, schedule.rows * schedule.columns
    dtype = operators.type_name(tile.kernel.body[next(iter(totals))].dtype)
    base = f"(workspace + {SPLIT_TILES}).to(tl.pointer_type({dtype}))"
    sums = writer.let("sums", writer.address(base, number * schedule.split * len(totals) * area + lane))
    for i, total in enumerate(totals.values()):
        writer.line(f"tl.store({writer.address(sums, (part * len(totals) + i) * area)}, {total})")
    writer.line("tl.debug_barrier()")
    counter = writer.let("counter", writer.address("workspace", number))
    with writer.block(f'if tl.atomic_add({counter}, 1, sem="acq_rel") == {schedule.split - 1}'):
        writer.line(f"tl.store({counter}, 0)")
        joined = {}
        for i, k in enumerate(totals):
            offsets = [(j * len(totals) + i) * area for j in range(schedule.split)]
            joined[k] = " + ".join(f'tl.load({sums} + {offset}, cache_modifier=".cg")' for offset in offsets)
        _finish(tile, joined)
