"""Emits the kernels that a driver of library/matrix.h runs: products, attention, transforms and factorisations."""

from collections.abc import Callable, Sequence
from types import MappingProxyType

from toolchain.compiler.codegen.cpp import syntax
from toolchain.compiler.codegen.cpp.blocks import BlockFunctions
from toolchain.compiler.codegen.cpp.lanes import conjuncts
from toolchain.compiler.codegen.cpp.syntax import CppWriter
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import loops, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Axis, Kernel, Role, steps_by_one
from toolchain.compiler.ir.sym import Sym

WINOGRAD_CHANNELS = 32
STRIP = 64  # as in library/matrix.h
SHORTEST_LINE = 24
IN_PLACE = ((32, STRIP), (8, 16))  # a window is read in place from so many channels on, for up to so many outputs
HEAD_ROWS_AHEAD = 8  # a head's rows are too short, and too far apart, for hardware prefetch
NARROW_TYPES = MappingProxyType({DType.BF16: "bfloat16", DType.F16: "float16", DType.I8: "int8_t"})


def _position(axes: Sequence[Axis]) -> Sym:
    return shapes.flatten([axis.var for axis in axes], shapes.dense_strides([axis.extent for axis in axes]))


def _initializer(fields: Sequence[object]) -> str:
    return f"{{{', '.join(str(field).lower() if isinstance(field, bool) else str(field) for field in fields)}}}"


def is_convolution_3x3(kernel: Kernel) -> bool:
    """Whether the kernel slides a 3x3 window with stride 1 over enough channels for Winograd's method to pay."""
    dots = [value for value in kernel.body if isinstance(value, loops.Dot)]
    rows, inner = kernel.with_role(Role.ROW), kernel.with_role(Role.REDUCE)
    if len(dots) != 1 or not dots[0].panel or len(rows) < 2 or [axis.extent for axis in inner[:-1]] != [3, 3]:
        return False
    image, channels, (column,) = kernel.body[dots[0].args[0]], inner[-1].extent, kernel.with_role(Role.COLUMN)
    wide = min(sym.bounds(channels)[0], sym.bounds(column.extent)[0]) >= WINOGRAD_CHANNELS and channels % 16 == 0
    if not (wide and isinstance(image, loops.Load) and image.dtype is DType.F32) or loops.lookups(*image.formulas):
        return False
    slid = {row.name: row.var + tap.var for row, tap in zip(rows[-2:], inner)} | {tap.name: 0 for tap in inner[:2]}
    return all(sym.substitute(formula, slid) == formula for formula in image.formulas)


