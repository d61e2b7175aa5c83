"""Schedules for products of floats and quantised weights. The rules are those that did best on an H200."""

import math
from collections.abc import Iterator
from dataclasses import replace

from toolchain.compiler.codegen.triton.scheduling.codes import coded_operands
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu
from toolchain.compiler.codegen.triton.scheduling.schedule import GROUP_ROWS, SPLIT_TILES, Schedule, power_of_two
from toolchain.compiler.codegen.triton.scheduling.tiling import ProductShape
from toolchain.compiler.ir.loops import Kernel, Role
from toolchain.compiler.passes.quantization.cuda_layouts import PANEL, terms_in_unit

FEWEST_ROWS = 8  # of a matrix instruction
_LONGEST_ROW_BYTES = 1 << 16  # of one row that a program holds whole
_ONE_ROW_STEP_BITS = 8 << 14  # of weights; a shorter step spends too long at its barriers
_MOST_SUMS = 128  # of a thread
_FIELDS = (  # that the kernel reads
    *("rows", "columns", "reduce", "warps", "stages", "split", "slices", "programs"),
    *("streamed", "warp_groups", "rows_first", "early_epilogue", "precision", "overlap"),
)


class StreamedSchedules:
    """The schedules of one product, for launches of up to `most_rows`."""

    def __init__(self, kernel: Kernel, p: ProductShape, most_rows: float, gpu: Gpu) -> None:
        self._kernel, self._p, self._most_rows, self._gpu = kernel, p, most_rows, gpu
        self._operands, self._unit = coded_operands(kernel), terms_in_unit(p.code_bits or 8)
        self._has_warp_groups = gpu.uses_gluon and p.dtype.is_half

    def best(self) -> Schedule | None:
        """Returns None if the weights are not stored for this kernel."""
        p = self._p
        if not self._operands:
            return None
        if self._most_rows == 1 and not p.grouped and p.length * p.dtype.size <= _LONGEST_ROW_BYTES:
            return self._one_row()
        rows = power_of_two(max(FEWEST_ROWS, 1.5 * p.rows if p.grouped else self._most_rows), 2 * GROUP_ROWS)
        large = Schedule(rows if self._has_warp_groups else GROUP_ROWS, 128 // p.dots)
        if rows > GROUP_ROWS and p.programs(large) >= 1.5 * self._gpu.processors:
            if p.grouped and p.rows < large.rows:  # most groups would leave half of a taller tile empty
                return self._fitted(GROUP_ROWS, large.columns, 128, warps=4, slices=1)
            return self._fitted(large.rows, large.columns, 64, warps=4, slices=1)
        rows = min(rows, GROUP_ROWS)
        is_wide = p.programs(Schedule(rows, 32)) >= 2 * self._gpu.processors
        if self._has_warp_groups and rows >= (16 if is_wide else 32):
            return self._fitted(rows, 64, 256, warps=4, slices=1)
        if rows > 16:
            return self._fitted(rows, 64, 256, warps=8, slices=2)
        return self._fitted(rows, 32, 256, warps=4, slices=4) if is_wide else self._fitted(rows, 32, 512, 8, 8)

    def alternatives(self) -> Iterator[Schedule]:
        """Yields schedules near the best, of which some may be faster and some invalid."""
        if best := self.best():
            yield from (replace(best, stages=best.stages + more) for more in (-1, 1, 2))
            for times, over in ((2, 1), (1, 2)):
                yield replace(best, reduce=best.reduce * times // over, stages=max(2, best.stages * over // times))
                yield replace(best, columns=best.columns * times // over)
                yield replace(best, rows=best.rows * times // over)
                yield replace(best, split=best.split * times // over)
                yield replace(best, programs=best.programs * times // over)
            yield replace(best, warps=best.warps // 2, slices=best.slices // 2, reduce=best.reduce // 2)

    def allows(self, s: Schedule) -> bool:
        """Whether the schedule computes the product, and fits the GPU."""
        p, sizes = self._p, (s.rows, s.columns, s.reduce, s.warps, s.slices)
        if not self._operands or s != Schedule(**{name: getattr(s, name) for name in _FIELDS}):
            return False
        if any(n != power_of_two(n, 1 << 13) for n in sizes) or not (s.slices <= s.warps <= 16 and 1 <= s.stages <= 16):
            return False
        if s.columns * s.slices < PANEL * s.warps or s.reduce < self._unit * s.slices:
            return False
        if s.warp_groups and not (self._has_warp_groups and s.slices == 1 and s.warps >= 4 and s.rows > 1):
            return False
        rows_fit = (s.rows == 1 and not p.grouped) or (s.rows >= FEWEST_ROWS and not p.prologue)
        sums = s.slices * s.columns * max(s.rows, FEWEST_ROWS) * p.dots / (32 * s.warps)
        covers = rows_fit and (s.split == 1 or self._may_split(s)) and (s.programs == 0 or self._may_persist(s))
        return covers and sums <= _MOST_SUMS and self._shared_bytes(s) <= self._gpu.shared_bytes

    def _may_split(self, s: Schedule) -> bool:
        p, whole = self._p, replace(s, split=1)
        if s.split < 1 or not p.may_split or p.prologue or p.steps(whole) % s.split:
            return False
        return replace(p, rows=int(self._most_rows)).programs(whole) <= SPLIT_TILES

    def _may_persist(self, s: Schedule) -> bool:
        """A program keeps its row for all its tiles."""
        has_one_row = self._most_rows == s.rows == 1 and not self._kernel.with_role(Role.PARALLEL)
        return has_one_row and s.split == 1 and s.programs > 0

    def _shared_bytes(self, s: Schedule) -> int:
        p, bits = self._p, 0.0
        for coded in self._operands:
            sides = sum(8 * self._kernel.body[k].dtype.size for k in coded.loads[1:] if k is not None)
            bits += p.code_bits + sides / math.gcd(coded.encoding.group, s.reduce)
        row_steps = power_of_two(p.steps(s)) if s.rows == 1 else s.stages
        return math.ceil(s.reduce * (s.stages * s.columns * bits / 8 + row_steps * s.rows * p.dtype.size))

    def _start(self, rows: int, columns: int, reduce: int, warps: int, slices: int) -> Schedule:
        """Returns the schedule of this tile, with no more slices than the sum has room for."""
        reduce = min(reduce, max(self._unit, power_of_two(self._p.length)))
        fewer = max(1, slices * self._unit // reduce)
        s = Schedule(rows, columns, reduce, warps=warps // fewer, slices=slices // fewer, streamed=True)
        is_tall = self._p.rows > 64 * rows  # a wave of programs should cover several blocks of columns
        return replace(s, rows_first=not is_tall, early_epilogue=rows * columns <= 4096)

    def _one_row(self) -> Schedule:
        """Each program computes the prologue once, so there are no more of them than run together."""
        p, gpu = self._p, self._gpu
        s = self._start(1, PANEL, _ONE_ROW_STEP_BITS // (p.code_bits * PANEL * p.dots), warps=8, slices=8)
        deep, shallow = (replace(s, stages=min(stages, p.steps(s))) for stages in (3, 2))
        if p.programs(s) <= min(3, gpu.shared_bytes // self._shared_bytes(deep)) * gpu.processors:
            return deep
        together = min(4, max(1, gpu.shared_bytes // self._shared_bytes(replace(s, stages=2))))
        persistent = replace(s, stages=2, programs=together * gpu.processors)
        return persistent if p.programs(s) > persistent.programs and self._may_persist(persistent) else shallow

    def _fitted(self, rows: int, columns: int, reduce: int, warps: int, slices: int) -> Schedule:
        """Returns the schedule of this tile, with a split that fills the GPU and stages that fit its shared memory."""
        p, gpu, s = self._p, self._gpu, self._start(rows, columns, reduce, warps, slices)
        s = replace(s, warp_groups=self._has_warp_groups and slices == 1)
        splits = (replace(s, split=n) for n in (8, 4, 2) if n * p.programs(s) <= gpu.processors and p.steps(s) >= 4 * n)
        s = next(filter(self._may_split, splits), s)
        room = gpu.shared_bytes * (0.9 if p.programs(s) <= gpu.processors else 0.48)
        stages = min(int(room // self._shared_bytes(s)), 4)
        if stages < 3 and s.reduce > 64:
            return self._fitted(rows, columns, s.reduce // 2, warps, slices)
        return replace(s, stages=min(max(stages, 2), p.steps(s)))
