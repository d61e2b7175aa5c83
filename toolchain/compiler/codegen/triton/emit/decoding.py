"""Quantised weights on their way to the matrix units: copied to shared memory as they are stored, and decoded.

passes/quantization/cuda_layouts.py has their order. A step's codes of one panel are contiguous, as are its scales.
"""

import math
from dataclasses import dataclass

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.layouts import along_rows, of_weights
from toolchain.compiler.codegen.triton.emit.scope import Scope
from toolchain.compiler.codegen.triton.emit.tiles import Tile
from toolchain.compiler.codegen.triton.emit.writer import SCALAR, Writer
from toolchain.compiler.codegen.triton.scheduling.codes import Coded, coded_operands
from toolchain.compiler.codegen.triton.scheduling.matrices import VECTOR_BYTES
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import Shift
from toolchain.compiler.ir.loops import Axis, Kernel, Load, Role
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.passes.quantization.cuda_layouts import PANEL, terms_in_unit

_UNIT_WORDS = 128


@dataclass(frozen=True)
class _Stream:
    """The stages of one Load in shared memory. Each is a tile of panels by `length` elements for every `terms`."""

    slots: str
    terms: int
    length: int
    stored_terms: int  # that share `length` elements in memory: a group may be longer than `terms`
    panel: Sym  # the lanes of a copy
    element: Sym
    layout: str  # in which the threads read it


def _blocks(axis: Axis, tile: int, block: int, number: Sym, lane: Sym) -> tuple[Sym, Sym]:
    """Returns the numbers of the blocks that make up tile `number` of an axis, and the condition that one exists."""
    position, count = number * (tile // block) + lane, sym.ceildiv(axis.extent, block)
    return position, 1 if count % (tile // block) == 0 else sym.lt(position, count)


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
        layout = writer.constant("layout", of_weights(s, shape, place))
        return _Stream(slots, terms, length, terms if is_codes else self.operands[0].encoding.group, *lanes, layout)

    def fetch(self, tile: Tile, step: Sym, slot: str) -> None:
        """Starts the copies of one step of a tile. What lies outside the weights becomes zero."""
        s, scope = self.schedule, tile.scope_of(self.writer, self.kernel)
        (column,), (term,) = self.kernel.with_role(Role.COLUMN), self.kernel.with_role(Role.REDUCE)
        for k, stream in self.streams.items():
            load, within = self.kernel.body[k], stream.element % stream.length
            assert isinstance(load, Load)
            panel, has_panel = _blocks(column, s.columns, PANEL, tile.column_block, stream.panel)
            block, has_block = _blocks(term, s.reduce, stream.terms, step, stream.element // stream.length)
            stored = panel * sym.ceildiv(term.extent, stream.stored_terms) + block * stream.terms // stream.stored_terms
            offset = sym.substitute(load.offset, {column.name: 0, term.name: 0}) + stored * stream.length + within
            with self.writer.statement(k):
                lanes = sym.names(stream.panel, stream.element)
                pointers, mask, _ = scope.access(load.param, offset, 1, lanes, has_panel * has_block)
                self.writer.line(f"async_load({stream.slots}.index({slot}), {pointers}{mask})")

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
