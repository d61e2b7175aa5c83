"""Schedules for the warp-specialised kernels, which serve large products and attentions of up to 16 bits on sm_90."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import repeat

from toolchain.compiler.codegen.triton.scheduling.estimates import largest_count, typical, typical_count
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.rates import SpecialisedRates
from toolchain.compiler.codegen.triton.scheduling.schedule import (
    GROUP_ROWS,
    Schedule,
    block_count,
    extent,
    power_of_two,
)
from toolchain.compiler.codegen.triton.scheduling.tensor_maps import (
    attention_maps,
    product_maps,
    row_boxes,
    tiles_ahead,
)
from toolchain.compiler.codegen.triton.scheduling.tiling import ProductShape
from toolchain.compiler.ir.loops import (
    Attend,
    FlexAttend,
    Kernel,
    Role,
    Store,
    WrittenAttend,
    lookups,
    steps_by_one,
    values_of,
)
from toolchain.compiler.ir.sym import Sym

# Rows, the columns of all Dots together, and the number of consumers: of tiles that these share, and that they do not.
_SHARED_TILES = ((128, 256, 2), (256, 128, 2), (192, 128, 3))
_OWN_TILES = ((128, 128, 2), (128, 64, 2))
_LEAST_MULTIPLY_ADDS = 27e6  # of a product, for each multiprocessor
_LONGEST_EPILOGUE = 64  # instructions for each element, whose values fit in the registers beside the sums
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


def _suits_operands(p: ProductShape, columns: int, in_turns: bool) -> bool:
    if p.dtype.is_float8 and in_turns:  # while one consumer adds a step's sums, another must multiply
        return False
    return p.dtype.is_half or columns <= 128  # a step's sums need registers too, and Triton has no wider one for int8


def product_schedules(kernel: Kernel, p: ProductShape, gpu: Gpu) -> Iterator[Schedule]:
    """Yields every specialised schedule that can compute the product."""
    if not (gpu.uses_gluon and p.is_narrow and _stores_rows(kernel)) or p.decodes:
        return
    longest = 128 // p.dtype.size
    reduce = longest if p.run % longest == 0 or (p.plain and 2 * p.run > 3 * longest) else longest // 2
    for (rows, width, consumers), in_turns in [*zip(_SHARED_TILES, repeat(False)), *zip(_OWN_TILES, repeat(True))]:
        columns, boxes = width // p.dots, row_boxes(rows)
        if not _suits_operands(p, columns, in_turns):
            continue
        maps = product_maps(kernel, rows // boxes, columns, reduce)
        if maps and (boxes == 1 or len(maps.rows) == 1):
            stages = min((gpu.shared_bytes - _RESERVED_BYTES) // p.step_bytes(rows, columns, reduce), 8)
            band = _divisor_near(block_count(kernel.with_role(Role.COLUMN), columns), _BAND_COLUMNS / width)
            tile = Schedule(rows, columns, reduce, stages=stages, programs=gpu.processors)
            yield replace(tile, consumers=consumers, in_turns=in_turns, band=band)


def attention_schedules(kernel: Kernel, gpu: Gpu) -> Iterator[Schedule]:
    """Yields every specialised schedule that can compute the attention.

    A bias must be a mask that comes with the keys for which it is zero, so that most blocks need not read it.
    """
    (attend,) = values_of(kernel, Attend).values()
    dtype, sizes = kernel.body[attend.args[0]].dtype, [extent(kernel.with_role(r)) for r in (Role.COLUMN, Role.DEPTH)]
    plain = not isinstance(attend, WrittenAttend) and (attend.bias is None or len(attend.key_range) == 3)
    plain = plain and (attend.statistic is None if isinstance(attend, FlexAttend) else attend.scale > 0)
    if not (gpu.uses_gluon and dtype.is_half and plain and _stores_rows(kernel)):
        return
    if not all(isinstance(size, int) and size <= 256 for size in sizes):
        return
    columns, depth = (max(32, power_of_two(typical(kernel, size))) for size in sizes)
    head_bytes = typical_count(kernel, Role.REDUCE) * (columns + depth) * dtype.size
    band = _divisor_near(extent(kernel.with_role(Role.PARALLEL)), _BAND_BYTES / head_bytes) if attend.causal else 1
    for consumers, keys in ((2, 128), (3, 128), (2, 64)):
        rows = consumers * GROUP_ROWS
        room = gpu.shared_bytes - _RESERVED_BYTES - rows * (tiles_ahead(depth) * depth + 32) * dtype.size
        stages = min(room // (keys * (columns + depth) * dtype.size), 4)
        tile = Schedule(rows, columns, keys, depth, stages=stages, programs=gpu.processors)
        fits_registers = columns // 2 + 3 * keys // 4 <= (176 if consumers == 2 else 128)
        if stages >= 2 and fits_registers and attention_maps(kernel, tile):
            yield replace(tile, consumers=consumers, in_turns=consumers > 2 or depth > 64, band=band)


def microseconds(p: ProductShape, s: Schedule, tiles: int, rates: SpecialisedRates) -> float:
    """Estimates the time of a product that has that many tiles."""
    area, length = s.rows * s.columns * p.dots, math.ceil(p.run / s.reduce) * s.reduce * p.length / p.run
    summing = length * max(area * p.dtype.size / 2 / rates.products, p.step_bytes(s.rows, s.columns, 1) / rates.bytes)
    finishing = s.rows * s.columns * (p.epilogue + 4) * rates.epilogue
    waves = math.ceil(tiles / s.programs)
    if s.in_turns:  # one consumer runs an epilogue alone, while the other multiplies
        finishing *= rates.alone
        computing = summing + finishing + (waves - 1) * max(summing, (summing + finishing) / 2)
    else:
        computing = waves * (rates.tile + summing + finishing)
    streaming = p.batch * p.rows * (p.run + p.columns) * p.dtype.size / rates.memory
    return rates.start + (computing**4 + streaming**4) ** 0.25


def tile_count(kernel: Kernel, p: ProductShape, s: Schedule) -> int:
    """A convolution may have more tiles than its rows fill, because they are boxes."""
    maps = product_maps(kernel, s.rows // row_boxes(s.rows), s.columns, s.reduce)
    assert maps is not None
    if len(maps.rows) == 1:
        return p.programs(s)
    extents = [typical(kernel, axis.strided.extent) for axis in maps.rows]
    filled = math.prod(n / (math.ceil(n / axis.box) * axis.box) for n, axis in zip(extents, maps.rows))
    return round(p.batch * p.rows / filled / s.rows) * math.ceil(p.columns / s.columns)


def choose_product(kernel: Kernel, p: ProductShape, gpu: Gpu) -> Schedule | None:
    """Returns the fastest specialised schedule, if the product is large enough to pay for the kernel's slow start."""
    rates = gpu.rates.specialised
    fills_gpu = p.programs(Schedule(128, 128 // p.dots)) > gpu.processors and p.columns * p.dots >= 128
    is_large = p.length >= 128 and p.multiply_adds >= _LEAST_MULTIPLY_ADDS * gpu.processors
    if rates is None or not (fills_gpu and is_large) or p.epilogue > _LONGEST_EPILOGUE:
        return None
    found = product_schedules(kernel, p, gpu)
    return min(found, key=lambda s: microseconds(p, s, tile_count(kernel, p, s), rates), default=None)


def choose_attention(kernel: Kernel, gpu: Gpu) -> Schedule | None:
    """Returns a specialised schedule, if the attention may be large and its sizes waste little of the large tiles."""
    (attend,) = values_of(kernel, Attend).values()
    batch, rows, keys = (min(largest_count(kernel, r), 1 << 14) for r in (Role.PARALLEL, Role.ROW, Role.REDUCE))

    def padded(height: int, step: int) -> float:
        return math.ceil(rows / height) * height * math.ceil(keys / step) * step

    tiles, steps = batch * math.ceil(rows / 128), math.ceil(keys / 128)
    if tiles < gpu.processors or tiles * steps < 6 * gpu.processors or padded(128, 128) > 1.35 * padded(64, 64):
        return None
    found = {s.consumers: s for s in reversed(list(attention_schedules(kernel, gpu)))}  # with the longest steps
    # With small heads the softmax takes as long as the products, and a third consumer keeps the matrix units busy.
    is_long = isinstance(extent(kernel.with_role(Role.ROW)), int) and steps >= 8 and tiles >= 4 * gpu.processors
    if (
        3 in found
        and is_long
        and not attend.causal
        and len(attend.args) == 3
        and padded(192, 1) < 1.07 * padded(128, 1)
    ):
        return found[3]
    return found.get(2)
