"""Converts export's symbolic sizes and numbers from SymPy to tc's integer algebra, `ir.sym`."""

import keyword
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from fractions import Fraction
from functools import reduce
from types import MappingProxyType
from typing import cast

import sympy
import torch
from torch.utils._sympy.printers import PythonPrinter
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from toolchain.compiler.frontend.core.random_streams import Streams
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Expr, Shape, Sym
from toolchain.compiler.pytorch.arguments import OpValue
from toolchain.compiler.pytorch.fakes import SYMBOLIC, TYPICAL_SIZE, SymNumber
from toolchain.compiler.pytorch.size_ranges import limits

# By the name of the SymPy function.
_ROUNDINGS = MappingProxyType(
    {
        "FloorToInt": "floor",
        "floor": "floor",
        "CeilToInt": "ceil",
        "ceiling": "ceil",
        "TruncToInt": "trunc",
        "RoundToInt": "round",
    }
)
_C_KEYWORDS = (
    "auto|bool|case|char|const|default|delete|do|double|enum|extern|float|goto|inline|int|long|max|min|new|operator|"
    "private|public|register|short|signed|sizeof|static|struct|switch|template|this|typedef|union|unsigned|using|void|"
    "volatile"
)


class NoFormula(Refusal):
    """An expression that the integer algebra cannot hold."""


class _MessagePrinter(PythonPrinter):
    def __init__(self, names: Mapping[sympy.Symbol, str]) -> None:
        super().__init__()
        self.names = names

    def _print_Symbol(self, expr: sympy.Symbol) -> str:
        name = self.names[expr]
        return name if name.isidentifier() else f"({name})"


class SymbolTable:
    """The program's size symbols, with the value that each had in the example."""

    def __init__(self, compute_in_graph: Callable[["SizeEnv", sympy.Expr], Node]) -> None:
        """`compute_in_graph` builds the nodes that compute a size for which the integer algebra has no formula."""
        self.compute_in_graph = compute_in_graph
        self.examples: dict[str, int] = {}
        self.from_data: set[str] = set()  # the symbols whose values are read from tensors
        self.from_branches: set[str] = set()  # set by `torch.cond`; the results of its two branches bound them
        # For each of export's symbols, the formulas that the model checks it against. See `sizes.upper_bounds`.
        self.upper_bounds: dict[sympy.Symbol, list[sympy.Expr]] = {}

    def new(self, name: str, lo: float, hi: float, example: int | None = None) -> Expr:
        """Makes a symbol with a unique name. One that has no example value depends on the data."""
        # The name appears in generated C++ and Python, so it must not be a keyword or look like a generated variable.
        name = re.sub(r"\W", "_", name, flags=re.ASCII)
        if not name[:1].isalpha() or re.fullmatch(rf"[a-z]\d+|{_C_KEYWORDS}", name) or keyword.iskeyword(name):
            name = f"size_{name}"
        unique, count = name, 1
        while unique in self.examples:
            count += 1
            unique = f"{name}_{count}"
        self.examples[unique] = int(min(max(TYPICAL_SIZE, lo), hi)) if example is None else example
        if example is None:
            self.from_data.add(unique)
        return sym.size(unique, lo, hi)

    def example(self, e: Sym) -> int:
        return int(sym.bounds(sym.substitute(e, self.examples))[0])

    def require_bounded(self, shape: Shape) -> None:
        """Refuses a shape that depends on the data and has no upper bound, as no memory can be planned for it."""
        for atom in (a for extent in shape for a in sym.atoms(extent) if a.name in self.from_data and a.limit is None):
            grows = any(atom.name in sym.names(extent) and _grows_with(extent, atom) for extent in shape)
            if grows and atom.name not in self.from_branches:
                raise Refusal(
                    "a size depends on the data and has no upper bound; state one with torch._check(size <= N), "
                    "or give the dynamic dimensions that it comes from a maximum"
                )


