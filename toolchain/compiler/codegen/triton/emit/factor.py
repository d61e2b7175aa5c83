"""Factorisations and triangular solves of one block, which stays in registers with a variable for each row or column.

A program takes several small matrices at once.
"""

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.scope import Scope, Span, program_ids, span
from toolchain.compiler.codegen.triton.emit.writer import SCALAR, Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count, extent
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import Axis, Factored, Kernel, Role, values_of
from toolchain.compiler.ir.sym import Sym


def emit_factor(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    ((k, value),) = values_of(kernel, Factored).items()
    if isinstance(value.op, g.SolveTriangular):
        return _solve(writer, kernel, schedule, k, value.op)
    if schedule.columns > 1:
        return _tall_lu(writer, kernel, schedule, k)
    block = _Columns(writer, kernel, schedule, k)
    if isinstance(value.op, g.Lu):
        block.lu()
    else:
        block.cholesky()
    return block.grid


def _at(scope: Scope, axes: tuple[Axis, ...], position: Sym, exists: Sym) -> Scope:
    """The scope at one position of the axes. Accesses are masked by the condition that it `exists`."""
    return scope.within(Span(axes, position, SCALAR, exists))


def _element(scope: Scope, k: int) -> str:
    return scope.tile(k, scope.kernel.body[k].dtype, scope.lanes, scope.inside(scope.lanes), 0)


def _solve(writer: Writer, kernel: Kernel, schedule: Schedule, k: int, op: g.SolveTriangular) -> Sym:
    """Each lane solves for one column. A step stores the first of the rows that are left, and moves the others up."""
    parallel, rows, columns, points, _ = map(kernel.with_role, Role)
    systems, count, (right, triangle) = (*parallel, *columns), extent(rows), kernel.body[k].operands
    grid, (number,) = program_ids(writer, block=block_count(systems, schedule.rows))
    lane = writer.lane("system", schedule.rows, 0)
    if extent(parallel) == 1:  # the triangle's elements are then the same in every lane
        outer = Scope(writer, kernel, span(parallel, 1, 0, 0), span(columns, schedule.rows, number, lane))
    else:
        outer = Scope(writer, kernel, span(systems, schedule.rows, number, lane))
    outer.begin(schedule)

    def at(scope: Scope, axes: tuple[Axis, ...], number: Sym) -> Scope:
        """The scope of the row, or the triangle's column, that is solved in step `number`.

        Past the last step it is the last again. That needs no mask, and what comes of it is never stored.
        """
        number = sym.minimum(number, count - 1)
        return _at(scope, axes, count - 1 - number if op.upper else number, 1)

    left = [writer.let("x", _element(at(outer, rows, j), right)) for j in range(int(sym.bounds(count)[1]))]
    with writer.loop("step", count) as step:
        column, solved = at(outer, points, step), left[0]
        if not op.unit:
            solved = _divided(solved, at(column, rows, step).value(triangle), kernel, k)
        solved = writer.let("solved", solved)
        factors = [at(column, rows, step + j).value(triangle) for j in range(1, len(left))]
        for x, following, factor in zip(left, left[1:], factors):
            writer.line(f"{x} = tl.fma({factor} * -1.0, {solved}, {following})")
        _store(at(outer, rows, step), k, solved)
    return grid


def _tall_lu(writer: Writer, kernel: Kernel, schedule: Schedule, k: int) -> Sym:
    """A panel that spans several warps is one tile, so that a step has three sums across warps and no more."""
    parallel, rows, columns, *_ = map(kernel.with_role, Role)
    writer.rank = 2
    grid, (batch,) = program_ids(writer, batch=extent(parallel))
    row, column = writer.lane("row", schedule.reduce, 0), writer.lane("column", schedule.columns, 1)
    spans = span(parallel, 1, batch, 0), span(rows, schedule.reduce, 0, row), span(columns, schedule.columns, 0, column)
    scope = Scope(writer, kernel, *spans)
    scope.begin(schedule)
    sizes = f"{writer.integer(extent(rows))}, {writer.integer(extent(columns) - 2)}"
    _store(scope, k, f"factor_lu({_element(scope, kernel.body[k].operands[0])}, {row}, {column}, {sizes})")
    return grid


def _divided(a: str, b: str, kernel: Kernel, k: int) -> str:
    return operators.apply("div", [a, b], kernel.body[k].dtype, kernel.body[k].dtype)


def _store(scope: Scope, k: int, result: str) -> None:
    scope.define(k, result, scope.lanes)
    scope.run_effects(inner=False)


class _Columns:
    """A matrix as one variable for each column, with a lane for each row.

    A step works on the first variable, and then rotates them, so that all steps are one loop.
    """

    def __init__(self, writer: Writer, kernel: Kernel, schedule: Schedule, k: int) -> None:
        self.writer, self.kernel, self.k = writer, kernel, k
        parallel, rows, self.axes, *_ = map(kernel.with_role, Role)
        writer.rank = 2
        self.grid, (number,) = program_ids(writer, block=block_count(parallel, schedule.rows))
        matrices = span(parallel, schedule.rows, number, writer.lane("matrix", schedule.rows, 0))
        self.row, self.height = writer.lane("row", schedule.reduce, 1), extent(rows)
        self.scope = Scope(writer, kernel, matrices, span(rows, schedule.reduce, 0, self.row))
        self.scope.begin(schedule)
        self.zeros = writer.let("zeros", f"tl.full({[schedule.rows, schedule.reduce]}, 0, tl.int32)")

    def _load(self, count: Sym) -> list[str]:
        operand = self.kernel.body[self.k].operands[0]
        scopes = (_at(self.scope, self.axes, j, sym.lt(j, count)) for j in range(int(sym.bounds(count)[1])))
        return [self.writer.let("column", _element(scope, operand)) for scope in scopes]

    def _in_row(self, column: str, row: str) -> str:
        return f"tl.gather({column}, ({self.zeros} + {row}).to(tl.int32), 1)"

    def _rotate(self, columns: list[str], values: list[str]) -> None:
        self.writer.line(f"{', '.join(columns)}, = {', '.join([*values[1:], values[0]])},")

    def _store_all(self, columns: list[str], count: Sym) -> None:
        for j, column in enumerate(columns):
            _store(_at(self.scope, self.axes, j, sym.lt(j, count)), self.k, column)

    def cholesky(self) -> None:
        writer, columns = self.writer, self._load(self.height)
        with writer.block(f"for step in range(0, {len(columns)})"):
            scaled = writer.let("scaled", f"{columns[0]} * libdevice.rsqrt({self._in_row(columns[0], 'step')})")
            values = [writer.let("next", f"tl.where({self.row} >= step, {scaled}, 0)")]
            for j, column in enumerate(columns[1:], 1):
                factor = self._in_row(scaled, f"tl.minimum(step + {j}, {len(columns) - 1})")
                update = f"tl.fma({factor} * -1.0, {scaled}, {column})"
                values.append(writer.let("next", f"tl.where(step < {len(columns) - j}, {update}, {column})"))
            self._rotate(columns, values)
        self._store_all(columns, self.height)

    def lu(self) -> None:
        writer, row, width = self.writer, self.row, extent(self.axes) - 2
        columns, dtype = self._load(width), operators.type_name(self.kernel.body[self.k].dtype)
        writer.line(f"sources = {self.zeros} + {row}.to(tl.int32)")
        writer.line(f"swaps = {self.zeros}")
        with writer.block(f"for step in range(0, {len(columns)})"):
            writer.line(f"open_rows = ({row} >= step) & ({row} < {writer.integer(self.height)})")
            candidates = f"(tl.where(open_rows, tl.abs({columns[0]}), -1), {self.zeros} + {row}.to(tl.int32))"
            writer.line(f"best = tl.reduce({candidates}, 1, combine_argmax, keep_dims=True)[1]")
            writer.line(f"active = step < {writer.integer(sym.minimum(self.height, width))}")
            writer.line(
                f"moved = tl.where(active & ({row} == step), best, tl.where(active & ({row} == best), step, {row}))"
            )
            writer.line(f"below = active & ({row} > step)")
            writer.line(f"sources = {self._in_row('sources', 'moved')}")
            writer.line(f"swaps = tl.where(active & ({row} == step), best, swaps)")
            tops = [writer.let("top", self._in_row(column, "best")) for column in columns]
            swapped = [writer.let("swapped", self._in_row(column, "moved")) for column in columns]
            quotient = _divided(swapped[0], tops[0], self.kernel, self.k)
            values = [writer.let("factors", f"tl.where(below & ({tops[0]} != 0), {quotient}, {swapped[0]})")]
            for j in range(1, len(columns)):
                update = f"tl.fma({values[0]} * -1.0, {tops[j]}, {swapped[j]})"
                values.append(
                    writer.let("next", f"tl.where(below & (step < {len(columns) - j}), {update}, {swapped[j]})")
                )
            self._rotate(columns, values)
        self._store_all(columns, width)
        for position, numbers in ((width, "sources"), (width + 1, "swaps")):
            _store(self.scope.within(Span(self.axes, position, SCALAR, 1)), self.k, f"{numbers}.to({dtype})")
