"""Products of floats and quantised weights, in Gluon. The weights are decoded in registers, and never stored so.

They are the matrix instructions' left operand, so the rows come in eights. Warps share out the columns, and the reduce
block in `slices`. Asynchronous copies fill a ring of `stages`, and the first start before the launch ahead has ended.
One row is computed whole into shared memory, with its prologue. Its programs may then take several tiles.
"""

from collections.abc import Iterator
from dataclasses import replace

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.contraction import joined_parts
from toolchain.compiler.codegen.triton.emit.decoding import Decoder
from toolchain.compiler.codegen.triton.emit.layouts import (
    along_rows,
    by_rows,
    in_runs_of_columns,
    of_inputs,
    shared_layout,
)
from toolchain.compiler.codegen.triton.emit.prologue import emit_prologue
from toolchain.compiler.codegen.triton.emit.scope import Scope, emit_dependency_wait, span
from toolchain.compiler.codegen.triton.emit.tiles import Tile, Tiles
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.matrices import VECTOR_BYTES
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count, extent, power_of_two
from toolchain.compiler.codegen.triton.scheduling.streamed import FEWEST_ROWS
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Dot, Kernel, Load, Role, effect_roots, values_of
from toolchain.compiler.ir.sym import Sym

_PIECE_ROWS = 32


