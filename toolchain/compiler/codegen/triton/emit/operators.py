"""Triton's spelling of types, constants and the scalar operators, with the meanings that `ir.scalars` gives them."""

import math
import re
from collections.abc import Sequence
from types import MappingProxyType

from toolchain.compiler.ir.dtypes import DType

_ANY_TYPE = MappingProxyType(
    {
        "add": "{0} + {1}",
        "sub": "{0} - {1}",
        "mul": "{0} * {1}",
        "and": "{0} & {1}",
        "or": "{0} | {1}",
        "xor": "{0} ^ {1}",
        "eq": "{0} == {1}",
        "ne": "{0} != {1}",
        "lt": "{0} < {1}",
        "le": "{0} <= {1}",
        "abs": "tl.abs({0})",
        "where": "tl.where({0}, {1}, {2})",
        "maximum": "tl.maximum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
        "minimum": "tl.minimum({0}, {1}, propagate_nan=tl.PropagateNan.ALL)",
    }
)
_BOOL = MappingProxyType({"maximum": "{0} | {1}", "minimum": "{0} & {1}", "not": "~{0}"})
_INTEGER = MappingProxyType(
    {
        "neg": "0 - {0}",
        "truncdiv": "trunc_div({0}, {1})",
        "fmod": "trunc_mod({0}, {1})",
        "pow": "integer_power({0}, {1})",
        "shl": "shift_left({0}, {1})",
        "shr": "shift_right({0}, {1})",
        "philox": "random_bits({0}, {1}, {2})",
    }
)
# Any other float operator is libdevice's function of the same name.
_FLOAT = MappingProxyType(
    {
        "neg": "{0} * -1.0",  # Triton's own negation subtracts from zero, which loses the sign of zero
        "div": "{0} / {1}",
        "round": "libdevice.rint({0})",
        "sigmoid": "1.0 / (1.0 + libdevice.exp({0} * -1.0))",
    }
)
_FLOAT32 = MappingProxyType({"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"})  # the defaults approximate


_TYPE_NAMES = MappingProxyType({DType.BOOL: "int1", DType.F8E4M3: "float8e4nv", DType.F8E5M2: "float8e5"})


def type_name(dtype: DType) -> str:
    return f"tl.{_TYPE_NAMES.get(dtype, dtype.value)}"


def signature_type(dtype: DType) -> str:
    """The type's name in a kernel's signature."""
    return re.sub("^(float|f)", "fp", _TYPE_NAMES[dtype] if dtype.is_float8 else str(dtype))


def stored_as(dtype: DType) -> DType:
    return DType.U8 if dtype is DType.BOOL else dtype


def widened(dtype: DType) -> DType:
    """The type that values cross threads in. Narrowing the result afterwards gives what narrow arithmetic would."""
    return dtype.compute if dtype.is_float or dtype.size >= 4 else DType.I32


def constant(value: int | float, dtype: DType, shape: Sequence[int] = ()) -> str:
    value = dtype.convert(value)
    if dtype.is_narrow_float:
        return cast(constant(value, DType.F32, shape), DType.F32, dtype)
    if dtype.is_float and value == 0 and math.copysign(1, value) < 0:
        bits = DType(f"int{8 * dtype.size}")
        return f"{constant(bits.lowest, bits, shape)}.to({type_name(dtype)}, bitcast=True)"
    literal = repr(value) if math.isfinite(value) else f'float("{value}")'
    return f"tl.full({list(shape)}, {literal}, {type_name(dtype)})"


def cast(name: str, source: DType, result: DType) -> str:
    if source is result:
        return name
    if source.is_narrow_float and result is not DType.F32:
        return cast(f"{name}.to(tl.float32)", DType.F32, result)
    if result is DType.BOOL:
        return f"({name} != 0)"
    if result.is_narrow_float and source is not DType.F32:
        return cast(f"{name}.to(tl.float32)", DType.F32, result)
    if result is DType.F8E5M2:
        return f"to_float8_e5m2({name})"
    if source.is_float and result.is_int and (result.is_unsigned or result.size < 4):
        name += ".to(tl.int64)"
    return f"{name}.to({type_name(result)})"


def apply(operator: str, args: Sequence[str], source: DType, result: DType) -> str:
    """`operator` on the variables `args`, the last of which has the type `source`."""
    if operator == "cast":
        return cast(args[0], source, result)
    if operator == "bitcast":
        return f"{args[0]}.to({type_name(result)}, bitcast=True)"
    if operator == "not" and source.is_int:
        return f"{args[0]} ^ {source.convert(-1)}"
    own = _BOOL if source is DType.BOOL else _INTEGER if source.is_int else _FLOAT
    for table in (_FLOAT32 if source is DType.F32 else {}, own, _ANY_TYPE):
        if operator in table:
            return table[operator].format(*args)
    return f"libdevice.{operator}({', '.join(args)})"
