"""Emits the callbacks by which the drivers of library/matrix.h read blocks of operands and write blocks of results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from toolchain.compiler.codegen.cpp import syntax
from toolchain.compiler.codegen.cpp.lanes import Emitter
from toolchain.compiler.codegen.cpp.syntax import CppWriter, memory_type
from toolchain.compiler.ir import loops, sym
from toolchain.compiler.ir.loops import Axis, Kernel, Role

_LINES = ("line", "second")  # the current row of a block's two matrices
FINISH_AHEAD = 6  # rows: an epilogue prefetches what it will read and write for the next register tile


def _moves_with(item: loops.Value | loops.Effect, row: Axis) -> bool:
    """Whether the item is an access whose place depends on the row, and not on any data."""
    is_access = isinstance(item, loops.Load | loops.Store)
    return is_access and row.name in sym.names(item.formulas[0]) and not loops.lookups(item.formulas[0])


class BlockFunctions:
    def __init__(self, kernel: Kernel, width: int, out: CppWriter) -> None:
        self.kernel, self.out = kernel, out
        self.emit = Emitter(kernel, width, out)
        self.groups = loops.values_of(kernel, loops.RowGroup)
        # The aggregates that the driver computes. A row's group is not one: the driver passes it as the batch.
        self.aggregates = {k: v for k, v in loops.values_of(kernel, loops.Aggregate).items() if k not in self.groups}
        self.dtype = next(iter(self.aggregates.values())).dtype
        self.real = memory_type(self.dtype)
        self.batch, self.rows = kernel.with_role(Role.PARALLEL), kernel.with_role(Role.ROW)
        (self.column,) = kernel.with_role(Role.COLUMN)
        *self.taps, self.depth = kernel.with_role(Role.REDUCE)

    def count(self, *axes: Axis) -> str:
        """Returns C++ for the number of points of these axes."""
        return self.emit.text(sym.product(axis.extent for axis in axes))

    def enter_batch(self, number: str) -> None:
        """Names the buffers and the batch's coordinates. In a grouped product, the batch is the group."""
        self.emit.unpack("args.")
        self.emit.decode(number, self.batch)
        for k in self.groups:
            self.emit.define(k, f"splat<vi64>(smaller({number}, {self.count(*self.kernel.with_role(Role.DEPTH))} - 1))")

    @contextmanager
    def block_scope(self, name: str) -> Iterator[None]:
        with self.emit.scope(f"static void {name}(const Args& args, const Block<{self.real}>& block)"):
            self.enter_batch("block.batch")
            self.out.line("const int64_t start = block.column, stop = start + block.columns;")
            self.emit.decode("block.tap", self.taps)
            yield
        self.out.line("")

    def _function(
        self,
        name: str,
        rows: Sequence[Axis],
        column: Axis,
        roots: Sequence[int],
        lines: Sequence[str],
        body: Callable[[], None],
        ragged: bool = False,
        by_columns: loops.Store | None = None,
    ) -> str:
        """Emits a function that runs `body` on each vector of each row of a block, and returns its name."""
        emit, out = self.emit, self.out
        with self.block_scope(name):
            early = self.kernel.before_aggregates(roots)
            emit.hoist(early, [*rows, column])
            line = by_columns and sym.linear(by_columns.offset, column.name)
            if line:
                out.line("int64_t row_starts[block.rows];")
            with emit.scope("for (int64_t i = 0, rows = block.rows; i < rows; ++i)"):
                emit.decode("block.row + i", rows)
                for pointer in lines:
                    start = "block.data" if pointer == _LINES[0] else "block.second"
                    out.line(f"{self.real}* __restrict {pointer} = {start} + i * block.stride - start;")
                if line:
                    out.line(f"row_starts[i] = {emit.text(line[1])};")
                emit.hoist(early, [column])
                emit.vector_loop(column, body, ranged=True, ragged=ragged)
            if by_columns and line:
                with out.statement(emit.position_of(by_columns)):
                    out.line(f"store_by_columns(block, p{by_columns.param}, row_starts, {emit.text(line[0])});")
        return name

    def fill(
        self,
        name: str,
        values: Sequence[int],
        rows: Sequence[Axis],
        column: Axis,
        ragged: bool = False,
        rows_ahead: int = 0,
    ) -> str:
        """Emits a function that writes one or two values into a block, and returns its name.

        A `ragged` block may end anywhere along a row. `rows_ahead` prefetches a later row, for blocks whose rows are
        too short for hardware prefetch.
        """

        def body() -> None:
            for k, line in zip(values, _LINES):
                x = syntax.cast(self.emit.value(k), self.kernel.body[k].dtype, self.dtype)
                with self.out.statement(k):
                    self.out.line(f"store({line} + q * W, {x});")
            if rows_ahead:
                self.emit.prefetch(
                    self.kernel.needed_for(values), {rows[-1].name: sym.variable(rows[-1].name) + rows_ahead}
                )

        return self._function(name, rows, column, values, _LINES[: len(values)], body, ragged)

    def fill_by_squares(self, name: str, k: int, row: Axis, column: Axis) -> str:
        """Like `fill`, for a load that is contiguous along the rows. Squares of registers are transposed."""
        out, load = self.out, self.kernel.body[k]
        assert isinstance(load, loops.Load)
        with self.block_scope(name), out.statement(k), out.block("for (int64_t c = start; c < stop; c += W)"):  # noqa: SIM117
            with out.block("for (int64_t i = 0; i < block.rows; i += W)"):
                out.line(f"const int64_t {row.name} = block.row + i, n = smaller(W, block.rows - i);")
                out.line("vf32 square[W];")
                with out.block("TC_EACH_LANE"):
                    out.line(f"const int64_t {column.name} = c + l;")
                    vector = f"load(p{load.param} + ({self.emit.text(load.offset)}), n)"
                    out.line(f"square[l] = {column.name} < stop ? {vector} : vf32{{}};")
                out.line("transpose_square(square);")
                out.line("TC_EACH_LANE if (l < n) store(block.data + (i + l) * block.stride + c - start, square[l]);")
        return name

    def finish(self, rows: Sequence[Axis], column: Axis, second: Mapping[int, bool] | None = None) -> str:
        """Emits the function that runs the epilogue, and returns its name.

        `second` says which aggregates lie in the block's second matrix.
        """
        lines = {k: _LINES[second[k] if second else number] for number, k in enumerate(self.aggregates)}
        stores = (effect for effect in self.kernel.effects if isinstance(effect, loops.Store) and not second)
        by_columns = next((store for store in stores if self._is_transposed(store, rows, column)), None)

        def body() -> None:
            for k, line in lines.items():
                self.emit.define(k, f"load({line} + q * W)")
            for effect in self.kernel.effects:
                if effect is not by_columns:
                    self.emit.effect(effect)
            if by_columns:
                self.out.line(f"store(line + q * W, {self.emit.value(by_columns.value)});")
            self.emit.prefetch(streams, {rows[-1].name: sym.variable(rows[-1].name) + FINISH_AHEAD})

        roots = [k for effect in self.kernel.effects for k in loops.reads(effect)]
        touched = [*self.kernel.needed_for(roots), *map(self.emit.position_of, self.kernel.effects)]
        streams = [k for k in touched if _moves_with(self.kernel.items[k], rows[-1])]
        return self._function("finish", rows, column, roots, list(lines.values()), body, by_columns=by_columns)

    def _is_transposed(self, store: loops.Store, rows: Sequence[Axis], column: Axis) -> bool:
        """Whether the store is contiguous along the rows, so that it should go through the block column by column."""
        line = sym.linear(store.offset, column.name)
        plain = (
            store.mask == 1 and not loops.lookups(store.offset) and self.kernel.params[store.param].dtype is self.dtype
        )
        strided_columns = line is not None and isinstance(line[0], int) and line[0] > 1
        return plain and strided_columns and loops.steps_by_one(store.offset, rows[-1])
