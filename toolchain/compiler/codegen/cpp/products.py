"""Emits a matrix product or a convolution, as a call of a driver of library/matrix.h."""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import NamedTuple

from toolchain.compiler.codegen.cpp import syntax
from toolchain.compiler.codegen.cpp.blocks import BlockFunctions
from toolchain.compiler.codegen.cpp.lanes import conjuncts
from toolchain.compiler.codegen.cpp.syntax import initializer
from toolchain.compiler.ir import loops, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import Shift
from toolchain.compiler.ir.loops import Axis, Kernel, Role
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.passes.quantization.layouts import WORD_STEPS

WINOGRAD_CHANNELS = 32
STRIP = 64  # as in library/matrix.h
SHORTEST_LINE = 24
IN_PLACE = ((32, STRIP), (8, 16))  # a window is read in place from so many channels on, for up to so many outputs
NARROW_TYPES = MappingProxyType({DType.I8: "int8_t"} | {dtype: dtype.value for dtype in DType if dtype.is_narrow_float})
_ELEMENTS = MappingProxyType({DType.I8: "kInt8", DType.F16: "kFloat16", DType.BF16: "kBfloat16", DType.F32: "kFloat32"})


class PanelFunction(NamedTuple):
    """A function of `library/` that multiplies rows by one panel of packed weights."""

    name: str
    file: str
    define: str  # the macro with which that file defines it


def panel_function(kernel: Kernel, dot: loops.Dot) -> PanelFunction | None:
    """Returns None if the weights are not packed, or have the product's own type."""
    if not dot.panel:
        return None
    if dot.encoding is None:
        stored = NARROW_TYPES.get(kernel.body[dot.args[1]].dtype)
        return PanelFunction(f"multiply_narrow_panel<{stored}>", "narrow", f"TC_STORED={stored}") if stored else None
    bits, short = dot.encoding.bits, dot.encoding.short_sums
    if dot.dtype.is_int:
        name = "multiply_short_sums" if short else "multiply_bytes"
        return PanelFunction(name, "byte_panel", f"TC_SHORT_SUMS={int(short)}")
    if dot.encoding.rounds_left:
        return PanelFunction("multiply_nibbles", "nibble_panel", f"TC_BITS={bits}")
    return PanelFunction(f"multiply_scaled_panel<{bits}>", "scaled_panel", f"TC_BITS={bits}")


def _position(axes: Sequence[Axis]) -> Sym:
    return shapes.flatten([axis.var for axis in axes], shapes.dense_strides([axis.extent for axis in axes]))


def is_convolution_3x3(kernel: Kernel) -> bool:
    """Whether the kernel slides a 3x3 window with stride 1 over enough channels for Winograd's method to pay."""
    dots = [value for value in kernel.body if isinstance(value, loops.Dot)]
    rows, inner = kernel.with_role(Role.ROW), kernel.with_role(Role.REDUCE)
    if len(dots) != 1 or not dots[0].panel or len(rows) < 2 or [axis.extent for axis in inner[:-1]] != [3, 3]:
        return False
    if dots[0].encoding or kernel.body[dots[0].args[1]].dtype is not DType.F32:
        return False
    image, channels, (column,) = kernel.body[dots[0].args[0]], inner[-1].extent, kernel.with_role(Role.COLUMN)
    wide = min(sym.bounds(channels)[0], sym.bounds(column.extent)[0]) >= WINOGRAD_CHANNELS and channels % 16 == 0
    if not (wide and isinstance(image, loops.Load) and image.dtype is DType.F32) or loops.lookups(*image.formulas):
        return False
    slid = {row.name: row.var + tap.var for row, tap in zip(rows[-2:], inner)} | {tap.name: 0 for tap in inner[:2]}
    return all(sym.substitute(formula, slid) == formula for formula in image.formulas)


