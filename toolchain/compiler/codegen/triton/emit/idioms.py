"""Pairs of scalar operators that the GPU does much faster as one. They matter in the epilogues of large products."""

from typing import NamedTuple

from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Full
from toolchain.compiler.ir.loops import Apply, Const, Kernel


class Idiom(NamedTuple):
    function: str  # of the prelude
    operand: int  # the body value to call it on


def match_idiom(kernel: Kernel, value: Apply) -> Idiom | None:
    args = [kernel.body[k] for k in value.args]
    if value.name == "add" and Const(DType.F32, Full(1.0)) in args:
        for inner in args:
            if isinstance(inner, Apply) and inner.name == "erf":
                return Idiom("one_plus_erf", inner.args[0])
    if value.name == "cast" and value.dtype is DType.F32 and args[0].dtype is DType.BF16:
        (inner,) = args
        if isinstance(inner, Apply) and inner.name == "cast" and kernel.body[inner.args[0]].dtype is DType.F32:
            return Idiom("rounded_to_bfloat16", inner.args[0])
    return None
