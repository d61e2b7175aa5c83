"""Tile sizes for the kernels that use the matrix units.

At the sizes of inference, a product is bound by how fast one multiprocessor can pull its operands out of the L2 cache.
So the best tiling is the one that gives the busiest multiprocessor the fewest bytes.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.rates import LoopRates
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, power_of_two
from toolchain.compiler.ir.dtypes import DType

_TILES = ((16, 16), (16, 32), (32, 16), (32, 32), (64, 16), (64, 32), (32, 64), (16, 64), (64, 64))
_TILES_FOR_MANY = ((16, 128), (32, 128), (128, 32), (64, 128), (128, 64), (128, 128))
_SPLITS = (1, 2, 3, 4, 6, 8)
_REGISTERS = 180  # of a thread, that held operands may fill
_HEAVY_EPILOGUE = 16  # instructions per element that only other programs' matrix work can hide
_HEAVIEST_EPILOGUE = 32  # from here on, the epilogue wants more warps than the product does


@dataclass(frozen=True)
class ProductShape:
    batch: int
    rows: int
    columns: int
    length: int
    run: int  # consecutive points of the reduce axes that are consecutive in memory: a convolution's channels
    dots: int
    dtype: DType
    epilogue: int  # its cost per element, as in `ScalarOp.cost`
    may_split: bool  # the steps and an upper bound on the tiles are known at build time
    may_hold: bool = False  # the steps are known at build time
    prologue: bool = False
    plain: bool = False  # the operands are aligned matrices
    skew: int = 1  # the schedule's, if the result's rows are misaligned
    code_bits: int = 0  # of a quantised weight
    grouped: bool = False  # each group of rows has weights of its own

    @property
    def decodes(self) -> bool:
        """Whether only the weights are quantised."""
        return self.code_bits > 0 and self.dtype.size > 1

    @property
    def is_narrow(self) -> bool:
        """Whether the matrix units outrun the loads of the operands, as they do for 16 bits and fewer."""
        return self.dtype.size <= 2

    @property
    def multiply_adds(self) -> int:
        return self.batch * self.rows * self.columns * self.length * self.dots

    def steps(self, schedule: Schedule) -> int:
        return math.ceil(self.length / schedule.reduce) // schedule.split

    def programs(self, schedule: Schedule) -> int:
        tiles = math.ceil(self.rows / schedule.rows) * math.ceil(self.columns / schedule.columns)
        return self.batch * tiles * schedule.split

    def step_bytes(self, rows: int, columns: int, reduce: int) -> int:
        return (rows + columns * self.dots) * reduce * self.dtype.size


def tile_product(p: ProductShape, gpu: Gpu) -> Schedule:
    if p.rows == 1 or p.prologue:
        return _one_row(p, gpu)[0]
    if p.is_narrow and p.dots == 1 and p.columns >= 128 and p.programs(Schedule(128, 128)) >= 4 * gpu.processors:
        large = _large(p, 128)
        if p.skew > 1 and -p.rows % (128 * p.skew) <= p.rows // 8:
            return _large(p, 256) if gpu.has_tma else large
        if p.plain and gpu.has_tma and p.skew == 1 and p.epilogue < min(p.length // 8, _HEAVIEST_EPILOGUE):
            return _persistent(large, gpu)
    if p.dtype is DType.F64 and p.dots == 1 and p.programs(Schedule(128, 64)) >= 2 * gpu.processors and p.length >= 256:
        return Schedule(128, 64, 32, stages=3, rows_first=p.rows < p.columns)
    return looped_schedules(p, gpu)[0]


def alternatives(p: ProductShape, gpu: Gpu) -> list[Schedule]:
    """Schedules that might beat `tile_product`'s."""
    if p.rows == 1 or p.prologue:
        return _one_row(p, gpu)[:8]
    found = looped_schedules(p, gpu)[:4]
    if p.programs(Schedule(128, 128)) < gpu.processors / 2:
        return found
    found.append(replace(found[0], warps=12 - found[0].warps))  # swaps 4 and 8
    if p.is_narrow and p.dots == 1:
        for large in (_large(p, columns) for columns in (128, 256) if columns < 2 * p.columns):
            found += [large, _persistent(large, gpu)] if p.plain else [large]
    return found


def _large(p: ProductShape, columns: int) -> Schedule:
    return Schedule(
        128, columns, 128 // p.dtype.size, warps=columns // 32, stages=3, rows_first=p.rows < p.columns, skew=p.skew
    )


def _persistent(schedule: Schedule, gpu: Gpu) -> Schedule:
    """Returns the schedule as a persistent kernel with TMA loads: a fixed number of programs loop over the tiles.

    With a skew that loop is not flattened, because Triton cannot flatten a loop whose body branches.
    """
    programs = gpu.processors * 8 // schedule.warps
    return replace(schedule, programs=programs, bulk_loads=True, flatten=schedule.skew == 1)


