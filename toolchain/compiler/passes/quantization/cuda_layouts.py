"""How quantised weights are stored for the GPU's kernels."""

from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import Encoding
from toolchain.compiler.passes.matrices import ProductOp
from toolchain.compiler.passes.quantization.operands import QuantizedWeight
from toolchain.compiler.target import Target


def cuda_encoding(target: Target, op: ProductOp, left: DType, weight: QuantizedWeight, plain: Encoding) -> Encoding:
    """`plain` keeps each column contiguous. The result may differ from it in its layouts and its word."""
    return plain
