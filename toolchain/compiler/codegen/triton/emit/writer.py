"""The text of one kernel as it is written: lines, variables and their shapes, and integer formulas.

A *lane* is a `tl.arange` along one dimension of a tile. A variable's shape is the set of lanes that it varies over:
with none it is a scalar, and otherwise it has the kernel's rank, with size 1 along the lanes that it lacks.
"""

import math
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass

from toolchain.compiler.ir import sym
from toolchain.compiler.ir.sym import Atom, Expr, Monomial, Sym

Lanes = frozenset[str]
SCALAR: Lanes = frozenset()


@dataclass(frozen=True)
class Variable:
    lanes: Lanes
    depth: int  # how many blocks enclose its definition
    wide: bool = False  # an int64, whatever the kernel's index type


class Writer:
    """Collects a kernel's lines. `overflows` turns true once a formula is written that might not fit in 32 bits."""

    def __init__(self, wide: bool, is_gluon: bool = False) -> None:
        self.wide, self.is_gluon = wide, is_gluon
        self.overflows = False
        self.rank = 1
        self.reuses_values = False  # many values are equal, or lie a constant distance apart in memory
        self.lines: list[str] = []
        self.statements: list[int | None] = []  # of each line: a position in `Kernel.items`, or None for set-up
        self.functions: list[tuple[str, int | None]] = []  # the lines before the kernel's own, with their statements
        self._statement: int | None = None
        self._variables: dict[str, Variable] = {}
        self._lanes: dict[str, tuple[int, int]] = {}  # (dimension, size)
        self._uses: Counter[str] = Counter()
        self._shared: list[dict[str, str]] = [{}]  # for each open block, the variable that holds each formula

    @property
    def index_type(self) -> str:
        return "tl.int64" if self.wide else "tl.int32"

    @property
    def depth(self) -> int:
        return len(self._shared) - 1

    def as_index(self, int32: str) -> str:
        """An int32 expression, converted to the kernel's index type."""
        return f"{int32}.to(tl.int64)" if self.wide else int32

    def int32(self, e: Sym) -> str:
        """Returns Triton source for a formula that fits in 32 bits, as a value of that type."""
        return f"tl.cast({self.integer(e)}, tl.int32)" if self.wide and sym.names(e) else self.integer(e)

    def int32_list(self, *formulas: Sym) -> str:
        return f"[{', '.join(str(e) if isinstance(e, int) else self.int32(e) for e in formulas)}]"

    def line(self, text: str) -> None:
        self.lines.append("    " * (self.depth + 1) + text)
        self.statements.append(self._statement)

    @contextmanager
    def statement(self, position: int) -> Iterator[None]:
        """The lines of the block belong to that statement, except those of a statement inside it."""
        outer, self._statement = self._statement, position
        yield
        self._statement = outer

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + ":")
        self._shared.append({})
        yield
        self._shared.pop()

    def when(self, condition: Sym) -> AbstractContextManager[None]:
        """A block that runs if the condition holds."""
        return nullcontext() if condition == 1 else self.block(f"if {self.condition(condition)}")

    @contextmanager
    def function(self, header: str) -> Iterator[None]:
        """The lines of the block make up a Gluon function of their own."""
        outer = self.lines, self.statements, self._shared
        self.lines, self.statements, self._shared = ["@gluon.jit", f"def {header}:"], [None, None], [{}]
        yield
        self.functions += [*zip(self.lines, self.statements), ("", None), ("", None)]
        self.lines, self.statements, self._shared = outer

    def declare(self, stem: str, lanes: Lanes = SCALAR, wide: bool = False) -> str:
        """Returns a name that is not in use.

        Names are never reused, because Triton treats one that is assigned again inside a loop as loop-carried.
        """
        self._uses[stem] += 1
        name = stem if self._uses[stem] == 1 else f"{stem}_{self._uses[stem]}"
        self._variables[name] = Variable(lanes, self.depth, wide)
        return name

    def let(self, stem: str, text: str, lanes: Lanes = SCALAR, wide: bool = False) -> str:
        """Emits `name = text` for a new name, and returns the name."""
        name = self.declare(stem, lanes, wide)
        self.line(f"{name} = {text}")
        return name

    def once(self, stem: str, text: str, lanes: Lanes, wide: bool = False) -> str:
        """As `let`, unless an open block has a variable that holds `text` already."""
        for known in self._shared:
            if text in known:
                return known[text]
        self._shared[-1][text] = self.let(stem, text, lanes, wide)
        return self._shared[-1][text]

    def constant(self, stem: str, text: str) -> str:
        """As `let`, for a value that Triton's compiler computes, such as a layout."""
        name = self.declare(stem)
        self.line(f"{name}: tl.constexpr = {text}")
        return name

    def lane(self, stem: str, size: int, dimension: int, layout: str = "") -> Sym:
        """Emits a `tl.arange` of `size` along that dimension, and returns its variable, or 0 if `size` is 1.

        Gluon needs the `layout` of the tiles that the lane is used with.
        """
        if size == 1:
            return 0
        name = self.declare(stem)
        self._variables[name] = Variable(frozenset({name}), self.depth)
        self._lanes[name] = (dimension if self.rank == 2 else 0, size)
        spread = ""
        if self.rank != 1:
            spread = "[None, :]" if dimension else "[:, None]"
        numbers = (
            f"gl.arange(0, {size}, gl.SliceLayout({1 - dimension}, {layout}))" if layout else f"tl.arange(0, {size})"
        )
        self.line(f"{name} = {self.as_index(numbers)}{spread}")
        return sym.axis(name, size)

    def counter(self, stem: str, text: str, count: Sym) -> Sym:
        """Emits a scalar that lies in `range(count)`, and returns its variable, or 0 if `count` is at most 1."""
        return 0 if sym.bounds(count)[1] <= 1 else sym.axis(self.let(stem, text), count)

    @contextmanager
    def loop(self, stem: str, count: Sym, start: Sym = 0, stop: Sym | None = None, unroll: int = 1) -> Iterator[Sym]:
        """A loop over `range(count)`, or over the part of it from `start` to `stop`."""
        stop = count if stop is None else stop
        if stop - start == 1:
            yield start
            return
        bounds = f"{self.integer(start)}, {self.integer(stop)}"
        steps = f"range({bounds})" if unroll == 1 else f"tl.range({bounds}, loop_unroll_factor={unroll})"
        with self.loop_over(stem, count, steps) as step:
            yield step

    @contextmanager
    def loop_over(self, stem: str, count: Sym, steps: str) -> Iterator[Sym]:
        """A loop over the Triton range `steps`, which lies within `range(count)`."""
        name = self.declare(stem)
        with self.block(f"for {name} in {steps}"):
            self._variables[name] = Variable(SCALAR, self.depth)
            yield sym.axis(self.let(stem, f"{name}.to(tl.int64)") if self.wide else name, count)

    def lanes(self, *items: str | Sym) -> Lanes:
        """The lanes that the variables and formulas vary over."""
        names = [name for item in items for name in ([item] if isinstance(item, str) else sym.names(item))]
        return SCALAR.union(*(self._variables[name].lanes for name in names))

    def shape(self, lanes: Lanes) -> list[int]:
        sizes = dict(self._lanes[lane] for lane in lanes)
        return [sizes.get(dimension, 1) for dimension in range(self.rank)] if lanes else []

    def spread(self, text: str, has: Lanes, wanted: Lanes) -> str:
        """`text`, which varies over `has`, broadcast so that it varies over `wanted` too."""
        if wanted <= has:
            return text
        if self.is_gluon:  # a shape alone would leave the layout open
            return f"gl.broadcast({text}, {' + '.join(sorted(wanted))})[0]"
        return f"tl.broadcast_to({text}, {self.shape(has | wanted)})"

    def integer(self, e: Sym) -> str:
        """Returns Triton source for a formula.

        Scalar terms come first, and then those of each lane, so that few additions are made on whole tiles.
        """
        self.check_range(e)
        text = ""
        for monomial, coefficient in sorted(sym.terms(e).items(), key=lambda term: self._term_order(*term)):
            factors = [self._factor(atom) for atom in monomial]
            if abs(coefficient) != 1 or not factors:
                factors.insert(0, str(abs(coefficient)))
            text += (" - " if coefficient < 0 else " + ") + " * ".join(factors)
        return text.removeprefix(" + ") if text.startswith(" + ") else "0" + text

    def condition(self, e: Sym) -> str:
        """Returns Triton source for a condition, as a boolean."""
        if isinstance(e, int):
            return f"tl.full([], {bool(e)}, tl.int1)"
        (monomial, coefficient), *others = e.terms.items()
        if others or coefficient != 1 or any(atom.kind != "nonneg" for atom in monomial):
            return self._share("mask", f"{self.integer(e)} != 0", e)
        tests = [self._test(atom) for atom in sorted(monomial, key=lambda atom: self._term_order((atom,), 1))]
        return " & ".join(tests)

    def address(self, pointer: str, offset: Sym) -> str:
        """Returns Triton source for `pointer + offset`.

        The part that the innermost loop changes is added last, so that the rest can be hoisted out of the loop.
        """
        moving = {m: c for m, c in sym.terms(offset).items() if self.depth and self._depth(m) == self.depth}
        distance = sym.terms(offset).get((), 0) if self.reuses_values else 0  # becomes a part of the instruction
        parts = (offset - sym.from_terms(moving) - distance, sym.from_terms(moving), distance)
        return " + ".join([pointer, *(self._operand(part) for part in parts if part != 0)])

    def _names(self, monomial: Monomial) -> Iterable[Variable]:
        return (self._variables[name] for atom in monomial for name in atom.names)

    def _depth(self, monomial: Monomial) -> int:
        return max((variable.depth for variable in self._names(monomial)), default=0)

    def _term_order(self, monomial: Monomial, coefficient: int) -> tuple[int, int, list[str], bool, bool]:
        lanes = sorted(SCALAR.union(*(variable.lanes for variable in self._names(monomial))))
        return self._depth(monomial), len(lanes), lanes, coefficient < 0, not monomial

    def check_range(self, e: Sym) -> None:
        """Sets `overflows` if the formula might not fit in 32 bits."""

        def size(atom: Atom) -> float:
            return 1 if any(variable.wide for variable in self._names((atom,))) else max(-atom.lo, atom.hi, 1)

        if sum(abs(c) * math.prod(map(size, monomial)) for monomial, c in sym.terms(e).items()) >= 2**31 - 1:
            self.overflows = True

    def _share(self, stem: str, text: str, e: Sym) -> str:
        return self.once(stem, text, self.lanes(e))

    def _operand(self, e: Sym) -> str:
        text = self.integer(e)
        return f"({text})" if " " in text else text

    def _test(self, atom: Atom) -> str:
        """Returns a variable for a sign test.

        It is written `lanes < bound` or `lanes >= bound`, the forms in which Triton sees that a whole vector agrees.
        """
        (e,) = atom.args
        varying = {m: c for m, c in sym.terms(e).items() if any(variable.lanes for variable in self._names(m))}
        left = sym.from_terms(varying or {m: c for m, c in sym.terms(e).items() if m})
        if min(sym.terms(left).values(), key=abs) > 0:
            return self._share("mask", f"{self.integer(left)} >= {self.integer(left - e)}", e)
        return self._share("mask", f"{self.integer(-left)} < {self.integer(e - left + 1)}", e)

    def _factor(self, atom: Atom) -> str:
        if atom.name:
            return atom.name
        if atom.kind == "nonneg":
            return f"{self._test(atom)}.to({self.index_type})"
        a, b = atom.args
        if atom.kind == "max":
            text = f"tl.maximum({self.integer(a)}, {self.integer(b)})"
        else:
            text = self._division(atom.kind, a, b)
        return self._share("index", text, Expr({(atom,): 1}))

    def _division(self, kind: str, a: Sym, b: Sym) -> str:
        """Returns Triton source for floor division or modulo.

        Triton's division truncates, so a multiple of the divisor is first added to a numerator that may be negative.
        """
        lowest = 0 if sym.proves_nonneg(a) else sym.bounds(a)[0]
        if lowest < 0 and (math.isinf(lowest) or not isinstance(b, int)):
            self.check_range(a - b)
            return f"floor_{kind}({self.integer(a)}, {self.integer(b)})"
        periods = -(int(lowest) // b) if isinstance(b, int) else 0
        text = f"{self._operand(a + periods * b)} {'//' if kind == 'div' else '%'} {self._operand(b)}"
        return f"{text} - {periods}" if periods and kind == "div" else text