def _grows_with(extent: Sym, atom: sym.Atom) -> bool:
    """Whether `extent` is unbounded on account of this variable alone."""
    others = {a.name: int(min(max(64, a.lo), a.hi)) for a in sym.atoms(extent) if a.name and a != atom}
    return math.isinf(sym.bounds(sym.substitute(extent, others))[1])


@dataclass
class SizeEnv:
    """Maps the symbols of one PyTorch `ShapeEnv` to their formulas or nodes in the graph that `builder` is building."""

    builder: Builder
    symbols: SymbolTable
    ranges: Mapping[sympy.Expr, ValueRanges]
    streams: Streams  # of the random operators in that graph
    own_operators: Callable[..., OpValue]  # takes what `dispatch.call_op` does; see `opaque.operators`
    known: dict[sympy.Basic, Sym] = field(default_factory=dict)  # the expressions that have a formula by now
    # The symbols that stand for the result of an `item()`: the 0-d node that holds each, and the origins of that call.
    scalars: dict[sympy.Symbol, tuple[Node, tuple[str, ...]]] = field(default_factory=dict)

    def nested(self, builder: Builder, streams: Streams | None = None) -> "SizeEnv":
        """Returns a copy for a subgraph, so that the symbols which the subgraph defines stay inside it."""
        return SizeEnv(
            builder,
            self.symbols,
            self.ranges,
            streams or self.streams,
            self.own_operators,
            dict(self.known),
            dict(self.scalars),
        )

    def is_new(self, expr: sympy.Basic) -> bool:
        """Whether `expr` is a symbol that has been given no meaning yet."""
        return isinstance(expr, sympy.Symbol) and expr not in self.known and expr not in self.scalars

    def needs_data(self, expr: sympy.Basic) -> bool:
        """Whether `expr` reads a scalar that is still in a tensor."""
        return any(s in self.scalars and s not in self.known for s in expr.free_symbols)

    def describe(self, expr: sympy.Basic) -> str:
        """Writes one of export's formulas for a message: as Python, in the names that the user gave the sizes."""
        names = {symbol: str(self.known.get(symbol, "value")) for symbol in expr.free_symbols}
        try:
            return _MessagePrinter(names).doprint(expr)
        except (NotImplementedError, AssertionError):  # PyTorch has no Python spelling for some of its functions
            return str(expr.xreplace({symbol: sympy.Symbol(name) for symbol, name in names.items()}))

    def range(self, symbol: sympy.Symbol) -> tuple[float, float]:
        return limits(self.ranges[symbol]) if symbol in self.ranges else (-math.inf, math.inf)

    def upper_bound(self, symbol: sympy.Symbol) -> Sym | None:
        """Returns a formula that the model checks `symbol` against, if there is one whose sizes are known by now."""
        for bound in self.symbols.upper_bounds.get(symbol, ()):
            with suppress(NoFormula):
                if bound.free_symbols <= self.known.keys():
                    return self.convert(bound)
        return None

    def size(self, value: SymNumber | int) -> Sym:
        """Converts an int, a SymInt or a SymBool to a formula."""
        return self.convert(value.node.expr) if isinstance(value, SYMBOLIC) else int(value)

    def example(self, value: torch.SymInt | int) -> int:
        """Returns the value of a size in the example. One that depends on the data gets a typical value."""
        if not isinstance(value, torch.SymInt):
            return value
        expr = value.node.expr
        known = {s: self.symbols.example(self.known[s]) if s in self.known else None for s in expr.free_symbols}
        if None in known.values() and value.node.hint is not None:
            return int(value.node.hint)
        return int(expr.xreplace({s: sympy.Integer(TYPICAL_SIZE if v is None else v) for s, v in known.items()}))

    def convert(self, expr: sympy.Basic) -> Sym:
        """Returns the formula for `expr`. A condition becomes 0 or 1, and a scalar in a tensor is read back here."""
        if isinstance(expr, sympy.Integer):
            return int(expr)
        if expr not in self.known:
            self.known[expr] = self._read(expr) if isinstance(expr, sympy.Symbol) else self._formula(expr)
        return self.known[expr]

    def _read(self, symbol: sympy.Symbol) -> Sym:
        if symbol not in self.scalars:
            raise NoFormula("a size follows neither from the inputs' shapes nor from a supported operator")
        node, origins = self.scalars[symbol]
        if node.dtype.is_float:
            raise NoFormula("a size is computed from a floating-point value in a tensor")
        most = self.upper_bound(symbol)
        outer, self.builder.origins = self.builder.origins, origins or self.builder.origins
        size = self._size_from(self.builder.cast(node, DType.I64), "count", *self.range(symbol), most)
        self.builder.origins = outer
        return size

    def _size_from(self, node: Node, name: str, lo: float, hi: float, most: Sym | None) -> Sym:
        """Reads a size from a tensor. If its range has no end, `most` bounds it in terms of other sizes."""
        b, size = self.builder, self.symbols.new(name, lo, hi)
        if math.isinf(hi) and lo >= 0 and most is not None and sym.bounds(most)[1] > 0:
            fits = b.pointwise("le", node, b.iota(most))
            b.effect(g.Assert(f"a size taken from the data is {{value}}, but must be at most {most}"), fits, node)
            size = cast(Expr, sym.axis(min(size.names), most + 1))
        b.read_size(size, node)
        return size

    def _computed(self, expr: sympy.Basic) -> Sym:
        """Adds nodes that compute a size as Python would, for one such as `int(0.7 * n)` that has no exact formula."""
        node = self.symbols.compute_in_graph(self, expr)
        lo, hi = limits(bound_sympy(expr, {s: self.ranges[s] for s in expr.free_symbols if s in self.ranges}))
        most = None
        with suppress(NoFormula):  # near fractions give a bound that follows the inputs' actual sizes
            about = sym.ceildiv(*self._ratio(expr.args[0], exactly=False))
            if sym.proves_nonneg(about) and not is_exponential(expr):
                lo, most = 0, about + about // 64 + 2
        return self._size_from(node, "rounded", min(lo, 0), hi, most)

    def _ratio(self, expr: sympy.Basic, exactly: bool = True) -> tuple[Sym, Sym]:
        """Returns a real expression as a numerator and a positive denominator.

        It raises `NoFormula` unless floating point computes the expression exactly. Without `exactly`, it returns an
        estimate that errs upwards instead.
        """
        kind = type(expr).__name__
        if isinstance(expr, sympy.Float | sympy.Rational):
            exact = Fraction(float(expr)) if isinstance(expr, sympy.Float) else Fraction(expr.p, expr.q)
            exact = exact if exactly else exact.limit_denominator(2**20)
            if exact.denominator > 2**20:
                raise NoFormula(f"a size is scaled by {float(expr)}, whose rounding cannot be reproduced exactly")
            return exact.numerator, exact.denominator
        if kind in ("ToFloat", "Identity"):
            return self.convert(expr.args[0]), 1
        if expr.is_integer:
            return self.convert(expr), 1
        root = kind == "FloatPow" and expr.args[1].is_number and 0 < expr.args[1] <= 1
        if not exactly and (root or kind.removeprefix("OpaqueUnaryFn_") in ("sqrt", "log", "log2")):
            a, b = self._ratio(expr.args[0], exactly)
            return a + b, b  # a root or a logarithm of x is at most x + 1
        if kind not in ("Add", "Mul", "IntTrueDiv", "FloatTrueDiv"):
            raise NoFormula(f"the size formula {self.describe(expr)} is not supported")
        (a, b), *rest = (self._ratio(arg, exactly) for arg in expr.args)
        for c, d in rest:
            if kind == "Add":
                a, b = a * d + c * b, b * d
            elif kind == "Mul":
                a, b = a * c, b * d
            else:
                a, b = a * d, b * c
        return a, _positive(b)

    def _formula(self, expr: sympy.Basic) -> Sym:
        kind = type(expr).__name__
        if kind in ("BooleanTrue", "BooleanFalse"):
            return int(bool(expr))
        if isinstance(expr, sympy.Rel):
            (p, q), (r, s) = self._ratio(expr.lhs), self._ratio(expr.rhs)
            return compare(expr.rel_op, p * s, r * q)
        if kind in _ROUNDINGS:
            try:
                return _rounded(_ROUNDINGS[kind], *self._ratio(expr.args[0]))
            except NoFormula:
                return self._computed(expr)
        if is_exponential(expr):
            return self._computed(expr)
        if kind == "Piecewise":
            pieces = [(self.convert(value), self.convert(test)) for value, test in expr.args]
            result = pieces[-1][0]
            for value, test in reversed(pieces):  # a test is 0 or 1, and the first that holds decides
                result = result + test * (value - result)
            return result
        if any(isinstance(a, sympy.Rational) and not a.is_integer for a in expr.args):
            return sym.floordiv(*self._ratio(sympy.together(expr)))
        args = [self.convert(a) for a in expr.args]
        match kind, args:
            case "Add", _:
                return sym.total(args)
            case "Mul" | "And", _:
                return sym.product(args)
            case "Or", _:
                return reduce(sym.either, args)
            case "Not", [a]:
                return 1 - a
            case "Max" | "Min", _:
                return reduce(sym.maximum if kind == "Max" else sym.minimum, args)
            case "Pow" | "PowByNatural", [a, int(n)] if n >= 0:
                return sym.product([a] * n)
            case "FloorDiv" | "CleanDiv", [a, b]:
                return sym.floordiv(a, _divisor(b))
            case "Mod" | "PythonMod", [a, b]:
                return sym.mod(a, _divisor(b))
            case "Abs", [a]:
                return sym.maximum(a, -a)
            case "Identity", [a]:
                return a
            case "Where", [test, a, b]:
                return b + test * (a - b)
        raise NoFormula(f"the size formula {self.describe(expr)} is not supported")


