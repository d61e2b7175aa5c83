"""Block sizes and warps for the kernels that use no matrix units. `tiling.py` has those for the others."""

import math

from toolchain.compiler.codegen.triton.scheduling.atomics import needs_swap_loop
from toolchain.compiler.codegen.triton.scheduling.estimates import (
    contiguous_axes,
    largest_count,
    typical,
    typical_count,
)
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, extent, power_of_two
from toolchain.compiler.codegen.triton.scheduling.windows import sliding_window
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.graph import SolveTriangular
from toolchain.compiler.ir.loops import (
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
    lookups,
    values_of,
)

_LONGEST_HELD_ROW = 8192
_LONGEST_HELD_COLUMN = 128
_LONGEST_NETWORK = 512
SORT_RUN = 8 * _LONGEST_NETWORK
TALLEST_PANEL = 512  # rows of an LU factorisation that a program's registers hold


def schedule_pointwise(kernel: Kernel, gpu: Gpu) -> Schedule:
    """Returns flat blocks, or two-dimensional tiles if much of the traffic runs along a second axis."""
    if needs_swap_loop(kernel):
        return Schedule(rows=32, warps=1)  # one element to a thread: Triton would repeat a swap in spare threads
    points, most = typical_count(kernel, *Role), largest_count(kernel, *Role)
    traffic = list(contiguous_axes(kernel).items())
    if len(traffic) > 1 and 4 * traffic[1][1] >= points and points > 4096:
        lengths = {axis.name: typical(kernel, axis.extent) for axis in kernel.axes}
        across, innermost = sorted((traffic[0][0], traffic[1][0]), key=lambda name: lengths[name])
        area = 2048 if points > 2048 * gpu.processors else 1024
        columns = power_of_two(lengths[across], 32)
        return Schedule(rows=area // columns, columns=columns, across=across, innermost=innermost)
    largest = 2048 if points >= 65536 * gpu.processors else 1024  # fewer blocks to launch
    block = power_of_two(most, max(256, power_of_two(points / (2 * gpu.processors), largest)))
    return Schedule(rows=block, warps=min(4, max(1, block // 128)), innermost=traffic[0][0] if traffic else "")


def schedule_reduction(kernel: Kernel, limit: float, gpu: Gpu) -> Schedule:
    """Returns the schedule of a reduction or a scan, for launches of up to `limit` rows."""
    rows, length = min(typical_count(kernel, Role.PARALLEL), limit), typical_count(kernel, Role.REDUCE)
    most_rows, longest = largest_count(kernel, Role.PARALLEL), largest_count(kernel, Role.REDUCE)
    parallel = {axis.name for axis in kernel.with_role(Role.PARALLEL)}
    fastest = next(iter(contiguous_axes(kernel)), "")
    if fastest in parallel:
        if tiled := _window_tiles(kernel, fastest, rows, gpu):
            return tiled
        if len(values_of(kernel, Reduction)) > 1 and 16 < longest <= _LONGEST_HELD_COLUMN:  # read once for all stages
            block, points = power_of_two(most_rows, 32), power_of_two(longest)
            return Schedule(rows=block, reduce=points, warps=_warps(block * points // 4), innermost=fastest)
        if length <= 16 or rows >= 256 * gpu.processors:  # each thread reduces its own rows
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
    rows_to_fill_warp = 256 // points
    shared = power_of_two(math.ceil(rows / (6 * gpu.processors)))  # rows in a program, if there are many
    block = power_of_two(most_rows, max(1, rows_to_fill_warp, min(2048 // points, shared)))
    return Schedule(rows=block, reduce=points, warps=_warps(block * points // (2 if points == 512 else 1)))


def schedule_strips(kernel: Kernel, limit: float, gpu: Gpu) -> Schedule | None:
    """Returns strips for a sliding window with enough results to fill the GPU, and None for other reductions."""
    window = sliding_window(kernel)
    if window is None:
        return None
    rows = min(typical_count(kernel, Role.PARALLEL), limit)
    length, fewest = typical(kernel, window.along.extent), sym.bounds(window.along.extent)[0]
    fitting = [n for n in range(2, 9) if n <= fewest and rows >= 256 * n * gpu.processors]
    strip = min(fitting, key=lambda n: math.ceil(length / n) * (n + 2), default=1)
    return Schedule(rows=512, strip=strip) if fitting else None


def _window_tiles(kernel: Kernel, fastest: str, rows: float, gpu: Gpu) -> Schedule | None:
    """Returns tiles of positions by channels for a large depthwise convolution, or None for other reductions.

    The windows in such a tile overlap, and share their weights.
    """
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


def schedule_sort(kernel: Kernel) -> Schedule:
    """Returns a sorting network for short rows of up to 32-bit keys. Other rows are ranked by counting."""
    (ranking,) = values_of(kernel, Ranking).values()
    longest = largest_count(kernel, Role.REDUCE)
    points = max(2, power_of_two(longest))
    if longest <= _LONGEST_NETWORK and kernel.body[ranking.args[0]].dtype.size <= 4:
        rows = power_of_two(largest_count(kernel, Role.PARALLEL), max(1, 256 // points))
        return Schedule(rows=rows, reduce=points, warps=max(1, rows * points // 128))
    return Schedule(rows=min(points, 32), reduce=min(points, 128), by_counting=True)


def schedule_key_sort(kernel: Kernel) -> Schedule:
    """Returns a schedule in which a program sorts or merges `reduce` keys, and each thread holds `depth`."""
    merges = list(values_of(kernel, Merged).values())
    points = min(merges[0].unit, 2048) if merges else max(2, power_of_two(largest_count(kernel, Role.REDUCE)))
    held = min(16, max(2, points // 32))
    return Schedule(rows=1, reduce=points, depth=held, warps=max(1, points // held // 32))


def schedule_segments(kernel: Kernel, gpu: Gpu) -> Schedule:
    """Gives each thread its own segment, unless segments are long and too few to fill the GPU."""
    (reduction,) = values_of(kernel, SegmentReduction).values()
    segments = extent(tuple(axis for axis in kernel.axes if axis.name in kernel.varies[reduction.args[1]]))
    length = typical_count(kernel, Role.REDUCE) / typical(kernel, segments)
    if length <= 32 or typical_count(kernel, Role.PARALLEL) >= 2048 * gpu.processors:
        return Schedule(rows=power_of_two(largest_count(kernel, Role.PARALLEL), 128), warps=1)
    points = power_of_two(length / 4, 64)
    rows = power_of_two(largest_count(kernel, Role.PARALLEL), 32)
    return Schedule(rows=rows, reduce=points, warps=_warps(rows * points))


def schedule_fourier(kernel: Kernel, gpu: Gpu) -> Schedule:
    """Returns a schedule in which each thread holds one butterfly, whose largest radix is `depth`."""
    value = next(iter(values_of(kernel, Fourier).values()))
    length, radix = int(sym.bounds(value.op.length)[1]), 64 // value.dtype.size
    if length == 2 * radix**3:  # larger butterflies save a stage
        radix *= 2
    parallel = [name for name in contiguous_axes(kernel) if name in {a.name for a in kernel.with_role(Role.PARALLEL)}]
    fewest_rows = min(16, max(1, 512 * radix // length)) if parallel else 1  # so that a strided access fills sectors
    filling = power_of_two(typical_count(kernel, Role.PARALLEL) / (2 * gpu.processors))
    rows = max(fewest_rows, min(128 * radix // length, max(filling, 32 * radix // length)))
    rows = power_of_two(largest_count(kernel, Role.PARALLEL), rows)
    warps = max(1, rows * length // (32 * radix))
    return Schedule(rows=rows, reduce=length, depth=radix, warps=warps, innermost=parallel[0] if parallel else "")


def schedule_factor(kernel: Kernel) -> Schedule:
    """Gives each thread one column of a solve, or one row of a factorisation."""
    (value,) = values_of(kernel, Factored).values()
    if isinstance(value.op, SolveTriangular):
        return Schedule(rows=32, warps=1)
    height = max(2, power_of_two(largest_count(kernel, Role.ROW)))
    if height <= 32:
        return Schedule(rows=32 // height, reduce=height, warps=1)
    width = power_of_two(sym.bounds(extent(kernel.with_role(Role.COLUMN)))[1])
    return Schedule(rows=1, columns=width, reduce=height, warps=min(16, max(1, height * width // 512)))
