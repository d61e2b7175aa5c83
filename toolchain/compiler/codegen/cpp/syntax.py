"""How types, literals and scalar operators are spelt in C++, on the vectors of library/vector.h."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import MappingProxyType

import torch

from toolchain.compiler.ir.dtypes import DType


class CppWriter:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0
        self._statement: int | None = None
        self.statements: list[int | None] = []  # for each line: the position in `Kernel.items` that it is part of

    @contextmanager
    def statement(self, position: int) -> Iterator[None]:
        """Lines that are written in the block belong to that statement of the kernel."""
        outer, self._statement = self._statement, position
        yield
        self._statement = outer

    def line(self, text: str) -> None:
        self.statements.append(self._statement)
        self._lines.append("  " * self._depth + text if text else "")

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"


def memory_type(dtype: DType) -> str:
    if dtype is DType.BOOL or dtype.is_narrow_float:
        return f"uint{8 * dtype.size}_t"
    return {DType.F32: "float", DType.F64: "double"}.get(dtype, f"{dtype.value}_t")


def vector_type(dtype: DType) -> str:
    return f"v{dtype}"


def literal(value: int | float, dtype: DType) -> str:
    """The C++ literal for one lane of a vector of `dtype`."""
    if dtype is DType.BOOL:
        return "-1" if value else "0"
    if dtype.is_narrow_float:
        bits = DType(f"uint{8 * dtype.size}")
        return hex(int(torch.tensor(value, dtype=dtype.torch).view(bits.torch)))
    if dtype.is_int:
        return str(value) if abs(value) < 2**31 else f"{memory_type(dtype)}({int(value) % 2**64:#x}ull)"
    suffix = "f" if dtype is DType.F32 else ""
    if math.isfinite(value):
        return f"{float(value)!r}{suffix}"
    if math.isnan(value):
        return f'__builtin_nan{suffix}("")'
    return f"-__builtin_inf{suffix}()" if value < 0 else f"__builtin_inf{suffix}()"


def constant(value: int | float, dtype: DType) -> str:
    return f"splat<{vector_type(dtype)}>({literal(value, dtype)})"


def cast(x: str, source: DType, to: DType) -> str:
    if source is to:
        return x
    if source.is_narrow_float:
        return cast(f"from_{source.value}({x})", DType.F32, to)
    if to.is_narrow_float:
        return f"to_{to.value}({cast(x, source, DType.F32)})"
    if to is DType.BOOL:
        return f"as_bool({x} != 0)"
    if source is DType.BOOL:
        return f"convert<{vector_type(to)}>(-{x})"
    if source in (DType.I8, DType.U8) and to in (DType.I32, DType.F32):
        return cast(f"widen({x})", DType.I32, to)
    if source is DType.I32 and to in (DType.I8, DType.U8):
        return f"bits<{vector_type(to)}>(low_bytes({x}))"
    if source.is_float and to.is_int and (to.is_unsigned or to.size < 4) and to is not DType.U64:
        x = f"convert<vi64>({x})"
    return f"convert<{vector_type(to)}>({x})"


_INFIX = MappingProxyType({"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"})
_COMPARISONS = MappingProxyType({"eq": "==", "ne": "!=", "lt": "<", "le": "<="})
_FUNCTIONS = MappingProxyType(
    {"abs": "magnitude", "copysign": "with_sign_of", "truncdiv": "quotient", "shl": "shift_left", "shr": "shift_right"}
)
BOUNDED = MappingProxyType({"maximum": "not_below", "minimum": "not_above"})  # float32, with a literal that is no NaN


def function_name(name: str, dtype: DType) -> str:
    special = {"maximum": "either", "minimum": "both"} if dtype is DType.BOOL else {}
    special |= {"fmod": "remainder", "pow": "power"} if dtype.is_int else {}
    return special.get(name) or _FUNCTIONS.get(name, name)


def ordered(x: str, dtype: DType) -> str:
    """Returns C++ for `x` in a form that compares correctly. A bool vector is negated, since a true lane is -1."""
    return f"-{x}" if dtype is DType.BOOL else x


def operation(name: str, args: Sequence[str], operand: DType, result: DType) -> str:
    """Returns C++ for a scalar operator on vectors. `args` are variables, and `operand` is the last one's dtype."""
    if name == "cast":
        return cast(args[0], operand, result)
    if name == "bitcast":
        return f"bits<{vector_type(result)}>({args[0]})"
    if name in ("neg", "not"):
        return f"{'-' if name == 'neg' else '~'}{args[0]}"
    if name in _INFIX:
        return f" {_INFIX[name]} ".join(args)
    if name in _COMPARISONS and operand.size == 8:
        return f"as_bool(TC_COMPARE_WIDE({args[0]}, {_COMPARISONS[name]}, {args[1]}))"
    if name in _COMPARISONS:
        return f"as_bool({ordered(args[0], operand)} {_COMPARISONS[name]} {ordered(args[1], operand)})"
    return f"{function_name(name, operand)}({', '.join(args)})"


def initializer(fields: Sequence[object]) -> str:
    return f"{{{', '.join(str(field).lower() if isinstance(field, bool) else str(field) for field in fields)}}}"
