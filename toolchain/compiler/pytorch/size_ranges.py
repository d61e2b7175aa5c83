"""The names and the true ranges of an exported program's dynamic sizes."""

import math

import sympy
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy.value_ranges import ValueRanges

from toolchain.compiler.pytorch.export_notes import notes_of
from toolchain.compiler.pytorch.internals import private


def limits(value_range: ValueRanges) -> tuple[float, float]:
    """Returns the ends of one of export's ranges, as integers or infinities."""

    def is_finite(end: sympy.Basic) -> bool:
        return isinstance(end, sympy.Integer) and abs(end) < 2**62

    low = int(value_range.lower) if is_finite(value_range.lower) else -math.inf
    high = int(value_range.upper) if is_finite(value_range.upper) else math.inf
    return low, high


def linear_form(expr: sympy.Expr, symbol: sympy.Symbol) -> tuple[int, int] | None:
    """Returns `(a, b)` if `expr` is `a*symbol + b` with a positive integer `a`, and otherwise None."""
    offset, slope = expr.subs(symbol, 0), expr.coeff(symbol)
    if slope.is_Integer and slope > 0 and expr == slope * symbol + offset:
        return int(slope), int(offset)
    return None


def shape_env_of(exported: ExportedProgram) -> ShapeEnv | None:
    values = (node.meta.get("val") for node in exported.graph.find_nodes(op="placeholder"))
    return next((value.fake_mode.shape_env for value in values if isinstance(value, FakeTensor)), None)


def dim_names(env: ShapeEnv | None) -> dict[sympy.Symbol, str]:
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
        line = linear_form(derived, symbol) if derived != symbol and derived.free_symbols == {symbol} else None
        if line and math.isfinite(least := limits(derived_range)[0]):
            implied.append(math.ceil((least - line[1]) / line[0]))
    if implied:
        return max(min(2, max(implied)), 0), high
    # So is that of a named `Dim`. A saved program has no names, so there a maximum is taken as the sign of one.
    env = shape_env_of(exported)
    was_saved = env is None or not private(env, "var_to_sources")
    is_named = math.isfinite(high) if was_saved else symbol in dim_names(env)
    return 2 if is_named else 0, high
