"""Chooses schedules from the kernel and the GPU alone, so that a build needs no GPU and always gives the same code."""

import math
from dataclasses import dataclass, replace

from toolchain.compiler.codegen.triton.scheduling.codes import coded_operands
from toolchain.compiler.codegen.triton.scheduling.cublaslt import library_product
from toolchain.compiler.codegen.triton.scheduling.estimates import (
    largest_count,
    typical,
    typical_count,
)
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.held import choose_held
from toolchain.compiler.codegen.triton.scheduling.loop_schedules import (
    schedule_factor,
    schedule_fourier,
    schedule_key_sort,
    schedule_pointwise,
    schedule_reduction,
    schedule_segments,
    schedule_sort,
    schedule_strips,
)
from toolchain.compiler.codegen.triton.scheduling.matrices import misaligned_result, plain_operands
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count, extent
from toolchain.compiler.codegen.triton.scheduling.specialised import choose_attention, choose_product
from toolchain.compiler.codegen.triton.scheduling.streamed import StreamedSchedules
from toolchain.compiler.codegen.triton.scheduling.tiling import ProductShape, tile_attention, tile_product
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import (
    Apply,
    Attend,
    Dot,
    Kernel,
    Kind,
    Reduction,
    Role,
    effect_roots,
    values_of,
)
from toolchain.compiler.ir.scalars import SCALAR_OPS
from toolchain.compiler.ir.sym import Sym

_ROW_CLASSES = (1, 256, 2048)  # a product with dynamic rows gets a schedule for up to each of these counts
_STREAMED_ROW_CLASSES = (1, 16, 64, 512)  # with quantised weights, a few rows gain most from a tile of their own
_TYPICAL_CONTEXT = 8192  # keys, if their number is dynamic
_FEWEST_KEYS_IN_A_PART = 256
_LIBRARY_MULTIPLY_ADDS = 1 << 37  # from here on, cuBLASLt's clusters gain some percent under the power limit


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    most_rows: float = math.inf  # it serves launches with up to this many `varying_rows`, unless an earlier one does
    # If the heuristic chose a special kernel: the schedule of the one that always serves.
    general: Schedule | None = None


def varying_rows(kernel: Kernel) -> Sym:
    """Returns the count of rows by which a launch picks one of the kernel's choices at run time."""
    return extent(kernel.with_role(*((Role.ROW,) if kernel.kind is Kind.CONTRACTION else (Role.PARALLEL, Role.ROW))))


def choose(kernel: Kernel, gpu: Gpu, tf32: bool) -> list[Choice]:
    """Returns the kernel's schedules, by rising `most_rows`. There are several only if its rows are dynamic."""
    limits: tuple[int, ...] = ()
    if kernel.kind is Kind.CONTRACTION:
        limits = _STREAMED_ROW_CLASSES if coded_operands(kernel) else _ROW_CLASSES
    elif kernel.kind is Kind.ATTENTION:
        limits = (16 * gpu.processors, 64 * gpu.processors, 256 * gpu.processors)
    elif kernel.kind is Kind.REDUCTION:
        limits = (6 * gpu.processors,)
    fewest, most = sym.bounds(varying_rows(kernel))
    choices: list[Choice] = []
    for limit in (*(limit for limit in limits if fewest <= limit < most), most):
        schedule = replace(_schedule(kernel, limit, gpu, tf32), overlap=gpu.overlaps_launches)
        choice = Choice(schedule, limit)
        if special := _special_schedule(kernel, limit, limit == most, schedule, gpu):
            choice = Choice(replace(special, overlap=schedule.overlap, precision=schedule.precision), limit, schedule)
        if choices and choices[-1].schedule == choice.schedule:
            choices.pop()
        choices.append(choice)
    return choices


def _special_schedule(kernel: Kernel, limit: float, is_last: bool, general: Schedule, gpu: Gpu) -> Schedule | None:
    """Returns the schedule of a kernel that suits only some sizes and layouts, if it is the faster here."""
    if kernel.kind is Kind.CONTRACTION:
        p = describe_product(kernel, limit, None)
        found = StreamedSchedules(kernel, p, limit, gpu).best()
        found = found or choose_held(p, general, gpu) or choose_product(kernel, p, gpu)
        if found and p.multiply_adds >= _LIBRARY_MULTIPLY_ADDS and library_product(kernel):
            return replace(found, library=0)
        return found
    if kernel.kind is Kind.ATTENTION:
        return choose_attention(kernel, gpu) if is_last else None
    return schedule_strips(kernel, limit, gpu)


def _schedule(kernel: Kernel, limit: float, gpu: Gpu, tf32: bool) -> Schedule:
    if kernel.kind is Kind.CONTRACTION:
        p = describe_product(kernel, limit, None)
        return replace(tile_product(p, gpu), precision=_precision(tf32, p.batch * p.rows * p.columns * p.length))
    if kernel.kind is Kind.ATTENTION:
        return _attention(kernel, limit, gpu, tf32)
    if kernel.kind is Kind.SORT:
        return schedule_sort(kernel)
    if kernel.kind is Kind.KEY_SORT:
        return schedule_key_sort(kernel)
    if kernel.kind is Kind.SEGMENTS:
        return schedule_segments(kernel, gpu)
    if kernel.kind is Kind.FOURIER:
        return schedule_fourier(kernel, gpu)
    if kernel.kind is Kind.FACTOR:
        return schedule_factor(kernel)
    if kernel.kind in (Kind.POINTWISE, Kind.SCATTER):
        return schedule_pointwise(kernel, gpu)
    return schedule_reduction(kernel, limit, gpu)


