"""Parses the guards that export keeps as Python text, such as `L['x'].size()[0] % 2 == 0`, into SymPy."""

import ast
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from types import MappingProxyType
from typing import Any

import sympy
from torch.export import ExportedProgram
from torch.utils._sympy import functions

from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.frontend.signature import Argument
from toolchain.compiler.pytorch.fakes import SYMBOLIC
from toolchain.compiler.pytorch.internals import private


def _either(on_integers: Any, on_floats: Any) -> Any:
    return lambda *args: (on_integers if all(a.is_integer for a in args) else on_floats)(*args)


_OPERATORS: Mapping[type, Any] = MappingProxyType(
    {
        ast.Add: operator.add,
        ast.Sub: operator.sub,
        ast.Mult: operator.mul,
        ast.Pow: _either(operator.pow, functions.FloatPow),
    }
    | {ast.FloorDiv: functions.FloorDiv, ast.Mod: functions.PythonMod}
    | {ast.Div: _either(functions.IntTrueDiv, functions.FloatTrueDiv)}
    | {ast.Eq: sympy.Eq, ast.NotEq: sympy.Ne, ast.Lt: sympy.Lt, ast.LtE: sympy.Le, ast.Gt: sympy.Gt, ast.GtE: sympy.Ge}
    | {ast.And: sympy.And, ast.Or: sympy.Or, ast.Not: sympy.Not, ast.USub: operator.neg}
)


_FUNCTIONS = MappingProxyType(
    {"max": functions.Max, "min": functions.Min, "abs": sympy.Abs, "float": functions.ToFloat}
    | {"floor": functions.FloorToInt, "ceil": functions.CeilToInt, "trunc": functions.TruncToInt}
    | {"sqrt": functions.OpaqueUnaryFn_sqrt, "int": functions.TruncToInt, "round": functions.RoundToInt}
)


class _AboutLayout(Exception):
    """A guard on strides. Inputs are brought into the compiled layout, so it always holds."""


def _expr(value: Any) -> Any:
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


def _plain(name: str) -> str:
    return "_".join(re.findall(r"[A-Za-z0-9]+", name)).lower()


def _argument(source: ast.expr, arguments: Sequence[Argument]) -> Any:
    """The input that text such as `L['batch']['mask']` names."""
    path = _plain(ast.unparse(source).removeprefix("L"))
    if (flat := re.fullmatch(r"flat_args_(\d+)", path)) and int(flat[1]) < len(arguments):
        return arguments[int(flat[1])].fake
    for spelling in (path, path.removeprefix("kwargs_")):
        for argument in arguments:
            if spelling in (_plain(argument.name), _plain(argument.placeholder)):
                return argument.fake
    raise KeyError(path)


def _parse(node: ast.expr, arguments: Sequence[Argument]) -> Any:
    def parsed(*items: ast.expr) -> list[Any]:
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
            return _expr(_argument(source, arguments).shape[dim])
        case ast.Subscript(ast.Call(ast.Attribute(_, "stride"))) | ast.Call(ast.Attribute(_, "storage_offset")):
            raise _AboutLayout
        case ast.Call(function, args):
            return _FUNCTIONS[ast.unparse(function).rpartition(".")[2].lstrip("_").removeprefix("sym_")](*parsed(*args))
    return _expr(_argument(node, arguments))


def recorded_guards(exported: ExportedProgram, arguments: Sequence[Argument]) -> Iterator[sympy.Basic]:
    for text in private(exported, "_guards_code"):
        if "._base" in text:  # about the tensor that the example was a view of
            continue
        try:
            yield _parse(ast.parse(text.strip(), mode="eval").body, arguments)
        except _AboutLayout:
            continue
        except (KeyError, SyntaxError):
            raise Refusal(f"export assumed {text}, and tc cannot check that") from None
