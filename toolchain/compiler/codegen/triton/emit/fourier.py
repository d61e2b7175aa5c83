"""Fourier transforms whose length is a power of two, by Stockham's method. A program holds its signals in registers.

Each stage splits the signal into as many tiles as its radix, so that a butterfly is arithmetic within one thread.
Between stages, Triton moves the elements through shared memory.
"""

import cmath
import math
from typing import NamedTuple

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.scope import Scope, Span, program_ids, span
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Fourier, Kernel, Role, values_of
from toolchain.compiler.ir.sym import Sym


class _Complex(NamedTuple):
    """The names of the variables that hold a complex tile's two parts."""

    re: str
    im: str


def emit_fourier(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    parts = values_of(kernel, Fourier)
    value, length = next(iter(parts.values())), schedule.reduce
    parallel, _, columns, points, _ = map(kernel.with_role, Role)
    parallel = tuple(sorted(parallel, key=lambda axis: axis.name == schedule.innermost))
    writer.rank = 2
    grid, (number,) = program_ids(writer, row_block=block_count(parallel, schedule.rows))
    outer = Scope(writer, kernel, span(parallel, schedule.rows, number, writer.lane("row", schedule.rows, 0)))
    lane = writer.lane("point", length, 1)
    outer.begin(schedule)
    position = sym.minimum(lane, length - lane) if value.op.hermitian else lane
    scope = outer.within(Span(points, position, sym.names(lane), 1))
    re, *im = (scope.tile(operand, value.dtype, scope.lanes, 1, 0) for operand in value.args)
    zeros = operators.constant(0, value.dtype, [schedule.rows, length])
    signal = _Complex(re, im[0] if im else writer.let("zeros", zeros))
    if value.op.hermitian:
        mirrored = f"tl.where({lane} > {length // 2}, {signal.im} * -1.0, {signal.im})"
        signal = _Complex(re, writer.let("im", f"tl.where({lane} % {length // 2} == 0, {zeros}, {mirrored})"))
    result = _Stages(writer, value.dtype, schedule, value.op.inverse).transform(signal)
    scope = outer.within(span(columns, length, 0, lane))
    for k, part in parts.items():
        scope.define(k, result.im if part.op.imaginary else result.re, scope.lanes)
    scope.run_effects(inner=False)
    return grid


class _Stages:
    def __init__(self, writer: Writer, dtype: DType, schedule: Schedule, inverse: bool) -> None:
        self.writer, self.dtype, self.sign = writer, dtype, 1 if inverse else -1
        self.rows, self.length, self.largest_radix = schedule.rows, schedule.reduce, schedule.depth

    def transform(self, signal: _Complex) -> _Complex:
        bits = self.length.bit_length() - 1
        stages = math.ceil(bits / (self.largest_radix.bit_length() - 1))
        done = 1  # the product of the radices so far
        for stage in range(stages):
            radix = 1 << ((bits + stages - 1 - stage) // stages)  # the stages share the bits evenly
            tiles = [_Complex(*pair) for pair in zip(*(self._split(part, radix) for part in signal))]
            tiles = self._butterfly(tiles)
            if done * radix < self.length:
                tiles = self._twiddled(tiles, done)
            signal = _Complex(*(self._joined(list(parts), done) for parts in zip(*tiles)))
            done *= radix
        return signal

    def _split(self, signal: str, radix: int) -> list[str]:
        """Cuts each signal into `radix` equal stretches, and returns a tile for each."""
        width = self.length // radix
        stretches = f"{signal}.reshape({[self.rows, radix, width]}).permute(0, 2, 1)"
        shape = [self.rows, width, *[2] * (radix.bit_length() - 1)]
        tiles = [self.writer.let("part", f"{stretches}.reshape({shape})")]
        while len(tiles) < radix:
            halves = [(self.writer.declare("part"), self.writer.declare("part")) for _ in tiles]
            for tile, (even, odd) in zip(tiles, halves):
                self.writer.line(f"{even}, {odd} = tl.split({tile})")
            tiles = [half[k] for k in (0, 1) for half in halves]
        return tiles

    def _joined(self, tiles: list[str], done: int) -> str:
        """The tiles interleaved in runs of `done` elements.

        They are stacked first. Triton keeps a leading dimension within each thread, so stacking moves nothing.
        """
        radix, width = len(tiles), self.length // len(tiles)
        while len(tiles) > 1:
            joins = (f"tl.join({a}, {b}).permute(2, 0, 1)" for a, b in zip(tiles[::2], tiles[1::2]))
            shape = [2 * self.rows * radix // len(tiles), width]
            tiles = [self.writer.let("stack", f"{join}.reshape({shape})") for join in joins]
        interleaved = f"{tiles[0]}.reshape({[radix, self.rows, width // done, done]}).permute(1, 2, 0, 3)"
        return self.writer.let("signal", f"{interleaved}.reshape({[self.rows, self.length]})")

    def _let(self, re: str, im: str) -> _Complex:
        return _Complex(self.writer.let("re", re), self.writer.let("im", im))

    def _times(self, a: _Complex, b: _Complex) -> _Complex:
        return self._let(f"tl.fma({a.re}, {b.re}, {a.im} * {b.im} * -1.0)", f"tl.fma({a.re}, {b.im}, {a.im} * {b.re})")

    def _butterfly(self, tiles: list[_Complex]) -> list[_Complex]:
        """The transform across the tiles."""
        count = len(tiles)
        if count == 1:
            return tiles
        sums, differences = [], []
        for k, (a, b) in enumerate(zip(self._butterfly(tiles[::2]), self._butterfly(tiles[1::2]))):
            if 4 * k == count:  # a quarter turn
                b = _Complex(f"{b.im} * {-self.sign}.0", f"{b.re} * {self.sign}.0")
            elif k:
                root = cmath.exp(self.sign * 2j * math.pi * k / count)
                b = self._times(b, _Complex(*(operators.constant(x, self.dtype) for x in (root.real, root.imag))))
            sums.append(self._let(f"{a.re} + {b.re}", f"{a.im} + {b.im}"))
            differences.append(self._let(f"{a.re} - {b.re}", f"{a.im} - {b.im}"))
        return sums + differences

    def _twiddled(self, tiles: list[_Complex], done: int) -> list[_Complex]:
        """Tile k times the k-th powers of the stage's roots of unity. Two powers are computed, and give the rest."""
        steps = f"(tl.arange(0, {self.length // len(tiles)})[None, :] // {done}).to({operators.type_name(self.dtype)})"
        angle = self.writer.let("half_turns", f"{steps} * {self.sign * 2 * done / self.length!r}")
        powers: dict[int, _Complex] = {}
        for k in range(1, len(tiles)):
            if k in (1, 4):
                powers[k] = self._let(f"libdevice.cospi({angle} * {k})", f"libdevice.sinpi({angle} * {k})")
            else:
                step = 1 if k < 4 else (k % 4 or 4)
                powers[k] = self._times(powers[k - step], powers[step])
        return [tiles[0], *(self._times(tiles[k], power) for k, power in powers.items())]