def _one_row(p: ProductShape, gpu: Gpu) -> list[Schedule]:
    """Returns the schedules for a product of one row, best first.

    Each thread loads 16 bytes of every column in a step, so that the sums need little more than warp shuffles.
    """
    costs = {}
    for warps, columns in itertools.product((1, 2, 4, 8), (2, 4, 8)):
        reduce = min(512 * warps // p.dtype.size, max(16, power_of_two(p.length)))
        steps = math.ceil(p.length / reduce)
        registers = 4 * columns * p.dots * (steps + 2)
        held = p.may_hold and (p.prologue or registers <= _REGISTERS)
        if columns == 2 or (registers <= _REGISTERS and columns < 2 * p.columns):
            s = Schedule(1, columns, reduce, warps=warps, held=held, early_epilogue=True)
            crowding = abs(math.log(p.programs(s) / (3 * gpu.processors))) / 2
            costs[s] = crowding + steps * reduce / p.length + registers / 400 + warps / 20 + (0 if held else 2)
    return sorted(costs, key=lambda s: costs[s])


def looped_schedules(p: ProductShape, gpu: Gpu) -> list[Schedule]:
    """Returns the schedules that loop over the reduce axes on the matrix units, fastest first by estimate."""
    return sorted(_candidates(p, gpu), key=lambda schedule: microseconds(p, schedule, gpu, gpu.rates.looped))


def _candidates(p: ProductShape, gpu: Gpu) -> Iterator[Schedule]:
    wants_small_tile = p.epilogue >= _HEAVY_EPILOGUE or p.length <= 256 or p.dots > 1
    most_accumulators = min(32768 // p.dtype.size, 8192 if wants_small_tile else 16384)
    for rows, columns in (*_TILES, *_TILES_FOR_MANY):
        wasteful = any(block > 16 and block >= 2 * n for block, n in ((rows, p.rows), (columns, p.columns)))
        if wasteful or rows * columns * p.dots > most_accumulators:
            continue
        tiles = p.programs(Schedule(rows, columns))
        for split in _SPLITS if p.may_split else (1,):
            if split == 1 or (tiles * split <= gpu.processors and rows * columns <= 8192):
                schedule = _pipelined(p, rows, columns, split, math.ceil(tiles * split / gpu.processors), gpu)
                if math.ceil(p.length / schedule.reduce) % split == 0:
                    yield schedule


def _pipelined(p: ProductShape, rows: int, columns: int, split: int, waves: int, gpu: Gpu) -> Schedule:
    """Returns the schedule for this tile, with its reduce block, warps and pipeline stages chosen.

    A program that has a multiprocessor to itself needs a deep pipeline to hide latency. Several hide each other's.
    """
    reduce, area = 128 // p.dtype.size, rows * columns * p.dots
    length = p.length // split
    if waves == 1 and p.is_narrow and length >= 1024 and area <= 2048 and p.run % (2 * reduce) == 0:
        reduce *= 2
    elif waves > 1 and p.run % reduce:
        reduce //= 2
    reduce = max(32 if p.dtype.size == 1 else 16, power_of_two(length, reduce))
    # Two programs fit on a multiprocessor, unless the tile is large and has it to itself.
    budget = gpu.shared_bytes * (0.6 if waves == 1 and area >= 8192 else 0.48)
    deepest = (8, 4, 3)[min(waves, 3) - 1] if p.is_narrow else 4
    stages = max(3, min(deepest, int(budget // p.step_bytes(rows, columns, reduce))))
    wants_more_warps = area >= 8192 and (p.epilogue >= _HEAVIEST_EPILOGUE or (area > 8192 and p.columns % 8 != 0))
    warps = 8 if wants_more_warps else 4
    if area <= 512 and p.dots == 1:
        warps = 2
    return Schedule(
        rows=rows,
        columns=columns,
        reduce=reduce,
        warps=warps,
        stages=min(stages, math.ceil(length / reduce) + 1),
        split=split,
        rows_first=p.rows < p.columns,
        early_epilogue=area <= 4096,
    )


def microseconds(p: ProductShape, s: Schedule, gpu: Gpu, rates: LoopRates) -> float:
    """Estimates the product's time under this schedule."""
    waves = math.ceil(p.programs(s) / gpu.processors)
    helpful = 3 if s.rows * s.columns * p.dots >= 8192 else 2
    resident = min(waves, helpful, max(1, gpu.shared_bytes // (p.step_bytes(s.rows, s.columns, s.reduce) * s.stages)))
    speed = (rates.bytes_alone, rates.bytes_with_two, rates.bytes_with_more)[resident - 1]
    speed *= rates.narrow_tile if s.rows < 64 else 1
    if not p.is_narrow:  # wider types are bound by arithmetic, and that wants many rows
        speed *= 0.4 if s.rows < 128 else 0.5
    loading = p.step_bytes(s.rows, s.columns, math.ceil(p.length / s.split)) / speed
    finishing = s.rows * s.columns * (p.epilogue + 4) * rates.epilogue
    joining = rates.split + s.split * s.rows * s.columns * p.dots * rates.partial_sum
    return waves * (rates.wave + loading + finishing) + (joining if s.split > 1 else 0)


def tile_attention(
    batch: int, rows: int, columns: int, keys: int, depth: int, dtype: DType, masked: bool, gpu: Gpu
) -> Schedule:
    """Returns attention's schedule. `masked` says that keys are masked at run time, which takes registers."""
    columns, depth = (max(16, power_of_two(n, 512 // dtype.size)) for n in (columns, depth))
    width = max(columns, depth)

    def programs(block: int) -> int:
        return batch * math.ceil(rows / block)

    if not dtype.is_half:
        queries, step = 128 if rows >= 512 and width <= 64 and dtype is DType.F32 else 32, 32
    elif programs(64) <= 1.2 * gpu.processors and keys > 64 and width <= 64:  # too few to fill the GPU: long steps
        queries, step = next((block for block in (16, 32) if programs(block) <= gpu.processors), 64), 128
    elif width <= 32 and programs(128) > 2 * gpu.processors:  # three programs must fit on a multiprocessor
        queries, step = 128, 32 if masked else 64
    else:
        queries, step = 64, 64 if width <= 128 else 32
    return Schedule(
        rows=max(16, power_of_two(rows, queries)),
        columns=columns,
        reduce=max(16, power_of_two(keys, step)),
        depth=depth,
        warps=8 if queries == 128 and not dtype.is_half else 4,
        stages=3 if width * dtype.size <= 256 else 2,
    )
