"""Matrix products and convolutions. A convolution is the same loop: its window is part of the operand's offset."""

from collections.abc import Iterator
from contextlib import contextmanager

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.prologue import emit_prologue, load_held
from toolchain.compiler.codegen.triton.emit.scope import Scope, emit_dependency_wait, span
from toolchain.compiler.codegen.triton.emit.tiles import Tile, Tiles
from toolchain.compiler.codegen.triton.emit.tma import Descriptors
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import SPLIT_TILES, Schedule, block_count, extent
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Attend, Dot, Kernel, Kind, Role, Store, effect_roots, values_of
from toolchain.compiler.ir.sym import Sym


def dot(a: str, b: str, total: str, dtype: DType, schedule: Schedule) -> str:
    """`total + a @ b` for operands of type `dtype`."""
    options = {
        DType.F32: f', input_precision="{schedule.precision}"',
        DType.F64: ", out_dtype=tl.float64",
        DType.I8: ", out_dtype=tl.int32",
    }
    if dtype.is_float8:  # Hopper keeps only about 14 bits of such sums, so each step's is added in float32
        return f"tl.dot({a}, {b}, {total}, max_num_imprecise_acc={min(schedule.reduce, 128)})"
    return f"tl.dot({a}, {b}, {total}{options.get(dtype, '')})"


def uses_workspace(kernel: Kernel, schedule: Schedule) -> bool:
    """A specialised attention draws its tiles from the first counter."""
    return schedule.split > 1 or (schedule.consumers > 0 and kernel.kind is Kind.ATTENTION)


def workspace_bytes(kernel: Kernel, schedule: Schedule, programs: int) -> int:
    """Returns the size of the workspace that `programs` programs of a split kernel need.

    A split attention also keeps each row's maximum and sum, which count as two more columns.
    """
    sums = sum(value.dtype.size for value in kernel.body if isinstance(value, Dot | Attend))
    columns = schedule.columns + (2 if kernel.kind is Kind.ATTENTION else 0)
    return 0 if schedule.split == 1 else 4 * SPLIT_TILES + programs * schedule.rows * columns * sums


def partial_sums(dtype: DType) -> str:
    """The address of the partial sums in the workspace."""
    return f"(workspace + {SPLIT_TILES}).to(tl.pointer_type({operators.type_name(dtype)}))"


@contextmanager
def in_last_part(writer: Writer, tile_number: Sym, split: Sym) -> Iterator[None]:
    """A block that only the last of a tile's programs runs, once all have stored their partial sums."""
    writer.line("tl.debug_barrier()")
    counter = writer.let("counter", writer.address("workspace", tile_number))
    with writer.block(f'if tl.atomic_add({counter}, 1, sem="acq_rel") == {writer.integer(split - 1)}'):
        writer.line(f"tl.store({counter}, 0)")
        yield


@contextmanager
def joined_parts(tiles: Tiles, tile: Tile, totals: dict[int, str]) -> Iterator[dict[int, str]]:
    """A block for the epilogue, which is given each Dot's whole sums.

    If the product is split, each part stores its sums in the workspace. The last to finish adds them in order, so the
    result is deterministic.
    """
    writer, split, area = tiles.writer, tiles.schedule.split, tiles.schedule.rows * tiles.schedule.columns
    if split == 1:
        yield totals
        return
    base = partial_sums(tiles.kernel.body[next(iter(totals))].dtype)
    lane = tiles.row * tiles.schedule.columns + tiles.column
    sums = writer.let("sums", writer.address(base, tile.number * split * len(totals) * area + lane))
    for i, total in enumerate(totals.values()):
        writer.line(f"tl.store({writer.address(sums, (tile.part * len(totals) + i) * area)}, {total})")
    with in_last_part(writer, tile.number, split):
        joined = {}
        for i, k in enumerate(totals):
            offsets = [(j * len(totals) + i) * area for j in range(split)]
            joined[k] = " + ".join(f'tl.load({sums} + {offset}, cache_modifier=".cg")' for offset in offsets)
        yield joined


