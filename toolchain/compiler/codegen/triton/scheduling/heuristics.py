"""Chooses schedules from the kernel and the GPU alone, so that a build needs no GPU and always gives the same code."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace

from toolchain.compiler.codegen.triton.scheduling.atomics import needs_swap_loop
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.matrices import misaligned_result, plain_operands
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count, extent, power_of_two
from toolchain.compiler.codegen.triton.scheduling.tiling import ProductShape, tile_attention, tile_product
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.graph import SolveTriangular
from toolchain.compiler.ir.loops import (
    Apply,
    Attend,
    Dot,
    Factored,
    Fourier,
    Kernel,
    Kind,
    Load,
    Merged,
    Ranking,
    Reduction,
    Role,
    SegmentReduction,
    Store,
    effect_roots,
    lookups,
    steps_by_one,
    values_of,
)
from toolchain.compiler.ir.scalars import SCALAR_OPS
from toolchain.compiler.ir.sym import Sym

_ROW_CLASSES = (1, 256, 2048)  # of a product
_TYPICAL_SIZE = 256  # of a dynamic size, as far as its range allows
_TYPICAL_CONTEXT = 8192  # keys, if their number is dynamic
_FEWEST_KEYS_IN_A_PART = 256
_LONGEST_HELD_ROW = 8192
_LONGEST_NETWORK = 512
SORT_RUN = 8 * _LONGEST_NETWORK
TALLEST_PANEL = 512  # rows of an LU factorisation that a program's registers hold


@dataclass(frozen=True)
class Choice:
    schedule: Schedule
    most_rows: float = math.inf  # it serves launches with up to this many `varying_rows`, unless an earlier one does


def varying_rows(kernel: Kernel) -> Sym:
    return extent(kernel.with_role(*((Role.ROW,) if kernel.kind is Kind.CONTRACTION else (Role.PARALLEL, Role.ROW))))


def choose(kernel: Kernel, gpu: Gpu, tf32: bool) -> list[Choice]:
    """A kernel whose rows vary gets a schedule for up to each of a few limits, and one for more."""
    limits: tuple[int, ...] = ()
    if kernel.kind is Kind.CONTRACTION:
        limits = _ROW_CLASSES
    elif kernel.kind is Kind.ATTENTION:
        limits = (16 * gpu.processors, 64 * gpu.processors)
    elif kernel.kind is Kind.REDUCTION:
        limits = (6 * gpu.processors,)
    fewest, most = sym.bounds(varying_rows(kernel))
    choices: list[Choice] = []
    for limit in (*(limit for limit in limits if fewest <= limit < most), most):
        schedule = replace(_schedule(kernel, limit, gpu, tf32), overlap=gpu.overlaps_launches)
        if choices and choices[-1].schedule == schedule:
            choices.pop()
        choices.append(Choice(schedule, limit))
    return choices


def _schedule(kernel: Kernel, limit: float, gpu: Gpu, tf32: bool) -> Schedule:
    if kernel.kind is Kind.CONTRACTION:
        p = describe_product(kernel, limit, None)
        return replace(tile_product(p, gpu), precision=_precision(tf32, p.batch * p.rows * p.columns * p.length))
    if kernel.kind is Kind.ATTENTION:
        return _attention(kernel, limit, gpu, tf32)
    if kernel.kind is Kind.SORT:
        return _sort(kernel)
    if kernel.kind is Kind.KEY_SORT:
        return _key_sort(kernel)
    if kernel.kind is Kind.SEGMENTS:
        return _segments(kernel, gpu)
    if kernel.kind is Kind.FOURIER:
        return _fourier(kernel, gpu)
    if kernel.kind is Kind.FACTOR:
        return _factor(kernel)
    return _pointwise(kernel, gpu) if kernel.kind in (Kind.POINTWISE, Kind.SCATTER) else _reduction(kernel, limit, gpu)


def shrink(schedule: Schedule) -> Schedule | None:
    """A schedule that needs less shared memory, for when the compiled kernel turns out not to fit."""
    if schedule.held:
        return replace(schedule, columns=schedule.columns // 2) if schedule.columns > 16 else None
    if schedule.stages > 2:
        return replace(schedule, stages=schedule.stages - 1)
    blocks = {name: getattr(schedule, name) for name in ("reduce", "rows", "depth", "columns")}
    name = max(blocks, key=lambda name: blocks[name])
    if blocks[name] > 16:
        return replace(schedule, split=1, **{name: blocks[name] // 2})
    return replace(schedule, stages=1) if schedule.stages > 1 else None


def typical(kernel: Kernel, e: Sym) -> int:
    sizes = {str(size): int(min(max(_TYPICAL_SIZE, size.lo), size.hi)) for size in kernel.sizes}
    return max(1, int(sym.bounds(sym.substitute(e, sizes))[1]))


def typical_count(kernel: Kernel, *roles: Role) -> int:
    return typical(kernel, extent(kernel.with_role(*roles)))


def _most(kernel: Kernel, *roles: Role) -> float:
    return sym.bounds(extent(kernel.with_role(*roles)))[1]


def _contiguous_axes(kernel: Kernel) -> Mapping[str, int]:
    """For each axis, the bytes of the accesses that are contiguous along it. The most come first."""
    accesses = [(load.offset, load.dtype) for load in values_of(kernel, Load).values()]
    accesses += [(e.offset, kernel.params[e.param].dtype) for e in kernel.effects if isinstance(e, Store)]
    traffic: Counter[str] = Counter()
    for offset, dtype in accesses:
        names = sym.names(offset).union(*(kernel.varies[k] for k in lookups(offset)))
        axes = [axis for axis in kernel.axes if axis.name in names]
        if axis := next((axis for axis in reversed(axes) if steps_by_one(offset, axis)), None):
            traffic[axis.name] += dtype.size * typical(kernel, extent(tuple(axes)))
    return dict(traffic.most_common())


def _pointwise(kernel: Kernel, gpu: Gpu) -> Schedule:
    if needs_swap_loop(kernel):
        return Schedule(rows=32, warps=1)  # one element to a thread: Triton would repeat a swap in spare threads
    points, most = typical_count(kernel, *Role), _most(kernel, *Role)
    traffic = list(_contiguous_axes(kernel).items())
    if len(traffic) > 1 and 4 * traffic[1][1] >= points and points > 4096:
        lengths = {axis.name: typical(kernel, axis.extent) for axis in kernel.axes}
        across, innermost = sorted((traffic[0][0], traffic[1][0]), key=lambda name: lengths[name])
        area = 2048 if points > 2048 * gpu.processors else 1024
        columns = power_of_two(lengths[across], 32)
        return Schedule(rows=area // columns, columns=columns, across=across, innermost=innermost)
    largest = 2048 if points >= 65536 * gpu.processors else 1024  # starting blocks would bound a long stream
    block = power_of_two(most, max(256, power_of_two(points / (2 * gpu.processors), largest)))
    return Schedule(rows=block, warps=min(4, max(1, block // 128)), innermost=traffic[0][0] if traffic else "")


def _reduction(kernel: Kernel, limit: float, gpu: Gpu) -> Schedule:
    rows, length = min(typical_count(kernel, Role.PARALLEL), limit), typical_count(kernel, Role.REDUCE)
    most_rows, longest = _most(kernel, Role.PARALLEL), _most(kernel, Role.REDUCE)
    parallel = {axis.name for axis in kernel.with_role(Role.PARALLEL)}
    fastest = next(iter(_contiguous_axes(kernel)), "")
    if fastest in parallel:
        if tiled := _window_tiles(kernel, fastest, rows, gpu):
            return tiled
        if length <= 16 or rows >= 256 * gpu.processors:  # each thread walks its own rows, and they never meet
            block = power_of_two(most_rows, max(128, power_of_two(rows / (4 * gpu.processors), 1024)))
            return Schedule(rows=block, warps=min(4, max(1, block // 64)), innermost=fastest)
        block = power_of_two(most_rows, max(16, power_of_two(rows / (2 * gpu.processors), 64)))
        points = power_of_two(longest, 4096 // block)
        return Schedule(rows=block, reduce=points, warps=_warps(block * points), innermost=fastest)
    gathers = any(lookups(load.offset) for load in values_of(kernel, Load).values())
    if gathers and longest <= 32 and rows >= 2048 * gpu.processors:  # short unaligned rows make no vectors
        return Schedule(rows=256)
    held = _LONGEST_HELD_ROW if length == longest and kernel.kind is Kind.REDUCTION else 1024
    points = power_of_two(longest) if longest <= held else power_of_two(length, 4096)
    fills_a_warp = 256 // points
    shared = power_of_two(math.ceil(rows / (6 * gpu.processors)))  # rows in a program, if there are many
    block = power_of_two(most_rows, max(1, fills_a_warp, min(2048 // points, shared)))
    return Schedule(rows=block, reduce=points, warps=_warps(block * points // (2 if points == 512 else 1)))


def _window_tiles(kernel: Kernel, fastest: str, rows: float, gpu: Gpu) -> Schedule | None:
    """For a depthwise convolution: tiles of positions by channels, whose windows overlap and which share weights."""
    axes = {axis.name: axis for axis in kernel.with_role(Role.PARALLEL)}
    inner = {axis.name for axis in kernel.with_role(Role.REDUCE)}
    read = [names for k in values_of(kernel, Load) if not (names := kernel.varies[k]).isdisjoint(inner)]
    channels = typical(kernel, axes[fastest].extent)
    if len(axes) < 2 or {fastest} not in [names - inner for names in read] or rows < 2048 * gpu.processors:
        return None
    columns = next((n for n in (64, 32, 16) if -channels % n <= channels // 8), 8)
    return Schedule(rows=1024 // columns, columns=columns, across=fastest)


def _warps(elements: int) -> int:
    return min(16, max(1, elements // 512))


def _sort(kernel: Kernel) -> Schedule:
    (ranking,) = values_of(kernel, Ranking).values()
    longest = _most(kernel, Role.REDUCE)
    points = max(2, power_of_two(longest))
    if longest <= _LONGEST_NETWORK and kernel.body[ranking.args[0]].dtype.size <= 4:
        rows = power_of_two(_most(kernel, Role.PARALLEL), max(1, 256 // points))
        return Schedule(rows=rows, reduce=points, warps=max(1, rows * points // 128))
    return Schedule(rows=min(points, 32), reduce=min(points, 128), by_counting=True)


def _key_sort(kernel: Kernel) -> Schedule:
    """Each thread holds `depth` keys."""
    merges = list(values_of(kernel, Merged).values())
    points = min(merges[0].unit, 2048) if merges else max(2, power_of_two(_most(kernel, Role.REDUCE)))
    held = min(16, max(2, points // 32))
    return Schedule(rows=1, reduce=points, depth=held, warps=max(1, points // held // 32))


def _segments(kernel: Kernel, gpu: Gpu) -> Schedule:
    """Each thread walks its own segment, unless they are too few to fill the GPU and long enough to share."""
    (reduction,) = values_of(kernel, SegmentReduction).values()
    segments = extent(tuple(axis for axis in kernel.axes if axis.name in kernel.varies[reduction.args[1]]))
    length = typical_count(kernel, Role.REDUCE) / typical(kernel, segments)
    if length <= 32 or typical_count(kernel, Role.PARALLEL) >= 2048 * gpu.processors:
        return Schedule(rows=power_of_two(_most(kernel, Role.PARALLEL), 128), warps=1)
    points = power_of_two(length / 4, 64)
    rows = power_of_two(_most(kernel, Role.PARALLEL), 32)
    return Schedule(rows=rows, reduce=points, warps=_warps(rows * points))


def _fourier(kernel: Kernel, gpu: Gpu) -> Schedule:
    """Each thread holds the elements of one butterfly, whose largest radix is `depth`."""
    value = next(iter(values_of(kernel, Fourier).values()))
    length, radix = int(sym.bounds(value.op.length)[1]), 64 // value.dtype.size
    if length == 2 * radix**3:  # larger butterflies save a stage
        radix *= 2
    parallel = [name for name in _contiguous_axes(kernel) if name in {a.name for a in kernel.with_role(Role.PARALLEL)}]
    fewest_rows = min(16, max(1, 512 * radix // length)) if parallel else 1  # so that a strided access fills sectors
    filling = power_of_two(typical_count(kernel, Role.PARALLEL) / (2 * gpu.processors))
    rows = max(fewest_rows, min(128 * radix // length, max(filling, 32 * radix // length)))
    rows = power_of_two(_most(kernel, Role.PARALLEL), rows)
    warps = max(1, rows * length // (32 * radix))
    return Schedule(rows=rows, reduce=length, depth=radix, warps=warps, innermost=parallel[0] if parallel else "")


def _factor(kernel: Kernel) -> Schedule:
    """A thread takes one column of a solve, or one row of a factorisation."""
    (value,) = values_of(kernel, Factored).values()
    if isinstance(value.op, SolveTriangular):
        return Schedule(rows=32, warps=1)
    height = max(2, power_of_two(_most(kernel, Role.ROW)))
    return Schedule(rows=max(1, 32 // height), reduce=height, warps=max(1, height // 32))


def _precision(tf32: bool, work: int) -> str:
    """Three TF32 products make one of float32's accuracy. Tiny products do not need the matrix units."""
    return "tf32" if tf32 else "tf32x3" if work > 1 << 18 else "ieee"


def describe_product(kernel: Kernel, limit: float, rows: int | None) -> ProductShape:
    """The product as launches of up to `limit` rows see it. With no `rows`, a typical count is taken."""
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
        may_hold=isinstance(extent(kernel.with_role(Role.REDUCE)), int),
        prologue=bool(values_of(kernel, Reduction)),
        plain=plain_operands(kernel) is not None,
        skew=misaligned.vector if misaligned else 1,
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
    blocks = (
        _most(kernel, Role.PARALLEL)
        * sym.bounds(
            block_count(kernel.with_role(Role.ROW), schedule.rows)
            * block_count(kernel.with_role(Role.COLUMN), schedule.columns)
        )[1]
    )
    keys = min(_most(kernel, Role.REDUCE), _TYPICAL_CONTEXT if kernel.sizes else math.inf)
    most = min(2 * gpu.processors / max(blocks, 1), keys / _FEWEST_KEYS_IN_A_PART, 64)
    return 1 if most < 4 else 1 << int(most).bit_length() - 1
