"""Evaluates a kernel's scalar body on tiles. The emitters decide which tile, and supply the aggregates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.idioms import match_idiom
from toolchain.compiler.codegen.triton.emit.writer import SCALAR, Lanes, Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count, extent
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import (
    Aggregate,
    Apply,
    Axis,
    Const,
    Effect,
    Index,
    Kernel,
    Load,
    Require,
    Store,
    ValueName,
    lookups,
    reads,
)
from toolchain.compiler.ir.sym import Sym
from toolchain.errors import InternalError


@dataclass(frozen=True)
class Span:
    """A block of consecutive points of some axes, taken as one flat range.

    If the block has several points, at least its first lies inside the axes.
    """

    axes: tuple[Axis, ...]
    position: Sym
    lanes: Lanes
    inside: Sym  # the mask of the lanes that lie inside the axes

    def coordinates(self) -> dict[str, Sym]:
        return dict(zip([axis.name for axis in self.axes], digits(self.position, [a.extent for a in self.axes])))


def digits(position: Sym, extents: Sequence[Sym]) -> list[Sym]:
    """Returns the coordinates of a row-major position. The first is not wrapped to its extent."""
    quotients = [position // sym.product(extents[i + 1 :]) for i in range(len(extents))]
    return quotients[:1] + [quotient % size for quotient, size in zip(quotients[1:], extents[1:])]


def span(axes: tuple[Axis, ...], block: int, number: Sym, lane: Sym, whole: bool = False) -> Span:
    """Returns block `number` of the axes. `whole` promises that it lies entirely inside them, and so needs no mask."""
    position = number * block + lane
    fits = whole or block_count(axes, block) * block == extent(axes)
    return Span(axes, position, sym.names(lane), 1 if fits else sym.lt(position, extent(axes)))


def program_ids(writer: Writer, **counts: Sym) -> tuple[Sym, list[Sym]]:
    """The size of the one-dimensional grid, and this program's number along each count. The last varies fastest."""
    grid = sym.product(counts.values())
    program = writer.counter("program", writer.as_index("tl.program_id(0)"), grid)
    return grid, named_digits(writer, program, counts)


def named_digits(writer: Writer, number: Sym, counts: Mapping[str, Sym]) -> list[Sym]:
    """Splits a row-major `number` into one coordinate for each count, and emits a variable for each."""
    coordinates = digits(number, list(counts.values()))
    return [writer.counter(stem, writer.integer(e), counts[stem]) for stem, e in zip(counts, coordinates)]


def pointer_name(kernel: Kernel, param: int) -> str:
    role = "out" if kernel.params[param].written else "weight" if kernel.params[param].constant else "in"
    return f"{role}{param}"


def emit_dependency_wait(writer: Writer, schedule: Schedule) -> None:
    """In a programmatic dependent launch: waits for the launch ahead, and lets the next one start."""
    if not schedule.overlap:
        return
    # A product that holds its weights is so short that the next launch should start before this one's wait ends.
    if schedule.held:
        writer.line("let_next_start()")
    writer.line("wait_for_inputs()")
    if not schedule.held:
        writer.line("let_next_start()")


