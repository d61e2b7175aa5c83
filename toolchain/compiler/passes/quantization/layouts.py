"""The table of microkernels: for a target and the types of a product's operands, how the weights are stored."""

from dataclasses import replace

from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import BY_COLUMNS, Digit, Encoding, in_panels
from toolchain.compiler.passes.matrices import ProductOp
from toolchain.compiler.passes.quantization.cuda_layouts import cuda_encoding
from toolchain.compiler.passes.quantization.operands import QuantizedWeight
from toolchain.compiler.target import Target

WORD_STEPS = 4  # a CPU's integer instructions sum this many neighbours along K into each lane
ROUNDED_GROUP = 32  # as in codegen/cpp/library/matrix.h
_BYTES = Digit("k", 1, WORD_STEPS)
_NIBBLES = Digit("k", WORD_STEPS, 2)  # so that a mask, or a shift and a mask, leaves a word of bytes


def plain_encoding(weight: QuantizedWeight) -> Encoding:
    """Returns the encoding in which each column is contiguous. Every back end can read it."""
    packed = weight.bits == 4
    layout = (Digit("n"), Digit("k", 2), Digit("k", 1, 2)) if packed else BY_COLUMNS
    word, scale_layout = DType.U8 if packed else None, BY_COLUMNS if weight.group else ()
    return Encoding(weight.bits, layout, word, weight.group, scale_layout, weight.shift)


def choose_encoding(target: Target, op: ProductOp, left: DType, weight: QuantizedWeight) -> tuple[Encoding, int]:
    """Returns the encoding of the weights, and the product's `panel`, which is 0 unless a CPU's tile can read them."""
    plain, panel = plain_encoding(weight), target.panel
    if target.device == "cuda":
        return cuda_encoding(op, left, weight, plain), 0
    if left.is_int:
        return replace(plain, layout=in_panels(panel, _BYTES), short_sums=weight.short_sums), panel
    if not weight.group:
        return replace(plain, layout=in_panels(panel)), panel
    if weight.group % (2 * WORD_STEPS) or weight.codes.dtype is not DType.I8:
        return plain, 0
    layout = in_panels(panel, _BYTES, _NIBBLES) if weight.bits == 4 else in_panels(panel, _BYTES)
    if weight.rounds_left:  # its kernel reads whole groups, so they are padded
        assert weight.group == ROUNDED_GROUP and weight.bits == 4
        words = Digit("k", layout[1].step, weight.group // layout[1].step)
        layout = (layout[0], Digit("k", weight.group), words, *layout[2:])
    return replace(plain, layout=layout, scale_layout=in_panels(panel), rounds_left=weight.rounds_left), panel
