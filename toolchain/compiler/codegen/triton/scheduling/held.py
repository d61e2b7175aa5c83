"""Schedules for small 16-bit products whose programs hold a few whole rows, and their weights, in registers."""

import itertools
import math

from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.codegen.triton.scheduling.tiling import ProductShape

_WARPS = 8
_MOST_REGISTERS, _MOST_STEPS = 200, 12


def held_schedules(p: ProductShape, gpu: Gpu) -> list[Schedule]:
    """Returns those that can compute the product, best first."""
    if not (gpu.uses_gluon and p.dtype.is_half and p.may_hold and p.rows > 1) or p.code_bits:
        return []
    costs = {}
    for rows, columns, slices in itertools.product((16, 32), (8, 16, 32, 64, 128), (1, 2, 4, 8)):
        reduce = min((32 * slices, max(16 * slices, 32)), key=lambda n: math.ceil(p.length / n) * n)
        s = Schedule(rows, columns, reduce, warps=_WARPS, held=True, slices=slices, early_epilogue=True)
        length = p.steps(s) * reduce
        weights, inputs = columns * p.dots * length / 2, rows * length / 2  # in words
        sums = slices * rows * columns * p.dots
        registers = (weights + max(inputs * (3 if p.prologue else 1), sums)) / (32 * _WARPS)
        if columns * slices >= 8 * _WARPS and registers <= _MOST_REGISTERS and p.steps(s) <= _MOST_STEPS:
            staged = inputs * (1 + _WARPS // slices) if p.prologue or slices < _WARPS else 0
            cycles = 1000 + inputs / 14 + weights / 18 + staged / 64 + sums / 6 + rows * weights / 512
            costs[s] = math.ceil(p.programs(s) / gpu.processors) * (cycles + p.prologue * inputs / 14)
    return sorted(costs, key=lambda s: costs[s])


def choose_held(p: ProductShape, looped: Schedule, gpu: Gpu) -> Schedule | None:
    """Returns a held schedule where that beats `looped`: its tiles are the narrowest, or it has only one step."""
    if p.prologue and p.rows > 1:
        return held_schedules(p, gpu)[0]
    waves = 2 if p.length <= looped.reduce else 1 if looped.rows == 16 and looped.split == 1 else 0
    best = held_schedules(p, gpu)[:1] if waves else []
    return next((s for s in best if p.programs(s) <= waves * gpu.processors), None)