class Scope:
    """The body values that have a variable at one place in the kernel. `spans` give the axes' positions there."""

    def __init__(self, writer: Writer, kernel: Kernel, *spans: Span) -> None:
        self.writer, self.kernel, self.spans = writer, kernel, spans
        self.known: dict[int, str] = {}
        self._coordinates = {name: e for span in spans for name, e in span.coordinates().items()}

    def within(self, *spans: Span) -> Scope:
        """Returns a nested scope with these further spans. It starts with the values that this one has."""
        inner = Scope(self.writer, self.kernel, *self.spans, *spans)
        inner.known.update(self.known)
        return inner

    @property
    def lanes(self) -> Lanes:
        return SCALAR.union(*(span.lanes for span in self.spans))

    def inside(self, lanes: Lanes) -> Sym:
        return sym.product(span.inside for span in self.spans if span.lanes & lanes or not span.lanes)

    def formula(self, e: Sym) -> Sym:
        """Returns a formula of the kernel in terms of the writer's variables."""
        positions = sorted(lookups(e), key=str)
        looked_up: dict[str, Sym] = {ValueName.of(k): sym.variable(self.value(k)) for k in positions}
        return sym.substitute(e, {**self._coordinates, **looked_up})

    def define(self, k: int, text: str, lanes: Lanes) -> None:
        with self.writer.statement(k):
            bind = self.writer.once if self.writer.reuses_values else self.writer.let
            self.known[k] = bind(f"v{k}", text, lanes, wide=True)

    def effect(self, effect: Effect) -> AbstractContextManager[None]:
        """The lines of the block belong to that effect."""
        return self.writer.statement(len(self.kernel.body) + self.kernel.effects.index(effect))

    def _needed_for(self, roots: Iterable[int]) -> list[int]:
        """As `Kernel.needed_for`, without the values that an idiom or a known value steps over."""

        def inputs_of(k: int) -> list[int]:
            value = self.kernel.body[k]
            if k in self.known:
                return []
            if isinstance(value, Apply) and (idiom := match_idiom(self.kernel, value)):
                return [idiom.operand]
            return [] if isinstance(value, Aggregate) else reads(value)

        return self.kernel.dependencies(roots, inputs_of)

    def value(self, k: int) -> str:
        """Emits value `k` and whatever it needs that is not known yet, and returns its variable."""
        if k not in self.known:
            for needed in self._needed_for([k]):
                if needed not in self.known:
                    with self.writer.statement(needed):
                        self.define(needed, *self._compute(needed))
        return self.known[k]

    def tile(self, k: int, dtype: DType, lanes: Lanes, inside: Sym, fill: int | float) -> str:
        """Value `k` as a `dtype` over all of `lanes`, with `fill` where `inside` fails."""
        name, value = self.value(k), self.kernel.body[k]
        text, has = operators.cast(name, value.dtype, dtype), self.writer.lanes(name)
        filled = isinstance(value, Load) and fill == 0 and self._is_masked_by(k, inside)
        if inside != 1 and not filled:
            text = f"tl.where({self.writer.condition(inside)}, {text}, {operators.constant(fill, dtype)})"
            has |= self.writer.lanes(inside)
        text = self.writer.spread(text, has, lanes)
        return name if text == name else self.writer.let("tile", text, lanes)

    def _is_masked_by(self, k: int, inside: Sym) -> bool:
        """Whether load `k` already has that mask. A load gets the masks of the spans that it varies over."""
        involved = (span for span in self.spans if not sym.names(span.inside).isdisjoint(sym.names(inside)))
        varies = all(any(axis.name in self.kernel.varies[k] for axis in span.axes) for span in involved)
        return varies and self.writer.lanes(inside) <= self.writer.lanes(self.known[k])

    def hoist(self, roots: Iterable[int]) -> None:
        """Compute here whatever `roots` need that is the same at every step of the loop that is about to open."""
        for k in self._needed_for(roots):
            if self.binds(k):
                self.value(k)

    def load_early(self, roots: Iterable[int], weights_only: bool = False) -> None:
        """Issue the loads that `roots` need and that wait for no other value, so that their latencies overlap."""
        for k in self.kernel.live_values(roots):
            value = self.kernel.body[k]
            wanted = isinstance(value, Load) and (self.kernel.params[value.param].constant or not weights_only)
            if wanted and not reads(value) and self.binds(k):
                self.value(k)

    def begin(self, schedule: Schedule, early: Sequence[int] = ()) -> None:
        """Emits the wait for the previous launch and the loads that `early` needs. Weights load before the wait."""
        self.load_early(early, weights_only=True)
        emit_dependency_wait(self.writer, schedule)
        self.load_early(early)

    def access(
        self, param: int, offset: Sym, mask: Sym, lanes: Lanes = SCALAR, condition: Sym = 1
    ) -> tuple[str, str, Lanes]:
        """Returns the pointers of an access, its `mask=` argument or "", and its lanes, which include `lanes`.

        `offset` and `mask` read the kernel's axes, and `condition` the writer's variables.
        """
        offset, mask = self.formula(offset), self.formula(mask) * condition
        lanes |= self.writer.lanes(offset, mask)
        mask = mask * self.inside(lanes)
        pointers = self.writer.address(pointer_name(self.kernel, param), offset)
        keyword = "" if mask == 1 else f", mask={self.writer.condition(mask)}"
        return self.writer.spread(pointers, self.writer.lanes(offset), lanes), keyword, lanes

    def run_effects(self, inner: bool) -> None:
        for effect in self.kernel.effects:
            if effect.inner == inner and isinstance(effect, Store):
                self.store(effect, self.value(effect.value))
            elif effect.inner == inner and isinstance(effect, Require):
                with self.effect(effect):
                    self._require(effect)

    def store(self, store: Store, name: str, condition: Sym = 1) -> None:
        dtype = self.kernel.params[store.param].dtype
        with self.effect(store):
            pointers, mask, _ = self.access(store.param, store.offset, store.mask, self.lanes, condition)
            self.writer.line(f"tl.store({pointers}, {operators.cast(name, dtype, operators.stored_as(dtype))}{mask})")

    def binds(self, k: int) -> bool:
        """Whether the spans give a position to every axis that value `k` varies over."""
        return self.kernel.varies[k] <= self._coordinates.keys()

    def _require(self, require: Require) -> None:
        holds, inside = self.value(require.condition), self.inside(self.lanes)
        failed = f"~{holds}" if inside == 1 else f"~{holds} & {self.writer.condition(inside)}"
        failed = self.writer.spread(failed, self.writer.lanes(holds, inside), self.lanes)
        detail = operators.constant(0, DType.I64) if require.detail is None else self.value(require.detail)
        self.writer.line(f"report_failure({failed}, {detail}, latch, error, handle, {require.site})")

    def _compute(self, k: int) -> tuple[str, Lanes]:
        value = self.kernel.body[k]
        if isinstance(value, Const):
            return operators.constant(value.literal.value, value.dtype), SCALAR
        if isinstance(value, Index):
            e = self.formula(value.formula)
            if isinstance(e, int):
                return operators.constant(e, value.dtype), SCALAR
            text = self.writer.condition(e) if value.dtype is DType.BOOL else f"({self.writer.integer(e)}).to(tl.int64)"
            return text, self.writer.lanes(e)
        if isinstance(value, Load):
            pointers, mask, lanes = self.access(value.param, value.offset, value.mask)
            zero = f", other={0.0 if value.dtype.is_float else 0}" if mask else ""
            loaded = f"tl.load({pointers}{mask}{zero})"
            return operators.cast(loaded, operators.stored_as(value.dtype), value.dtype), lanes
        if isinstance(value, Apply) and (idiom := match_idiom(self.kernel, value)):
            operand = self.value(idiom.operand)
            return f"{idiom.function}({operand})", self.writer.lanes(operand)
        if isinstance(value, Apply):
            args = [self.known[arg] for arg in value.args]
            source = self.kernel.body[value.args[-1]].dtype
            return operators.apply(value.name, args, source, value.dtype), self.writer.lanes(*args)
        raise InternalError(f"the Triton emitter for a {self.kernel.kind} kernel reached v{k} = {value} too soon")
