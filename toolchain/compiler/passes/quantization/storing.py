"""Stores quantised weights in an encoding, and reads elements of them back as nodes of the graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import NIBBLE_BIAS, Encoding, Shift
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.passes.matrices import digits_in_word, laid_out, stored_index
from toolchain.compiler.passes.quantization.operands import QuantizedWeight
from toolchain.compiler.passes.weights import store


@dataclass(frozen=True)
class Reading:
    """Which elements of matrices [B, K, N] make up a tensor: the fields of a view of them. Its fill is zero."""

    shape: Shape
    index: Shape
    mask: Sym = 1
    lookups: Sequence[Node] = ()

    def of(self, b: Builder, stored: Node, index: Shape) -> Node:
        return b.view(stored, self.shape, index, self.mask, lookups=self.lookups)


def _word_digits(encoding: Encoding) -> int:
    return digits_in_word(encoding.layout, 8 * encoding.word.size // encoding.bits) if encoding.word else 0


def _words(r: Builder, codes: Node, encoding: Encoding) -> Node:
    """Returns the codes in the encoding's layout, joined into its words."""
    stored = laid_out(r, codes, encoding.layout)
    if encoding.word is None:
        return stored
    outer = stored.shape[: -_word_digits(encoding)]
    count = 8 * encoding.word.size // encoding.bits
    biased = r.pointwise("add", stored, NIBBLE_BIAS) if encoding.bits == 4 else stored
    fields = r.reshape(r.cast(r.bitcast(biased, DType.U8), encoding.word), (*outer, count))
    parts = [r.pointwise("shl", r.slice(fields, len(outer), k, 1), k * encoding.bits) for k in range(count)]
    return r.reshape(reduce(lambda low, high: r.pointwise("or", low, high), parts), outer)


class StoredWeight:
    """The constants that hold one quantised weight. They get the builder's origins."""

    def __init__(self, b: Builder, weight: QuantizedWeight, encoding: Encoding) -> None:
        self.weight, self.encoding = weight, encoding
        r = Builder()
        self._codes = store(b, _words(r, weight.codes, encoding), weight.name)
        self._scales, self._shifts = (
            store(b, laid_out(r, x, encoding.scale_layout), f"{weight.name}.{suffix}") if x else None
            for x, suffix in ((weight.scales, "group_scale"), (weight.shifts, weight.shift.value))
        )
        self.column_scales = None  # [B, 1, N]
        if weight.column_scales:
            self.column_scales = store(b, weight.column_scales, f"{weight.name}.scale")

    def operand(self, b: Builder, reading: Reading, dtype: DType) -> Node:
        """Returns a product's right operand, which lacks the column scales: codes, or with groups values of `dtype`."""
        codes, encoding = self._read_codes(b, reading), self.encoding
        if self._scales is None:
            return codes
        batch, k, n = reading.index
        index = stored_index(encoding.scale_layout, (batch, k // encoding.group, n))
        values, scales = b.cast(codes, DType.F32), b.cast(reading.of(b, self._scales, index), DType.F32)
        if self._shifts is None:
            return b.cast(b.pointwise("mul", values, scales), dtype)
        shifts = b.cast(reading.of(b, self._shifts, index), DType.F32)
        if encoding.shift is Shift.ZERO:
            return b.cast(b.pointwise("mul", b.pointwise("sub", values, shifts), scales), dtype)
        return b.cast(b.pointwise("add", b.pointwise("mul", values, scales), shifts), dtype)

    def values(self, b: Builder, reading: Reading) -> Node:
        """Returns the float32 weights themselves, as an embedding looks them up."""
        values = b.cast(self.operand(b, reading, DType.F32), DType.F32)
        if self.column_scales is None:
            return values
        return b.pointwise("mul", values, reading.of(b, self.column_scales, (reading.index[0], 0, reading.index[2])))

    def _read_codes(self, b: Builder, reading: Reading) -> Node:
        encoding, index = self.encoding, stored_index(self.encoding.layout, reading.index)
        if encoding.word is None:
            return reading.of(b, self._codes, index)
        inner = _word_digits(encoding)
        counts = [digit.count for digit in encoding.layout[-inner:]]
        first_bit = shapes.flatten(index[-inner:], shapes.dense_strides(counts)) * encoding.bits
        if sym.names(first_bit) <= set(shapes.bind(reading.shape)):
            distance = b.iota(first_bit, reading.shape)
        else:  # the place in the word depends on a lookup, which only a view can read
            distances = b.iota(sym.axis("i0", 8 * encoding.word.size), (8 * encoding.word.size,))
            distance = reading.of(b, distances, (first_bit,))
        moved = b.pointwise("shr", reading.of(b, self._codes, index[:-inner]), b.cast(distance, encoding.word))
        if encoding.bits == 8:
            return b.bitcast(b.cast(moved, DType.I8), self.weight.codes.dtype)
        return b.pointwise("sub", b.cast(b.pointwise("and", moved, 15), DType.I32), NIBBLE_BIAS)
