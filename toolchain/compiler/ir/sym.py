"""Integer algebra for sizes, indices and masks.

A `Sym` is a Python int or an `Expr`: a canonical polynomial over atoms (variables, floor division, modulo, maximum and
sign tests). Operations simplify with the ranges of the variables, and a constant result is always a plain int, so `==`
means "provably equal". A condition is a `Sym` that is 0 or 1: `*` is "and", and `1 - c` is "not".
Symbolic divisors must be positive wherever the expression is evaluated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias


class Atom:
    """A factor of a monomial. `kind` is "var", "div", "mod", "max" or "nonneg" (1 if its argument is >= 0, else 0).

    `lo` and `hi` are numeric bounds and may be infinite. A loop variable, or an atom built on one, also has `limit`:
    an inclusive upper bound in terms of sizes.
    """

    __slots__ = ("args", "hi", "key", "kind", "limit", "lo", "name", "names")

    def __init__(
        self, kind: str, args: tuple[Sym, ...], lo: float, hi: float, limit: Sym | None = None, name: str = ""
    ) -> None:
        self.kind, self.args, self.lo, self.hi, self.limit, self.name = kind, args, lo, hi, limit, name
        self.key: str = f"{name}[{lo},{hi},{_key(limit)}]" if name else f"~{kind}({','.join(map(_key, args))})"
        self.names: frozenset[str] = frozenset((name,)) if name else names(*args)

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key


Monomial: TypeAlias = tuple[Atom, ...]


class Expr:
    """A polynomial that is not constant. Build one with `size`, `axis` or `variable` and the usual operators."""

    __slots__ = ("hi", "key", "lo", "names", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = dict(sorted(terms.items()))
        self.key: str = "+".join([f"{c}*" + "*".join([a.key for a in m]) for m, c in self.terms.items()])
        self.names: frozenset[str] = frozenset().union(*[a.names for m in terms for a in m])
        lo: float = 0
        hi: float = 0
        for monomial, coefficient in terms.items():
            low: float = coefficient
            high: float = coefficient
            if len(monomial) == 1:  # nearly every term, so it is spared the corners
                low, high = coefficient * monomial[0].lo, coefficient * monomial[0].hi
                lo, hi = (lo + low, hi + high) if coefficient > 0 else (lo + high, hi + low)
                continue
            for atom in monomial:
                corners = [x * y if x and y else 0 for x in (low, high) for y in (atom.lo, atom.hi)]
                low, high = min(corners), max(corners)
            lo, hi = lo + low, hi + high
        self.lo, self.hi = lo, hi

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is symbolic and has no truth value")

    def __repr__(self) -> str:
        return render(self)

    def __add__(self, other: Sym) -> Sym:
        return self if other == 0 else total((self, other))

    def __mul__(self, other: Sym) -> Sym:
        if isinstance(other, int):
            return self if other == 1 else Expr({m: c * other for m, c in self.terms.items()}) if other else 0
        result: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms(other).items():
                monomial = _join(left, right)
                result[monomial] = result.get(monomial, 0) + a * b
        return from_terms(result)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Sym:
        return self * -1

    def __sub__(self, other: Sym) -> Sym:
        return weighted(((self, 1), (other, -1)))

    def __rsub__(self, other: Sym) -> Sym:
        return weighted(((self, -1), (other, 1)))

    def __floordiv__(self, other: Sym) -> Sym:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Sym) -> Sym:
        return floordiv(other, self)

    def __mod__(self, other: Sym) -> Sym:
        return mod(self, other)

    def __rmod__(self, other: Sym) -> Sym:
        return mod(other, self)


Sym: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Sym, ...]


def _key(e: Sym | None) -> str:
    return e.key if isinstance(e, Expr) else str(e)


def _join(left: Monomial, right: Monomial) -> Monomial:
    """Returns the product of two monomials. A sign test is 0 or 1, so it is its own square."""
    if not left or not right:
        return left or right
    return tuple(sorted(left + tuple(a for a in right if a.kind != "nonneg" or a not in left)))


def terms(e: Sym) -> Mapping[Monomial, int]:
    return e.terms if isinstance(e, Expr) else {(): e} if e else {}


def from_terms(parts: Mapping[Monomial, int]) -> Sym:
    kept = {m: c for m, c in parts.items() if c}
    return Expr(kept) if any(kept) else kept.get((), 0)


def of_atom(atom: Atom) -> Sym:
    return int(atom.lo) if atom.lo == atom.hi else Expr({(atom,): 1})


def as_atom(e: Sym) -> Atom | None:
    """The atom that `e` consists of, if it is nothing else."""
    if isinstance(e, Expr) and len(e.terms) == 1:
        ((monomial, coefficient),) = e.terms.items()
        if coefficient == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def variable(name: str, lo: float = -math.inf, hi: float = math.inf) -> Expr:
    return Expr({(Atom("var", (), lo, hi, name=name),): 1})


def size(name: str, lo: float = 0, hi: float = math.inf) -> Expr:
    """A size known only at run time. The range is trusted, so it must include 1 wherever 1 is allowed."""
    return variable(name, lo, hi)


def axis(name: str, extent: Sym) -> Sym:
    """Returns a loop variable over `range(extent)`, or the int 0 if the extent is at most 1."""
    top = bounds(extent)[1]
    return 0 if top <= 1 else Expr({(Atom("var", (), 0, top - 1, extent - 1, name),): 1})


def bounds(e: Sym) -> tuple[float, float]:
    return (e.lo, e.hi) if isinstance(e, Expr) else (e, e)


def names(*exprs: Sym) -> frozenset[str]:
    """The variables that the expressions read."""
    return frozenset().union(*[e.names for e in exprs if isinstance(e, Expr)])


def atoms(e: Sym) -> list[Atom]:
    """Every atom of `e`, inner ones first."""
    found: dict[Atom, None] = {}
    for monomial in terms(e):
        for atom in monomial:
            for argument in atom.args:
                found.update(dict.fromkeys(atoms(argument)))
            found[atom] = None
    return list(found)


def total(parts: Iterable[Sym]) -> Sym:
    result: dict[Monomial, int] = {}
    for part in parts:
        for monomial, coefficient in terms(part).items():
            result[monomial] = result.get(monomial, 0) + coefficient
    return from_terms(result)


def weighted(parts: Iterable[tuple[Sym, Sym]]) -> Sym:
    """Returns the sum of the pairs' products. It is quick where the second of a pair is an int."""
    result: dict[Monomial, int] = {}
    for part, weight in parts:
        scaled, factor = (part, weight) if isinstance(weight, int) else (part * weight, 1)
        for monomial, coefficient in terms(scaled).items():
            result[monomial] = result.get(monomial, 0) + coefficient * factor
    return from_terms(result)


