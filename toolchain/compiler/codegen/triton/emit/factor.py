"""Factorisations and triangular solves of one block, which a program holds in registers. prelude.py has the steps."""

from toolchain.compiler.codegen.triton.emit.scope import Scope, block_count, program_ids, span, values_of
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, extent
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.loops import Factored, Kernel, Role
from toolchain.compiler.ir.sym import Sym


def emit_factor(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    ((k, value),) = values_of(kernel, Factored).items()
    parallel, rows, columns, points, _ = map(kernel.with_role, Role)
    writer.rank = 2
    grid, (batch, number) = program_ids(writer, batch=extent(parallel), block=block_count(columns, schedule.columns))
    row, column = writer.lane("row", schedule.rows, 0), writer.lane("column", schedule.columns, 1)
    outer = Scope(writer, kernel, span(parallel, 1, batch, 0), span(rows, schedule.rows, 0, row))
    scope = outer.within(span(columns, schedule.columns, number, column))
    scope.begin(schedule)

    def matrix(within: Scope, operand: int) -> str:
        return within.tile(operand, value.dtype, within.lanes, within.inside(within.lanes), 0)

    x, height = matrix(scope, value.args[0]), writer.integer(extent(rows))
    if isinstance(value.op, g.SolveTriangular):
        point = writer.lane("point", schedule.rows, 1)
        a = matrix(outer.within(span(points, schedule.rows, 0, point)), value.args[1])
        result = f"solve_triangular({a}, {x}, {row}, {point}, {height}, {value.op.upper}, {value.op.unit})"
    elif isinstance(value.op, g.Lu):
        result = f"factor_lu({x}, {row}, {column}, {height}, {writer.integer(extent(columns) - 2)})"
    else:
        result = f"factor_cholesky({x}, {row}, {column}, {height})"
    scope.define(k, result, scope.lanes)
    scope.run_effects(inner=False)
    return grid
