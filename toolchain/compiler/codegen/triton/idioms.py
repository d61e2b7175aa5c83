"""Pairs of scalar operators that the GPU does much faster as one. They matter in the epilogues of large products."""

from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Full
from toolchain.compiler.ir.loops import Apply, Const, Kernel


def match_idiom(kernel: Kernel, value: Apply) -> tuple[str, int] | None:
    """The function of the prelude that computes `value`, and the body value to call it on."""
    if value.dtype is not DType.F32:
        return None
    args = [kernel.body[k] for k in value.args]
    for inner in args:
        if not isinstance(inner, Apply) or kernel.body[inner.args[0]].dtype is not DType.F32:
            continue
        if (value.name, inner.name, inner.dtype) == ("cast", "cast", DType.BF16):
            return "round_to_bfloat16", inner.args[0]
        if (value.name, inner.name) == ("add", "erf") and Const(DType.F32, Full(1.0)) in args:
            return "one_plus_erf", inner.args[0]
    return None
