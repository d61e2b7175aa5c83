"""Tile sizes for the kernels that use the matrix units. The constants come from `tests/cuda/sweep_tiles.py` on Hopper.

At the sizes of inference, a product is bound by how fast one multiprocessor can pull its operands out of the L2 cache.
So the best tiling is the one that gives the busiest multiprocessor the fewest bytes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from toolchain.compiler.codegen.triton.gpu import Gpu
from toolchain.compiler.codegen.triton.schedule import Schedule, power_of_two
from toolchain.compiler.ir.dtypes import DType

_TILES = ((16, 16), (16, 32), (32, 16), (32, 32), (64, 16), (64, 32), (32, 64), (16, 64), (64, 64))
_TILES_FOR_MANY = ((16, 128), (32, 128), (128, 32), (64, 128), (128, 64), (128, 128))
_SPLITS = (1, 2, 3, 4, 6, 8)
_BYTES_PER_MICROSECOND = (85e3, 105e3, 125e3)  # into one multiprocessor, with one, two or more programs on it
_NARROW_TILE_SPEED = 0.77  # under 64 rows, operands pass through registers
_SPLIT_MICROSECONDS, _PARTIAL_SUM_MICROSECONDS = 0.9, 6e-5
_WAVE_MICROSECONDS = 0.25
_EPILOGUE_MICROSECONDS = 4e-6  # per element and instruction
_HEAVY_EPILOGUE = 16  # instructions per element that only other programs' matrix work can hide


@dataclass(frozen=True)
class Product:
    batch: int
    rows: int
    columns: int
    length: int
    run: int  # consecutive points of the reduce axes that are consecutive in memory: a convolution's channels
    dots: int
    dtype: DType
    epilogue: int  # its cost per element, as in `ScalarOp.cost`
    may_split: bool  # the steps and an upper bound on the tiles are known at build time

    def programs(self, schedule: Schedule) -> int:
        tiles = math.ceil(self.rows / schedule.rows) * math.ceil(self.columns / schedule.columns)
        return self.batch * tiles * schedule.split

    def step_bytes(self, rows: int, columns: int, reduce: int) -> int:
        return (rows + columns * self.dots) * reduce * self.dtype.size


def tile_product(p: Product, gpu: Gpu) -> Schedule:
    return min(_candidates(p, gpu), key=lambda schedule: _microseconds(p, schedule, gpu))


def _candidates(p: Product, gpu: Gpu) -> Iterator[Schedule]:
    brief = p.epilogue >= _HEAVY_EPILOGUE or p.length <= 256 or p.dots > 1
    room = min(32768 // p.dtype.size, 8192 if brief else 16384)  # accumulators
    for rows, columns in (*_TILES, *_TILES_FOR_MANY):
        wasteful = any(block > 16 and block >= 2 * n for block, n in ((rows, p.rows), (columns, p.columns)))
        if wasteful or rows * columns * p.dots > room:
            continue
        tiles = p.programs(Schedule(rows, columns))
        for split in _SPLITS if p.may_split else (1,):
            if split == 1 or tiles * split <= gpu.processors:
                schedule = _pipelined(p, rows, columns, split, math.ceil(tiles * split / gpu.processors), gpu)
                if math.ceil(p.length / schedule.reduce) % split == 0:
                    yield schedule


def _pipelined(p: Product, rows: int, columns: int, split: int, waves: int, gpu: Gpu) -> Schedule:
    """A program that has a multiprocessor to itself hides latency with a deep pipeline; several hide each other's."""
    reduce, area = 128 // p.dtype.size, rows * columns * p.dots
    length = p.length // split
    if waves == 1 and p.dtype.is_half and length >= 1024 and area <= 2048 and p.run % (2 * reduce) == 0:
        reduce *= 2
    elif waves > 1 and p.run % reduce:
        reduce //= 2
    reduce = max(16, power_of_two(length, reduce))
    # Two programs fit on a multiprocessor, unless the tile is large and has it to itself.
    budget = gpu.shared_bytes * (0.6 if waves == 1 and area >= 8192 else 0.48)
    deepest = (8, 4, 3)[min(waves, 3) - 1] if p.dtype.is_half else 4
    stages = max(3, min(deepest, int(budget // p.step_bytes(rows, columns, reduce))))
    return Schedule(
        rows=rows,
        columns=columns,
        reduce=reduce,
        warps=2 if area <= 512 and p.dots == 1 else 8 if area > 8192 and p.columns % 8 else 4,
        stages=min(stages, math.ceil(length / reduce) + 1),
        split=split,
        rows_first=p.rows < p.columns,
        early_epilogue=area <= 4096,
    )


def _microseconds(p: Product, s: Schedule, gpu: Gpu) -> float:
    waves = math.ceil(p.programs(s) / gpu.processors)
    helpful = 3 if s.rows * s.columns * p.dots >= 8192 else 2
    resident = min(waves, helpful, max(1, gpu.shared_bytes // (p.step_bytes(s.rows, s.columns, s.reduce) * s.stages)))
    speed = _BYTES_PER_MICROSECOND[resident - 1] * (_NARROW_TILE_SPEED if s.rows < 64 else 1)
    if not p.dtype.is_half:  # wider types are bound by arithmetic, and that wants many rows
        speed *= 0.4 if s.rows < 128 else 0.5
    loading = p.step_bytes(s.rows, s.columns, math.ceil(p.length / s.split)) / speed
    finishing = s.rows * s.columns * (p.epilogue + 4) * _EPILOGUE_MICROSECONDS
    joining = _SPLIT_MICROSECONDS + s.split * s.rows * s.columns * p.dots * _PARTIAL_SUM_MICROSECONDS
    return waves * (_WAVE_MICROSECONDS + loading + finishing) + joining * (s.split > 1)


def tile_attention(batch: int, rows: int, columns: int, keys: int, depth: int, dtype: DType, gpu: Gpu) -> Schedule:
    columns, depth = (max(16, power_of_two(n, 512 // dtype.size)) for n in (columns, depth))
    width = max(columns, depth)

    def programs(block: int) -> int:
        return batch * math.ceil(rows / block)

    if not dtype.is_half:
        queries, step = 128 if rows >= 512 and width <= 64 and dtype is DType.F32 else 32, 32
    elif programs(64) <= 1.2 * gpu.processors and keys > 64 and width <= 64:  # too few to fill the GPU: long steps
        queries, step = next((block for block in (16, 32) if programs(block) <= gpu.processors), 64), 128
    else:
        queries, step = 128 if width <= 32 and programs(128) > 2 * gpu.processors else 64, 64 if width <= 128 else 32
    return Schedule(
        rows=max(16, power_of_two(rows, queries)),
        columns=columns,
        reduce=max(16, power_of_two(keys, step)),
        depth=depth,
        warps=8 if queries == 128 and not dtype.is_half else 4,
        stages=3 if width * dtype.size <= 256 else 2,
    )
