"""The schedules that `--tune` tries for a kernel, and the rules that any schedule must keep."""

import itertools
from collections.abc import Iterator
from dataclasses import astuple, replace

from toolchain.compiler.codegen.triton.emit.tma import can_load_with_tma
from toolchain.compiler.codegen.triton.scheduling import tiling
from toolchain.compiler.codegen.triton.scheduling.cublaslt import library_product
from toolchain.compiler.codegen.triton.scheduling.estimates import typical_count
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.held import held_schedules
from toolchain.compiler.codegen.triton.scheduling.heuristics import Choice, describe_product
from toolchain.compiler.codegen.triton.scheduling.schedule import SPLIT_TILES, Schedule, power_of_two
from toolchain.compiler.codegen.triton.scheduling.specialised import attention_schedules, product_schedules
from toolchain.compiler.codegen.triton.scheduling.streamed import StreamedSchedules
from toolchain.compiler.codegen.triton.scheduling.windows import sliding_window
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import Kernel, Kind, Role

_LIBRARY_ALGORITHMS = 3  # how many of cuBLASLt's best proposals are tried
_MOST_SPECIAL = 6
_TUNABLE_FIELDS = {  # the fields that may differ from the heuristic's
    Kind.POINTWISE: ("rows", "warps"),
    Kind.REDUCTION: ("rows", "reduce", "warps"),
    Kind.ATTENTION: ("rows", "reduce", "warps", "stages"),
}


def candidates(kernel: Kernel, choice: Choice, rows: int, gpu: Gpu) -> list[Schedule]:
    """Returns valid schedules other than the heuristic's. `rows` is the number of `varying_rows` to time them at."""
    own = choice.general or choice.schedule
    if kernel.kind is Kind.CONTRACTION:
        p = describe_product(kernel, choice.most_rows, rows)
        streamed = StreamedSchedules(kernel, p, choice.most_rows, gpu)
        tilings = list(streamed.alternatives()) or tiling.alternatives(p, gpu)
        found = [replace(other, precision=own.precision, overlap=own.overlap) for other in tilings]
        found += [replace(choice.schedule, library=algorithm) for algorithm in range(_LIBRARY_ALGORITHMS)]
    elif kernel.kind is Kind.ATTENTION:
        found = list(_attention_schedules(kernel, own))
    else:
        found = list(_block_schedules(kernel, own))
    found = [own, *found, *special_schedules(kernel, choice, rows, gpu)[:_MOST_SPECIAL]]
    others = (s for s in dict.fromkeys(found) if s != choice.schedule)
    return [s for s in others if is_valid(kernel, replace(choice, schedule=s), own, gpu)]


def special_schedules(kernel: Kernel, choice: Choice, rows: int | None, gpu: Gpu) -> list[Schedule]:
    """Returns the schedules of the special kernels that can compute this one. With `rows`, only the promising ones."""
    if kernel.kind is Kind.CONTRACTION:
        p = describe_product(kernel, choice.most_rows, rows)
        large = (
            product_schedules(kernel, p, gpu)
            if not rows or p.programs(Schedule(128, 128)) >= gpu.processors / 2
            else ()
        )
        found = [*large, *(s for s in held_schedules(p, gpu) if not rows or p.programs(s) <= 2 * gpu.processors)]
    elif kernel.kind is Kind.ATTENTION:
        shapes = attention_schedules(kernel, gpu) if not rows or rows >= 64 * gpu.processors else ()
        found = [replace(s, in_turns=in_turns) for s in shapes for in_turns in (True, False)]
    else:
        window = sliding_window(kernel)
        strips = [n for n in (8, 7, 4, 2, 6, 5, 3) if window and n <= sym.bounds(window.along.extent)[0]]
        found = [Schedule(rows=block, strip=strip) for strip in strips for block in (512, 256)]
    return [replace(s, precision=choice.schedule.precision, overlap=gpu.overlaps_launches) for s in found]


