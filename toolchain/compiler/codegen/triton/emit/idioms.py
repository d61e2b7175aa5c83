"""Pairs of scalar operators that the GPU does much faster as one. They matter in the epilogues of large products."""

from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Full
from toolchain.compiler.ir.loops import Apply, Const, Kernel


def match_idiom(kernel: Kernel, value: Apply) -> tuple[str, int] | None:
    """The function of the prelude that computes `value`, and the body value to call it on."""
    args = [kernel.body[k] for k in value.args]
    if value.name == "add" and Const(DType.F32, Full(1.0)) in args:
        for inner in args:
            if isinstance(inner, Apply) and inner.name == "erf":
                return "one_plus_erf", inner.args[0]
    return None
