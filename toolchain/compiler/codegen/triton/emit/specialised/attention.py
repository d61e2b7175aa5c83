"""Flash attention in which each consumer takes 64 queries of a tile, and all share its keys and values.

The matrix units are kept busy in two ways. A consumer starts the next block's scores and this block's values together,
and computes the softmax while the latter runs. And the consumers take turns to start them.

Tiles differ in their number of keys, so the producer draws each from a counter. It goes from a tile's last block of
keys to its first, because usually only the last needs a mask.
"""

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.attention import LOG2_E, modified_scores
from toolchain.compiler.codegen.triton.emit.scope import Scope, Span, named_digits, span
from toolchain.compiler.codegen.triton.emit.specialised.partitions import (
    Operand,
    Partitions,
    Ring,
    Turns,
    shared_layout,
    sums_layout,
    vector_layout,
)
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import GROUP_ROWS, Schedule, block_count, extent
from toolchain.compiler.codegen.triton.scheduling.tensor_maps import STOP_KEY, attention_maps, tiles_ahead
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Attend, FlexAttend, Kernel, Role, Store, values_of
from toolchain.compiler.ir.sym import Sym

_MINUS_INFINITY = 'float("-inf")'

Notes = dict[str, Sym]  # what the producer tells the consumers of a tile, besides its number


