"""Emits a kernel's scalar body as vector code.

Every value is a vector. Inside a vector loop one axis is `W*q + l`, for vector `q` and lane `l`, and the integer
algebra then shows whether an access is the same for all lanes, contiguous, or has to be made lane by lane.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from toolchain.compiler.codegen.cpp import syntax
from toolchain.compiler.codegen.cpp.syntax import CppWriter, memory_type, vector_type
from toolchain.compiler.ir import loops, scalars, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Axis, Kernel
from toolchain.compiler.ir.sym import Sym


@dataclass(frozen=True)
class VectorLoop:
    axis: Axis
    position: Sym  # of lane l along the axis
    count: str | None  # how many lanes are in use; None is all


class Emitter:
    """Writes a kernel's values and effects as C++, and tracks which values have a variable in scope."""

    def __init__(self, kernel: Kernel, width: int, out: CppWriter) -> None:
        self.kernel, self.width, self.out = kernel, width, out
        self.known: ChainMap[int, None] = ChainMap()  # the values that have a variable in scope
        self.lanes: VectorLoop | None = None
        self._settled: Mapping[Sym, str] = {}

    @contextmanager
    def scope(self, head: str) -> Iterator[None]:
        with self.out.block(head):
            self.known = self.known.new_child()
            yield
            self.known = self.known.parents

    def unpack(self, source: str) -> None:
        """Declares a variable for each buffer and size. `source` is the C++ prefix of their arrays, such as "args."."""
        for k, param in enumerate(self.kernel.params):
            pointer = f"{'' if param.written else 'const '}{memory_type(param.dtype)}*"
            self.out.line(f"{pointer} __restrict p{k} = ({pointer}){source}buffers[{k}];")
        self.unpack_sizes(source)

    def unpack_sizes(self, source: str) -> None:
        for k in range(len(self.kernel.sizes)):
            self.out.line(f"const int64_t n{k} = {source}sizes[{k}];")

    def decode(self, number: str, axes: Sequence[Axis]) -> None:
        """Declares the variable of each axis, from the row-major position `number`."""
        for d, axis in enumerate(axes):
            step = sym.product(inner.extent for inner in axes[d + 1 :])
            digit = f"uint64_t({number})" + ("" if step == 1 else f" / ({self.text(step)})")
            self.out.line(f"const int64_t {axis.name} = {digit}" + (f" % ({self.text(axis.extent)});" if d else ";"))

    def _varies_by_lane(self, k: int) -> bool:
        return self.lanes is not None and self.lanes.axis.name in self.kernel.varies[k]

    def text(self, e: Sym) -> str:
        """Returns C++ for an integer formula."""

        def spell(atom: sym.Atom, args: Sequence[str]) -> str:
            if isinstance(atom.name, loops.ValueName):
                return f"{atom.name}[{'l' if self._varies_by_lane(atom.name.position) else 0}]"
            if atom.name:
                return atom.name
            if atom.kind in ("div", "mod") and sym.bounds(atom.args[0])[0] >= 0:
                return f"int64_t(uint64_t({args[0]}) {'/' if atom.kind == 'div' else '%'} {args[1]})"
            forms = {"div": "floor_div({}, {})", "mod": "floor_mod({}, {})", "max": "larger({}, {})"}
            return forms.get(atom.kind, "int64_t({} >= 0)").format(*args)

        return sym.render(e, spell)

    def condition(self, mask: Sym) -> str:
        factors = conjuncts(mask)
        tests = (self._settled.get(e) or f"{self.text(e)} >= 0" for e in factors)
        return " && ".join(tests) if factors else f"({self.text(mask)}) != 0"

    @contextmanager
    def settling(self, tests: Mapping[Sym, str]) -> Iterator[None]:
        """Within the block, a mask's test `e >= 0` is the C++ that `tests` gives for `e`."""
        outer, self._settled = self._settled, tests
        yield
        self._settled = outer

    def vector_loop(self, axis: Axis, body: Callable[[], None], ranged: bool = False, ragged: bool = False) -> None:
        """Runs `body` over the axis or, if `ranged`, over its elements from the variable `start` up to `stop`.

        `start` is a multiple of the width. So is `stop`, unless it is the end of the axis or the range is `ragged`.
        """
        width, (least, most) = self.width, sym.bounds(axis.extent)
        first, stop = ("start / W", "stop") if ranged else ("0", f"({self.text(axis.extent)})")
        outer, position = self.lanes, self._position(axis)
        if most >= width:
            self.lanes = VectorLoop(axis, position, None)
            with self.scope(f"for (int64_t q = {first}; q < {stop} / W; ++q)"):
                body()
        if ragged or axis.extent % width != 0:
            self.lanes = VectorLoop(axis, position, "n")
            with self.scope(f"if ({stop} % W)"):
                self.out.line(f"const int64_t q = {stop} / W;")
                self.out.line(f"const int n = {int(most) % width if least == most and not ragged else f'{stop} % W'};")
                body()
        self.lanes = outer

    @contextmanager
    def one_vector(self, axis: Axis, number: str, count: str) -> Iterator[None]:
        """Within the block, lanes are the first `count` points of vector `number` of the axis.

        Its `q` and `n` shadow those of an outer vector loop.
        """
        outer, whole = self.lanes, axis.extent % self.width == 0
        self.lanes = VectorLoop(axis, self._position(axis), None if whole else "n")
        self.out.line(f"const int64_t q = {number};")
        self.out.line(f"const int n = {count};")
        yield
        self.lanes = outer

    def _position(self, axis: Axis) -> Sym:
        vector = sym.axis("q", sym.ceildiv(axis.extent, self.width))
        return vector * self.width + sym.axis("l", int(min(sym.bounds(axis.extent)[1], self.width)))

    def prefetch(self, values: Iterable[int], moved: Mapping[str, Sym] | None = None) -> None:
        """Emits a prefetch for each contiguous access among these items, at its offset with `moved` substituted."""
        for position in list(values):
            if isinstance(load := self.kernel.items[position], loops.Load | loops.Store):
                start = self._contiguous_from(self.in_lanes(sym.substitute(load.offset, moved or {})))
                if start is not None:
                    for k in loops.lookups(load.offset):
                        self.value(k)
                    with self.out.statement(position):
                        self.out.line(f"__builtin_prefetch(p{load.param} + ({start}));")

    def hoist(self, roots: Sequence[int], over: Sequence[Axis]) -> None:
        """Computes now whatever `roots` need that does not vary over these axes."""
        names = {axis.name for axis in over}
        for k in self.needed(roots):
            if names.isdisjoint(self.kernel.varies[k]) and not isinstance(self.kernel.body[k], loops.Aggregate):
                self.value(k)

    def needed(self, roots: Sequence[int]) -> list[int]:
        """Returns the values that `roots` need and that are not in scope yet, in order."""
        return [k for k in self.kernel.needed_for(roots, self.known) if k not in self.known]

    def define(self, k: int, expression: str, statement: int | None = None) -> None:
        """Gives value `k` a variable. The line is that value's own, unless it belongs to another `statement`."""
        with self.out.statement(k if statement is None else statement):
            self.out.line(f"const {vector_type(self.kernel.body[k].dtype)} v{k} = {expression};")
        self.known[k] = None

    def value(self, k: int) -> str:
        """Emits value `k` and whatever it needs that is not in scope yet, and returns its variable."""
        for j in self.needed([k]):
            with self.out.statement(j):
                self.define(j, self._expression(j))
        return f"v{k}"

    def _expression(self, k: int) -> str:
        value = self.kernel.body[k]
        if isinstance(value, loops.Const):
            return syntax.constant(value.literal.value, value.dtype)
        if isinstance(value, loops.Index):
            return self.index(value.formula, value.dtype, f"t{k}")
        if isinstance(value, loops.Load):
            loaded = self._load(value, f"t{k}")
            return f"as_bool({loaded} != 0)" if value.dtype is DType.BOOL else loaded
        assert isinstance(value, loops.Apply), f"v{k} is read outside its loop"
        last, args = self.kernel.body[value.args[-1]], [f"v{j}" for j in value.args]
        is_bound = isinstance(last, loops.Const) and last.dtype is DType.F32 and not math.isnan(last.literal.value)
        name = syntax.BOUNDED.get(value.name, value.name) if is_bound else value.name
        return syntax.operation(name, args, last.dtype, value.dtype)

    def in_lanes(self, e: Sym) -> Sym:
        """Returns the formula with the vector axis written as `W*q + l`."""
        return sym.substitute(e, {self.lanes.axis.name: self.lanes.position}) if self.lanes else e

    def _is_uniform(self, e: Sym) -> bool:
        return "l" not in sym.names(e) and not any(map(self._varies_by_lane, loops.lookups(e)))

    def _linear_in_lane(self, e: Sym) -> tuple[int, str] | None:
        """The step from lane to lane and the value in lane 0, if the step is a small constant."""
        match sym.linear(e, "l"):
            case (int(step), start) if abs(step) < 1 << 20 and self._is_uniform(start):
                return step, self.text(start)
        return None

    def _contiguous_from(self, offset: Sym) -> str | None:
        """Returns C++ for lane 0's offset if the lanes are contiguous, or else None."""
        line = self._linear_in_lane(offset)
        return line[1] if line and line[0] == 1 else None

    def each_lane(self, unrolled: bool = True) -> str:
        count = self.lanes.count if self.lanes else "1"
        return "TC_EACH_LANE" if count is None and unrolled else f"for (int l = 0; l < {count or 'W'}; ++l)"

    def _count_argument(self) -> str:
        return f", {self.lanes.count}" if self.lanes and self.lanes.count else ""

    def index(self, formula: Sym, dtype: DType, temporary: str) -> str:
        formula = self.in_lanes(formula)
        element = f"-int32_t({self.condition(formula)})" if dtype is DType.BOOL else self.text(formula)
        if self._is_uniform(formula):
            return f"splat<{vector_type(dtype)}>({element})"
        if dtype is DType.BOOL and (mask := self._vector_mask(formula)):
            return mask
        if dtype is DType.I64 and (line := self._linear_in_lane(formula)):
            return f"convert<vi64>(lane_numbers()) * {line[0]} + int64_t({line[1]})"
        self.out.line(f"{vector_type(dtype)} {temporary} = {{}};")
        self.out.line(f"TC_EACH_LANE {temporary}[l] = {element};")
        return temporary

    def _vector_mask(self, mask: Sym) -> str | None:
        """The mask as vector comparisons, if each of its factors is linear in the lane."""
        lines = [self._linear_in_lane(e) for e in conjuncts(mask)]
        tests = [f"lanes_not_negative<{line[0]}>({line[1]})" for line in lines if line]
        return " & ".join(tests) if 0 < len(tests) == len(lines) else None

    def _holds_in_every_lane(self, mask: Sym) -> str | None:
        """Returns C++ for whether the mask holds in all lanes, or None if testing the two end lanes cannot show it."""
        factors = conjuncts(mask)
        if not factors or not all((p := sym.linear(e, "l")) and all(map(self._is_uniform, p)) for e in factors):
            return None
        ends = [sym.substitute(e, {"l": lane}) for e in factors for lane in (0, self.width - 1)]
        return " && ".join(f"{self.text(e)} >= 0" for e in dict.fromkeys(ends))

    def _load(self, load: loops.Load, temporary: str) -> str:
        offset, mask = self.in_lanes(load.offset), self.in_lanes(load.mask)
        vector, pointer = f"vec<{memory_type(load.dtype)}>", f"p{load.param}"
        start = self._contiguous_from(offset)
        whole = None if start is None else f"load({pointer} + ({start}){self._count_argument()})"
        line, all_lanes = self._linear_in_lane(offset), not self._count_argument()
        if line and line[0] in (-1, 2) and all_lanes and load.dtype.size == 4:
            whole = f"load_every<{line[0]}>({pointer} + ({line[1]}))"
        if self._is_uniform(offset):
            whole = f"splat<{vector}>({pointer}[{self.text(offset)}])"
        if whole and self._is_uniform(mask):
            return whole if mask == 1 else f"({self.condition(mask)} ? {whole} : {vector}{{}})"
        if start is not None and load.dtype.size == 4 and self.width > 4 and (wanted := self._vector_mask(mask)):
            return f"load_where({pointer} + ({start}), {wanted}{'' if all_lanes else ' & first_lanes(n)'})"
        self.out.line(f"{vector} {temporary} = {{}};")
        loop = self.each_lane()
        if whole and (everywhere := self._holds_in_every_lane(mask)):
            self.out.line(f"if ({everywhere}) {temporary} = {whole};")
            loop = f"else {self.each_lane(unrolled=False)}"
        elif all_lanes and mask == 1 and (interior := self._in_the_interior(load.offset)):
            self.out.line(f"if ({interior[0]}) {temporary} = load({pointer} + ({interior[1]}));")
            loop = f"else {self.each_lane(unrolled=False)}"
        self.out.line(f"{loop} {self._guard(mask)}{temporary}[l] = {pointer}[{self.text(offset)}];")
        return temporary

    def _in_the_interior(self, offset: Sym) -> tuple[str, str] | None:
        """For an access that is contiguous except near the ends, as with reflection: its test and its start."""
        if self.lanes is None or not (found := _straightened(offset, self.lanes.axis)):
            return None
        start, test = self._contiguous_from(self.in_lanes(found[0])), self._holds_in_every_lane(self.in_lanes(found[1]))
        return (test, start) if test and start is not None else None

    def _guard(self, mask: Sym) -> str:
        return "" if mask == 1 else f"if ({self.condition(mask)}) "

    def position_of(self, effect: loops.Effect) -> int:
        return len(self.kernel.body) + self.kernel.effects.index(effect)

    def effect(self, effect: loops.Effect) -> None:
        for k in loops.reads(effect):
            self.value(k)
        with self.out.statement(self.position_of(effect)):
            if isinstance(effect, loops.Store):
                self._store(effect)
            else:
                self._require(effect)

    def _require(self, effect: loops.Require) -> None:
        detail = "0" if effect.detail is None else f"v{effect.detail}[l]"
        failure = f"args.cpu->fail(args.cpu, {effect.site}, {detail})"
        self.out.line(f"{self.each_lane(unrolled=False)} if (!v{effect.condition}[l]) {failure};")

    def _store(self, store: loops.Store) -> None:
        dtype, pointer = self.kernel.params[store.param].dtype, f"p{store.param}"
        offset, mask = self.in_lanes(store.offset), self.in_lanes(store.mask)
        value = f"convert<vu8>(-v{store.value})" if dtype is DType.BOOL else f"v{store.value}"

        def combined(old: str, new: str) -> str:
            name = syntax.function_name(scalars.COMBINE[store.combine], dtype)
            wide = [syntax.cast(x, dtype, dtype.compute) for x in (old, new)]
            return syntax.cast(f"{name}({wide[0]}, {wide[1]})", dtype.compute, dtype)

        start = self._contiguous_from(offset)
        if start is not None and self._is_uniform(mask):
            place, count = f"{pointer} + ({start})", self._count_argument()
            value = value if store.combine == "set" else combined(f"load({place}{count})", value)
            self.out.line(f"{self._guard(mask)}store({place}, {value}{count});")
            return
        place, value = f"{pointer}[{self.text(offset)}]", f"{value}[l]"
        if store.combine != "set" and dtype.is_half:
            value = combined(f"splat<vu16>({place})", f"splat<vu16>({value})") + "[0]"
        elif store.combine != "set":
            value = combined(place, f"{memory_type(dtype)}({value})")
        if store.combine == "set" and not self._is_uniform(mask) and loops.lookups(mask):
            # A branch on the data would often be mispredicted, so a lane that stores nothing writes to a spare element.
            tests = " & ".join(f"({self.text(e)} >= 0)" for e in conjuncts(mask)) or self.condition(mask)
            target = f"either_place({tests}, {pointer} + ({self.text(offset)}), &spare)"
            self.out.line(f"{{ {memory_type(dtype)} spare; {self.each_lane()} *{target} = {value}; }}")
            return
        self.out.line(f"{self.each_lane()} {self._guard(mask)}{place} = {value};")