class ProductFunctions(BlockFunctions):
    def address(self, name: str, load: loops.Load, element: str) -> str:
        """Emits a function that gives the address of the operand's first element in a batch, and returns its name."""
        emit = self.emit
        with emit.scope(f"static const {element}* {name}(const Args& args, int64_t batch)"):
            self.enter_batch("batch")
            origin = {axis.name: 0 for axis in self.kernel.axes if axis.role is not Role.PARALLEL}
            self.out.line(
                f"return (const {element}*)(p{load.param} + ({emit.text(sym.substitute(load.offset, origin))}));"
            )
        self.out.line("")
        return name

    def plain_load(self, k: int) -> loops.Load | None:
        """Returns value `k` if it is an unmasked load, and no gather, or else None."""
        value = self.kernel.body[k]
        plain = isinstance(value, loops.Load) and value.mask == 1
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
        if not (self.taps and len(dots) == 1 and dots[0].panel and isinstance(load, loops.Load)) or dots[0].encoding:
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
            return self.packed_weights(number, dot)
        loads = [v for j in self.kernel.needed_for([k]) if isinstance(v := self.kernel.body[j], loops.Load)]
        transposed = any((parts := sym.linear(load.offset, self.depth.name)) and parts[0] == 1 for load in loads)
        outer, inner = (self.column, self.depth) if transposed else (self.depth, self.column)
        fill = self.fill(f"fill_right{number}", [k], [outer], inner, rows_ahead=0 if transposed else 32)
        return f"{{nullptr, 0, nullptr, {fill}, {str(transposed).lower()}}}"

    def packed_weights(self, number: int, dot: loops.Dot) -> str:
        found = (self.kernel.body[k] for k in loops.encoded_loads(self.kernel, dot) if k is not None)
        codes, *parameters = (load for load in found if isinstance(load, loops.Load))
        start, function = self.address(f"right{number}", codes, "void"), panel_function(self.kernel, dot)
        multiply = function.name if function else "nullptr"
        if not (dot.encoding and dot.encoding.group):
            return initializer([start, WORD_STEPS if dot.encoding else codes.dtype.size, multiply])
        padded_to = dot.encoding.layout[1].step
        depth = sym.ceildiv(sym.product(axis.extent for axis in (*self.taps, self.depth)), padded_to) * padded_to
        types = [f"Element::{_ELEMENTS[load.dtype]}" for load in (parameters[0], parameters[-1])]
        grouped = [multiply, "round_row" if dot.encoding.rounds_left else "nullptr"]
        grouped += [self.emit.text(depth * dot.panel * dot.encoding.bits // 8)]
        grouped += [initializer([dot.encoding.group, *types, dot.encoding.shift is Shift.ZERO])]
        grouped += [self.address(f"{name}{number}", x, "void") for name, x in zip(("scales", "shifts"), parameters)]
        return initializer([start, 1, "nullptr", "nullptr", False, initializer(grouped)])

    def left_codes(self, k: int) -> str:
        """Returns the fields `left`, `left_stride` and `fill_left` of a product whose elements are words of codes."""
        load = self.plain_load(k)
        stride = self.row_stride(load) if load else None
        if load and stride is not None and stride % WORD_STEPS == 0:
            return f"{self.address('left', load, self.real)}, {self.emit.text(stride // WORD_STEPS)}, nullptr"
        return f"nullptr, 0, {self.fill_codes(k)}"

    def run_of_codes(self, k: int) -> tuple[loops.Load, int] | None:
        """Returns a load and the code of its padding, if each row of value `k` is a run of memory or all padding."""
        body, padding = self.kernel.body, 0
        value = body[k]
        if isinstance(value, loops.Apply) and value.name == "where":
            test, value, filler = (body[j] for j in value.args)
            is_padded = isinstance(value, loops.Load) and test == loops.Index(DType.BOOL, value.mask)
            if not (is_padded and isinstance(filler, loops.Const)):
                return None
            padding = int(filler.literal.value)
        if not isinstance(value, loops.Load) or loops.lookups(*value.formulas):
            return None
        return None if self.depth.name in sym.names(value.offset - self.depth.var, value.mask) else (value, padding)

    def lengthen_run(self, load: loops.Load) -> Sym:
        """Makes the last tap a part of the depth if the input runs on through it. Returns where a run starts.

        The layout of the weights hides this from the pass that merges axes.
        """
        start = load.offset - self.depth.var
        line = sym.linear(start, self.taps[-1].name) if self.taps else None
        if line is None or line[0] != self.depth.extent or self.taps[-1].name in sym.names(load.mask):
            return start
        self.depth = replace(self.depth, extent=self.taps.pop().extent * self.depth.extent)
        return line[1]

    def fill_codes(self, k: int) -> str:
        emit, out, element = self.emit, self.out, syntax.memory_type(self.kernel.body[k].dtype)
        run = self.run_of_codes(k)
        offset = self.lengthen_run(run[0]) if run else 0
        with self.block_scope("fill_left"), emit.scope("for (int64_t i = 0, rows = block.rows; i < rows; ++i)"):
            emit.decode("block.row + i", self.rows)
            out.line(f"{element}* __restrict line = ({element}*)(block.data + i * block.stride);")
            if run:
                load, padding = run
                start = f"p{load.param} + ({emit.text(offset)})"
                source = start if load.mask == 1 else f"{emit.condition(load.mask)} ? {start} : nullptr"
                with out.statement(k):
                    out.line(f"copy_codes(line, {source}, {self.count(self.depth)}, {padding});")
            else:
                emit.vector_loop(self.depth, lambda: out.line(f"store(line + q * W, {emit.value(k)});"))
        return "fill_left"

    def product(self, blocking: str) -> str:
        dots = [dot for dot in self.aggregates.values() if isinstance(dot, loops.Dot)]
        load = self.plain_load(dots[0].args[0])
        load = load if load and load.dtype is self.dtype else None
        stride = self.row_stride(load) if load else None
        window, in_words = self.window_in_place(dots), self.dtype.is_int and dots[0].panel > 0
        if in_words:
            left = self.left_codes(dots[0].args[0])
        elif window:
            left = f"nullptr, {window[0]}, nullptr"
        elif load and stride is not None:
            left = f"{self.address('left', load, self.real)}, {self.emit.text(stride)}, nullptr"
        elif load and self.is_column_major(load):
            left = f"nullptr, 0, {self.fill_by_squares('fill_left', dots[0].args[0], self.rows[0], self.depth)}"
        else:
            left = f"nullptr, 0, {self.fill('fill_left', dots[0].args[:1], self.rows, self.depth)}"
        right = ", ".join(self.weights(number, dot) for number, dot in enumerate(dots))
        batch = self.kernel.with_role(Role.DEPTH) or self.batch
        sizes = [self.count(*axes) for axes in (batch, self.rows, [self.column], self.taps)]
        sizes.append(self.emit.text(self.depth.extent // (WORD_STEPS if in_words else 1)))
        finish = self.finish(self.rows, self.column)
        product = initializer([*sizes, left, len(dots), f"{{{right}}}", finish, blocking, *window[1:]])
        if is_convolution_3x3(self.kernel):
            height, width = map(self.count, self.rows[-2:])
            return f"convolve_3x3(args, {product}, {height}, {width}, PRECISE_MATH);"
        if self.dtype.is_int and not in_words:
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