class _Tiles(BlockFunctions):
    """Emits a kernel's callbacks. The method for each kind of kernel returns the C++ call of its driver."""

    def address(self, name: str, load: loops.Load, element: str) -> str:
        """Emits a function that gives the address of the operand's first element in a batch, and returns its name."""
        emit = self.emit
        with emit.scope(f"static const {element}* {name}(const Args& args, int64_t batch)"):
            self.enter_batch("batch")
            origin = {axis.name: 0 for axis in self.kernel.axes if axis.role is not Role.PARALLEL}
            self.out.line(f"return p{load.param} + ({emit.text(sym.substitute(load.offset, origin))});")
        self.out.line("")
        return name

    def plain_load(self, k: int) -> loops.Load | None:
        """Returns value `k` if it is an unmasked load of the kernel's own dtype, and no gather, or else None."""
        value = self.kernel.body[k]
        plain = isinstance(value, loops.Load) and value.dtype is self.dtype and value.mask == 1
        return value if plain and isinstance(value, loops.Load) and not loops.lookups(value.offset) else None

    def row_stride(self, load: loops.Load) -> Sym | None:
        """The distance between rows, if the left operand lies in memory as a row-major matrix."""
        parts = sym.linear(load.offset, self.rows[-1].name)
        if parts is None:
            return None
        rest = load.offset - parts[0] * _position(self.rows) - _position([*self.taps, self.depth])
        inner = {axis.name for axis in self.kernel.axes if axis.role is not Role.PARALLEL}
        every = {axis.name for axis in self.kernel.axes}
        return parts[0] if inner.isdisjoint(sym.names(rest)) and every.isdisjoint(sym.names(parts[0])) else None

    def is_column_major(self, load: loops.Load) -> bool:
        """Whether the left operand is a float32 matrix that lies in memory transposed."""
        line = sym.linear(load.offset, self.rows[0].name)
        return len(self.rows) == 1 and load.dtype is DType.F32 and line is not None and line[0] == 1

    def window_in_place(self, dots: Sequence[loops.Dot]) -> tuple[str, ...]:
        """Returns the fields `left_stride`, `tap_rows` and `line_rows`, if a convolution can read its input in place.

        Otherwise it returns nothing, and the driver copies the windows into blocks.
        """
        emit, load, (*lines, row) = self.emit, self.kernel.body[dots[0].args[0]], self.rows
        if not (self.taps and len(dots) == 1 and dots[0].panel and isinstance(load, loops.Load)):
            return ()
        length, channels, outputs = (shapes.estimate(axis.extent) for axis in (row, self.depth, self.column))
        pays = length >= SHORTEST_LINE and any(channels >= fewest and outputs <= most for fewest, most in IN_PLACE)
        if not pays or load.dtype is not self.dtype or loops.lookups(*load.formulas) or is_convolution_3x3(self.kernel):
            return ()
        conditions = conjuncts(load.mask)
        formulas = [sym.linear(e, row.name) for e in (load.offset - self.depth.var, *conditions)]
        linear = [
            line for line in formulas if line and isinstance(line[0], int) and self.depth.name not in sym.names(*line)
        ]
        if len(linear) < len(formulas) or (load.mask != 1 and not conditions):
            return ()
        (stride, start), *limits = linear
        head = f"static TapRows<{self.real}> tap_rows(const Args& args, int64_t batch, int64_t tap, int64_t line)"
        with emit.scope(head):
            self.enter_batch("batch")
            emit.decode("tap", self.taps)
            emit.decode("line", lines)
            self.out.line(f"TapRows<{self.real}> rows{{p{load.param} + ({emit.text(start)}), 0, {self.count(row)}}};")
            for step, offset in limits:
                self.out.line(f"rows.require({step}, {emit.text(offset)});")
            self.out.line("return rows;")
        self.out.line("")
        return str(stride), "tap_rows", self.count(row)

    def weights(self, number: int, dot: loops.Dot) -> str:
        """Returns the initializer of a right operand: packed panels, or a function that fills blocks."""
        k = dot.args[1]
        if dot.panel:
            load = self.kernel.body[k]
            assert isinstance(load, loops.Load)
            narrow = f"multiply_narrow_panel<{NARROW_TYPES[load.dtype]}>" if load.dtype in NARROW_TYPES else "nullptr"
            return f"{{{self.address(f'right{number}', load, 'void')}, {load.dtype.size}, {narrow}}}"
        loads = [v for j in self.kernel.needed_for([k]) if isinstance(v := self.kernel.body[j], loops.Load)]
        transposed = any((parts := sym.linear(load.offset, self.depth.name)) and parts[0] == 1 for load in loads)
        outer, inner = (self.column, self.depth) if transposed else (self.depth, self.column)
        fill = self.fill(f"fill_right{number}", [k], [outer], inner, rows_ahead=0 if transposed else 32)
        return f"{{nullptr, 0, nullptr, {fill}, {str(transposed).lower()}}}"

    def product(self, blocking: str) -> str:
        dots = [dot for dot in self.aggregates.values() if isinstance(dot, loops.Dot)]
        load = self.plain_load(dots[0].args[0])
        stride = self.row_stride(load) if load else None
        window = self.window_in_place(dots)
        if window:
            left = f"nullptr, {window[0]}, nullptr"
        elif load and stride is not None:
            left = f"{self.address('left', load, self.real)}, {self.emit.text(stride)}, nullptr"
        elif load and self.is_column_major(load):
            left = f"nullptr, 0, {self.fill_by_squares('fill_left', dots[0].args[0], self.rows[0], self.depth)}"
        else:
            left = f"nullptr, 0, {self.fill('fill_left', dots[0].args[:1], self.rows, self.depth)}"
        right = ", ".join(self.weights(number, dot) for number, dot in enumerate(dots))
        batch = self.kernel.with_role(Role.DEPTH) or self.batch
        sizes = [self.count(*axes) for axes in (batch, self.rows, [self.column], self.taps, [self.depth])]
        finish = self.finish(self.rows, self.column)
        product = _initializer([*sizes, left, len(dots), f"{{{right}}}", finish, blocking, *window[1:]])
        if is_convolution_3x3(self.kernel):
            height, width = map(self.count, self.rows[-2:])
            return f"convolve_3x3(args, {product}, {height}, {width}, PRECISE_MATH);"
        if self.dtype.is_int:
            return f"multiply_integers(args, {product});"
        if self.groups:
            return f"multiply_groups<{self.real}>(args, {product}, {self.read_ends()});"
        return f"multiply<{self.real}>(args, {product});"

    def read_ends(self) -> str:
        """Emits a function that writes the row at which each group ends, and returns its name."""
        emit, (group,), (axis,) = self.emit, self.groups.values(), self.kernel.with_role(Role.DEPTH)
        with emit.scope("static void read_ends(const Args& args, int64_t* ends)"):
            emit.unpack("args.")
            with emit.scope(f"for (int64_t {axis.name} = 0; {axis.name} < {self.count(axis)}; ++{axis.name})"):
                self.out.line(f"ends[{axis.name}] = {emit.value(group.args[0])}[0];")
        self.out.line("")
        return "read_ends"

    def fourier(self, aggregate: loops.Fourier) -> str:
        """Lanes run along one parallel axis. An access that is contiguous along the signal instead is transposed."""
        loads = [v for k in self.kernel.needed_for(aggregate.args) if isinstance(v := self.kernel.body[k], loops.Load)]
        stores = [effect for effect in self.kernel.effects if isinstance(effect, loops.Store)]

        def is_contiguous(accesses: Sequence[loops.Load | loops.Store], axis: Axis) -> bool:
            widest = max(accesses, key=lambda access: len(sym.names(access.offset)), default=None)
            return widest is not None and steps_by_one(widest.offset, axis)

        def merit(axis: Axis) -> tuple[int, int]:
            lanes = min(shapes.estimate(axis.extent), self.emit.width)
            return lanes, is_contiguous(loads, axis) + is_contiguous(stores, axis)

        signal = max(reversed(self.batch), key=merit, default=Axis("signal", 1, Role.PARALLEL))
        self.batch = tuple(axis for axis in self.batch if axis is not signal)
        fill_transposed, finish_transposed = (not is_contiguous(accesses, signal) for accesses in (loads, stores))
        row, column = (signal, self.depth) if fill_transposed else (self.depth, signal)
        fill = self.fill("fill_signal", aggregate.args, [row], column)
        row, column = (signal, self.column) if finish_transposed else (self.column, signal)
        parts = {k: part.op.imaginary for k, part in self.aggregates.items() if isinstance(part, loops.Fourier)}
        fields = [self.count(*self.batch), self.count(signal), aggregate.op.length, self.count(self.column)]
        fields += [aggregate.op.inverse, len(aggregate.args) == 1, aggregate.op.hermitian]
        fields += [fill, fill_transposed, self.finish([row], column, parts), finish_transposed]
        return f"transform<{self.real}>(args, {_initializer(fields)});"

    def factorization(self, aggregate: loops.Factored) -> str:
        op, triangle = aggregate.op, "nullptr"
        method = "kLu" if isinstance(op, g.Lu) else "kCholesky"
        if isinstance(op, g.SolveTriangular):
            method = "kSolveUpper" if op.upper else "kSolveLower"
            triangle = self.fill("fill_triangle", aggregate.args[1:], self.rows, self.depth)
        fields: list[object] = [self.count(*axes) for axes in (self.batch, self.rows, [self.column])]
        fields += [f"Method::{method}", isinstance(op, g.SolveTriangular) and op.unit]
        fields += [self.fill("fill_matrix", aggregate.args[:1], self.rows, self.column), triangle]
        return f"factorize<{self.real}>(args, {_initializer([*fields, self.finish(self.rows, self.column)])});"

    def key_range(self, first: int, stop: int) -> str:
        """Emits a function that gives a query's range of keys, and returns its name."""
        emit = self.emit
        with emit.scope("static KeyRange key_range(const Args& args, int64_t batch, int64_t query)"):
            self.enter_batch("batch")
            emit.decode("query", self.rows)
            self.out.line(f"return {{{emit.value(first)}[0], {emit.value(stop)}[0]}};")
        self.out.line("")
        return "key_range"

    def attention(self, aggregate: loops.Attend) -> str:
        key, (depth,) = self.depth, self.kernel.with_role(Role.DEPTH)
        q, k, v, *bias = aggregate.args[:4]
        fields = [
            *(self.count(*axes) for axes in (self.batch, self.rows, [key], [depth], [self.column])),
            syntax.literal(self.dtype.convert(aggregate.scale), self.dtype),
            str(aggregate.causal).lower(),
            str(not bias or self.kernel.varies[bias[0]].isdisjoint(axis.name for axis in self.rows)).lower(),
            self.fill("fill_queries", [q], self.rows, depth, rows_ahead=HEAD_ROWS_AHEAD),
            self.fill("fill_keys", [k], [key], depth, rows_ahead=HEAD_ROWS_AHEAD),
            self.fill("fill_values", [v], [key], self.column, rows_ahead=HEAD_ROWS_AHEAD),
            self.fill("fill_bias", bias, self.rows, key, ragged=True) if bias else "nullptr",
            self.key_range(*aggregate.args[4:]) if aggregate.args[4:] else "nullptr",
            self.finish(self.rows, self.column),
        ]
        if isinstance(aggregate, loops.WrittenAttend):
            fields += ["true", "true" if "fill" in aggregate.steps else "false"]
        return f"attend<{self.real}>(args, {{{', '.join(fields)}}});"


def emit_tiles(kernel: Kernel, width: int, blocking: str, out: CppWriter) -> Callable[[], None]:
    """Writes the block functions, and returns a function that writes the body of the kernel's entry.

    `blocking` is C++ for a product's `Blocking`.
    """
    tiles = _Tiles(kernel, width, out)
    aggregate = next(iter(tiles.aggregates.values()))
    match aggregate:
        case loops.Attend():
            call = tiles.attention(aggregate)
        case loops.Fourier():
            call = tiles.fourier(aggregate)
        case loops.Factored():
            call = tiles.factorization(aggregate)
        case _:
            call = tiles.product(blocking)

    def entry() -> None:
        tiles.emit.unpack_sizes("")
        out.line("const Args args{cpu, buffers, sizes};")
        out.line(call)

    return entry