def emit_streamed(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    return _Product(writer, kernel, schedule).emit()


class _Rows:
    """The left operand in shared memory: a ring of steps, or the whole of one row."""

    def __init__(self, tiles: Tiles, steps: int) -> None:
        writer, kernel, s = tiles.writer, tiles.kernel, tiles.schedule
        self.writer, self.kernel, self.schedule, self.tiles, self.steps = writer, kernel, s, tiles, steps
        self.value, self.reduce = next(iter(values_of(kernel, Dot).values())).args[0], kernel.with_role(Role.REDUCE)
        self.dtype = kernel.body[self.value].dtype
        self.width = s.reduce * (power_of_two(steps) if s.rows == 1 else 1)
        run = VECTOR_BYTES // self.dtype.size
        layout = writer.constant("layout", along_rows(self.width, s.warps, run))
        self.row, self.point = writer.lane("row", s.rows, 0, layout), writer.lane("point", self.width, 1, layout)
        self.layout = writer.constant("layout", of_inputs(s, max(s.rows, FEWEST_ROWS)))
        memory = f"[{s.stages}, {s.rows}, {s.reduce}], {shared_layout([s.rows, s.reduce], self.dtype)}"
        if s.rows == 1:
            memory = f"[{self.width}], gl.SwizzledSharedLayout(1, 1, 1, [0])"
        self.slots = writer.let("slots", f"gl.allocate_shared_memory({operators.type_name(self.dtype)}, {memory})")

    def _scopes(self, tile: Tile, step: Sym) -> tuple[Scope, Scope]:
        rows = tile.scope_of(self.writer, self.kernel, self.tiles.rows_along(tile, self.row))
        points = span(self.reduce, self.schedule.reduce, step, self.point)
        if self.width > self.steps * self.schedule.reduce:
            points = replace(points, inside=sym.lt(points.position, extent(self.reduce)))
        return rows, rows.within(points)

    def _computed(self, scope: Scope) -> str:
        return scope.tile(self.value, self.dtype, scope.lanes, scope.spans[-1].inside, 0)

    def _is_in_vectors(self) -> bool:
        load, (axis,), run = self.kernel.body[self.value], self.reduce, VECTOR_BYTES // self.dtype.size
        if not isinstance(load, Load) or load.mask != 1:
            return False
        start = load.offset - axis.var
        return axis.name not in sym.names(start) and start % run == 0 and axis.extent % run == 0

    def fetch(self, tile: Tile, step: Sym, slot: str) -> None:
        """Starts the copy of a step of several rows. Rows that are not whole vectors pass through registers."""
        load, scope = self.kernel.body[self.value], self._scopes(tile, step)[1]
        if isinstance(load, Load) and self._is_in_vectors():
            with self.writer.statement(self.value):
                pointers, mask, _ = scope.access(load.param, load.offset, 1, scope.lanes)
                self.writer.line(f"async_load({self.slots}.index({slot}), {pointers}{mask})")
            return
        self.writer.line(f"{self.slots}.index({slot}).store({self._computed(scope)})")
        if self.schedule.warp_groups:
            self.writer.line("hopper.fence_async_shared()")

    def compute_one(self, tile: Tile, waits: bool) -> None:
        """Stores the one row. Its prologue's weights load before the wait for the launch ahead."""
        writer, s, (rows, scope) = self.writer, self.schedule, self._scopes(tile, tile.part * self.steps)
        roots = [self.value, *effect_roots(self.kernel, inner=True)]
        if waits:
            scope.begin(s, roots)
        emit_prologue(rows, [scope], tile.column_block, block_count(self.tiles.columns, s.columns))
        writer.line(f"{self.slots}.store({self._computed(scope)}.reshape([{self.width}]))")
        by_steps = f"{self.slots}.dtype, [{self.width // s.reduce}, {s.reduce}], {self.slots}.layout"
        self.slots = writer.let("steps", f"reinterpret({self.slots}, {by_steps})")

    def operand(self, step: Sym, slot: str) -> str:
        """Returns a step's rows by terms: in shared memory for a warp group, and else in registers."""
        if self.schedule.rows == 1:
            text = f"as_eight_rows({self.slots}.index({self.writer.int32(step)}), {self.layout})"
        else:
            text = f"{self.slots}.index({slot})" + ("" if self.schedule.warp_groups else f".load({self.layout})")
        return self.writer.let("left", text)


class _Product:
    def __init__(self, writer: Writer, kernel: Kernel, s: Schedule) -> None:
        self.writer, self.kernel, self.schedule, self.dots = writer, kernel, s, values_of(kernel, Dot)
        steps = block_count(kernel.with_role(Role.REDUCE), s.reduce) // s.split
        assert isinstance(steps, int)
        self.steps = steps
        self.piece_rows = min(s.rows, _PIECE_ROWS) if s.warp_groups and s.split == 1 else s.rows
        self.of_slices = writer.constant("layout", by_rows(replace(s, rows=self.piece_rows), s.columns, s.slices))
        of_result = writer.constant("layout", f"gl.SliceLayout(0, {self.of_slices})")
        self.tiles = Tiles(writer, kernel, s, of_result)
        self.piece_row = writer.lane("row", self.piece_rows, 0, of_result) if self.piece_rows < s.rows else 0
        self.rows, self.decoder = _Rows(self.tiles, steps), Decoder(writer, kernel, s)
        self.shape = [s.slices, s.columns, max(s.rows, FEWEST_ROWS)]  # of the sums
        sums = f"[2, 0], {[s.slices, s.warps // s.slices, 1]}, [1, 16, 8]"
        if s.warp_groups:
            self.shape, sums = self.shape[1:], f"[3, 0], [{s.warps}, 1], [16, {s.rows}, 16]"
        self.of_sums = writer.constant("layout", f"gl.NVMMADistributedLayout({sums})")

    def emit(self) -> Sym:
        writer, s = self.writer, self.schedule
        if self.tiles.groups:
            emit_dependency_wait(writer, s)
        with self.tiles.first() as first:
            self._fill_ring(first)
            if not s.programs:
                self._emit_tile(first, 0)
                return self.tiles.grid
            turns = sym.ceildiv(self.tiles.count, s.programs)
            with writer.loop("turn", turns) as turn:
                for tile in self._if_there(first, turn):
                    self._emit_tile(tile, turn * self.steps, first)
        return self.tiles.grid

    def _if_there(self, first: Tile, turn: Sym) -> Iterator[Tile]:
        """Yields the program's tile of that turn, in a block that is skipped if it has none."""
        number = first.number + turn * self.schedule.programs
        if (exists := sym.lt(number, self.tiles.count)) != 0:
            with self.writer.when(exists):
                yield self.tiles.numbered(self.writer.counter("tile", self.writer.integer(number), self.tiles.count))

    def _slot(self, count: Sym) -> str:
        return self.writer.int32(count % self.schedule.stages)

    def _fetch(self, first: Tile, count: Sym, with_rows: bool) -> None:
        """Starts the copies of step number `count` of all that the program makes, if it makes that many."""
        if self.schedule.programs:
            for tile in self._if_there(first, count // self.steps):
                self.decoder.fetch(tile, count % self.steps, self._slot(count))
        elif (is_made := sym.lt(count, self.steps)) != 0:
            with self.writer.when(is_made):
                self.decoder.fetch(first, first.part * self.steps + count, self._slot(count))
                if with_rows:
                    self.rows.fetch(first, first.part * self.steps + count, self._slot(count))

    def _fill_ring(self, first: Tile) -> None:
        """Starts the copies of the first steps, in one group for each, and waits for the launch ahead."""
        writer, s, waits = self.writer, self.schedule, not self.tiles.groups
        for count in range(s.stages):
            self._fetch(first, count, with_rows=False)
            if s.rows == 1:
                writer.line("hopper.async_copy.commit_group()")
        if s.rows == 1:
            self.rows.compute_one(first, waits)
            return
        if waits:
            emit_dependency_wait(writer, s)
        for count in range(s.stages):
            if count < self.steps:
                self.rows.fetch(first, first.part * self.steps + count, self._slot(count))
            writer.line("hopper.async_copy.commit_group()")

    def _emit_tile(self, tile: Tile, done: Sym, first: Tile | None = None) -> None:
        """`done` counts the steps of the program's earlier tiles, of which `first` is one."""
        writer, s, result = self.writer, self.schedule, tile.scope(self.writer, self.kernel)
        if s.early_epilogue and self.piece_rows == s.rows:
            result.load_early(effect_roots(self.kernel, inner=False))
        totals = {k: writer.let("total", f"gl.full({self.shape}, 0, tl.float32, {self.of_sums})") for k in self.dots}
        with writer.loop("step", self.steps) as step:
            writer.line(f"hopper.async_copy.wait_group({s.stages - 1})")
            writer.line("tl.debug_barrier()")
            self._multiply(totals, step, self._slot(done + step))
            writer.line("tl.debug_barrier()")
            self._fetch(first or tile, done + step + s.stages, with_rows=s.rows > 1)
            writer.line("hopper.async_copy.commit_group()")
        self._finish(tile, result, totals)

    def _multiply(self, totals: dict[int, str], step: Sym, slot: str) -> None:
        writer, s, dtype = self.writer, self.schedule, self.rows.dtype
        left, rights = self.rows.operand(step, slot), self.decoder.decode(slot, dtype)
        running = []
        for (k, total), right, coded in zip(totals.items(), rights, self.decoder.operands):
            operands = f"{right}, {left}, {total}, {self.of_sums}"
            with writer.statement(k):
                if s.warp_groups:
                    running.append(writer.let("running", f"start_product({operands})"))
                elif dtype is DType.F32:
                    is_exact = s.precision != "tf32"
                    splits = f"{is_exact and not coded.fits_tf32}, {is_exact}"
                    writer.line(f"{total} = add_float32_product({operands}, {splits})")
                else:
                    writer.line(f"{total} = add_product({operands})")
        if running:
            writer.line(f"{', '.join(totals.values())} = hopper.warpgroup_mma_wait(0, [{', '.join(running)}])")

    def _finish(self, tile: Tile, result: Scope, totals: dict[int, str]) -> None:
        """Emits the epilogue. It takes many rows in pieces, so that its values fit in the registers beside the sums."""
        count = self.schedule.rows // self.piece_rows
        pieces = {k: in_runs_of_columns(self.writer, total, count) for k, total in totals.items()}
        for number in range(count):
            if count > 1:
                rows = self.tiles.rows_along(tile, number * self.piece_rows + self.piece_row)
                result = tile.scope_of(self.writer, self.kernel, rows, tile.columns)
            sums = {k: self._summed(k, parts[number], tile) for k, parts in pieces.items()}
            with joined_parts(self.tiles, tile, sums) as joined:
                for k, total in joined.items():
                    result.define(k, total, result.lanes)
                result.run_effects(inner=False)

    def _summed(self, k: int, total: str, tile: Tile) -> str:
        """Returns the sum of the slices, as rows by columns."""
        writer, s = self.writer, self.schedule
        if s.warp_groups:
            total = f"{total}.reshape({[1, s.columns, self.piece_rows]})"
        elif s.rows == 1:  # the eight are equal
            total = f"gl.max({total}, 2)[:, :, None]"
        summed = f"gl.sum(gl.convert_layout({total}.permute([0, 2, 1]), {self.of_slices}), 0)"
        with writer.statement(k):
            if tile.has_terms != 1:
                summed = f"tl.where({writer.condition(tile.has_terms)}, {summed}, 0)"
            return writer.let("total", summed)