def product(parts: Iterable[Sym]) -> Sym:
    result: Sym = 1
    for part in parts:
        result = result * part
    return result


def _reads_loop_variable(e: Sym) -> bool:
    return any(atom.limit is not None for monomial in terms(e) for atom in monomial)


def upper(e: Sym) -> Sym | None:
    """Returns an upper bound on `e` over all values of its loop variables, in terms of sizes, or None if unknown."""
    parts: list[Sym] = []
    for monomial, coefficient in terms(e).items():
        part: Sym = coefficient
        looping = any(atom.limit is not None for atom in monomial)
        for atom in monomial:
            if looping and atom.lo < 0:
                return None
            part = part * (of_atom(atom) if atom.limit is None else atom.limit if coefficient > 0 else int(atom.lo))
        parts.append(part)
    return total(parts)


def proves_nonneg(e: Sym) -> bool:
    """Whether `e >= 0` can be proved. False means that it is unknown, or untrue."""
    if isinstance(e, int):
        return e >= 0
    if e.lo >= 0:
        return True
    worst = upper(-e) if e.hi >= 0 else None
    if worst is None:
        return False
    if bounds(worst)[1] <= 0:
        return True
    # Interval arithmetic cannot show that s*t - s >= 0. With each size written as `lo + x`, the terms cancel.
    parts = []
    for monomial, coefficient in terms(worst).items():
        if any(atom.lo < 0 for atom in monomial):
            return False
        parts.append(coefficient * product(variable(a.key, 0, a.hi - a.lo) + int(a.lo) for a in monomial))
    return bounds(total(parts))[1] <= 0


def proves_within(e: Sym, extent: Sym) -> bool:
    """Whether `0 <= e < extent` can be proved."""
    return proves_nonneg(e) and (bounds(e)[1] < bounds(extent)[0] or proves_nonneg(extent - 1 - e))


def _without(monomial: Monomial, factors: Monomial) -> Monomial | None:
    """Returns the monomial divided by `factors`, or None if it does not contain them all."""
    rest = list(monomial)
    for atom in factors:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