def is_exponential(expr: sympy.Basic) -> bool:
    """Whether `expr` is a whole power, such as `2 ** n`, whose exponent varies."""
    return type(expr).__name__ == "PowByNatural" and not expr.args[1].is_number


def _positive(d: Sym) -> Sym:
    if not sym.proves_nonneg(d):
        raise NoFormula(f"a size is divided by {d}, which may be negative")
    return d


def _divisor(d: Sym) -> Sym:
    return d if isinstance(d, int) else _positive(d)


def _rounded(how: str, a: Sym, b: Sym) -> Sym:
    """Returns `a / b`, for a positive `b`, rounded to an integer."""
    if how == "round":  # half to even
        half_up = (2 * a + b) // (2 * b)
        is_tie = sym.eq((2 * a + b) % (2 * b), 0)
        return half_up - is_tie * (half_up % 2)
    down, up = a // b, sym.ceildiv(a, b)
    if how == "trunc":
        return up + sym.nonneg(a) * (down - up)
    return down if how == "floor" else up


def compare(relation: str, a: Sym, b: Sym) -> Sym:
    """Returns a formula that is 1 where `a relation b` holds, and 0 elsewhere."""
    match relation:
        case "==":
            return sym.eq(a, b)
        case "!=":
            return 1 - sym.eq(a, b)
        case "<":
            return sym.lt(a, b)
        case "<=":
            return sym.le(a, b)
        case ">":
            return sym.lt(b, a)
    return sym.le(b, a)


@dataclass(frozen=True, eq=False)
class Symbolic:
    """A SymInt, SymFloat or SymBool. It becomes a size or a 0-d tensor only when an operator uses it as one."""

    expr: sympy.Basic
    kind: type  # int, float or bool
    sizes: SizeEnv

    @staticmethod
    def of(value: OpValue, sizes: SizeEnv) -> "Symbolic | int | float":
        """Wraps a symbolic number. A constant one becomes a plain number, and anything else is returned as it is."""
        if not isinstance(value, SYMBOLIC):
            return value
        expr, kind = value.node.expr, value.node.pytype
        return Symbolic(expr, kind, sizes) if expr.free_symbols else kind(expr)
