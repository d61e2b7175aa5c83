"""Works out the size formulas that an artifact stores, without running them as code."""

import ast
import operator
import re
from collections.abc import Iterable, Mapping
from types import MappingProxyType

from toolchain.errors import ArtifactError

Size = int | str  # a string is a formula of the size symbols, in Python's syntax

_OPERATORS = MappingProxyType(
    {
        ast.Add: operator.add,
        ast.Sub: operator.sub,
        ast.Mult: operator.mul,
        ast.FloorDiv: lambda a, b: a // b if b else 0,  # a zero divisor is the extent of an empty tensor
        ast.Mod: lambda a, b: a % b if b else 0,
        ast.GtE: operator.ge,
    }
)


def evaluate(size: Size, symbols: Mapping[str, int]) -> int:
    """Returns the value of a size. Only the integer operators that the compiler writes are accepted."""
    if isinstance(size, int):
        return size

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return symbols[name]
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return int(_OPERATORS[type(op)](value(left), value(right)))  # type: ignore[operator]
            case ast.Call(ast.Name("max"), [left, right]):
                return max(value(left), value(right))
        raise ValueError

    try:
        return value(ast.parse(size, mode="eval").body)
    except (SyntaxError, ValueError, KeyError, TypeError, RecursionError, MemoryError):
        raise ArtifactError(f"the artifact is damaged: {size!r} is not a formula of its sizes") from None


def solve(dimensions: Iterable[tuple[Size, int]], defaults: Mapping[str, int]) -> dict[str, int]:
    """Returns the symbols' values, given formulas and their results. A symbol that none decides keeps its default."""
    solved: dict[str, int] = {}
    pending = [(size, actual) for size, actual in dimensions if isinstance(size, str)]
    for size, actual in pending * len(defaults):  # each pass over the formulas may solve one more symbol
        unknown = set(re.findall(r"\w+", size)) & (defaults.keys() - solved.keys())
        if len(unknown) == 1 and not re.search(r"//|%|max\(|>=", size):
            (name,) = unknown
            # Three values show whether the formula is linear in the symbol, and give its slope.
            start, second, third = (evaluate(size, {**solved, name: value}) for value in range(3))
            if second - start == third - second != 0:
                solved[name] = (actual - start) // (second - start)
    return {**defaults, **solved}