def _straightened(e: Sym, axis: Axis) -> tuple[Sym, Sym] | None:
    """Returns `e` with each maximum and remainder resolved as at the axis's middle, and the mask where that holds."""
    middle = {axis.name: axis.extent // 2}
    conditions: list[Sym] = []

    def straight(formula: Sym) -> Sym:
        return sym.total(c * sym.product(map(resolved, monomial)) for monomial, c in sym.terms(formula).items())

    def resolved(atom: sym.Atom) -> Sym:
        if axis.name not in atom.names or atom.kind not in ("max", "mod"):
            return sym.of_atom(atom)
        a, b = map(straight, atom.args)
        if atom.kind == "mod":
            a -= shapes.estimate(sym.substitute(a // b, middle)) * b
            conditions.append(sym.within(a, b))
            return a
        chosen, other = (a, b) if shapes.estimate(sym.substitute(a - b, middle)) >= 0 else (b, a)
        conditions.append(sym.le(other, chosen))
        return chosen

    result = straight(e)
    return (result, sym.product(conditions)) if conditions else None


def conjuncts(mask: Sym) -> list[Sym]:
    """Returns the formulas `e` of a mask that is a product of tests `e >= 0`, and nothing for any other mask."""
    ((monomial, coefficient), *others) = sym.terms(mask).items() or [((), 0)]
    plain = not others and coefficient == 1 and all(atom.kind == "nonneg" for atom in monomial)
    return [atom.args[0] for atom in monomial] if plain else []
