"""Emits the work at one point of a kernel's parallel axes: as many passes over its row as its aggregates need.

A row is the points of the reduce axes. This serves pointwise, scatter, reduction, scan, segment and sort kernels.
`tasks.py` emits the loops around it.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from toolchain.compiler.codegen.cpp import syntax
from toolchain.compiler.codegen.cpp.lanes import Emitter
from toolchain.compiler.codegen.cpp.schedule import LoopSchedule, slides_with, value_cost
from toolchain.compiler.codegen.cpp.syntax import CppWriter, vector_type
from toolchain.compiler.codegen.cpp.transposing import emit_transposing
from toolchain.compiler.codegen.cpp.windows import emit_line
from toolchain.compiler.ir import loops, scalars, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Axis, Kernel, Kind, Role

LONG_SUM = 256  # terms in one lane from which a float32 sum is kept in float64
LONG_CONVOLUTION = 8192  # the same for a sum of products, which the matrix kernels also keep in float32
KEPT_LENGTH = 1 << 15  # the longest row whose costly values are kept from one pass to the next
KEPT_COST = 8
MOST_KEPT = 8
MOST_UNROLLED_STEPS = 9
PREFETCH_DISTANCE = 24  # points of a segment


class RowEmitter:
    def __init__(self, kernel: Kernel, plan: LoopSchedule, width: int, out: CppWriter) -> None:
        self.kernel, self.plan, self.out = kernel, plan, out
        self.emit = Emitter(kernel, width, out)
        self.inner = kernel.with_role(Role.REDUCE)
        if window := plan.window:
            self.inner = (*(axis for axis in self.inner if axis is not window.tap), window.tap)
        elif jammed := plan.jammed:  # unrolled steps along the same direction then share their loads
            self.inner = tuple(sorted(self.inner, key=lambda axis: slides_with(kernel, axis, jammed)))
        self.lanes_along_row = plan.vector is not None and plan.vector.role is Role.REDUCE
        self.passes: list[int] = []  # for each value, how many passes must end before it is known
        for value in kernel.body:
            latest = max((self.passes[k] for k in loops.reads(value)), default=0)
            self.passes.append(latest + isinstance(value, loops.Reduction))
        self.kept: dict[int, int] = {}  # values in scratch memory, with their slots

    def one_point(self) -> None:
        """Emits all the work for one point of the parallel axes, or for one vector of them."""
        kernel = self.kernel
        self.kept = {}
        if self.plan.across:
            return emit_transposing(self.emit, self.plan.across)
        if self.plan.jammed:
            return self._jammed(self.plan.jammed)
        if kernel.kind is Kind.SORT:
            self._sort()
        elif kernel.kind is Kind.SCAN:
            self._scan()
        elif kernel.kind is Kind.SEGMENTS:
            self._segment()
        else:
            self._reduce()
        for effect in kernel.effects:
            if not effect.inner:
                self.emit.effect(effect)

    def _jammed(self, axis: Axis) -> None:
        """Emits a reduction for several points of `axis` at once, each with its own accumulator (unroll and jam)."""
        emit, out, copies = self.emit, self.out, self.plan.copies
        ((k, reduction),) = loops.values_of(self.kernel, loops.Reduction).items()
        kind, first = self._accumulator(reduction)
        out.line(f"{kind} sums[{copies}];")
        out.line(f"TC_UNROLLED(copy, {copies}) sums[copy] = {first};")
        start, overlaps = f"group * {copies}", axis.extent % copies != 0
        moved_back = f"smaller({start}, {emit.text(axis.extent - copies)})"  # the last group, so that it is whole
        out.line(f"const int64_t first = {moved_back if overlaps else start};")

        def each_copy(loop: str, body: Callable[[], None]) -> None:
            with emit.scope(loop):
                out.line(f"const int64_t {axis.name} = first + copy;")
                out.line(f"auto& a{k} = sums[copy];")
                body()

        def update() -> None:
            if kind == vector_type(DType.F32) and (factors := self._factors(reduction)):
                with out.statement(k):
                    out.line(f"a{k} = fma({', '.join(map(emit.value, factors))}, a{k});")
            else:
                self._update(k, reduction, emit.value(reduction.args[0]))

        def finish() -> None:
            self._finish(k, reduction)
            self._run_effects()

        emit.hoist(reduction.args, [axis, *self.inner])
        every_copy = f"TC_UNROLLED(copy, {copies})"
        if window := self.plan.window:
            with self._loops(self.inner[:-1]):
                emit_line(emit, window, copies, lambda loop: each_copy(loop, update))
        else:
            self._over_row([], lambda: each_copy(every_copy, update))
        each_copy(f"{every_copy} if (first + copy >= {start})" if overlaps else every_copy, finish)

    @contextmanager
    def _loops(self, axes: Sequence[Axis]) -> Iterator[None]:
        """Emits loops over these reduce axes around the block."""
        with ExitStack() as nest:
            for axis in axes:
                if isinstance(axis.extent, int) and self._unrolls(axis):
                    self.out.line(f'_Pragma("GCC unroll {axis.extent}")')
                name, stop = axis.name, self.emit.text(axis.extent)
                nest.enter_context(self.emit.scope(f"for (int64_t {name} = 0; {name} < {stop}; ++{name})"))
            yield

    def _over_row(self, roots: Sequence[int], body: Callable[[], None]) -> None:
        """Emits the loops over the reduce axes around `body`, after hoisting what `roots` need out of them."""
        emit = self.emit
        emit.hoist(roots, self.inner)
        with self._loops(self.inner[:-1] if self.lanes_along_row else self.inner):
            if self.lanes_along_row:
                emit.vector_loop(self.inner[-1], body)
            elif self.inner:
                body()
            else:
                with emit.scope(""):
                    body()

    def _unrolls(self, axis: Axis) -> bool:
        """Whether to unroll the loop over this reduce axis: it must be short, and the code must stay small."""
        steps = sym.product(other.extent for other in self.inner[self.inner.index(axis) :])
        if self.plan.jammed:
            return not self.plan.window and sym.bounds(steps)[1] <= MOST_UNROLLED_STEPS
        return sym.bounds(axis.extent)[1] <= 5 and len(self.kernel.body) < 24

    def _reduce(self) -> None:
        """Emits one loop over the row for each level of dependent reductions, with the stores that are ready in it."""
        kernel, emit = self.kernel, self.emit
        effects = [e for e in kernel.effects if e.inner]
        ready = [max(self.passes[k] for k in loops.reads(e)) for e in effects]  # the first pass that can do each
        reductions = {k: v for k, v in enumerate(kernel.body) if isinstance(v, loops.Reduction)}
        work = []
        for number in range(max([*self.passes, *ready]) + 1):
            now = {k: v for k, v in reductions.items() if self.passes[k] == number + 1}
            stores = [e for e, first in zip(effects, ready) if first == number]
            roots = [v.args[0] for v in now.values()] + [k for e in stores for k in loops.reads(e)]
            if roots:
                work.append((now, stores, roots))
        for number, (now, stores, roots) in enumerate(work):
            keep = self._worth_keeping(roots, [k for _, _, later in work[number + 1 :] for k in later])
            for k, reduction in now.items():
                self._start(k, reduction)

            def body(now=now, stores=stores, roots=roots, keep=keep) -> None:  # type: ignore[no-untyped-def]
                for k in self._kept_inputs(roots):
                    emit.define(k, f"*{self._slot(k, self.kept[k])}")
                for k, reduction in now.items():
                    self._update(k, reduction, emit.value(reduction.args[0]))
                for effect in stores:
                    emit.effect(effect)
                for k, slot in keep.items():
                    with self.out.statement(k):
                        self.out.line(f"*{self._slot(k, slot)} = {emit.value(k)};")

            self._over_row(roots, body)
            self.kept.update(keep)
            for k, reduction in now.items():
                self._finish(k, reduction)

    def _slot(self, k: int, slot: int) -> str:
        """Returns C++ for the address in scratch memory of the current vector of value `k`."""
        return f"(({vector_type(self.kernel.body[k].dtype)}*)((char*)scratch + {slot * (8 * KEPT_LENGTH + 128)}) + q)"

    def _frontier(self, roots: Sequence[int], available: set[int]) -> list[int]:
        """The available values that `roots` read, directly or through values that are not available."""
        return [k for k in self.kernel.needed_for(roots, available) if k in available]

    def _kept_inputs(self, roots: Sequence[int]) -> list[int]:
        return self._frontier(roots, set(self.kept))

    def _worth_keeping(self, roots: Sequence[int], later: Sequence[int]) -> dict[int, int]:
        """Returns a scratch slot for each costly value that this pass computes and a later one needs."""
        kernel = self.kernel
        if not self.lanes_along_row or len(self.inner) != 1 or sym.bounds(self.inner[0].extent)[1] > KEPT_LENGTH:
            return {}

        def fresh(values: Sequence[int]) -> set[int]:
            old = set(kernel.needed_for(list(self.kept)))
            return {k for k in kernel.needed_for(list(values)) if self.inner[0].name in kernel.varies[k]} - old

        shared = self._frontier(later, fresh(roots) | set(self.kept))
        costly = [k for k in shared if sum(value_cost(kernel.body[j]) for j in fresh([k])) >= KEPT_COST]
        return dict(zip(costly, range(len(self.kept), MOST_KEPT)))

    def _factors(self, reduction: loops.Reduction) -> tuple[int, ...]:
        """The two factors of each term, if the reduction is a sum of products."""
        term = self.kernel.body[reduction.args[0]]
        return term.args if reduction.kind == "sum" and isinstance(term, loops.Apply) and term.name == "mul" else ()

    def _is_long_sum(self, reduction: loops.Reduction) -> bool:
        """Whether a float32 sum has so many terms in a lane that it is kept as a `LongSum` of library/vector.h."""
        if (reduction.kind, reduction.dtype) != ("sum", DType.F32) or isinstance(reduction, loops.SegmentReduction):
            return False  # eager too sums a segment in its own type
        terms = sym.bounds(sym.product(axis.extent for axis in self.inner))[1]
        limit = LONG_CONVOLUTION if self.plan.jammed and self._factors(reduction) else LONG_SUM
        return terms / (self.emit.width if self.lanes_along_row else 1) > limit

    def _accumulator(self, reduction: loops.Reduction) -> tuple[str, str]:
        """Returns the C++ type of the reduction's accumulator, and its first value."""
        dtype = self.kernel.body[reduction.args[0]].dtype
        if self._is_long_sum(reduction):
            return "LongSum", "LongSum{}"
        return vector_type(dtype), syntax.constant(scalars.identity(reduction.kind, dtype), dtype)

    def _start(self, k: int, reduction: loops.Reduction) -> None:
        kind, first = self._accumulator(reduction)
        self.out.line(f"{kind} a{k} = {first};")
        if reduction.kind in scalars.ARG_REDUCTIONS:
            self.out.line(f"vi64 at{k} = {{}};")

    def _update(self, k: int, reduction: loops.Reduction, x: str) -> None:
        with self.out.statement(k):
            self._add_term(k, reduction, x)

    def _add_term(self, k: int, reduction: loops.Reduction, x: str) -> None:
        emit, dtype = self.emit, self.kernel.body[reduction.args[0]].dtype
        if self.lanes_along_row and emit.lanes and emit.lanes.count:
            x = f"where(first_lanes(n), {x}, {syntax.constant(scalars.identity(reduction.kind, dtype), dtype)})"
        if reduction.kind not in scalars.ARG_REDUCTIONS:
            self.out.line(f"a{k} = {syntax.function_name(scalars.COMBINE[reduction.kind], dtype)}(a{k}, {x});")
            return
        position = shapes.flatten([a.var for a in self.inner], shapes.dense_strides([a.extent for a in self.inner]))
        here = emit.index(position, DType.I64, f"t{k}")
        pair = f"{syntax.ordered(x, dtype)}, {syntax.ordered(f'a{k}', dtype)}"
        self.out.line(f"const vbool wins{k} = as_bool(beats<{_is_argmax(reduction)}>({pair}));")
        self.out.line(f"a{k} = where(wins{k}, {x}, a{k});")
        self.out.line(f"at{k} = where(wins{k}, {here}, at{k});")

    def _finish(self, k: int, reduction: loops.Reduction) -> None:
        dtype = self.kernel.body[reduction.args[0]].dtype
        if self._is_long_sum(reduction):
            self.emit.define(k, f"a{k}.{'across_lanes' if self.lanes_along_row else 'by_lane'}()")
            return
        if reduction.kind in scalars.ARG_REDUCTIONS:
            best = f"best_position<{_is_argmax(reduction)}>({syntax.ordered(f'a{k}', dtype)}, at{k})"
            self.emit.define(k, best if self.lanes_along_row else f"at{k}")
            return
        combine = f"{syntax.function_name(scalars.COMBINE[reduction.kind], dtype)}<{vector_type(dtype)}>"
        self.emit.define(k, f"across_lanes(a{k}, {combine})" if self.lanes_along_row else f"a{k}")

    def _run_effects(self) -> None:
        for effect in self.kernel.effects:
            self.emit.effect(effect)

    def _scan(self) -> None:
        emit, out = self.emit, self.out
        k, running = next((k, v) for k, v in enumerate(self.kernel.body) if isinstance(v, loops.Running))
        widens = running.dtype is DType.F32 and running.kind in ("sum", "prod")  # as in eager
        dtype = DType.F64 if widens else running.dtype
        combine = syntax.function_name(scalars.COMBINE[running.kind], dtype)
        start = syntax.constant(scalars.identity(running.kind, dtype), dtype)
        out.line(f"auto carry = {start}{'[0]' if self.lanes_along_row else ''};")

        @out.statement(k)
        def body() -> None:
            out.line(f"{vector_type(dtype)} t{k} = {syntax.cast(emit.value(running.args[0]), running.dtype, dtype)};")
            if self.lanes_along_row:
                function = f"TC_LAMBDA({combine}(a, b), auto a, auto b)"
                out.line(f"t{k} = scan_lanes(t{k}, carry, {start}[0], {function}, {self._in_any_order(running)});")
            else:
                out.line(f"t{k} = carry = {combine}(carry, t{k});")
            emit.define(k, syntax.cast(f"t{k}", dtype, running.dtype))
            self._run_effects()

        self._over_row([*running.args, *self.kernel.before_aggregates(loops.effect_roots(self.kernel))], body)

    def _in_any_order(self, running: loops.Running) -> str:
        """C++ for whether a vector may be scanned in another order than eager's, with no effect on the result."""
        operand = self.kernel.body[running.args[0]]
        if not running.dtype.is_float or running.kind not in ("sum", "prod"):
            return "true"
        if running.kind == "prod":
            return f"is_safe_to_multiply(v{running.args[0]})" if running.dtype is DType.F32 else "false"
        widened = isinstance(operand, loops.Apply) and operand.name == "cast"
        return "true" if running.dtype is DType.F32 or widened else "false"

    def _segment(self) -> None:
        emit, (axis,) = self.emit, self.inner
        k, reduction = next((k, v) for k, v in enumerate(self.kernel.body) if isinstance(v, loops.SegmentReduction))
        emit.hoist(reduction.args, self.inner)
        self._start(k, reduction)
        term, start, stop = reduction.args
        with emit.scope(f"for (int64_t {axis.name} = v{start}[0]; {axis.name} < v{stop}[0]; ++{axis.name})"):
            self.out.line(
                f"const int64_t ahead = smaller({axis.name} + {PREFETCH_DISTANCE}, {emit.text(axis.extent)} - 1);"
            )
            with emit.scope(""):  # hardware prefetch cannot predict a gather
                self.out.line(f"const int64_t {axis.name} = ahead;")
                emit.prefetch(j for j in emit.needed([term]) if loops.lookups(*self.kernel.body[j].formulas))
            self._update(k, reduction, emit.value(term))
        self._finish(k, reduction)

    def _sort(self) -> None:
        emit, out, (axis,) = self.emit, self.out, self.inner
        k, ranking = next((k, v) for k, v in enumerate(self.kernel.body) if isinstance(v, loops.Ranking))
        dtype = self.kernel.body[ranking.args[0]].dtype
        count = emit.text(axis.extent)
        out.line(f"const int64_t room = round_up({count}, W);")
        out.line("Scratch memory(args.cpu, scratch, 3 * 8 * room);")
        out.line("if (!memory.data) return;")
        out.line("uint64_t* keys = (uint64_t*)memory.data;")
        out.line("int64_t* order = (int64_t*)keys + room;")

        def fill() -> None:
            x = syntax.ordered(syntax.cast(emit.value(ranking.args[0]), dtype, dtype.compute), dtype)
            out.line(f"store(keys + q * W, sort_key({x}, {str(ranking.descending).lower()}));")

        def write() -> None:
            emit.define(k, "load(order + q * W)")
            self._run_effects()

        self._over_row(ranking.args, fill)
        out.line(f"int64_t wanted = {count};")
        mask = self.kernel.effects[0].formulas[1]
        if mask != 1:
            out.line(f"for (int64_t {axis.name} = 0; {axis.name} < wanted; ++{axis.name})")
            out.line(f"  if (!({emit.condition(mask)})) wanted = {axis.name};")
        out.line(f"rank_keys(keys, {count}, wanted, order, order + room);")
        self._over_row([], write)


def _is_argmax(reduction: loops.Reduction) -> str:
    return "true" if reduction.kind == "argmax" else "false"
