"""Emits the kernels that a driver of library/matrix.h runs: products, attention, transforms and factorisations."""

from collections.abc import Callable, Sequence
from types import MappingProxyType

from toolchain.compiler.codegen.cpp import syntax
from toolchain.compiler.codegen.cpp.blocks import BlockFunctions
from toolchain.compiler.codegen.cpp.products import ProductFunctions
from toolchain.compiler.codegen.cpp.syntax import CppWriter, initializer
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import loops, shapes, sym
from toolchain.compiler.ir.loops import Axis, Kernel, Role, steps_by_one

HEAD_ROWS_AHEAD = 8  # a head's rows are too short, and too far apart, for hardware prefetch
_STATISTICS = MappingProxyType({None: "kNone", g.Statistic.LOG_SUM_EXP: "kLogSumExp", g.Statistic.MAXIMUM: "kMaximum"})


class _Tiles(BlockFunctions):
    """Emits a kernel's callbacks. The method for each kind of kernel returns the C++ call of its driver."""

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
        return f"transform<{self.real}>(args, {initializer(fields)});"

    def factorization(self, aggregate: loops.Factored) -> str:
        op, triangle = aggregate.op, "nullptr"
        method = "kLu" if isinstance(op, g.Lu) else "kCholesky"
        if isinstance(op, g.SolveTriangular):
            method = "kSolveUpper" if op.upper else "kSolveLower"
            triangle = self.fill("fill_triangle", aggregate.args[1:], self.rows, self.depth)
        fields: list[object] = [self.count(*axes) for axes in (self.batch, self.rows, [self.column])]
        fields += [f"Method::{method}", isinstance(op, g.SolveTriangular) and op.unit]
        fields += [self.fill("fill_matrix", aggregate.args[:1], self.rows, self.column), triangle]
        return f"factorize<{self.real}>(args, {initializer([*fields, self.finish(self.rows, self.column)])});"

    def key_range(self, first: int, stop: int) -> str:
        """Emits a function that gives a query's range of keys, and returns its name."""
        emit = self.emit
        with emit.scope("static KeyRange key_range(const Args& args, int64_t batch, int64_t query)"):
            self.enter_batch("batch")
            emit.decode("query", self.rows)
            self.out.line(f"return {{{emit.value(first)}[0], {emit.value(stop)}[0]}};")
        self.out.line("")
        return "key_range"

    def modify(self, name: str, modified: int, row: Axis, column: Axis) -> str:
        """Emits a function that puts the new scores in the place of a block of scores, and returns its name."""

        def body() -> None:
            for k in loops.values_of(self.kernel, loops.Score):
                self.emit.define(k, "load(line + q * W)")
            self.out.line(f"store(line + q * W, {self.emit.value(modified)});")

        return self._function(name, [row], column, [modified], ["line"], body, ragged=True)

    def attention(self, aggregate: loops.Attend) -> str:
        key, (depth,) = self.depth, self.kernel.with_role(Role.DEPTH)
        (q, k, v), bias = aggregate.args[:3], [] if aggregate.bias is None else [aggregate.bias]
        fields = [
            *(self.count(*axes) for axes in (self.batch, self.rows, [key], [depth], [self.column])),
            syntax.literal(self.dtype.convert(aggregate.scale), self.dtype),
            str(aggregate.causal).lower(),
            str(not bias or self.kernel.varies[bias[0]].isdisjoint(axis.name for axis in self.rows)).lower(),
            self.fill("fill_queries", [q], self.rows, depth, rows_ahead=HEAD_ROWS_AHEAD),
            self.fill("fill_keys", [k], [key], depth, rows_ahead=HEAD_ROWS_AHEAD),
            self.fill("fill_values", [v], [key], self.column, rows_ahead=HEAD_ROWS_AHEAD),
            self.fill("fill_bias", bias, self.rows, key, ragged=True) if bias else "nullptr",
            self.key_range(*aggregate.key_range) if aggregate.key_range else "nullptr",
            self.finish(self.rows, self.column),
        ]
        if isinstance(aggregate, loops.WrittenAttend):
            fields += ["true", "true" if "fill" in aggregate.steps else "false"]
        elif isinstance(aggregate, loops.FlexAttend):
            (query,), modified = self.rows, aggregate.args[-1]
            fields += ["false", "true", self.modify("modify_by_keys", modified, key, query)]
            fields += [self.modify("modify_by_queries", modified, query, key)]
            fields += [f"Statistic::{_STATISTICS[aggregate.statistic]}"]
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
            call = ProductFunctions(kernel, width, out).product(blocking)

    def entry() -> None:
        tiles.emit.unpack_sizes("")
        out.line("const Args args{cpu, buffers, sizes};")
        out.line(call)

    return entry