def shrink(schedule: Schedule) -> Schedule | None:
    """Returns a schedule that needs less shared memory, or None if there is none."""
    if schedule.consumers or schedule.streamed:
        return replace(schedule, stages=schedule.stages - 1) if schedule.stages > 2 else None
    if schedule.held:
        return replace(schedule, columns=schedule.columns // 2) if schedule.columns > 16 else None
    if schedule.stages > 2:
        return replace(schedule, stages=schedule.stages - 1)
    blocks = {name: getattr(schedule, name) for name in ("reduce", "rows", "depth", "columns")}
    name = max(blocks, key=lambda name: blocks[name])
    if blocks[name] > 16:
        return replace(schedule, split=1, **{name: blocks[name] // 2})
    return replace(schedule, stages=1) if schedule.stages > 1 else None


def _precision(tf32: bool, work: int) -> str:
    """Returns `tl.dot`'s precision for float32.

    Three TF32 products have float32's accuracy. A tiny product does not need the matrix units.
    """
    if tf32:
        return "tf32"
    return "tf32x3" if work > 1 << 18 else "ieee"


def describe_product(kernel: Kernel, limit: float, rows: int | None) -> ProductShape:
    """Returns the product's sizes for launches of up to `limit` rows. With no `rows`, it takes a typical count."""
    dots = list(values_of(kernel, Dot).values())
    batch, columns, length = (typical_count(kernel, role) for role in (Role.PARALLEL, Role.COLUMN, Role.REDUCE))
    fewest, most = sym.bounds(varying_rows(kernel))
    usual = int(limit) if fewest == most else int(max(fewest, min(limit, 4 * _ROW_CLASSES[-1]) / 2, 1))
    epilogue = kernel.needed_for(effect_roots(kernel, inner=False))
    misaligned = misaligned_result(kernel)
    rows, grouped = rows or usual, bool(kernel.with_role(Role.DEPTH))
    if grouped:  # as if the groups were of equal size. Any may hold several rows.
        batch = min(typical_count(kernel, Role.DEPTH), rows)
        rows = max(2, math.ceil(rows / batch))
    return ProductShape(
        batch=batch,
        rows=rows,
        columns=columns,
        length=length,
        run=typical(kernel, kernel.with_role(Role.REDUCE)[-1].extent),
        dots=len(dots),
        dtype=kernel.body[dots[0].args[0]].dtype,
        epilogue=sum(SCALAR_OPS[value.name].cost for k, value in values_of(kernel, Apply).items() if k in epilogue),
        may_split=isinstance(extent(kernel.with_role(Role.PARALLEL, Role.COLUMN, Role.REDUCE)), int)
        and limit <= 2 * usual + 1
        and not grouped,
        may_hold=isinstance(extent(kernel.with_role(Role.REDUCE)), int) and not grouped,
        prologue=bool(values_of(kernel, Reduction)),
        plain=plain_operands(kernel) is not None,
        skew=misaligned.vector if misaligned else 1,
        code_bits=dots[0].encoding.bits if dots[0].encoding else 0,
        grouped=grouped,
    )


def _attention(kernel: Kernel, limit: float, gpu: Gpu, tf32: bool) -> Schedule:
    (attend,) = values_of(kernel, Attend).values()
    batch, rows, columns, keys, depth = (typical_count(kernel, role) for role in Role)
    dtype = kernel.body[attend.args[0]].dtype
    batch = max(1, int(min(batch * rows, limit)) // rows)
    masked = attend.causal or not isinstance(extent(kernel.with_role(Role.REDUCE)), int)
    schedule = tile_attention(batch, rows, columns, keys, depth, dtype, masked, gpu)
    schedule = replace(schedule, precision=_precision(tf32, batch * rows * keys * depth))
    return schedule if attend.causal else replace(schedule, split=_key_parts(kernel, schedule, gpu))


def _key_parts(kernel: Kernel, schedule: Schedule, gpu: Gpu) -> int:
    """How many programs share the keys of one block of queries, so that a few blocks still fill the GPU."""
    row_blocks = block_count(kernel.with_role(Role.ROW), schedule.rows)
    column_blocks = block_count(kernel.with_role(Role.COLUMN), schedule.columns)
    blocks = largest_count(kernel, Role.PARALLEL) * sym.bounds(row_blocks * column_blocks)[1]
    keys = min(largest_count(kernel, Role.REDUCE), _TYPICAL_CONTEXT if kernel.sizes else math.inf)
    most = min(2 * gpu.processors / max(blocks, 1), keys / _FEWEST_KEYS_IN_A_PART, 64)
    return 1 if most < 4 else 1 << (int(most).bit_length() - 1)  # rounded down to a power of two
