"""Symbolic Python numbers that operators use as values: `x / x.shape[0] ** 0.5`, or `y * x.max().item()`."""

from functools import reduce
from types import MappingProxyType

import sympy

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.symbols import NoFormula, SizeEnv, Symbolic, is_exponential
from toolchain.compiler.frontend.core.values import Number, Refusal
from toolchain.compiler.ir import scalars
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

NUMBER_TYPES = MappingProxyType({bool: DType.BOOL, int: DType.I64, float: DType.F64})
_ASSOCIATIVE = MappingProxyType(
    {"Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum", "And": "and", "Or": "or"}
    | {"BitwiseFn_bitwise_and": "and", "BitwiseFn_bitwise_or": "or", "BitwiseFn_bitwise_xor": "xor"}
)
_ROUNDED = MappingProxyType(
    {"floor": "floor", "ceiling": "ceil"}
    | {
        "FloorToInt": "floor",
        "CeilToInt": "ceil",
        "TruncToInt": "trunc",
        "TruncToFloat": "trunc",
        "RoundToInt": "round",
    }
)


def _computes_in_floats(expr: sympy.Basic) -> bool:
    kind = type(expr).__name__
    is_real_power = kind == "Pow" and not expr.is_integer
    return is_real_power or "Float" in kind or "TrueDiv" in kind or kind.startswith("Opaque")


def _scalar_op_name(kind: str) -> str:
    """Returns tc's name for one of PyTorch's SymPy functions, such as "sqrt" for `OpaqueUnaryFn_sqrt`."""
    if "Pow" in kind:
        return "pow"
    if "TrueDiv" in kind:
        return "div"
    return kind.removeprefix("OpaqueUnaryFn_").lower()


def _node(c: OpCall, expr: sympy.Basic, sizes: SizeEnv) -> Node:
    kind = type(expr).__name__
    if expr in sizes.scalars:
        return sizes.scalars[expr][0]
    condition = isinstance(expr, sympy.logic.boolalg.Boolean) and not isinstance(expr, sympy.Symbol)
    if isinstance(expr, sympy.Float):  # sympy takes 0.0 for an integer
        return c.full(float(expr), DType.F64)
    computed = kind in _ROUNDED or is_exponential(expr)
    if (condition or expr.is_integer) and not sizes.needs_data(expr) and not computed:
        try:
            return c.cast(c.iota(sizes.convert(expr)), DType.BOOL if condition else DType.I64)
        except NoFormula:
            if not expr.args:
                raise
    if expr.is_number:
        return c.full(float(expr), DType.F64)
    if kind == "Piecewise":
        pieces = [(_node(c, value, sizes), _node(c, test, sizes)) for value, test in expr.args]
        result = pieces[-1][0]
        for value, test in reversed(pieces):
            result = c.where(test, value, result)
        return result
    args = [_node(c, a, sizes) for a in expr.args]
    if _computes_in_floats(expr) or any(x.dtype.is_float for x in args):
        args = [c.cast(x, DType.F64) for x in args]
    if isinstance(expr, sympy.Rel):
        return c.compare({"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}[expr.rel_op], *args)
    if kind in _ASSOCIATIVE:
        return reduce(lambda a, b: c.pointwise(_ASSOCIATIVE[kind], a, b), args)
    if kind in _ROUNDED:
        rounded = c.pointwise(_ROUNDED[kind], c.cast(args[0], DType.F64))
        return rounded if kind == "TruncToFloat" else c.cast(rounded, DType.I64)
    if kind in ("ToFloat", "Identity"):
        return args[0]
    if kind in ("FloorDiv", "CleanDiv", "Mod", "PythonMod"):
        return c.floor_divide(*args) if "Div" in kind else c.remainder(*args)
    name = _scalar_op_name(kind)
    if name not in scalars.SCALAR_OPS:
        raise Refusal(f"the scalar formula {sizes.describe(expr)} is not supported")
    return c.pointwise(name, *args)


def expression_node(sizes: SizeEnv, expr: sympy.Basic) -> Node:
    """Adds nodes that compute one of export's expressions, and returns the 0-d result."""
    return _node(OpCall(sizes), expr, sizes)


def scalar_node(c: OpCall, value: Symbolic | int | float) -> Node:
    """Returns a number as a 0-d bool, int64 or float64 node."""
    if not isinstance(value, Symbolic):
        return c.full(value, NUMBER_TYPES[type(value)])
    return c.cast(_node(c, value.expr, value.sizes), NUMBER_TYPES[value.kind])


def as_operand(c: OpCall, value: Symbolic) -> Sym | Number:
    """Returns a formula of sizes if there is one. Any other number stays on the device, where nothing waits."""
    if value.kind is int and not value.sizes.needs_data(value.expr):
        try:
            return value.sizes.convert(value.expr)
        except NoFormula:
            pass
    return Number(scalar_node(c, value))


def _readable(expr: sympy.Basic, sizes: SizeEnv) -> str:
    """Writes a condition on export's symbols for a message, in the names that the user gave them."""
    if isinstance(expr, sympy.Rel):
        return f"{_readable(expr.lhs, sizes)} {expr.rel_op} {_readable(expr.rhs, sizes)}"
    if isinstance(expr, sympy.And | sympy.Or):
        return f" {type(expr).__name__.lower()} ".join(f"({_readable(a, sizes)})" for a in expr.args)
    if expr.is_integer and expr.free_symbols and not sizes.needs_data(expr):
        return str(sizes.convert(expr))
    return sizes.describe(expr)


def rules_out_one(condition: sympy.Basic) -> bool:
    """Whether a condition says only that a size is not 1.

    PyTorch's meta functions assume so in order to choose broadcasts and strides, and what they choose is right for a
    size of 1 too. `squeeze` is the exception, and its lowering makes its own check.
    """
    if isinstance(condition, sympy.Ne):
        return 1 in condition.args
    return isinstance(condition, sympy.StrictLessThan | sympy.StrictGreaterThan) and condition.lts == 1


def check(c: OpCall, condition: Symbolic, message: str) -> None:
    """Adds a run-time check of a symbolic condition. `{}` in the message stands for the condition."""
    expr, sizes = condition.expr, condition.sizes
    try:
        formula = None if sizes.needs_data(expr) else sizes.convert(expr)
        message = message.replace("{}", _readable(expr, sizes))
    except Refusal:
        formula, message = None, message.replace("{}", sizes.describe(expr))
    if formula is None:
        c.ensure(scalar_node(c, condition), message)
    else:
        c.require(formula, message)
