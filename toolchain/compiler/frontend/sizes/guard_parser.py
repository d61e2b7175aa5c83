"""Parses the guards that export keeps as Python text, such as `L['x'].size()[0] % 2 == 0`, into SymPy."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import reduce
from types import MappingProxyType

import sympy
from torch.export import ExportedProgram
from torch.utils._sympy import functions

from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.signature import Argument
from toolchain.compiler.pytorch.arguments import OpValue
from toolchain.compiler.pytorch.fakes import expression_of
from toolchain.compiler.pytorch.internals import private

_Function = Callable[..., sympy.Basic]


def _by_operand_type(on_integers: _Function, on_floats: _Function) -> _Function:
    return lambda *args: (on_integers if all(a.is_integer for a in args) else on_floats)(*args)


_OPERATORS: Mapping[type, _Function] = MappingProxyType(
    {
        ast.Add: operator.add,
        ast.Sub: operator.sub,
        ast.Mult: operator.mul,
        ast.Pow: _by_operand_type(operator.pow, functions.FloatPow),
    }
    | {ast.FloorDiv: functions.FloorDiv, ast.Mod: functions.PythonMod}
    | {ast.Div: _by_operand_type(functions.IntTrueDiv, functions.FloatTrueDiv)}
    | {ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt, ast.GtE: sympy.Ge}
    | {ast.And: sympy.And, ast.Or: sympy.Or, ast.Not: sympy.Not, ast.USub: operator.neg}
)


_FUNCTIONS = MappingProxyType(
    {"max": functions.Max, "min": functions.Min, "abs": sympy.Abs, "float": functions.ToFloat}
    | {"floor": functions.FloorToInt, "ceil": functions.CeilToInt, "trunc": functions.TruncToInt}
    | {"sqrt": functions.OpaqueUnaryFn_sqrt, "int": functions.TruncToInt, "round": functions.RoundToInt}
)


class _StrideGuard(Exception):
    """A guard on strides. Inputs are brought into the compiled layout, so it always holds."""


def _normalized(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", name)).lower()


def _argument(source: ast.expr, arguments: Sequence[Argument]) -> OpValue:
    """Returns the fake value of the input that text such as `L['batch']['mask']` names."""
    path = _normalized(ast.unparse(source).removeprefix("L"))
    if (flat := re.fullmatch(r"flat_args_(\d+)", path)) and int(flat[1]) < len(arguments):
        return arguments[int(flat[1])].fake
    for spelling in (path, path.removeprefix("kwargs_")):
        for argument in arguments:
            if spelling in (_normalized(argument.name), _normalized(argument.placeholder)):
                return argument.fake
    raise KeyError(path)


def _parse(node: ast.expr, arguments: Sequence[Argument]) -> sympy.Basic:
    def parsed(*items: ast.expr) -> list[sympy.Basic]:
        return [_parse(item, arguments) for item in items]

    match node:
        case ast.Constant(value):
            return sympy.sympify(value)
        case ast.BinOp(left, op, right):
            return _OPERATORS[type(op)](*parsed(left, right))
        case ast.UnaryOp(op, operand):
            return _OPERATORS[type(op)](*parsed(operand))
        case ast.BoolOp(op, values):
            return _OPERATORS[type(op)](*parsed(*values))
        case ast.Compare(left, ops, rights):
            terms = parsed(left, *rights)
            return reduce(sympy.And, [_OPERATORS[type(op)](a, b) for op, a, b in zip(ops, terms, terms[1:])])
        case ast.IfExp(test, body, orelse):
            return sympy.Piecewise(tuple(parsed(body, test)), (*parsed(orelse), True))
        case ast.Subscript(ast.Call(ast.Attribute(source, "size")), ast.Constant(int(dim))):
            return expression_of(_argument(source, arguments).shape[dim])
        case ast.Subscript(ast.Call(ast.Attribute(_, "stride"))) | ast.Call(ast.Attribute(_, "storage_offset")):
            raise _StrideGuard
        case ast.Call(function, args):
            name = ast.unparse(function).rpartition(".")[2]  # as in `math.floor` or `torch._sym_sqrt`
            return _FUNCTIONS[name.lstrip("_").removeprefix("sym_")](*parsed(*args))
    return expression_of(_argument(node, arguments))


def recorded_guards(exported: ExportedProgram, arguments: Sequence[Argument]) -> Iterator[sympy.Basic]:
    """Yields the program's guards on sizes. One that cannot be parsed is refused, never skipped."""
    for text in private(exported, "_guards_code"):
        if "._base" in text:  # about the tensor that the example was a view of
            continue
        try:
            yield _parse(ast.parse(text.strip(), mode="eval").body, arguments)
        except _StrideGuard:
            continue
        except (KeyError, SyntaxError):
            raise Refusal(f"export assumed {text}, and tc cannot check that") from None