def _attention_schedules(kernel: Kernel, own: Schedule) -> Iterator[Schedule]:
    rows, keys = (max(16, power_of_two(typical_count(kernel, role))) for role in (Role.ROW, Role.REDUCE))
    for block, step, warps in itertools.product((own.rows // 2, own.rows, 2 * own.rows), (32, 64, 128, 256), (4, 8)):
        suits = own.reduce // 2 <= step <= 2 * own.reduce and (warps == 4 or block * step >= 8192 or block == 16)
        if suits and 16 <= block <= min(rows, 128) and step <= keys:
            yield replace(own, rows=block, reduce=step, warps=warps)
    yield replace(own, stages=5 - own.stages)  # 2 for 3, and 3 for 2
    if own.rows < 64:
        yield replace(own, warps=own.rows // 16)


def _block_schedules(kernel: Kernel, own: Schedule) -> Iterator[Schedule]:
    if kernel.kind in _TUNABLE_FIELDS and own.rows * own.reduce * own.columns >= 128:
        for row_factor, warp_factor in ((1, 2), (1, 0.5), (2, 1), (2, 2), (4, 4), (0.5, 1), (0.5, 0.5)):
            yield replace(own, rows=int(own.rows * row_factor), warps=int(own.warps * warp_factor))


def is_valid(kernel: Kernel, choice: Choice, own: Schedule, gpu: Gpu) -> bool:
    """Checks that the schedule computes the kernel as the heuristic's `own` does. A tuning file may hold anything."""
    s = choice.schedule
    if list(map(type, astuple(s))) != list(map(type, astuple(own))):
        return False
    if s.streamed:
        if kernel.kind is not Kind.CONTRACTION or (s.precision, s.overlap) != (own.precision, own.overlap):
            return False
        p = describe_product(kernel, choice.most_rows, None)
        return StreamedSchedules(kernel, p, choice.most_rows, gpu).allows(s)
    if s.consumers or s.slices or s.strip != 1:
        usable = special_schedules(kernel, replace(choice, schedule=own), None, gpu)
        return replace(s, library=-1) in usable and _has_valid_library(kernel, s)
    own = choice.general or own
    blocks = (s.rows, s.columns, s.reduce, s.warps)
    if any(n != power_of_two(n, 1 << 15) for n in blocks) or s.warps > 32 or not 1 <= s.stages <= 16:
        return False
    if kernel.kind is not Kind.CONTRACTION:
        free = _TUNABLE_FIELDS.get(kernel.kind, ())
        if own.across and kernel.kind is Kind.REDUCTION:
            if not s.across:  # one flat range of rows is always right
                own = replace(own, across="", columns=1, innermost=own.across)
            elif s.reduce != 1:
                return False
        free += ("split",) if s.split == 1 else ()  # leaving the keys whole is always right
        least = 16 if kernel.kind is Kind.ATTENTION else 1
        return s == replace(own, **{name: getattr(s, name) for name in free}) and min(s.rows, s.reduce) >= least
    return _is_valid_product(kernel, choice, own, gpu)


def _is_valid_product(kernel: Kernel, choice: Choice, own: Schedule, gpu: Gpu) -> bool:
    s, product = choice.schedule, describe_product(kernel, choice.most_rows, None)
    if (s.precision, s.overlap, s.depth, s.warp_groups) != (own.precision, own.overlap, 1, False):
        return False
    uses_tensor_cores = min(s.rows, s.columns, s.reduce) >= 16 and s.reduce * product.dtype.size >= 32
    if not (uses_tensor_cores or (s.rows == 1 and s.columns > 1)):
        return False
    if s.split != 1:
        unsplit = replace(s, split=1)
        if s.split < 1 or not product.may_split or product.steps(s) * s.split != product.steps(unsplit):
            return False
        if replace(product, rows=int(choice.most_rows)).programs(unsplit) > SPLIT_TILES:
            return False
    if s.held and not (product.may_hold and s.rows == s.split == 1):
        return False
    if product.prologue and not s.held:
        return False
    if s.skew != 1 and (s.skew != product.skew or s.split != 1 or s.rows == 1 or s.held or s.bulk_stores or s.flatten):
        return False
    persistent = 0 < s.programs <= 8 * gpu.processors and s.split == 1 and not s.held
    if s.programs != 0 and not persistent:
        return False
    if (s.bulk_loads or s.bulk_stores) and not (persistent and gpu.has_tma and 1 < s.rows <= 256):
        return False
    if s.bulk_loads and not can_load_with_tma(kernel, s):
        return False
    return _has_valid_library(kernel, s)


def _has_valid_library(kernel: Kernel, s: Schedule) -> bool:
    return s.library == -1 or (0 <= s.library < 8 and library_product(kernel) is not None)
