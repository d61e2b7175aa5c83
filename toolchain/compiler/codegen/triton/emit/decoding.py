"""Quantised weights on their way to the matrix units: copied to shared memory as they are stored, and decoded.

passes/quantization/cuda_layouts.py has their order. A step's codes of one panel are contiguous, as are its scales.
"""

import math
from dataclasses import dataclass

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.layouts import along_rows, of_weights
from toolchain.compiler.codegen.triton.emit.scope import Scope, Span
from toolchain.compiler.codegen.triton.emit.tiles import Tile
from toolchain.compiler.codegen.triton.emit.writer import SCALAR, Writer
from toolchain.compiler.codegen.triton.scheduling.codes import Coded, coded_operands
from toolchain.compiler.codegen.triton.scheduling.matrices import VECTOR_BYTES
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, extent
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import Shift
from toolchain.compiler.ir.loops import Kernel, Load, Role
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.passes.quantization.cuda_layouts import PANEL, terms_in_unit

_UNIT_WORDS = 128


@dataclass(frozen=True)
class _Stream:
    """The stages of one Load in shared memory. Each is a tile of panels by `length` elements for every `terms`."""

    slots: str
    terms: int
    length: int
    panel: Sym  # the lanes of a copy
    element: Sym
    layout: str  # in which the threads read it


class Decoder:
    def __init__(self, writer: Writer, kernel: Kernel, s: Schedule) -> None:
        self.writer, self.kernel, self.schedule, self.operands = writer, kernel, s, coded_operands(kernel)
        encoding = self.operands[0].encoding
        self.unit, self.period = terms_in_unit(encoding.bits), math.gcd(encoding.group, s.reduce)
        self.layout = writer.constant("layout", of_weights(s, [s.columns, s.reduce], lambda n, k: (n, k)))
        self.streams = {
            k: self._stream(k, k == coded.loads.codes) for coded in self.operands for k in coded.loads if k is not None
        }
        if encoding.group:
            shape = [s.columns, s.reduce // self.period, self.period]
            self.by_groups = writer.constant("layout", of_weights(s, shape, lambda n, k: (n, *divmod(k, self.period))))

    def _stream(self, k: int, is_codes: bool) -> _Stream:
        writer, s, dtype = self.writer, self.schedule, self.kernel.body[k].dtype
        terms, length = (self.unit, _UNIT_WORDS) if is_codes else (self.period, PANEL)
        shape = [s.columns // PANEL, s.reduce // terms * length]

        def place(n: int, term: int) -> tuple[int, int]:
            in_unit = n % 8 * 16 + term % 8 // 2 * 4 + 2 * term // terms % 2 * 2 if is_codes else n % 8 * 2
            return n // PANEL, term // terms * length + in_unit + n // 8 % 2

        memory = f"{operators.type_name(dtype)}, {[s.stages, *shape]}, gl.SwizzledSharedLayout(1, 1, 1, [1, 0])"
        slots = writer.let("slots", f"gl.allocate_shared_memory({memory})")
        copied = writer.constant("layout", along_rows(shape[1], s.warps, VECTOR_BYTES // dtype.size))
        lanes = writer.lane("panel", shape[0], 0, copied), writer.lane("element", shape[1], 1, copied)
        return _Stream(slots, terms, length, *lanes, writer.constant("layout", of_weights(s, shape, place)))

    def fetch(self, tile: Tile, step: Sym, slot: str) -> None:
        """Starts the copies of one step of a tile. What lies outside the weights becomes zero."""
        for k, stream in self.streams.items():
            load = self.kernel.body[k]
            assert isinstance(load, Load)
            block, within = stream.element // stream.length, stream.element % stream.length
            columns = self._blocks(Role.COLUMN, self.schedule.columns, PANEL, tile.column_block, stream.panel)
            terms = self._blocks(Role.REDUCE, self.schedule.reduce, stream.terms, step, block)
            scope = tile.scope_of(self.writer, self.kernel, columns, terms)
            with self.writer.statement(k):
                lanes = sym.names(stream.panel, stream.element)
                pointers, mask, _ = scope.access(load.param, load.offset + within, 1, lanes)
                self.writer.line(f"async_load({stream.slots}.index({slot}), {pointers}{mask})")

    def _blocks(self, role: Role, tile: int, block: int, number: Sym, lane: Sym) -> Span:
        """The first points of the blocks that make up tile `number`."""
        axes, position = self.kernel.with_role(role), number * (tile // block) + lane
        count = sym.ceildiv(extent(axes), block)
        inside = 1 if count % (tile // block) == 0 else sym.lt(position, count)
        return Span(axes, position * block, sym.names(lane), inside)

    def decode(self, slot: str, dtype: DType) -> list[str]:
        """Returns each Dot's weights of the step in that slot: columns by terms, in `self.layout`."""
        loaded = {}
        for k, stream in self.streams.items():
            with self.writer.statement(k):
                loaded[k] = self.writer.let("stored", f"{stream.slots}.index({slot}).load({stream.layout})")
        return [self._operand(coded, loaded, dtype) for coded in self.operands]

    def _operand(self, coded: Coded, loaded: dict[int, str], dtype: DType) -> str:
        writer, half = self.writer, dtype if dtype.is_half else DType.F16
        with writer.statement(coded.code):
            kind = f"{coded.encoding.bits}, {operators.type_name(coded.code_type)}, {operators.type_name(half)}"
            codes = writer.let("codes", f"unpacked({loaded[coded.loads.codes]}, {kind}, {self.layout})")
        if coded.loads.scales is None:
            return writer.let("weights", operators.cast(codes, half, dtype))
        others = [k for k in coded.loads[1:] if k is not None]
        if coded.in_pairs:
            with writer.statement(coded.operand):
                return self._scaled_in_pairs(coded, codes, [self._for_each_term(k, loaded, half) for k in others])
        scope = Scope(writer, self.kernel)
        scope.define(coded.code, operators.cast(codes, half, DType.F32), SCALAR)
        for k in others:
            scope.define(k, self._for_each_term(k, loaded, self.kernel.body[k].dtype), SCALAR)
        return scope.value(coded.operand)

    def _scaled_in_pairs(self, coded: Coded, codes: str, parts: list[str]) -> str:
        half, (scale, *shift) = self.kernel.body[coded.operand].dtype, parts
        if coded.encoding.shift is Shift.ZERO:
            codes = f"multiply_add_pairs({shift.pop()}, {operators.constant(-1, half)}, {codes})"
        offset = shift[0] if shift else operators.constant(-0.0, half)
        return self.writer.let("weights", f"multiply_add_pairs({codes}, {scale}, {offset})")

    def _for_each_term(self, k: int, loaded: dict[int, str], dtype: DType) -> str:
        """Returns scales or shifts as a whole tile of their own type or, if they are int8, of a 16-bit one."""
        stored = loaded[k]
        if dtype is not self.kernel.body[k].dtype:
            stored = f"widened_scales({stored}, {operators.type_name(dtype)})"
        return f"for_each_term({stored}, {self.period}, {self.by_groups}, {self.layout})"
