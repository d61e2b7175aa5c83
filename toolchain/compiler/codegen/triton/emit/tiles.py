"""Which tiles of a product's result a program computes, and in what order."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from toolchain.compiler.codegen.triton.emit.scope import Scope, Span, named_digits, program_ids, span
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.matrices import misaligned_result
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count, extent, power_of_two
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Kernel, Role, RowGroup, values_of
from toolchain.compiler.ir.sym import Sym


@dataclass(frozen=True)
class Tile:
    batch: Span
    rows: Span
    columns: Span
    number: Sym
    part: Sym  # of the sum, if several programs share the tile
    row_block: Sym
    residue: Sym  # of its rows, modulo the schedule's skew
    column_block: Sym
    first_column: Sym  # with a skew, this may be negative
    group: str = ""  # the variable that holds a grouped product's `RowGroup`
    has_terms: Sym = 1  # fails for the rows after the last group

    def scope(self, writer: Writer, kernel: Kernel) -> Scope:
        return self.scope_of(writer, kernel, self.rows, self.columns)

    def scope_of(self, writer: Writer, kernel: Kernel, *spans: Span) -> Scope:
        scope = Scope(writer, kernel, self.batch, *spans)
        scope.known.update(dict.fromkeys(values_of(kernel, RowGroup), self.group))
        return scope

    def with_all_columns(self) -> "Tile":
        return replace(self, columns=replace(self.columns, inside=1))


class Tiles:
    def __init__(self, writer: Writer, kernel: Kernel, schedule: Schedule, layout: str = "") -> None:
        """Gluon needs the `layout` of the result."""
        self.writer, self.kernel, self.schedule = writer, kernel, schedule
        self.batch, self.rows, self.columns = map(kernel.with_role, (Role.PARALLEL, Role.ROW, Role.COLUMN))
        writer.rank = 2
        self.row = writer.lane("row", schedule.rows, 0, layout)
        self.column = writer.lane("column", schedule.columns, 1, layout)
        down = {"row_block": block_count(self.rows, schedule.rows * schedule.skew), "residue": schedule.skew}
        self.groups = kernel.with_role(Role.DEPTH)
        if self.groups:  # each group may end in a partial tile
            down["row_block"] = sym.minimum(down["row_block"] + extent(self.groups), extent(self.rows))
        across = {"column_block": block_count(self.columns, schedule.columns)}
        if schedule.skew > 1:
            across["column_block"] = sym.ceildiv(extent(self.columns) + schedule.skew - 1, schedule.columns)
        order = across | down if schedule.rows_first else down | across
        self._counts = {"batch": extent(self.batch), **order, "part": schedule.split}
        self.count = sym.product(self._counts.values())
        self.grid = sym.minimum(self.count, schedule.programs) if schedule.programs else self.count

    @contextmanager
    def first(self) -> Iterator[Tile]:
        """Yields the tile that has this program's number."""
        tile = self._tile(program_ids(self.writer, **self._counts)[1])
        yield from self._in_its_group(tile) if self.groups else (tile,)

    @contextmanager
    def each(self) -> Iterator[Tile]:
        """Yields this program's tile, inside a loop over tiles if the kernel is persistent."""
        if self.groups or not self.schedule.programs:
            with self.first() as tile:
                yield tile
            return
        steps = f"tl.program_id(0), {self.writer.integer(self.count)}, {self.schedule.programs}"
        with self.writer.loop_over("turn", self.count, f"tl.range({steps}, flatten={self.schedule.flatten})") as turn:
            yield self.numbered(turn)

    def numbered(self, number: Sym) -> Tile:
        return self._tile(named_digits(self.writer, number, self._counts))

    def rows_along(self, tile: Tile, lane: Sym) -> Span:
        """Returns the tile's rows, or some of them, along another lane."""
        other = dict.fromkeys(sym.names(self.row), lane)
        position, inside = (sym.substitute(e, other) for e in (tile.rows.position, tile.rows.inside))
        return Span(self.rows, position, sym.names(lane), inside)

    def _in_its_group(self, tile: Tile) -> Iterator[Tile]:
        """Yields the tile with its group and its rows, which it finds from the groups' ends at run time.

        The rows after the last end count as one more group.
        """
        writer, count, rows = self.writer, int(sym.bounds(extent(self.groups))[1]), extent(self.rows)
        (value,) = values_of(self.kernel, RowGroup).values()
        in_each_warp = f"gl.BlockedLayout([1, 1], [1, 32], [{self.schedule.warps}, 1], [1, 0])"
        lane = writer.lane("group", power_of_two(count + 1), 1, in_each_warp if writer.is_gluon else "")

        def ends_at(position: Sym, fill: int | float) -> str:
            groups = Span(self.groups, position, sym.names(lane), sym.within(position, count))
            return Scope(writer, self.kernel, groups).tile(value.args[0], DType.I64, groups.lanes, groups.inside, fill)

        limits = f"{ends_at(lane - 1, 0)}, {ends_at(lane, DType.I64.highest)}, {lane}, {writer.integer(rows)}"
        found, first, stop = map(writer.declare, ("found", "first_row", "stop_row"))
        writer.line(
            f"{found}, {first}, {stop} = locate_tile({limits}, {writer.integer(tile.row_block)}, {self.schedule.rows})"
        )
        with writer.block(f"if {found} <= {count}"):
            position = sym.axis(first, rows) + self.row
            yield replace(
                tile,
                rows=replace(tile.rows, position=position, inside=sym.lt(position, sym.axis(stop, rows + 1))),
                group=writer.let("group", f"tl.minimum({found}, {count - 1}).to(tl.int64)", wide=True),
                has_terms=sym.lt(sym.axis(found, count + 1), count),
            )

    def _tile(self, digits: list[Sym]) -> Tile:
        schedule, at = self.schedule, dict(zip(self._counts, digits))
        number: Sym = 0
        for name, count in list(self._counts.items())[:-1]:
            number = number * count + at[name]
        first_column = at["column_block"] * schedule.columns
        rows = span(self.rows, schedule.rows * schedule.skew, at["row_block"], self.row * schedule.skew + at["residue"])
        columns = span(self.columns, schedule.columns, at["column_block"], self.column)
        if schedule.skew > 1:
            result = misaligned_result(self.kernel)
            assert result is not None and result.vector == schedule.skew
            # Spelt with a quotient, so that the remainder cancels in the store's offset and Triton sees the alignment.
            lead = result.start + at["residue"] * result.stride
            vectors = sym.axis(
                self.writer.let("vectors", self.writer.integer(lead // schedule.skew)), result.stride + result.start + 1
            )
            first_column -= lead - vectors * schedule.skew
            position = first_column + self.column
            rows = replace(rows, lanes=sym.names(self.row))
            columns = replace(columns, position=position, inside=sym.within(position, extent(self.columns)))
        batch = span(self.batch, 1, at["batch"], 0)
        return Tile(
            batch, rows, columns, number, at["part"], at["row_block"], at["residue"], at["column_block"], first_column
        )
