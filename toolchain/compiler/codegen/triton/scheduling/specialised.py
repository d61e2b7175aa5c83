"""Schedules for the warp-specialised kernels, which serve large 16-bit products and attentions on sm_90."""

import math
from collections.abc import Iterator
from dataclasses import replace

from toolchain.compiler.codegen.triton.scheduling.estimates import typical, typical_count
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.schedule import (
    GROUP_ROWS,
    Schedule,
    block_count,
    extent,
    power_of_two,
)
from toolchain.compiler.codegen.triton.scheduling.tensor_maps import attention_maps, product_maps
from toolchain.compiler.codegen.triton.scheduling.tiling import ProductShape
from toolchain.compiler.ir.loops import Attend, Kernel, Role, Store, WrittenAttend, lookups, steps_by_one, values_of
from toolchain.compiler.ir.sym import Sym

# Rows, the columns of all Dots together, and whether the consumers take tiles in turns.
_TILES = ((128, 256, False), (256, 128, False), (128, 128, True), (64, 256, True), (128, 64, True), (64, 128, True))
_RESERVED_BYTES = 1024  # of shared memory, for barriers
_BAND_COLUMNS = 2048  # a wave of tiles then covers about a square of the result
_BAND_BYTES = 16 << 20  # of keys and values, which should stay in the L2 cache


def _stores_rows(kernel: Kernel) -> bool:
    """Whether each effect is a store along the column axis, which the epilogue can write in whole vectors."""
    (column,) = kernel.with_role(Role.COLUMN)
    return all(
        isinstance(e, Store) and not e.inner and steps_by_one(e.offset, column) and not lookups(*e.formulas)
        for e in kernel.effects
    )


def _divisor_near(count: Sym, wanted: float) -> int:
    if not isinstance(count, int):
        return 1
    divisors = (n for n in range(1, min(count, 4 * math.ceil(wanted)) + 1) if count % n == 0)
    return min(divisors, key=lambda n: abs(math.log(n / wanted)))


def product_schedules(kernel: Kernel, p: ProductShape, gpu: Gpu) -> Iterator[Schedule]:
    """Yields every specialised schedule that can compute the product."""
    if not (gpu.specialises_warps and p.dtype.is_half and _stores_rows(kernel)):
        return
    reduce = 64 if p.run % 64 == 0 or (p.plain and p.run > 96) else 32
    for rows, width, in_turns in _TILES:
        columns = width // p.dots
        if product_maps(kernel, rows, columns, reduce):
            stages = min((gpu.shared_bytes - _RESERVED_BYTES) // p.step_bytes(rows, columns, reduce), 8)
            band = _divisor_near(block_count(kernel.with_role(Role.COLUMN), columns), _BAND_COLUMNS / width)
            tile = Schedule(rows, columns, reduce, stages=stages, programs=gpu.processors)
            yield replace(tile, consumers=2, in_turns=in_turns, band=band)


def attention_schedules(kernel: Kernel, gpu: Gpu) -> Iterator[Schedule]:
    """Yields every specialised schedule that can compute the attention.

    A bias must be a mask that comes with the keys for which it is zero, so that most blocks need not read it.
    """
    (attend,) = values_of(kernel, Attend).values()
    dtype, sizes = kernel.body[attend.args[0]].dtype, [extent(kernel.with_role(r)) for r in (Role.COLUMN, Role.DEPTH)]
    plain = not isinstance(attend, WrittenAttend) and len(attend.args) in (3, 7) and attend.scale > 0
    if not (gpu.specialises_warps and dtype.is_half and plain and _stores_rows(kernel)):
        return
    if not all(isinstance(size, int) and size <= 128 for size in sizes):
        return
    columns, depth = (max(32, power_of_two(typical(kernel, size))) for size in sizes)
    head_bytes = typical_count(kernel, Role.REDUCE) * (columns + depth) * dtype.size
    band = _divisor_near(extent(kernel.with_role(Role.PARALLEL)), _BAND_BYTES / head_bytes) if attend.causal else 1
    for consumers, keys in ((2, 128), (3, 128), (2, 64), (3, 64)):
        rows = consumers * GROUP_ROWS
        room = gpu.shared_bytes - _RESERVED_BYTES - rows * (2 * depth + 32) * dtype.size
        stages = min(room // (keys * (columns + depth) * dtype.size), 4)
        tile = Schedule(rows, columns, keys, depth, stages=stages, programs=gpu.processors)
        fits_registers = consumers == 2 or columns // 2 + 3 * keys // 4 <= 128
        if stages >= 2 and fits_registers and attention_maps(kernel, tile):
            yield replace(tile, consumers=consumers, in_turns=True, band=band)
