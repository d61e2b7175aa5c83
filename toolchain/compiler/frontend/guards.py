"""The inputs' size symbols with their true ranges, and the conditions that export assumed about them."""

import ast
import math
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from traceback import FrameSummary
from types import MappingProxyType
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv, _has_uninterpretable_sympy_function, uninteresting_files
from torch.utils._sympy import functions

from toolchain.compiler.frontend.core.op_builder import Call
from toolchain.compiler.frontend.core.scalars import check, rules_out_one
from toolchain.compiler.frontend.core.symbols import SYMBOLIC, Sizes, Symbolic, limits
from toolchain.compiler.frontend.core.values import Refusal, leaves
from toolchain.compiler.frontend.export_notes import ExportNotes, RefusedSize, notes_of
from toolchain.compiler.frontend.signature import Argument
from toolchain.compiler.frontend.stacks import is_pytorchs
from toolchain.compiler.frontend.torch_internals import private
from toolchain.compiler.ir import sym


def _slope(expr: Any, symbol: Any) -> tuple[int, int] | None:
    """`(a, b)` where `expr` is `a*symbol + b` with a positive `a`."""
    start, step = expr.subs(symbol, 0), expr.coeff(symbol)
    return (int(step), int(start)) if step.is_Integer and step > 0 and expr == step * symbol + start else None


