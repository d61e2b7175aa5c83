"""Emits matrix products, convolutions and attention: the block functions that the drivers of library/matrix.h call."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import MappingProxyType

from toolchain.compiler.codegen.cpp import syntax
from toolchain.compiler.codegen.cpp.lanes import Emitter
from toolchain.compiler.codegen.cpp.syntax import CppWriter, memory_type
from toolchain.compiler.ir import loops, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Axis, Kernel, Role
from toolchain.compiler.ir.sym import Sym

WINOGRAD_CHANNELS = 64
NARROW_TYPES = MappingProxyType({DType.BF16: "bfloat16", DType.F16: "float16", DType.I8: "int8_t"})


def _position(axes: Sequence[Axis]) -> Sym:
    return shapes.flatten([axis.var for axis in axes], shapes.dense_strides([axis.extent for axis in axes]))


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


class _Tiles:
    def __init__(self, kernel: Kernel, width: int, out: CppWriter) -> None:
        self.kernel, self.out = kernel, out
        self.emit = Emitter(kernel, width, out)
        self.cores = {k: value for k, value in enumerate(kernel.body) if isinstance(value, loops.Aggregate)}
        self.dtype: DType = next(iter(self.cores.values())).dtype
        self.real = memory_type(self.dtype)
        self.batch, self.rows = kernel.with_role(Role.PARALLEL), kernel.with_role(Role.ROW)
        (self.column,) = kernel.with_role(Role.COLUMN)
        *self.taps, self.depth = kernel.with_role(Role.REDUCE)

    def count(self, *axes: Axis) -> str:
        return self.emit.text(sym.product(axis.extent for axis in axes))

    @contextmanager
    def block_scope(self, name: str) -> Iterator[None]:
        with self.emit.scope(f"static void {name}(const Args& args, const Block<{self.real}>& block)"):
            self.emit.unpack("args.")
            self.out.line("const int64_t start = block.column, stop = start + block.columns;")
            self.emit.decode("block.batch", self.batch)
            self.emit.decode("block.tap", self.taps)
            yield
        self.out.line("")

    def block_function(
        self,
        name: str,
        rows: Sequence[Axis],
        column: Axis,
        roots: Sequence[int],
        body: Callable[[], None],
        ragged: bool = False,
    ) -> str:
        emit, out = self.emit, self.out
        with self.block_scope(name):
            early = self.kernel.before_aggregates(roots)
            emit.hoist(early, [*rows, column])
            with emit.scope("for (int64_t i = 0, rows = block.rows; i < rows; ++i)"):
                emit.decode("block.row + i", rows)
                out.line(f"{self.real}* __restrict line = block.data + i * block.stride - start;")
                if len(self.cores) > 1:
                    out.line(f"{self.real}* __restrict second = block.second + i * block.stride - start;")
                emit.hoist(early, [column])
                emit.vector_loop(column, body, ranged=True, ragged=ragged)
        return name

    def fill(self, name: str, k: int, rows: Sequence[Axis], column: Axis, ragged: bool = False) -> str:
        """A function that writes value `k` into a block. A ragged block may end anywhere along a row."""

        def body() -> None:
            x = syntax.cast(self.emit.value(k), self.kernel.body[k].dtype, self.dtype)
            self.out.line(f"store(line + q * W, {x});")

        return self.block_function(name, rows, column, [k], body, ragged)

    def finish(self) -> str:
        def body() -> None:
            for k, line in zip(self.cores, ("line", "second")):
                self.emit.define(k, f"load({line} + q * W)")
            for effect in self.kernel.effects:
                self.emit.effect(effect)

        roots = [k for effect in self.kernel.effects for k in loops.reads(effect)]
        return self.block_function("finish", self.rows, self.column, roots, body)

    def address(self, name: str, load: loops.Load, element: str) -> str:
        """A function that gives the address of the operand's first element in a batch."""
        emit = self.emit
        with emit.scope(f"static const {element}* {name}(const Args& args, int64_t batch)"):
            emit.unpack("args.")
            emit.decode("batch", self.batch)
            origin = {axis.name: 0 for axis in self.kernel.axes if axis.role is not Role.PARALLEL}
            self.out.line(f"return p{load.param} + ({emit.text(sym.substitute(load.offset, origin))});")
        self.out.line("")
        return name

    def plain_load(self, k: int) -> loops.Load | None:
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

    def weights(self, number: int, dot: loops.Dot) -> str:
        k = dot.args[1]
        if dot.panel:
            load = self.kernel.body[k]
            assert isinstance(load, loops.Load)
            narrow = f"multiply_narrow_panel<{NARROW_TYPES[load.dtype]}>" if load.dtype in NARROW_TYPES else "nullptr"
            return f"{{{self.address(f'right{number}', load, 'void')}, {load.dtype.size}, {narrow}}}"
        loads = [v for j in self.kernel.needed_for([k]) if isinstance(v := self.kernel.body[j], loops.Load)]
        transposed = any((parts := sym.linear(load.offset, self.depth.name)) and parts[0] == 1 for load in loads)
        outer, inner = (self.column, self.depth) if transposed else (self.depth, self.column)
        fill = self.fill(f"fill_right{number}", k, [outer], inner)
        return f"{{nullptr, 0, nullptr, {fill}, {str(transposed).lower()}}}"

    def product(self, blocking: str) -> str:
        dots = [dot for dot in self.cores.values() if isinstance(dot, loops.Dot)]
        load = self.plain_load(dots[0].args[0])
        stride = self.row_stride(load) if load else None
        if load and stride is not None:
            left = f"{self.address('left', load, self.real)}, {self.emit.text(stride)}, nullptr"
        else:
            left = f"nullptr, 0, {self.fill('fill_left', dots[0].args[0], self.rows, self.depth)}"
        right = ", ".join(self.weights(number, dot) for number, dot in enumerate(dots))
        sizes = [self.count(*axes) for axes in (self.batch, self.rows, [self.column], self.taps, [self.depth])]
        product = f"{{{', '.join(sizes)}, {left}, {len(dots)}, {{{right}}}, {self.finish()}, {blocking}}}"
        if is_convolution_3x3(self.kernel):
            height, width = map(self.count, self.rows[-2:])
            return f"convolve_3x3(args, {product}, {height}, {width}, PRECISE_MATH);"
        return f"multiply<{self.real}>(args, {product});"

    def attention(self, core: loops.Attend) -> str:
        key, (depth,) = self.depth, self.kernel.with_role(Role.DEPTH)
        q, k, v, *bias = core.args
        fields = [
            *(self.count(*axes) for axes in (self.batch, self.rows, [key], [depth], [self.column])),
            syntax.literal(self.dtype.convert(core.scale), self.dtype),
            str(core.causal).lower(),
            str(not bias or self.kernel.varies[bias[0]].isdisjoint(axis.name for axis in self.rows)).lower(),
            self.fill("fill_queries", q, self.rows, depth),
            self.fill("fill_keys", k, [key], depth),
            self.fill("fill_values", v, [key], self.column),
            self.fill("fill_bias", bias[0], self.rows, key, ragged=True) if bias else "nullptr",
            self.finish(),
        ]
        return f"attend<{self.real}>(args, {{{', '.join(fields)}}});"


def emit_tiles(kernel: Kernel, width: int, blocking: str, out: CppWriter) -> Callable[[], None]:
    """Writes the block functions, and returns what writes the body of the kernel's entry.

    `blocking` is C++ for a product's `Blocking`.
    """
    tiles = _Tiles(kernel, width, out)
    core = next(iter(tiles.cores.values()))
    call = tiles.attention(core) if isinstance(core, loops.Attend) else tiles.product(blocking)

    def entry() -> None:
        tiles.emit.unpack_sizes("")
        out.line("const Args args{cpu, buffers, sizes};")
        out.line(call)

    return entry
