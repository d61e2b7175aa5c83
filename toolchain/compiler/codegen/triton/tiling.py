"""Tile sizes for the kernels that use the matrix units."""

import math
from dataclasses import dataclass

from toolchain.compiler.codegen.triton.gpu import Gpu
from toolchain.compiler.codegen.triton.schedule import Schedule, power_of_two
from toolchain.compiler.ir.dtypes import DType


@dataclass(frozen=True)
class Product:
    batch: int
    rows: int
    columns: int
    length: int
    run: int  # consecutive points of the reduce axes that are consecutive in memory: a convolution's channels
    dots: int
    dtype: DType
    may_split: bool


def tile_product(p: Product, gpu: Gpu) -> Schedule:
    for rows, columns in ((128, 128), (128, 64), (64, 64), (64, 32), (32, 32), (16, 32)):
        rows, columns = (max(16, power_of_two(n, most)) for n, most in ((p.rows, rows), (p.columns, columns // p.dots)))
        programs = p.batch * math.ceil(p.rows / rows) * math.ceil(p.columns / columns)
        if programs >= 0.7 * gpu.processors and rows * columns * p.dtype.size <= 32768:
            break
    reduce = max(16, power_of_two(p.length, 128 // p.dtype.size))
    small = rows * columns <= 4096
    return Schedule(
        rows,
        columns,
        reduce,
        stages=4 if small else 3,
        early_epilogue=small,
        rows_first=p.rows < p.columns,
        prefetch=programs <= 2 * gpu.processors,
    )


def tile_attention(batch: int, rows: int, columns: int, keys: int, depth: int, dtype: DType, gpu: Gpu) -> Schedule:
    widest = 512 // dtype.size
    columns, depth = (max(16, power_of_two(n, widest)) for n in (columns, depth))
    block = 64 if dtype.is_half else 32
    return Schedule(
        rows=max(16, power_of_two(rows, block)),
        columns=columns,
        reduce=max(16, power_of_two(keys, block)),
        depth=depth,
        stages=3 if dtype.is_half else 2,
    )