def divide(a: Sym, d: Sym) -> tuple[Sym, Sym]:
    """`(q, r)` with `a == d*q + r`, where `q` takes the terms that are evident multiples of `d`."""
    if isinstance(d, int):
        q = {m: c // d for m, c in terms(a).items() if c % d == 0 or not m}
        r = {m: c if m else c % d for m, c in terms(a).items() if c % d}
        return from_terms(q), from_terms(r)
    lead, scale = max(d.terms.items(), key=lambda term: len(term[0]))
    quotient: Sym = 0
    for monomial in sorted(terms(a), key=len, reverse=True):
        rest, coefficient = _without(monomial, lead), terms(a).get(monomial, 0)
        if rest is not None and coefficient and coefficient % scale == 0:
            part = from_terms({rest: coefficient // scale})
            if all(m in terms(a) or not m for m in terms(part * d)):
                quotient, a = quotient + part, a - part * d
    return quotient, a


def _factor_out(r: Sym, d: Sym) -> tuple[Sym, Sym, Sym, Sym] | None:
    """`(g, u, w, d/g)` with `r == g*u + w` and `0 <= w < g`, for a proper factor `g` of `d`."""
    content = math.gcd(*terms(d).values())
    shared = next(iter(terms(d))) if len(terms(d)) == 1 else ()
    candidates = {
        from_terms({tuple(a for a in dict.fromkeys(m) if a in shared): math.gcd(c, content)}): None
        for m, c in terms(r).items()
        if m
    }
    for g in sorted(candidates, key=lambda g: bounds(g)[1], reverse=True):
        if g != 1 and g != d:
            u, w = divide(r, g)
            if u != 0 and proves_within(w, g):
                return g, u, w, divide(d, g)[0]
    return None


def floordiv(a: Sym, d: Sym) -> Sym:
    if isinstance(d, int) and (isinstance(a, int) or d == 1):
        return a if isinstance(a, Expr) else a // d
    if isinstance(d, int) and d < 0:
        return floordiv(-a, -d)
    q, r = divide(a, d)
    (lo, hi), (least, most) = bounds(r), bounds(d)
    least = max(least, 1)
    if r == 0 or proves_within(r, d):
        return q
    if r == -1 or proves_within(r + d, d):
        return q - 1
    if factored := _factor_out(r, d):
        return q + floordiv(factored[1], factored[3])
    inner = as_atom(r)
    if inner and inner.kind == "div":
        return q + floordiv(inner.args[0], inner.args[1] * d)
    if inner and inner.kind == "mod":
        times, left = divide(inner.args[1], d)
        if left == 0:
            return q + mod(floordiv(inner.args[0], d), times)
    low = lo if math.isinf(lo) else lo // least if lo < 0 else 0 if math.isinf(most) else lo // most
    high = hi if math.isinf(hi) else hi // least if hi >= 0 else -1 if math.isinf(most) else hi // most
    limit = None
    if _reads_loop_variable(r):
        top = upper(r)
        limit = floordiv(top, d) if top is not None and not _reads_loop_variable(d) else None
    return q + of_atom(Atom("div", (r, d), low, high, limit))


def mod(a: Sym, d: Sym) -> Sym:
    if isinstance(d, int) and isinstance(a, int):
        return a % d
    if isinstance(d, int) and d < 0:
        return -mod(-a, -d)
    r = divide(a, d)[1]
    if r == 0 or proves_within(r, d):
        return r
    for monomial, coefficient in terms(r).items():
        if len(monomial) == 1 and monomial[0].kind == "mod":
            inner, period = monomial[0].args
            if divide(period * coefficient, d)[1] == 0:
                return mod(r + coefficient * (inner - of_atom(monomial[0])), d)
    if factored := _factor_out(r, d):
        g, u, w, rest = factored
        return g * mod(u, rest) + w
    if isinstance(quotient := floordiv(r, d), int):
        return r - quotient * d
    return of_atom(Atom("mod", (r, d), 0, bounds(d)[1] - 1, d - 1 if _reads_loop_variable(r) else None))


def ceildiv(a: Sym, d: Sym) -> Sym:
    return floordiv(a + d - 1, d)


def maximum(a: Sym, b: Sym) -> Sym:
    if proves_nonneg(a - b):
        return a
    if proves_nonneg(b - a):
        return b
    lo, hi = map(max, bounds(a), bounds(b))
    return of_atom(Atom("max", tuple(sorted((a, b), key=_key)), lo, hi))


def minimum(a: Sym, b: Sym) -> Sym:
    return -maximum(-a, -b)


def nonneg(e: Sym) -> Sym:
    """The condition `e >= 0`."""
    if proves_nonneg(e):
        return 1
    if proves_nonneg(-1 - e):
        return 0
    # g*u + w >= 0 is u >= 0 when 0 <= w < g, which keeps a mask uniform across an aligned vector.
    for g in sorted({abs(c) for m, c in terms(e).items() if m and abs(c) > 1}, reverse=True):
        u, w = divide(e, g)
        if proves_within(w, g):
            return nonneg(u)
    return of_atom(Atom("nonneg", (e,), 0, 1))


def le(a: Sym, b: Sym) -> Sym:
    return nonneg(b - a)


def lt(a: Sym, b: Sym) -> Sym:
    return nonneg(b - a - 1)


def eq(a: Sym, b: Sym) -> Sym:
    return le(a, b) * le(b, a)


def either(a: Sym, b: Sym) -> Sym:
    """Returns the condition that at least one of two conditions holds."""
    return nonneg(a + b - 1)


def within(e: Sym, extent: Sym) -> Sym:
    """The condition `0 <= e < extent`."""
    return nonneg(e) * lt(e, extent)


def apply(kind: str, args: Sequence[Sym]) -> Sym:
    """An atom of this kind on new arguments, simplified."""
    if kind == "nonneg":
        return nonneg(args[0])
    if kind == "max":
        return maximum(*args)
    # A zero divisor is the extent of an empty tensor, whose indices are never used.
    if args[1] == 0:
        return 0
    return floordiv(*args) if kind == "div" else mod(*args)


def substitute(e: Sym, values: Mapping[str, Sym]) -> Sym:
    """Replace variables by name, all at once, and simplify."""
    if isinstance(e, int) or e.names.isdisjoint(values):
        return e

    def replaced(atom: Atom) -> Sym:
        if atom.names.isdisjoint(values):
            return of_atom(atom) if atom.args else Expr({(atom,): 1})
        return values[atom.name] if atom.name else apply(atom.kind, [substitute(a, values) for a in atom.args])

    if single := as_atom(e):
        return replaced(single)
    return recombine(weighted((product(map(replaced, m)), c) for m, c in e.terms.items()))


def _divisions(e: Sym) -> int:
    return sum(atom.kind in ("div", "mod") for monomial in terms(e) for atom in monomial)


def recombine(e: Sym) -> Sym:
    """Undo a split into digits: `x // d * d + x % d` becomes `x`."""
    for atom in {atom: None for monomial in terms(e) for atom in monomial if atom.kind == "mod"}:
        holders = {rest: c for m, c in terms(e).items() if (rest := _without(m, (atom,))) is not None}
        x, d = atom.args
        candidate = e + from_terms(holders) * (x - d * floordiv(x, d) - of_atom(atom))
        if _divisions(candidate) < _divisions(e):
            return recombine(candidate)
    return e


def linear(e: Sym, name: str) -> tuple[Sym, Sym] | None:
    """`(stride, rest)` with `e == stride*name + rest` and neither reading `name`; None if `e` is not of that form."""
    stride: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for monomial, coefficient in terms(e).items():
        holders = [atom for atom in monomial if name in atom.names]
        if not holders:
            rest[monomial] = coefficient
        elif len(holders) == 1 and holders[0].name:
            stride[tuple(atom for atom in monomial if atom is not holders[0])] = coefficient
        else:
            return None
    return from_terms(stride), from_terms(rest)


def spell(atom: Atom, args: Sequence[str]) -> str:
    """Python's spelling of an atom whose arguments are already spelt, in parentheses where they are compound."""
    forms = {"div": "({} // {})", "mod": "({} % {})", "max": "max({}, {})", "nonneg": "({} >= 0)"}
    return atom.name or forms[atom.kind].format(*args)


def render(e: Sym, spelling: Callable[[Atom, Sequence[str]], str] = spell) -> str:
    """Source text for `e`. Each back end supplies its own `spelling` of the atoms."""

    def operand(x: Sym) -> str:
        text = render(x, spelling)
        return text if as_atom(x) or (isinstance(x, int) and x >= 0) else f"({text})"

    text = ""
    for monomial, coefficient in sorted(terms(e).items(), key=lambda term: (not term[0], term[1] < 0, -abs(term[1]))):
        factors = [spelling(atom, [operand(a) for a in atom.args]) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        text += (" - " if coefficient < 0 else " + ") + "*".join(factors)
    if not text:
        return "0"
    return text.removeprefix(" + ") if text.startswith(" + ") else "-" + text.removeprefix(" - ")
