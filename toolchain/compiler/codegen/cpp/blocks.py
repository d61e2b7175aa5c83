"""The functions on blocks of a matrix, by which the drivers of library/matrix.h read operands and write results."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from toolchain.compiler.codegen.cpp import syntax
from toolchain.compiler.codegen.cpp.lanes import Emitter
from toolchain.compiler.codegen.cpp.syntax import CppWriter, memory_type
from toolchain.compiler.ir import loops, sym
from toolchain.compiler.ir.loops import Axis, Kernel, Role

_LINES = ("line", "second")  # the current row of a block's two matrices


class BlockFunctions:
    def __init__(self, kernel: Kernel, width: int, out: CppWriter) -> None:
        self.kernel, self.out = kernel, out
        self.emit = Emitter(kernel, width, out)
        aggregates = {k: value for k, value in enumerate(kernel.body) if isinstance(value, loops.Aggregate)}
        self.groups = {k: value for k, value in aggregates.items() if isinstance(value, loops.RowGroup)}
        self.cores = {k: value for k, value in aggregates.items() if k not in self.groups}
        self.dtype = next(iter(self.cores.values())).dtype
        self.real = memory_type(self.dtype)
        self.batch, self.rows = kernel.with_role(Role.PARALLEL), kernel.with_role(Role.ROW)
        (self.column,) = kernel.with_role(Role.COLUMN)
        *self.taps, self.depth = kernel.with_role(Role.REDUCE)

    def count(self, *axes: Axis) -> str:
        return self.emit.text(sym.product(axis.extent for axis in axes))

    def enter_batch(self, number: str) -> None:
        """Names the buffers and the batch's coordinates. In a grouped product, the batch is the group."""
        self.emit.unpack("args.")
        self.emit.decode(number, self.batch)
        for k in self.groups:
            self.emit.define(k, f"splat<vi64>(smaller({number}, {self.count(*self.kernel.with_role(Role.DEPTH))} - 1))")

    @contextmanager
    def _block_scope(self, name: str) -> Iterator[None]:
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
    ) -> str:
        emit, out = self.emit, self.out
        with self._block_scope(name):
            early = self.kernel.before_aggregates(roots)
            emit.hoist(early, [*rows, column])
            with emit.scope("for (int64_t i = 0, rows = block.rows; i < rows; ++i)"):
                emit.decode("block.row + i", rows)
                for line in lines:
                    start = "block.data" if line == _LINES[0] else "block.second"
                    out.line(f"{self.real}* __restrict {line} = {start} + i * block.stride - start;")
                emit.hoist(early, [column])
                emit.vector_loop(column, body, ranged=True, ragged=ragged)
        return name

    def fill(self, name: str, values: Sequence[int], rows: Sequence[Axis], column: Axis, ragged: bool = False) -> str:
        """A function that writes one or two values into a block. A ragged block may end anywhere along a row."""

        def body() -> None:
            for k, line in zip(values, _LINES):
                x = syntax.cast(self.emit.value(k), self.kernel.body[k].dtype, self.dtype)
                self.out.line(f"store({line} + q * W, {x});")

        return self._function(name, rows, column, values, _LINES[: len(values)], body, ragged)

    def finish(self, rows: Sequence[Axis], column: Axis, second: Mapping[int, bool] | None = None) -> str:
        """The function that runs the epilogue. `second` says which aggregates lie in the block's second matrix."""
        lines = {k: _LINES[second[k] if second else number] for number, k in enumerate(self.cores)}

        def body() -> None:
            for k, line in lines.items():
                self.emit.define(k, f"load({line} + q * W)")
            for effect in self.kernel.effects:
                self.emit.effect(effect)

        roots = [k for effect in self.kernel.effects for k in loops.reads(effect)]
        return self._function("finish", rows, column, roots, list(lines.values()), body)
