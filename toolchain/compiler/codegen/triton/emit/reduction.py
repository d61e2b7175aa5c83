"""Reduction and scan kernels. A program takes a block of rows, and either holds them whole or loops over them."""

from collections.abc import Iterator
from contextlib import contextmanager

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.scope import Scope, Span, program_ids, span
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count
from toolchain.compiler.ir import scalars
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Kernel, Reduction, Role, Running, effect_roots, values_of
from toolchain.compiler.ir.sym import Sym

_UNROLL = 9  # steps of a loop that takes one point at a time: all of a 3 x 3 window


class RowBlock:
    """One program's block of rows, and the steps that it takes along the reduce axes."""

    def __init__(self, writer: Writer, kernel: Kernel, schedule: Schedule) -> None:
        self.writer, self.kernel, self.block = writer, kernel, schedule.reduce
        self.axes = kernel.with_role(Role.REDUCE)
        self.steps = block_count(self.axes, schedule.reduce)
        parallel = sorted(kernel.with_role(Role.PARALLEL), key=lambda axis: axis.name == schedule.innermost)
        across = tuple(axis for axis in parallel if axis.name == schedule.across)
        down = tuple(axis for axis in parallel if axis not in across)
        writer.rank = 2 if across or (schedule.rows > 1 and schedule.reduce > 1) else 1
        self.grid, (row, column) = program_ids(
            writer, row_block=block_count(down, schedule.rows), column_block=block_count(across, schedule.columns)
        )
        self.outer = Scope(
            writer,
            kernel,
            span(down, schedule.rows, row, writer.lane("row", schedule.rows, 0)),
            span(across, schedule.columns, column, writer.lane("column", schedule.columns, 1)),
        )
        self.lane = writer.lane("point", schedule.reduce, 1)
        self.first = self.outer.within(span(self.axes, self.block, 0, self.lane))
        self.shape = writer.shape(self.first.lanes)

    @contextmanager
    def sweep(self, roots: list[int]) -> Iterator[Scope]:
        """Emits a pass over the rows, and yields the scope of a step.

        Rows that fit in one block need no loop, and keep their values from one pass to the next.
        """
        self.outer.hoist(roots)
        if self.steps == 1:
            self.first.known.update(self.outer.known)
            yield self.first
            return
        unroll = 1
        if self.block == 1 and isinstance(self.steps, int):
            unroll = max(n for n in range(1, _UNROLL + 1) if self.steps % n == 0)
        with self.writer.loop("step", self.steps, unroll=unroll) as step:
            yield self.outer.within(span(self.axes, self.block, step, self.lane))

    def begin(self, schedule: Schedule) -> None:
        (self.first if self.steps == 1 else self.outer).begin(schedule, effect_roots(self.kernel))
        self.outer.known.update({k: v for k, v in self.first.known.items() if self.outer.binds(k)})

    def across_lanes(self, operand: str, kind: str) -> str:
        if self.block == 1:
            return operand
        return f"tl.reduce({operand}, {self.writer.rank - 1}, combine_{kind}, keep_dims={self.writer.rank == 2})"


def emit_reduction(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    rows = RowBlock(writer, kernel, schedule)
    rows.begin(schedule)
    for stage in stages_of(kernel):
        _reduce(rows, stage)
    rows.outer.run_effects(inner=False)
    if roots := effect_roots(kernel, inner=True):
        with rows.sweep(roots) as scope:
            scope.run_effects(inner=True)
    return rows.grid


def stages_of(kernel: Kernel) -> list[dict[int, Reduction]]:
    """The reductions, grouped so that each needs only those of earlier groups."""
    stages: list[dict[int, Reduction]] = []
    level: dict[int, int] = {}
    for k, reduction in values_of(kernel, Reduction).items():
        level[k] = max((level[j] + 1 for j in kernel.needed_for(list(reduction.args)) if j in level), default=0)
        if level[k] == len(stages):
            stages.append({})
        stages[level[k]][k] = reduction
    return stages


def working_type(kernel: Kernel, value: Reduction | Running) -> DType:
    return operators.widened(kernel.body[value.args[0]].dtype)


def identity_of(kernel: Kernel, value: Reduction | Running) -> int | float:
    return scalars.identity(value.kind, working_type(kernel, value))


def _terms(scope: Scope, value: Reduction | Running) -> list[str]:
    """Returns this step's operand, and for an arg reduction its positions. Lanes past the end hold the identity."""
    writer, kernel = scope.writer, scope.kernel
    points: Span = scope.spans[-1]
    terms = [
        scope.tile(value.args[0], working_type(kernel, value), scope.lanes, points.inside, identity_of(kernel, value))
    ]
    if value.kind in scalars.ARG_REDUCTIONS:
        zeros = f"tl.full({writer.shape(scope.lanes)}, 0, {writer.index_type})"
        terms.append(writer.let("position", f"{zeros} + ({writer.integer(points.position)})"))
    return terms


def _reduce(rows: RowBlock, stage: dict[int, Reduction]) -> None:
    writer, kernel = rows.writer, rows.kernel
    partial: dict[int, list[str]] = {}
    if rows.steps != 1:
        for k, value in stage.items():
            start = operators.constant(identity_of(kernel, value), working_type(kernel, value), rows.shape)
            partial[k] = [writer.let(value.kind + "_so_far", start)]
            if value.kind in scalars.ARG_REDUCTIONS:
                index = DType.I64 if writer.wide else DType.I32
                partial[k].append(writer.let("found_at", operators.constant(index.highest, index, rows.shape)))
    with rows.sweep([value.args[0] for value in stage.values()]) as scope:
        for k, value in stage.items():
            with writer.statement(k):
                terms = _terms(scope, value)
                if k in partial:
                    writer.line(f"{', '.join(partial[k])} = combine_{value.kind}({', '.join(partial[k] + terms)})")
                else:
                    partial[k] = terms
    for k, value in stage.items():
        if value.kind in scalars.ARG_REDUCTIONS:
            text = f"{rows.across_lanes('({}, {})'.format(*partial[k]), value.kind)}[1].to(tl.int64)"
        else:
            text = operators.cast(
                rows.across_lanes(partial[k][0], value.kind), working_type(kernel, value), value.dtype
            )
        rows.outer.define(k, text, rows.outer.lanes)


def emit_scan(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    rows = RowBlock(writer, kernel, schedule)
    rows.begin(schedule)
    ((k, value),) = values_of(kernel, Running).items()
    dtype, combine = working_type(kernel, value), f"combine_{value.kind}"
    carry = ""
    if rows.steps != 1:
        carry = writer.let(
            "carry", operators.constant(identity_of(kernel, value), dtype, writer.shape(rows.outer.lanes))
        )
    with rows.sweep([*value.args, *effect_roots(kernel)]) as scope, writer.statement(k):
        (terms,) = _terms(scope, value)
        running = terms if rows.block == 1 else f"tl.associative_scan({terms}, {writer.rank - 1}, {combine})"
        if carry:
            running = writer.let("running", f"{combine}({carry}, {running})")
            writer.line(f"{carry} = {combine}({carry}, {rows.across_lanes(terms, value.kind)})")
        scope.define(k, operators.cast(running, dtype, value.dtype), scope.lanes)
        scope.run_effects(inner=True)
    rows.outer.run_effects(inner=False)
    return rows.grid