def _shape_env(exported: ExportedProgram) -> ShapeEnv | None:
    values = (node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder"))
    return next((value.fake_mode.shape_env for value in values if isinstance(value, FakeTensor)), None)


def _dim_names(env: ShapeEnv | None) -> dict[sympy.Symbol, str]:
    """Returns the names of the user's `Dim`s. A program that was saved and loaded has lost them."""
    if env is None:
        return {}
    debug_names = private(env, "source_name_to_debug_name")
    found = {}
    for symbol, sources in private(env, "var_to_sources").items():
        for source in sources:
            name = debug_names.get(source.name, source.name if isinstance(source, ConstantSource) else "")
            if name.isidentifier() and name != str(symbol):
                found[symbol] = name
    return found


def size_range(exported: ExportedProgram, symbol: sympy.Symbol) -> tuple[float, float]:
    """Returns the range of an input's size that the user allowed.

    Export traces as if sizes were at least 2, and in several places it records 2 for a minimum of 0 or 1.
    """
    ranges = exported.range_constraints
    low, high = limits(ranges[symbol]) if symbol in ranges else (0, math.inf)
    if low != 2:
        return max(low, 0), high
    notes = notes_of(exported)
    if notes is not None and symbol in notes.minima:
        return notes.minima[symbol], high
    # The range of a derived dimension, such as `3 * n`, is recorded truly.
    implied = []
    for derived, derived_range in ranges.items():
        line = _slope(derived, symbol) if derived != symbol and derived.free_symbols == {symbol} else None
        if line and math.isfinite(least := limits(derived_range)[0]):
            implied.append(math.ceil((least - line[1]) / line[0]))
    if implied:
        return max(min(2, max(implied)), 0), high
    # So is that of a named `Dim`. A saved program has no names, so there a maximum is taken as the sign of one.
    env = _shape_env(exported)
    was_saved = env is None or not private(env, "var_to_sources")
    is_named = math.isfinite(high) if was_saved else symbol in _dim_names(env)
    return 2 if is_named else 0, high


def bind_symbols(exported: ExportedProgram, sizes: Sizes, arguments: Sequence[Argument]) -> None:
    tensors = [a for a in arguments if isinstance(a.fake, torch.Tensor)]
    names = _dim_names(_shape_env(exported))
    dims = [(a, d, raw) for a in tensors for d, raw in enumerate(a.fake.shape) if isinstance(raw, torch.SymInt)]
    for argument, dim, raw in sorted(dims, key=lambda item: not item[2].node.expr.is_Symbol):
        expr = raw.node.expr
        new = [symbol for symbol in expr.free_symbols if sizes.is_new(symbol)]
        if not new:
            continue
        seen = raw.node.hint  # the traced size; a stored example may have a size of 1, which hides the layout
        line = _slope(expr, new[0]) if len(expr.free_symbols) == 1 else None
        lo, hi = size_range(exported, new[0])
        if line is None:
            raise Refusal(
                f"export made dimension {dim} of {argument.name} a formula of sizes that no other dimension gives; "
                "declare it with a Dim of its own, or as a * Dim + b"
            )
        example = int(min(max(lo, 2), hi)) if seen is None else (int(seen) - line[1]) // line[0]
        name = names.get(new[0], f"{argument.name}_dim{dim}")
        sizes.known[new[0]] = int(lo) if lo == hi else sizes.symbols.new(name, lo, hi, example)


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


def _is_incidental(condition: Any, frame: Any) -> bool:
    """Shape rules have short cuts for empty, broadcast and contiguous tensors. The general way suits those too."""
    if not isinstance(frame, FrameSummary) or not is_pytorchs(frame.filename):
        return False
    about_layout = "_prims_common" in frame.filename and re.search("contiguous|dense|stride|perm", frame.name)
    return isinstance(condition, sympy.Ne) or rules_out_one(condition) or bool(about_layout)


def _asker(stack: Sequence[Any]) -> Any:
    """The frame that asked for a condition. If that is inside an operator, the last of PyTorch's own stands for it."""
    skipped = uninteresting_files()
    last = max((k for k, frame in enumerate(stack) if frame.filename not in skipped), default=None)
    if last is None:
        return None
    in_operator = [frame for frame in stack[last + 1 :] if frame.name in ("__torch_function__", "__torch_dispatch__")]
    return in_operator[-1] if in_operator else stack[last]


def incidental(exported: ExportedProgram) -> frozenset[Any]:
    """Conditions that only PyTorch's own shape rules asked for, and that need no check. A saved program cannot tell."""
    env = _shape_env(exported)
    if env is None:
        return frozenset()
    asked: list[tuple[Any, Any]] = [(guard.expr, guard.sloc.framework_loc) for guard in private(env, "guards")]
    for item in (item for items in private(env, "deferred_runtime_asserts").values() for item in items):
        asked.append((item.expr, _asker(item.stack.summary())))
    verdicts = [(expr.xreplace(env.replacements), _is_incidental(expr, frame)) for expr, frame in asked]
    return frozenset({expr for expr, spare in verdicts if spare} - {expr for expr, spare in verdicts if not spare})


def is_among(condition: Any, conditions: frozenset[Any], sizes: Sizes) -> bool:
    """Compared in the integer algebra, as export spells one condition in several ways."""
    if not conditions:
        return False
    if condition in conditions:
        return True
    plain = [e for e in (condition, *conditions) if not e.has(sympy.Float)]
    known = [e for e in plain if all(symbol in sizes.known for symbol in e.free_symbols)]
    try:
        return known[:1] == [condition] and sizes.convert(condition) in map(sizes.convert, known[1:])
    except Refusal:
        return False


def _first_reader(exported: ExportedProgram, condition: Any, sizes: Sizes) -> tuple[str, ...]:
    """A condition on numbers, or on rounded sizes, may take a kernel. That belongs to the first operator concerned."""
    parts = [e for e in sympy.preorder_traversal(condition) if e in sizes.scalars or type(e).__name__.endswith("ToInt")]
    calls = [node for node in exported.graph.nodes if node.op == "call_function"]
    if not parts:
        return tuple(node.name for node in calls[:1]) if condition.has(functions.ToFloat, sympy.Float) else ()
    for node in calls:
        for value in leaves([source.meta.get("val") for source in (node, *node.all_input_nodes)]):
            numbers = value.shape if isinstance(value, torch.Tensor) else [value]
            if any(isinstance(x, SYMBOLIC) and x.node.expr.has(*parts) for x in numbers):
                return (node.name,)
    return tuple(node.name for node in calls[:1])


def _check_refused_size(c: Call, refused: RefusedSize) -> None:
    sizes = sorted(map(c.sizes.convert, refused.symbols), key=str)
    rule = f"{' and '.join(map(str, sizes))} must not {'all be' if len(sizes) > 1 else 'be'} {refused.size}"
    if refused.place:
        reason = f"the model then takes a branch at {refused.place} that export left out"
    else:
        reason = "export assumed so, and the model then does something else; use torch.cond for that case"
    c.require(1 - sym.product(sym.eq(size, refused.size) for size in sizes), f"{rule}: {reason}")


def _recorded_guards(exported: ExportedProgram, arguments: Sequence[Argument]) -> Iterator[sympy.Basic]:
    for text in private(exported, "_guards_code"):
        if "._base" in text:  # about the tensor that the example was a view of
            continue
        try:
            yield _parse(ast.parse(text.strip(), mode="eval").body, arguments)
        except _AboutLayout:
            continue
        except (KeyError, SyntaxError):
            raise Refusal(f"export assumed {text}, and tc cannot check that") from None


def _assertions_left_out(exported: ExportedProgram) -> Iterator[sympy.Basic]:
    """Yields the conditions that export deferred to run time, and then dropped as it could not write them as nodes."""
    env = _shape_env(exported)
    if env is not None:
        for assertion in private(env, "deferred_runtime_asserts").get(None, ()):  # those on the inputs' sizes alone
            if _has_uninterpretable_sympy_function(assertion.expr):
                yield assertion.expr.xreplace(env.replacements)


def check_guards(exported: ExportedProgram, c: Call, arguments: Sequence[Argument], skipped: frozenset[Any]) -> None:
    """Export keeps its assumptions on the inputs' sizes, `torch._check` included, as Python text beside the graph."""
    for refused in (notes_of(exported) or ExportNotes()).refused_sizes:
        _check_refused_size(c, refused)
    for condition in (*_recorded_guards(exported, arguments), *_assertions_left_out(exported)):
        if is_among(condition, skipped, c.sizes):
            continue
        if condition.free_symbols and not any(map(c.sizes.is_new, condition.free_symbols)):
            c.origins = c.sizes.builder.origins = _first_reader(exported, condition, c.sizes)
            check(c, Symbolic(condition, bool, c.sizes), "the inputs' sizes must satisfy {}")
    c.sizes.builder.origins = ()
