"""Flash attention: a program takes a block of queries, and keeps a running softmax over blocks of keys."""

import math
from dataclasses import replace

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.contraction import dot, in_last_part, partial_sums
from toolchain.compiler.codegen.triton.emit.scope import Scope, Span, program_ids, span
from toolchain.compiler.codegen.triton.emit.writer import Lanes, Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count, extent
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Statistic
from toolchain.compiler.ir.loops import Attend, FlexAttend, Kernel, Role, Score, WrittenAttend, values_of
from toolchain.compiler.ir.sym import Sym

LOG2_E = math.log2(math.e)
_FEWEST_SHARED_KEYS = 256  # of a part of a range: fewer take less time than joining the parts does


def emit_attention(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    return _Flash(writer, kernel, schedule).emit()


def modified_scores(scope: Scope, attend: FlexAttend, products: str, lanes: Lanes) -> str:
    """Emits the score function on a tile of the queries' and keys' products, and returns its variable."""
    for k in values_of(scope.kernel, Score):
        scope.define(k, f"{products} * {operators.constant(attend.scale, attend.dtype)}", lanes)
    return scope.tile(attend.args[-1], attend.dtype, lanes, 1, 0)


class _Flash:
    def __init__(self, writer: Writer, kernel: Kernel, schedule: Schedule) -> None:
        self.writer, self.kernel, self.schedule = writer, kernel, schedule
        ((self.result, self.attend),) = values_of(kernel, Attend).items()
        self.dtype = kernel.body[self.attend.args[0]].dtype
        parallel, rows, columns, self.keys, self.depth = map(kernel.with_role, Role)
        writer.rank = 2
        row_blocks = block_count(rows, schedule.rows)
        column_blocks = block_count(columns, schedule.columns)
        self.grid, (batch, row_block, column_block, self.part) = program_ids(
            writer, batch=extent(parallel), row_block=row_blocks, column_block=column_blocks, part=schedule.split
        )
        self.number = (batch * row_blocks + row_block) * column_blocks + column_block
        if self.attend.causal:  # the last queries have the most work, so they start first
            row_block = writer.counter("row_block", writer.integer(row_blocks - 1 - row_block), row_blocks)
        self.first_row = row_block * schedule.rows
        self.row, self.column = writer.lane("row", schedule.rows, 0), writer.lane("column", schedule.columns, 1)
        self.rows = span(rows, schedule.rows, row_block, self.row)
        self.columns = span(columns, schedule.columns, column_block, self.column)
        self.tile = Scope(writer, kernel, span(parallel, 1, batch, 0), self.rows, self.columns)
        self.q_depth = writer.lane("q_depth", schedule.depth, 1)
        self.k_depth = writer.lane("k_depth", schedule.depth, 0)
        self.k_key, self.v_key = writer.lane("k_key", schedule.reduce, 1), writer.lane("v_key", schedule.reduce, 0)
        # The scale joins the change of base in one fused multiply-add. A bias rules that out: the lowest float, the
        # usual stand-in for a mask, would overflow, and so would any 32-bit score that fusing leaves unrounded.
        plain = len(self.attend.args) == 3 and not isinstance(self.attend, WrittenAttend)
        self.scales_late = plain and self.attend.scale > 0 and self.dtype.is_half
        self.range: tuple[Sym, Sym] | None = None  # the first key that the program reads, and the one after the last
        self.depth_steps = block_count(self.depth, schedule.depth)
        self.statistic = self.attend.statistic if isinstance(self.attend, FlexAttend) else None

    def emit(self) -> Sym:
        writer, schedule, dtype = self.writer, self.schedule, self.attend.dtype
        if (
            self.depth_steps == schedule.split == block_count(self.keys, schedule.reduce) == 1
            and not self.attend.key_range
        ):
            self._load_at_once()
        else:
            self.tile.begin(schedule)
        self.tile.hoist(self.attend.args)
        queries = self._queries(0) if self.depth_steps == 1 else None
        writer.line(f"peak = {operators.constant(-math.inf, dtype, [schedule.rows])}")
        writer.line(f"weight = {operators.constant(0, dtype, [schedule.rows])}")
        writer.line(f"total = {operators.constant(0, dtype, [schedule.rows, schedule.columns])}")

        # Blocks that every query sees in full need no mask, so they get a loop of their own unless they are few.
        count = block_count(self.keys, schedule.reduce)
        unmasked, stop = extent(self.keys) // schedule.reduce, count
        if self.attend.causal:
            unmasked = sym.minimum(unmasked, self.first_row // schedule.reduce)
            stop = sym.minimum(count, sym.ceildiv(self.first_row + schedule.rows, schedule.reduce))
        if unmasked != stop and sym.bounds(unmasked)[1] < 4:
            unmasked = 0
        first_step, last_step = self._read_range(count) if self.attend.key_range else (0, count)
        parts: Sym = schedule.split
        if schedule.split > 1:
            share = sym.ceildiv(last_step - first_step, schedule.split)
            if self.attend.key_range:
                share = sym.maximum(share, sym.ceildiv(_FEWEST_SHARED_KEYS, schedule.reduce))
                used = sym.maximum(sym.ceildiv(last_step - first_step, share), 1)
                parts = writer.counter("used_parts", writer.integer(used), schedule.split + 1)
            first_step += self.part * share
            last_step = sym.minimum(last_step, first_step + share)
        for start, end, whole in ((0, unmasked, True), (unmasked, stop, False)):
            if start != end:
                with writer.loop("step", count, sym.maximum(start, first_step), sym.minimum(end, last_step)) as step:
                    self._step(queries, step, whole)
        self._conclude(parts)
        return self.grid

    def _load_at_once(self) -> None:
        """Emits the wait for the launch ahead, and every load of an attention of one step, so that they overlap."""
        schedule, self.writer.reuses_values = self.schedule, True
        q_depth, k_depth = (span(self.depth, schedule.depth, 0, lane) for lane in (self.q_depth, self.k_depth))
        k_keys, v_keys = (span(self.keys, schedule.reduce, 0, lane) for lane in (self.k_key, self.v_key))
        places = ((q_depth,), (k_keys, k_depth), (v_keys,), (k_keys,), (k_keys,))
        operands = [(self.tile.within(*spans), [k]) for spans, k in zip(places, self.attend.args)]
        for scope, roots in operands:
            scope.load_early(roots, weights_only=True)
        self.tile.begin(schedule)
        for scope, roots in operands:
            scope.load_early(roots)

    def _read_range(self, count: Sym) -> tuple[Sym, Sym]:
        """Emits the range of the keys that any of the program's queries sees, and returns it in steps."""
        writer, keys = self.writer, extent(self.keys)

        def limit(stem: str, k: int, combine: str, neutral: int) -> Sym:
            value = self.tile.value(k)
            if lanes := writer.lanes(value):
                value = f"{combine}({self.tile.tile(k, DType.I32, lanes, self.rows.inside, neutral)})"
            return writer.counter(stem, writer.as_index(value), keys + 1)

        first = limit("first_key", self.attend.args[4], "tl.min", int(DType.I32.highest))
        self.range = first, limit("stop_key", self.attend.args[5], "tl.max", 0)
        steps = {
            "first_step": first // self.schedule.reduce,
            "last_step": sym.ceildiv(self.range[1], self.schedule.reduce),
        }
        first_step, last_step = (writer.counter(stem, writer.integer(e), count + 1) for stem, e in steps.items())
        return first_step, last_step

    def _in_range(self, keys: Span) -> Span:
        """Masks the loads of keys and values outside the range: a cache may hold anything there."""
        if self.range is None:
            return keys
        first, stop = self.range
        return replace(keys, inside=sym.le(first, keys.position) * sym.lt(keys.position, stop))

    def _conclude(self, parts: Sym) -> None:
        """`parts` is how many programs share the keys. Any further ones have nothing to do."""
        writer = self.writer
        if parts == 1:
            self._finish(
                self._statistic("total", "peak[:, None]", "weight[:, None]")
                if self.statistic
                else f"total * {self._reciprocal('weight')}[:, None]"
            )
        elif isinstance(parts, int):
            self._join_parts(parts)
        else:
            with writer.block(f"if {writer.integer(self.part)} < {writer.integer(parts)}"):
                with writer.block(f"if {writer.integer(parts)} == 1"):
                    self._conclude(1)
                with writer.block("else"):
                    self._join_parts(parts)

    def _statistic(self, zeros: str, peak: str, weight: str) -> str:
        """Returns source for the statistic. The sums, which stay zero, give it the tile's shape."""
        return f"{zeros} + {peak}" + (f" + tl.log({weight})" if self.statistic is Statistic.LOG_SUM_EXP else "")

    def _reciprocal(self, weight: str) -> str:
        """Returns source for 1 / `weight`, the softmax's denominator.

        In a row that sees no key the weight is 0. Its result is then zero, or NaN for attention that is written out.
        """
        if isinstance(self.attend, WrittenAttend):
            return f"(1.0 / {weight})"
        return f"(1.0 / tl.where({weight} == 0, 1.0, {weight}))"

    def _written_step(self, step: str, scores: str, keys: Span) -> str:
        if step == "round":
            return operators.cast(operators.cast(scores, self.attend.dtype, self.dtype), self.dtype, self.attend.dtype)
        if step == "scale":
            return f"{scores} * {operators.constant(self.attend.scale, self.attend.dtype)}"
        bias = self.tile.within(keys).value(self.attend.args[3])
        return f"{scores} + {bias}" if step == "add" else f"tl.where({bias} != 0, {bias}, {scores})"

    def _finish(self, result: str) -> None:
        scope = self.tile.within()
        scope.define(self.result, result, scope.lanes)
        scope.run_effects(inner=False)

    def _join_parts(self, parts: Sym) -> None:
        """Emits the end of a split attention.

        Each part stores its sums in the workspace. The last to finish rescales them to one maximum, and adds them in
        order.
        """
        writer, rows, columns, split = self.writer, self.schedule.rows, self.schedule.columns, self.schedule.split
        size, dtype = rows * (columns + 2), self.attend.dtype
        sums = writer.let("sums", writer.address(partial_sums(dtype), self.number * split * size))
        places = {"total": self.row * columns + self.column, "peak": rows * columns + self.row}
        places["weight"] = places["peak"] + rows

        def masked(inside: Sym) -> str:
            return "" if inside == 1 else f", mask={writer.condition(inside)}"

        def load(name: str, part: Sym, inside: Sym = 1) -> str:
            address = writer.address(sums, part * size + places[name])
            other = "" if inside == 1 else ', other=float("-inf")'
            return f'tl.load({address}{masked(self.rows.inside * inside)}{other}, cache_modifier=".cg")'

        for name, place in places.items():
            value = name if name == "total" else f"{name}[:, None]"
            writer.line(
                f"tl.store({writer.address(sums, self.part * size + place)}, {value}{masked(self.rows.inside)})"
            )
        with in_last_part(writer, self.number, parts):
            each_part = writer.lane("parts", split, 1)
            writer.line(f"peaks = {load('peak', each_part, sym.lt(each_part, parts))}")
            writer.line("highest = tl.max(peaks, 1, keep_dims=True)")
            writer.line('highest = tl.where(highest == float("-inf"), 0.0, highest)')
            writer.line(f"joined = {operators.constant(0, dtype, [rows, columns])}")
            writer.line(f"joined_weight = {operators.constant(0, dtype, [rows, 1])}")
            with writer.loop("other", split, stop=parts, unroll=min(split, 8)) as other:
                factor = 1.0 if self.scales_late else LOG2_E
                writer.line(f"share = flushed_exp2(({load('peak', other)} - highest) * {factor!r})")
                writer.line(f"joined += {load('total', other)} * share")
                writer.line(f"joined_weight += {load('weight', other)} * share")
            self._finish(
                self._statistic("joined", "tl.max(peaks, 1, keep_dims=True)", "joined_weight")
                if self.statistic
                else f"joined * {self._reciprocal('joined_weight')}"
            )

    def _queries(self, depth_step: Sym) -> str:
        depth = span(self.depth, self.schedule.depth, depth_step, self.q_depth)
        scope = self.tile.within(depth)
        return scope.tile(self.attend.args[0], self.dtype, self.rows.lanes | depth.lanes, depth.inside, 0)

    def _products(self, queries: str | None, keys: Span) -> str:
        """Emits the product of the queries and a block of keys, and returns its variable."""
        writer, schedule = self.writer, self.schedule
        scores = writer.let("scores", operators.constant(0, self.attend.dtype, [schedule.rows, schedule.reduce]))
        with writer.loop("depth_step", self.depth_steps) as step:
            depth = span(self.depth, schedule.depth, step, self.k_depth)
            k = self.tile.within(keys, depth).tile(
                self.attend.args[1], self.dtype, keys.lanes | depth.lanes, depth.inside, 0
            )
            writer.line(f"{scores} = {dot(queries or self._queries(step), k, scores, self.dtype, schedule)}")
        return scores

    def _step(self, queries: str | None, step: Sym, whole: bool) -> None:
        """Emits the online softmax update for one block of keys. A `whole` block needs no mask."""
        writer, schedule, attend = self.writer, self.schedule, self.attend
        keys = span(self.keys, schedule.reduce, step, self.k_key, whole)
        v_keys = self._in_range(span(self.keys, schedule.reduce, step, self.v_key, whole))
        scores = self._products(queries, self._in_range(keys))
        fused = self.scales_late
        if isinstance(attend, WrittenAttend):
            for written in attend.steps:
                writer.line(f"{scores} = {self._written_step(written, scores, keys)}")
        elif isinstance(attend, FlexAttend):
            scope = self.tile.within(keys)
            modified = modified_scores(scope, attend, scores, self.rows.lanes | keys.lanes)
            if attend.bias is not None:
                modified = f'tl.where({scope.value(attend.bias)} == 0, {modified}, float("-inf"))'
            writer.line(f"{scores} = {modified}")
        elif not fused:
            bias = "".join(f" + {self.tile.within(keys).value(k)}" for k in attend.args[3:4])
            writer.line(f"{scores} = {scores} * {attend.scale!r}{bias}")
        visible = keys.inside * (sym.le(keys.position, self.rows.position) if attend.causal and not whole else 1)
        if visible != 1:
            writer.line(f'{scores} = tl.where({writer.condition(visible)}, {scores}, float("-inf"))')
        factor = repr(LOG2_E * attend.scale if fused else LOG2_E)
        row_max = f"tl.max({scores}, 1) * {factor}" if fused else f"tl.max({scores}, 1)"
        top = writer.let("top", f"tl.maximum(peak, {row_max})")
        shift = writer.let("shift", f'tl.where({top} == float("-inf"), 0.0, {top})')
        if fused:
            shares = writer.let("shares", f"flushed_exp2(tl.fma({scores}, {factor}, 0.0 - {shift}[:, None]))")
            decay = writer.let("decay", f"flushed_exp2(peak - {shift})")
        else:
            shares = writer.let("shares", f"flushed_exp2(({scores} - {shift}[:, None]) * {factor})")
            decay = writer.let("decay", f"flushed_exp2((peak - {shift}) * {factor})")
        if not self.statistic:
            lanes = v_keys.lanes | self.columns.lanes
            v = self.tile.within(v_keys).tile(attend.args[2], self.dtype, lanes, v_keys.inside, 0)
            narrowed = operators.cast(shares, attend.dtype, self.dtype)
            writer.line(f"total = {dot(narrowed, v, f'total * {decay}[:, None]', self.dtype, schedule)}")
        writer.line(f"weight = weight * {decay} + tl.sum({shares}, 1)")
        writer.line(f"peak = {top}")
