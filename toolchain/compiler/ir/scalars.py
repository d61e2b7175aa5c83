"""The scalar operators that the tensor graph and the loop kernels share, and what each means.

Operands of one operator have one type; promotion is spelt out with casts. No operator traps, whatever its operands.

- Integer arithmetic wraps. `truncdiv` and `fmod` round toward zero; on integers both give 0 for a divisor of 0, and
  `truncdiv(lowest, -1)` wraps. Integer `pow` with a negative exponent gives 0, except for bases 1 and -1.
- `shl` and `shr` by a negative amount, or by the width or more, shift every bit out. `shr` keeps the sign.
- `maximum` and `minimum` return NaN if either operand is NaN. `round` rounds half to even.
- `cast` to bool is `x != 0`. From a float to an integer it truncates, and goes through int64 for unsigned types and
  types narrower than 32 bits. To a float of 8 or 16 bits it goes through float32 and rounds to nearest even.
  float8_e4m3fn has no infinity: any larger magnitude becomes 448. A NaN stays one, but may lose its sign and payload.
- `bitcast` keeps the bits of a type of equal width; neither side is bool. `where` takes (condition, if true, if false).
- `philox` takes (seed, stream, position) to 64 random bits: the first two words of Philox 4x32-10, with the seed as its
  key, and the position and then the stream as its counter. Low words come first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import MappingProxyType

from toolchain.compiler.ir.dtypes import DType

FLOATS = frozenset({DType.F32, DType.F64})
INTEGERS = frozenset(t for t in DType if t.is_int)
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.BOOL}
ORDERED = NUMBERS | BITS
ANY = frozenset(DType)


@dataclass(frozen=True)
class ScalarOp:
    arity: int
    types: frozenset[DType]
    cost: int  # in simple arithmetic instructions, roughly
    compares: bool = False


def _ops(names: str, op: ScalarOp) -> dict[str, ScalarOp]:
    return dict.fromkeys(names.split(), op)


SCALAR_OPS = MappingProxyType(
    _ops("exp exp2 expm1 log log2 log10 log1p sigmoid erf erfc lgamma", ScalarOp(1, FLOATS, 16))
    | _ops("sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh", ScalarOp(1, FLOATS, 16))
    | _ops("sqrt rsqrt", ScalarOp(1, FLOATS, 8))
    | _ops("floor ceil trunc round", ScalarOp(1, FLOATS, 1))
    | _ops("neg abs", ScalarOp(1, NUMBERS, 1))
    | _ops("not", ScalarOp(1, BITS, 1))
    | _ops("cast bitcast", ScalarOp(1, ANY, 1))
    | _ops("add sub mul", ScalarOp(2, NUMBERS, 1))
    | _ops("div", ScalarOp(2, FLOATS, 4))
    | _ops("truncdiv", ScalarOp(2, INTEGERS, 16))
    | _ops("fmod pow", ScalarOp(2, NUMBERS, 16))
    | _ops("atan2 hypot nextafter", ScalarOp(2, FLOATS, 16))
    | _ops("copysign", ScalarOp(2, FLOATS, 1))
    | _ops("maximum minimum", ScalarOp(2, ORDERED, 1))
    | _ops("and or xor", ScalarOp(2, BITS, 1))
    | _ops("shl shr", ScalarOp(2, INTEGERS, 1))
    | _ops("eq ne lt le", ScalarOp(2, ORDERED, 1, compares=True))
    | _ops("where", ScalarOp(3, ANY, 1))
    | _ops("philox", ScalarOp(3, frozenset({DType.I64}), 64))
)

# How two partial results combine, for each kind of reduction, scan and scatter. On bool, "max" is any and "min" is all.
COMBINE = MappingProxyType({"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"})
# These give the int64 row-major position within the reduced axes. The first NaN wins, then the first extreme.
ARG_REDUCTIONS = MappingProxyType({"argmax": "max", "argmin": "min"})


def identity(kind: str, dtype: DType) -> int | float:
    """The value that leaves a reduction of this kind unchanged."""
    kind = ARG_REDUCTIONS.get(kind, kind)
    return dtype.convert({"sum": 0, "prod": 1, "max": dtype.lowest, "min": dtype.highest}[kind])


def type_problem(name: str, operands: Sequence[DType], result: DType) -> str | None:
    """Why `name` cannot take these operands to this result, or None if it can."""
    op = SCALAR_OPS.get(name)
    if op is None or op.arity != len(operands):
        return f"no scalar operator {name} takes {len(operands)} operands"
    if name == "where":
        fits = operands[0] is DType.BOOL and operands[1] is operands[2] is result
    elif name == "bitcast":
        fits = operands[0].size == result.size and DType.BOOL not in (operands[0], result)
    else:
        expected = result if name == "cast" else DType.BOOL if op.compares else operands[0]
        fits = len(set(operands)) == 1 and operands[0] in op.types and result is expected
    return None if fits else f"{name} cannot take {list(operands)} to {result}"