def emit_contraction(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    return _Product(writer, kernel, schedule).emit()


class _Product:
    """Emits one product. A tile of one row uses no matrix units: it multiplies elementwise, and sums at the end."""

    def __init__(self, writer: Writer, kernel: Kernel, schedule: Schedule) -> None:
        self.writer, self.kernel, self.schedule = writer, kernel, schedule
        self.tiles, self.dots = Tiles(writer, kernel, schedule), values_of(kernel, Dot)
        self.left = next(iter(self.dots.values())).args[0]
        self.dtype, self.one_row = kernel.body[self.left].dtype, schedule.rows == 1
        self.reduce = kernel.with_role(Role.REDUCE)
        self.steps = block_count(self.reduce, schedule.reduce) // schedule.split
        self.b_lane = writer.lane("b_point", schedule.reduce, 0)
        self.a_lane = self.b_lane if self.one_row else writer.lane("a_point", schedule.reduce, 1)
        self.waits_first = bool(schedule.programs or self.tiles.groups)  # before it knows its tile
        self.descriptors = Descriptors(writer, kernel, schedule)

    def emit(self) -> Sym:
        schedule = self.schedule
        if self.waits_first:
            emit_dependency_wait(self.writer, schedule)
        with self.tiles.each() as tile:
            scope = tile.scope(self.writer, self.kernel)
            totals = self._held(tile, scope) if schedule.held else self._looped(tile, scope)
            if self.one_row:
                totals = {k: self.writer.let("total", f"tl.sum({v}, 0, keep_dims=True)") for k, v in totals.items()}
            with joined_parts(self.tiles, tile, totals) as joined:
                if schedule.skew > 1:
                    self._finish_skewed(tile, scope, joined)
                else:
                    self._finish(tile, scope, joined)
        return self.tiles.grid

    def _begin(self, scope: Scope) -> None:
        if not self.waits_first:
            scope.begin(self.schedule, effect_roots(self.kernel, inner=False) if self.schedule.early_epilogue else ())

    def _zeros(self) -> dict[int, str]:
        shape = [self.schedule.reduce if self.one_row else self.schedule.rows, self.schedule.columns]
        return {k: self.writer.let("total", operators.constant(0, v.dtype, shape)) for k, v in self.dots.items()}

    def _step(self, scope: Scope, tile: Tile, step: Sym, lane: Sym) -> Scope:
        return scope.within(span(self.reduce, self.schedule.reduce, tile.part * self.steps + step, lane))

    def _left_tile(self, scope: Scope, tile: Tile) -> str:
        points = scope.spans[-1]
        return scope.tile(self.left, self.dtype, tile.rows.lanes | points.lanes, points.inside, 0)

    def _right_tiles(self, scope: Scope, tile: Tile) -> list[str]:
        points = scope.spans[-1]
        lanes = tile.columns.lanes | points.lanes
        return [scope.tile(dot.args[1], self._right_type(dot), lanes, points.inside, 0) for dot in self.dots.values()]

    def _right_type(self, dot: Dot) -> DType:
        """Weights take the left operand's type. But neither kind of float8 holds the other, and they may be mixed."""
        return self.kernel.body[dot.args[1]].dtype if self.dtype.is_float8 else self.dtype

    def _add(self, totals: dict[int, str], left: str, rights: list[str]) -> None:
        for (k, total), right in zip(totals.items(), rights):
            if self.one_row:
                a = operators.cast(left, self.dtype, self.dots[k].dtype)
                b = operators.cast(right, self._right_type(self.dots[k]), self.dots[k].dtype)
                added = f"tl.fma({a}, {b}, {total})" if self.dtype.is_float else f"{a} * {b} + {total}"
            else:
                added = dot(left, right, total, self.dtype, self.schedule)
            with self.writer.statement(k):
                self.writer.line(f"{total} = {added}")

    def _looped(self, tile: Tile, scope: Scope) -> dict[int, str]:
        """Emits the loop over the reduce axes, and returns the accumulator of each Dot."""
        self._begin(scope)
        scope.hoist(k for value in self.dots.values() for k in value.args)
        totals = self._zeros()
        with self.writer.loop("step", self.steps, stop=self.steps * tile.has_terms) as step:  # `has_terms` is 0 or 1
            if self.schedule.bulk_loads:
                left, rights = self.descriptors.operands(tile, (tile.part * self.steps + step) * self.schedule.reduce)
                types = ((self.kernel.body[dot.args[1]].dtype, self._right_type(dot)) for dot in self.dots.values())
                rights = [operators.cast(right, *change) for right, change in zip(rights, types)]
            else:
                left = self._left_tile(self._step(scope, tile, step, self.a_lane), tile)
                rights = self._right_tiles(self._step(scope, tile, step, self.b_lane), tile)
            self._add(totals, left, rights)
        return totals

    def _held(self, tile: Tile, scope: Scope) -> dict[int, str]:
        """Emits that loop fully unrolled, and returns the accumulator of each Dot.

        All its loads are then in flight together, and a prologue sees the whole row.
        """
        assert isinstance(self.steps, int)
        rows = Scope(self.writer, self.kernel, tile.batch, tile.rows)
        lefts = [self._step(rows, tile, step, self.a_lane) for step in range(self.steps)]
        rights = [self._step(scope, tile, step, self.b_lane) for step in range(self.steps)]
        load_held(lefts, rights, scope, self.schedule)
        emit_prologue(rows, lefts, tile.column_block, block_count(self.tiles.columns, self.schedule.columns))
        totals = self._zeros()
        for left, right in zip(lefts, rights):
            self._add(totals, self._left_tile(left, tile), self._right_tiles(right, tile))
        return totals

    def _finish(self, tile: Tile, scope: Scope, totals: dict[int, str]) -> None:
        """Emits the epilogue."""
        for k, total in totals.items():
            scope.define(k, total, scope.lanes)
        for effect in self.kernel.effects:
            assert isinstance(effect, Store)
            if self.descriptors.stores(effect):
                stored = operators.stored_as(self.kernel.params[effect.param].dtype)
                with scope.effect(effect):
                    self.descriptors.store(tile, effect, scope.tile(effect.value, stored, scope.lanes, 1, 0))
            elif not effect.inner:
                scope.store(effect, scope.value(effect.value))

    def _finish_skewed(self, tile: Tile, scope: Scope, totals: dict[int, str]) -> None:
        """Emits the epilogue twice: with no column mask for inner tiles, and with one for those at the edges.

        The mask would keep Triton from storing whole vectors.
        """
        room = extent(self.tiles.columns) - self.schedule.columns + 1
        with self.writer.block(f"if {self.writer.condition(sym.within(tile.first_column, room))}"):
            self._finish(tile, tile.with_all_columns().scope(self.writer, self.kernel), totals)
        with self.writer.block("else"):
            self._finish(tile, scope, totals)
