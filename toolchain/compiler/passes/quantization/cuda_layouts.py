"""How quantised weights are stored for the GPU's kernels.

Where only the weights are quantised, they lie in the order of the matrix instructions' left operand. That takes 16
columns. Four threads share a column and the one 8 further on, and each has two neighbouring terms out of every eight.
A word holds a thread's terms of one column, and a vector of four words those of both columns, twice.
"""

from dataclasses import replace

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import Digit, Encoding
from toolchain.compiler.passes.matrices import ProductOp
from toolchain.compiler.passes.quantization.operands import QuantizedWeight

PANEL = 16  # columns
SHORTEST_GROUP = 8


def terms_in_unit(bits: int) -> int:
    """Returns how many terms of a panel's columns the vectors of a warp hold."""
    return 256 // bits


def cuda_encoding(op: ProductOp, left: DType, weight: QuantizedWeight, plain: Encoding) -> Encoding:
    """`plain` keeps each column contiguous, as the matrix units want it when they read bytes themselves."""
    if left.size == 1 or isinstance(op, g.Conv) or weight.group % SHORTEST_GROUP:
        return replace(plain, layout=(Digit("n"), Digit("k", 16), Digit("k", 1, 16))) if weight.bits == 8 else plain
    unit = terms_in_unit(weight.bits)
    panels, in_half, halves = Digit("n", PANEL), Digit("n", 1, 8), Digit("n", 8, 2)
    vectors = panels, Digit("k", unit), in_half, Digit("k", 2, 4), Digit("k", unit // 2, 2), halves
    pairs, in_pair = Digit("k", 8, unit // 16), Digit("k", 1, 2)
    # A pair of integers lies in the two halves of a word, so that a shift and a mask leave two 16-bit floats.
    word = (in_pair, pairs) if weight.codes.dtype.is_int else (pairs, in_pair)
    scale_layout = (panels, Digit("k"), in_half, halves) if weight.group else ()
    return replace(plain, layout=(*vectors, *word), word=DType.I32, scale_layout=scale_layout)
