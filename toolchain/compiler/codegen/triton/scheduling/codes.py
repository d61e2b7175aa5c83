"""The parts of a product's quantised right operand, as the kernel that decodes it needs them."""

from dataclasses import dataclass

from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import Encoding, Shift
from toolchain.compiler.ir.loops import Dot, EncodedLoads, Kernel, encoded_loads, values_of


@dataclass(frozen=True)
class Coded:
    encoding: Encoding
    loads: EncodedLoads
    operand: int  # its position in the body
    code: int  # the position of the code as a float32; with no groups, the operand's
    code_type: DType  # int8 for any integer
    in_pairs: bool = False  # 16-bit multiply-adds give the operand, since they round just once
    fits_tf32: bool = True


def coded_operands(kernel: Kernel) -> list[Coded]:
    """Returns each Dot's right operand, if they are stored in the order of the matrix instructions."""
    dots = values_of(kernel, Dot).values()
    return [_coded(kernel, dot, dot.encoding) for dot in dots if dot.encoding and dot.encoding.word is DType.I32]


def _coded(kernel: Kernel, dot: Dot, encoding: Encoding) -> Coded:
    loads, operand = encoded_loads(kernel, dot), dot.args[1]
    chain = [k for k in kernel.needed_for([operand]) if loads.codes in kernel.needed_for([k])]
    code_type = next((dtype for k in chain if (dtype := kernel.body[k].dtype).is_float8), DType.I8)
    if loads.scales is None:
        return Coded(encoding, loads, operand, operand, code_type)
    dtype, scale_type = kernel.body[operand].dtype, kernel.body[loads.scales].dtype
    in_pairs = dtype.is_half and scale_type in (DType.I8, dtype)
    if loads.shifts is not None:
        shift_type = kernel.body[loads.shifts].dtype
        if encoding.shift is Shift.ZERO:  # only a difference of integers is exact
            in_pairs &= shift_type is code_type is DType.I8
        else:
            in_pairs &= shift_type in (DType.I8, dtype)
    code = next(k for k in chain if kernel.body[k].dtype is DType.F32)
    fits_tf32 = encoding.bits == 4 and scale_type is DType.I8 and loads.shifts is None
    return Coded(encoding, loads, operand, code, code_type, in_pairs, fits_tf32)