def emit_specialised_attention(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    return _Flash(writer, kernel, schedule).emit()


class _Flash:
    def __init__(self, writer: Writer, kernel: Kernel, schedule: Schedule) -> None:
        self.writer, self.kernel, self.schedule = writer, kernel, schedule
        ((self.result, self.attend),) = values_of(kernel, Attend).items()
        self.dtype, self.ranged = kernel.body[self.attend.args[0]].dtype, bool(self.attend.key_range)
        self.batch, self.rows, self.columns, self.keys, self.depth = map(kernel.with_role, Role)
        self.counts = {
            "band": extent(self.batch) // schedule.band,
            "from_last": block_count(self.rows, schedule.rows),  # causal tiles are longest there, and so start first
            "in_band": schedule.band,
        }
        self.tiles = sym.product(self.counts.values())
        self.noted = ("first_key", "stop_key", "clear_first", "clear_stop") if self.ranged else ()
        maps = attention_maps(kernel, schedule)
        assert maps is not None
        ahead = tiles_ahead(schedule.depth)
        self.partitions = partitions = Partitions(writer, kernel, schedule)
        partitions.shared.append("workspace")
        self.q = partitions.operand("q", maps.queries, ahead * schedule.consumers) if maps.queries else None
        if self.q is None:
            shape = [GROUP_ROWS, schedule.depth]
            self.computed_q = partitions.memory(
                "q", self.dtype, [schedule.consumers, *shape], shared_layout(shape, self.dtype)
            )
        self.k, self.v = (partitions.operand(n, m, schedule.stages) for n, m in (("k", maps.keys), ("v", maps.values)))
        self.k_ring, self.v_ring = (partitions.ring(name, schedule.stages, schedule.consumers) for name in "kv")
        self.tile_ring = partitions.ring("tile", ahead, schedule.consumers)
        shape = [ahead * (1 + len(self.noted)), 1]
        self.notes = partitions.memory("notes", DType.I32, shape, "gl.SwizzledSharedLayout(1, 1, 1, [0])")
        self.turns = Turns(partitions) if schedule.in_turns else None

    def emit(self) -> Sym:
        self.partitions.start([(list(filter(None, (self.q, self.k, self.v))), self._produce)], self._consume)
        return sym.minimum(self.tiles, self.schedule.programs)

    def _place(self) -> tuple[Span, Sym]:
        """Emits the place of tile `number`: its point of the parallel axes, and its first row."""
        number = self.writer.counter("tile", self.writer.as_index("number"), self.tiles)
        band, from_last, in_band = named_digits(self.writer, number, self.counts)
        blocks = self.counts["from_last"]
        block = self.writer.counter("row_block", self.writer.integer(blocks - 1 - from_last), blocks)
        return span(self.batch, 1, band * self.schedule.band + in_band, 0), block * self.schedule.rows

    def _rows(self, position: Sym) -> Span:
        fits = extent(self.rows) % self.schedule.rows == 0
        return Span(
            self.rows, position, self.writer.lanes(position), 1 if fits else sym.lt(position, extent(self.rows))
        )

    def _key_blocks(self, first_row: Sym, notes: Notes) -> tuple[Sym, Sym, Sym]:
        """Returns the tile's first key, the one after its last, and the number of blocks, which is at least 1."""
        first, stop = notes.get("first_key", 0), notes.get("stop_key", extent(self.keys))
        reached = sym.minimum(stop, first_row + self.schedule.rows) if self.attend.causal else stop
        blocks = sym.maximum(sym.ceildiv(reached - first, self.schedule.reduce), 1)
        if not isinstance(blocks, int):
            blocks = sym.axis(self.writer.let("blocks", self.writer.integer(blocks)), self._most_blocks + 1)
        return first, stop, blocks

    @property
    def _most_blocks(self) -> Sym:
        return block_count(self.keys, self.schedule.reduce)

    def _note(self, k: int) -> str:
        return f"{self.notes}.index({self.tile_ring.slot('done')} * {1 + len(self.noted)} + {k})"

    def _produce(self) -> None:
        writer, schedule = self.writer, self.schedule
        tiles = writer.int32(self.tiles)
        writer.line("number, done, count = tl.program_id(0), 0, 0")
        with writer.block(f"while number < {tiles}"):
            batch, first_row = self._place()
            notes = self._find_ranges(batch, first_row) if self.ranged else {}
            self.tile_ring.wait_for_room("done")
            for k, value in enumerate(["number", *map(writer.int32, notes.values())]):
                writer.line(f"write_note({self._note(k)}, {value})")
            point = batch.coordinates() | {self.depth[0].name: 0, self.columns[0].name: 0}
            barrier = self.tile_ring.expect("done", self.q.size * schedule.consumers if self.q else 0)
            for k in range(schedule.consumers if self.q else 0):
                assert self.q
                self.q.fetch(point | {self.rows[0].name: first_row + k * GROUP_ROWS}, barrier, self._q_slot(k))
            first, stop, blocks = self._key_blocks(first_row, notes)
            self._fetch_blocks(point | {STOP_KEY: stop}, first, blocks)
            writer.line(f"number = next_tile(workspace, {tiles})")
            writer.line("done += 1")
        self.tile_ring.wait_for_room("done")
        writer.line(f"write_note({self._note(0)}, number)")
        self.tile_ring.expect("done", 0)

    def _fetch_blocks(self, point: dict[str, Sym], first: Sym, blocks: Sym) -> None:
        """Fetches a tile's keys and values in the order of their use, in which the keys are one block ahead."""

        def fetch(ring: Ring, operand: Operand, block: Sym, count: str) -> None:
            ring.wait_for_room(count)
            at = point | {self.keys[0].name: first + block * self.schedule.reduce}
            operand.fetch(at, ring.expect(count, operand.size), ring.slot(count))

        fetch(self.k_ring, self.k, blocks - 1, "count")
        if blocks != 1:
            with self.writer.loop("step", self._most_blocks - 1, stop=blocks - 1) as step:
                fetch(self.k_ring, self.k, blocks - 2 - step, "count + 1")
                fetch(self.v_ring, self.v, blocks - 1 - step, "count")
                self.writer.line("count += 1")
        fetch(self.v_ring, self.v, 0, "count")
        self.writer.line("count += 1")

    def _q_slot(self, which: Sym) -> str:
        return f"{self.tile_ring.slot('done')} * {self.schedule.consumers} + {which}"

    def _find_ranges(self, batch: Span, first_row: Sym) -> Notes:
        """Emits the keys that any of the tile's queries sees, and those for which every query's bias is zero."""
        writer, (first, stop, clear) = self.writer, self.attend.key_range
        lane = writer.lane(
            "query", GROUP_ROWS, 0, writer.constant("one_warp", "gl.BlockedLayout([1, 1], [32, 1], [1, 1], [0, 1])")
        )
        rows = [self._rows(first_row + top + lane) for top in range(0, self.schedule.rows, GROUP_ROWS)]
        scopes = [Scope(writer, self.kernel, batch, part) for part in rows]
        notes = {}
        for name, k, kind in zip(self.noted, (first, stop, first, clear), ("min", "max", "max", "min")):
            neutral = int(DType.I32.highest) if kind == "min" else 0
            text, *rest = (s.tile(k, DType.I32, part.lanes, part.inside, neutral) for s, part in zip(scopes, rows))
            for other in rest:
                text = f"tl.{kind}imum({text}, {other})"
            notes[name] = writer.counter(
                name, writer.as_index(f"gl.{kind}(gl.{kind}({text}, 0), 0)"), extent(self.keys) + 1
            )
        return notes

    def _consume(self, which: Sym) -> None:
        writer, schedule = self.writer, self.schedule
        self.scores_layout = writer.constant("scores_layout", sums_layout(schedule.reduce))
        self.sums_layout = writer.constant("sums_layout", sums_layout(schedule.columns))
        self.row = writer.lane("row", GROUP_ROWS, 0, self.scores_layout)
        self.key = writer.lane("key", schedule.reduce, 1, self.scores_layout)
        writer.line("done, count = 0, 0")
        self.tile_ring.wait("done")
        writer.line(f"number = read_note({self._note(0)})")
        with writer.block(f"while number < {writer.int32(self.tiles)}"):
            batch, first_row = self._place()
            read = {name: writer.as_index(f"read_note({self._note(k)})") for k, name in enumerate(self.noted, 1)}
            notes = {name: writer.counter(name, text, extent(self.keys) + 1) for name, text in read.items()}
            self._attend(which, batch, first_row, notes)
            self._finish(batch, first_row + which * GROUP_ROWS)
            writer.line("done += 1")
            self.tile_ring.wait("done")
            writer.line(f"number = read_note({self._note(0)})")

    def _queries(self, which: Sym, batch: Span, top: Sym) -> str:
        """Returns the consumer's queries in shared memory. It computes them itself if they are no plain load."""
        writer, depth = self.writer, self.schedule.depth
        if self.q:
            return writer.let("queries", self.q.matrix(self._q_slot(which)))
        layout = writer.constant("q_layout", vector_layout(depth))
        rows = self._rows(top + writer.lane("q_row", GROUP_ROWS, 0, layout))
        points = span(self.depth, depth, 0, writer.lane("q_depth", depth, 1, layout))
        scope = Scope(writer, self.kernel, batch, rows, points)
        queries = writer.let("queries", f"{self.computed_q}.index({which})")
        writer.line(f"{queries}.store({scope.tile(self.attend.args[0], self.dtype, scope.lanes, points.inside, 0)})")
        writer.line("hopper.fence_async_shared()")
        writer.line("tl.debug_barrier()")
        return queries

    def _attend(self, which: Sym, batch: Span, first_row: Sym, notes: Notes) -> None:
        """Emits the loop over a tile's keys, which leaves `total` and `weight`."""
        writer, schedule, top = self.writer, self.schedule, first_row + which * GROUP_ROWS
        queries, (first, stop, blocks) = self._queries(which, batch, top), self._key_blocks(first_row, notes)
        tile = Scope(writer, self.kernel, batch, self._rows(top + self.row))
        if isinstance(self.attend, FlexAttend):
            tile.hoist(self.attend.args[-1:])
        per_row = f"[{GROUP_ROWS}], {{}}, tl.float32, gl.SliceLayout(1, {self.scores_layout})"
        writer.line(f"peak, weight = gl.full({per_row.format(_MINUS_INFINITY)}), gl.full({per_row.format(0)})")
        writer.line(f"total = gl.full([{GROUP_ROWS}, {schedule.columns}], 0, tl.float32, {self.sums_layout})")

        def step(start: Sym, is_first: bool) -> None:
            self.k_ring.wait("count")
            if self.turns:
                self.turns.take(which, "count")
            zeros = f"gl.full([{GROUP_ROWS}, {schedule.reduce}], 0, tl.float32, {self.scores_layout})"
            keys = f"{self.k.matrix(self.k_ring.slot('count'))}.permute([1, 0])"
            scoring = writer.let(
                "scoring", f"hopper.warpgroup_mma({queries}, {keys}, {zeros}, use_acc=False, is_async=True)"
            )
            summing = "" if is_first else self._start_values()
            if self.turns:
                self.turns.pass_on(which)
            scores = writer.let("scores", f"hopper.warpgroup_mma_wait({0 if is_first else 1}, [{scoring}])")
            self.k_ring.release("count")
            shares, decay = self._softmax(tile, scores, top, start, stop if is_first else None, notes)
            if not is_first:
                self.v_ring.wait("count - 1")  # returns at once, but ptxas cannot move the next wait above its loop
                self._end_values(summing)
                writer.line(f"total = total * {self._by_row(decay)}")
            narrowed = operators.cast(shares, DType.F32, self.dtype)
            writer.line(f"held = gl.convert_layout({narrowed}, gl.DotOperandLayout(0, {self.sums_layout}, 2))")
            writer.line("count += 1")

        step(first + (blocks - 1) * schedule.reduce, True)
        if blocks != 1:
            with writer.loop("step", self._most_blocks - 1, stop=blocks - 1) as number:
                start = writer.counter(
                    "start", writer.integer(first + (blocks - 2 - number) * schedule.reduce), extent(self.keys)
                )
                step(start, False)
        self.tile_ring.release("done")
        self._end_values(self._start_values())

    def _start_values(self) -> str:
        """Starts the product of the block before with its values."""
        self.v_ring.wait("count - 1")
        values = self.v.matrix(self.v_ring.slot("count - 1"))
        return self.writer.let("summing", f"hopper.warpgroup_mma(held, {values}, total, is_async=True)")

    def _end_values(self, summing: str) -> None:
        self.writer.line(f"total, held = hopper.warpgroup_mma_wait(0, [{summing}, held])")
        self.v_ring.release("count - 1")

    def _by_row(self, name: str) -> str:
        return f"gl.convert_layout({name}, gl.SliceLayout(1, {self.sums_layout}))[:, None]"

    def _softmax(
        self, tile: Scope, scores: str, top: Sym, start: Sym, stop: Sym | None, notes: Notes
    ) -> tuple[str, str]:
        """Emits the online softmax of the keys from `start` on, and returns their shares and the decay of the sums.

        `stop` is given for the last block, which may hang over it. `peak` is half of the greatest exponent, so that
        the lowest float, the usual stand-in for a mask, does not overflow.
        """
        writer, schedule, scale = self.writer, self.schedule, self.attend.scale
        position, end = start + self.key, start + schedule.reduce
        inside: Sym = 1
        if stop is not None and stop % schedule.reduce != 0:
            inside, end = sym.lt(position, stop), sym.minimum(end, stop)
        seen = sym.le(position, top + self.row) if self.attend.causal else 1
        keys = Span(self.keys, position, writer.lanes(self.key), inside)
        if isinstance(self.attend, FlexAttend):
            modified = modified_scores(tile.within(keys), self.attend, scores, writer.lanes(self.row, self.key))
            writer.line(f"{scores} = {modified}")
            scale = 1.0

        def hide(visible: Sym) -> None:
            if visible != 1:
                writer.line(f"{scores} = tl.where({writer.condition(visible)}, {scores}, {_MINUS_INFINITY})")

        if stop is not None:
            hide(inside * seen)
        elif self.attend.causal and schedule.reduce % schedule.rows != 0:
            with writer.block(f"if {writer.condition(sym.lt(top + 1, end))}"):
                hide(seen)
        highest, shift, powers = map(writer.declare, ("highest", "shift", "powers"))

        def shift_by(row_max: str) -> None:
            writer.line(f"{highest} = tl.maximum(peak, {row_max})")
            writer.line(f"{shift} = tl.where({highest} == {_MINUS_INFINITY}, 0.0, {highest})")

        def plain() -> None:
            shift_by(f"gl.max({scores}, 1) * {scale * LOG2_E / 2!r}")
            writer.line(f"{powers} = tl.fma({scores}, {scale * LOG2_E!r}, ({shift} * -2.0)[:, None])")

        if self.ranged:
            with writer.block(
                f"if {writer.condition(sym.le(notes['clear_first'], start) * sym.le(end, notes['clear_stop']))}"
            ):
                plain()
            with writer.block("else"):
                bias = tile.within(keys).value(self.attend.args[3])
                masked = f"({scores} * {scale!r} + {bias})"
                if isinstance(self.attend, FlexAttend):
                    masked = f"tl.where({bias} == 0, {scores}, {_MINUS_INFINITY})"
                biased = writer.let("biased", f"{masked} * {LOG2_E / 2!r}")
                shift_by(f"gl.max({biased}, 1)")
                writer.line(f"{powers} = ({biased} - {shift}[:, None]) * 2.0")
        else:
            plain()
        shares = writer.let("shares", f"flushed_exp2({powers})")
        decay = writer.let("decay", f"flushed_exp2((peak - {shift}) * 2.0)")
        writer.line(f"weight = weight * {decay} + gl.sum({shares}, 1)")
        writer.line(f"peak = {highest}")
        return shares, decay

    def _finish(self, batch: Span, top: Sym) -> None:
        """Emits the epilogue where the sums lie. Only what is stored moves between threads, into whole vectors."""
        writer, width = self.writer, self.schedule.columns
        vectors = writer.constant("vectors", vector_layout(width))

        def scope_in(layout: str) -> Scope:
            rows = self._rows(top + writer.lane("row", GROUP_ROWS, 0, layout))
            return Scope(
                writer, self.kernel, batch, rows, span(self.columns, width, 0, writer.lane("column", width, 1, layout))
            )

        sums, stored = scope_in(self.sums_layout), scope_in(vectors)
        sums.define(self.result, f"total * {self._by_row('1.0 / tl.where(weight == 0, 1.0, weight)')}", sums.lanes)
        for effect in self.kernel.effects:
            assert isinstance(effect, Store)
            value = sums.tile(effect.value, self.kernel.body[effect.value].dtype, sums.lanes, 1, 0)
            with stored.effect(effect):
                stored.store(effect, writer.let("moved", f"gl.convert_layout({value}, {vectors})"))
