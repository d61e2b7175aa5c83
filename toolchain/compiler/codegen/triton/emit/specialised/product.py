"""Large products and convolutions. The producers fetch the operands of one tile after another, and never pause.

The consumers either share each tile, or take tiles in turns. Then one's epilogue runs while the other multiplies.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.layouts import in_runs_of_columns
from toolchain.compiler.codegen.triton.emit.scope import Scope, Span, digits, named_digits, span
from toolchain.compiler.codegen.triton.emit.specialised.partitions import (
    Operand,
    Partitions,
    Turns,
    sums_layout,
    vector_layout,
)
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import GROUP_ROWS, Schedule, block_count, extent
from toolchain.compiler.codegen.triton.scheduling.tensor_maps import product_maps, row_boxes
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import Dot, Kernel, Load, Role, effect_roots, values_of
from toolchain.compiler.ir.sym import Sym

# The epilogue takes a tile in pieces, so that its values fit in the registers beside the sums. By number of consumers:
_PIECE_COLUMNS = {2: 64, 3: 32}
_PIECES_AHEAD = 2

Position = dict[str, Sym]  # of a tile: its number along each count


def emit_specialised_product(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    return _Product(writer, kernel, schedule).emit()


class _Product:
    def __init__(self, writer: Writer, kernel: Kernel, schedule: Schedule) -> None:
        self.writer, self.kernel, self.schedule = writer, kernel, schedule
        self.boxes = row_boxes(schedule.rows)
        maps = product_maps(kernel, schedule.rows // self.boxes, schedule.columns, schedule.reduce)
        assert maps is not None
        self.rows, self.dots = maps.rows, values_of(kernel, Dot)
        self.batch, self.columns = kernel.with_role(Role.PARALLEL), kernel.with_role(Role.COLUMN)
        *self.window, self.inner = kernel.with_role(Role.REDUCE)
        self.step_counts = [*(axis.extent for axis in self.window), block_count((self.inner,), schedule.reduce)]
        self.steps = sym.product(self.step_counts)
        self.counts = {
            "batch": extent(self.batch),
            "band": block_count(self.columns, schedule.columns) // schedule.band,
            **{f"{axis.whole.name}_block": block_count((axis.strided,), axis.box * self.boxes) for axis in self.rows},
            **{axis.phase.name: axis.period for axis in self.rows},
            "in_band": schedule.band,
        }
        self.tiles = sym.product(self.counts.values())
        self.sharers = 1 if schedule.in_turns else schedule.consumers  # of a tile
        self.partitions = Partitions(writer, kernel, schedule)
        self.left = self.partitions.operand("left", maps.left, schedule.stages * self.boxes)
        self.rights = [self.partitions.operand("right", found, schedule.stages) for found in maps.right]
        self.dtype = kernel.params[maps.left.param].dtype
        self.ring = self.partitions.ring("operands", schedule.stages, self.sharers, 1 + len(self.rights))
        self.turns = Turns(self.partitions) if schedule.in_turns else None

    def emit(self) -> Sym:
        # Making a descriptor takes a microsecond, so each operand has a warp of its own.
        producers = [([operand], partial(self._produce, operand)) for operand in (self.left, *self.rights)]
        self.partitions.start(producers, self._consume)
        return sym.minimum(self.tiles, self.schedule.programs)

    @contextmanager
    def _each_tile(self, first: Sym, stride: int) -> Iterator[Position]:
        """Loops over every `stride`-th of the program's tiles. `done` counts them, and `count` the ring's slots."""
        writer, programs = self.writer, self.schedule.programs
        steps = writer.int32(self.steps)
        writer.line("done = 0")
        start = "tl.program_id(0)" + (f" + {writer.integer(first * programs)}" if first != 0 else "")
        turns = f"range({start}, {writer.integer(self.tiles)}, {stride * programs})"
        with writer.loop_over("turn", self.tiles, turns) as turn:
            writer.line(f"count = (done * {stride} + {first}) * ({steps})")
            at = dict(zip(self.counts, named_digits(writer, turn, self.counts)))
            yield at | {"column_block": at["band"] * self.schedule.band + at["in_band"]}
            writer.line("done += 1")

    def _produce(self, operand: Operand) -> None:
        boxes = self.boxes if operand is self.left else 1
        writer, schedule, last = self.writer, self.schedule, self.rows[-1].whole.name
        with self._each_tile(0, 1) as at:
            point = span(self.batch, 1, at["batch"], 0).coordinates()
            point[self.columns[0].name] = at["column_block"] * schedule.columns
            for axis in self.rows:
                point[axis.whole.name] = at[f"{axis.whole.name}_block"] * axis.box * self.boxes
                point[axis.phase.name] = at[axis.phase.name]
            with writer.loop("step", self.steps) as step:
                *window, block = digits(step, self.step_counts)
                point |= {axis.name: e for axis, e in zip(self.window, window)}
                point[self.inner.name] = block * schedule.reduce
                self.ring.wait_for_room("count")
                barrier = self.ring.expect("count", boxes * operand.size)
                for box in range(boxes):
                    slot = self._left_slot(box) if operand is self.left else self.ring.slot("count")
                    operand.fetch(point | {last: point[last] + box * GROUP_ROWS}, barrier, slot)
                writer.line("count += 1")

    def _left_slot(self, box: Sym) -> str:
        return self.ring.slot("count") + (f" * {self.boxes} + {box}" if self.boxes > 1 else "")

    def _consume(self, which: Sym) -> None:
        writer, schedule = self.writer, self.schedule
        own, width = schedule.rows // self.sharers, min(_PIECE_COLUMNS[schedule.consumers], schedule.columns)
        tops = [top + (0 if schedule.in_turns else which * own) for top in range(0, own, GROUP_ROWS)]
        layout = writer.constant("vectors", vector_layout(width))
        row, column = writer.lane("row", GROUP_ROWS, 0, layout), writer.lane("column", width, 1, layout)
        lefts = range(0, schedule.columns, width)
        with self._each_tile(*((which, schedule.consumers) if schedule.in_turns else (0, 1))) as at:
            pieces = [self._piece(at, top + row, left + column) for top in tops for left in lefts]
            totals = self._multiply_float8(which, tops) if self.dtype.is_float8 else {}  # it leaves no register free
            for number in range(-_PIECES_AHEAD, 0):
                self._load_ahead(pieces, number)
            totals = totals or self._multiply(which, tops)
            split = partial(in_runs_of_columns, writer, count=len(lefts))
            parts = {k: [part for total in totals[k] for part in split(total)] for k in self.dots}
            for number, piece in enumerate(pieces):
                for k in self.dots:
                    piece.define(k, f"in_column_order({parts[k][number]}, {layout})", piece.lanes)
                piece.run_effects(inner=False)
                self._load_ahead(pieces, number)

    def _load_ahead(self, pieces: list[Scope], done: int) -> None:
        """Starts loads once piece `done` has freed its registers. Those that vary by row are slow, and go first."""
        roots, rows = effect_roots(self.kernel), {axis.whole.name for axis in self.rows}
        by_row = [
            k
            for k in self.kernel.before_aggregates(roots)
            if isinstance(self.kernel.body[k], Load) and self.kernel.varies[k] & rows
        ]
        for wanted, number in ((by_row, done + _PIECES_AHEAD), (roots, done + 1)):
            if 0 <= number < len(pieces):
                pieces[number].load_early(wanted)

    def _piece(self, at: Position, row: Sym, column: Sym) -> Scope:
        """Returns the scope of these rows and columns of the tile."""
        spans = [span(self.batch, 1, at["batch"], 0)]
        for axis, within in zip(self.rows, digits(row, [axis.box for axis in self.rows])):
            strided = span((axis.strided,), axis.box * self.boxes, at[f"{axis.whole.name}_block"], within)
            position = strided.position * axis.period + at[axis.phase.name]
            spans.append(Span((axis.whole,), position, self.writer.lanes(row), strided.inside))
        return Scope(
            self.writer, self.kernel, *spans, span(self.columns, self.schedule.columns, at["column_block"], column)
        )

    def _multiply(self, which: Sym, tops: list[Sym]) -> dict[int, list[str]]:
        """Emits the loop over the reduce axes. Returns each Dot's sums, for the rows from each of `tops` on."""
        writer, started = self.writer, f"hopper.warpgroup_mma_init({self._zeros()})"
        totals = {k: [writer.let("running", started) for _ in tops] for k in self.dots}
        running = ", ".join(name for names in totals.values() for name in names)
        if self.turns:
            self.turns.take(which, "done")
        with writer.loop("step", self.steps) as step:
            for name, operands in self._products(which, tops, totals):
                writer.line(f"{name} = hopper.warpgroup_mma({operands}, {name}, is_async=True)")
            if step != 0:  # the products of the step before have ended, once only this step's are in flight
                writer.line(f"hopper.warpgroup_mma_wait({len(tops) * len(totals)}, [{running}])")
                self.ring.release(f"count + {self.schedule.stages - 1}", f"{step} > 0")
            writer.line("count += 1")
        if self.turns:
            self.turns.pass_on(which)
        done = {k: [writer.declare("total") for _ in tops] for k in totals}
        writer.line(
            f"{', '.join(n for names in done.values() for n in names)} = hopper.warpgroup_mma_wait(0, [{running}])"
        )
        self.ring.release("count - 1")
        return done

    def _multiply_float8(self, which: Sym, tops: list[Sym]) -> dict[int, list[str]]:
        """As `_multiply`. The matrix units keep only about 14 bits of these sums, so each step's is added in float32.

        Meanwhile the other consumers multiply.
        """
        writer = self.writer
        totals = {k: [writer.let("total", self._zeros()) for _ in tops] for k in self.dots}
        part = writer.let("part", self._zeros())
        with writer.loop("step", self.steps):
            for number, (name, operands) in enumerate(self._products(which, tops, totals), 1):
                running = f"hopper.warpgroup_mma({operands}, {part}, use_acc=False, is_async=True)"
                writer.line(f"{part} = hopper.warpgroup_mma_wait(0, [{running}])")
                if number == len(tops) * len(totals):
                    self.ring.release("count")
                writer.line(f"{name} = {name} + {part}")
            writer.line("count += 1")
        return totals

    def _zeros(self) -> str:
        columns, dtype = self.schedule.columns, operators.type_name(next(iter(self.dots.values())).dtype)
        return f"gl.full([{GROUP_ROWS}, {columns}], 0, {dtype}, {sums_layout(columns, self.dtype.size)})"

    def _products(self, which: Sym, tops: list[Sym], totals: dict[int, list[str]]) -> Iterator[tuple[str, str]]:
        """Waits for a step's operands. Yields each of the `totals` and its two operands, within its Dot's statement."""
        writer, slot = self.writer, self.ring.slot("count")
        self.ring.wait("count")
        left = writer.let("left", self.left.matrix(self._left_slot(which)))
        for (k, names), operand in zip(totals.items(), self.rights):
            right = writer.let("right", f"{operand.matrix(slot)}.permute([1, 0])")
            for name, top in zip(names, tops):
                rows = left if self.boxes > 1 else f"{left}.slice({writer.integer(top)}, {GROUP_ROWS})"
                with writer.statement(k):
                    yield name, f"{rows}, {right}"
