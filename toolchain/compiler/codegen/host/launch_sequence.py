"""The wrapper's launch sequence: the functions that take a plan's steps in order.

A long plan is cut into parts, because a C++ compiler's time and memory grow faster than the length of a function. The
parts follow each other in the text, so that handles still ascend.
"""

from collections.abc import Iterable, Iterator, Sequence

from toolchain.compiler.codegen.backend import Backend
from toolchain.compiler.codegen.host.c_syntax import (
    c_dtype,
    c_expr,
    c_function,
    c_list,
    c_name,
    c_string,
    c_symbol,
    c_symbols,
    indented,
    or_fail,
)
from toolchain.compiler.codegen.host.native_adapter import native_integers
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.opaque import Collective, NativeCode
from toolchain.compiler.ir.plan import (
    Branch,
    Buffer,
    CheckSizes,
    External,
    Launch,
    Opaque,
    Plan,
    ReadSize,
    Repeat,
    SetSize,
    Space,
    Step,
    accesses,
    walk,
)
from toolchain.compiler.ir.sym import Sym
from toolchain.errors import UnsupportedError
from toolchain.runtime.abi import MAX_RANK

MOST_STEPS = 250  # in one function

_PREFIXES = {Space.INPUT: "in", Space.OUTPUT: "out", Space.WEIGHT: "w", Space.STATE: "state", Space.ARENA: "t"}
_BASES = {Space.WEIGHT: "run.weights", Space.STATE: "run.state", Space.ARENA: "run.arena"}


def check_rank(name: str, rank: int) -> None:
    if rank > MAX_RANK:
        raise UnsupportedError(
            f"{name!r} has {rank} dimensions, but inputs, outputs and fallback operands may have at most {MAX_RANK}"
        )


def size_check(check: CheckSizes, error: str, status: str) -> str:
    """A statement that fills `error` and returns false unless the condition holds."""
    texts = f"{c_string(check.node)}, {c_string(check.message)}"
    report = f"function, {error}, {status}, {texts}, size, {c_symbols(check.condition)}"
    return f"if (!({c_expr(check.condition)})) return fail_check({report});"


class LaunchSequence:
    """The member functions of `AOTInductorModel`. The first is `run_impl`."""

    def __init__(self, plan: Plan, steps: Sequence[Step], backend: Backend) -> None:
        self._plan, self._backend = plan, backend
        self._names = _buffer_names(plan)
        self._bodies: dict[str, list[str]] = {}
        self._add_function(steps)

    def declaration(self) -> list[str]:
        members = [
            "Run& run;",
            "const Function& function = *run.function;",
            "int64_t* const size = run.symbols;",
            "bool flag = false;",
        ]
        members += [f"bool {name}();" for name in self._bodies]
        return ["// tlparse knows a C++ wrapper by this name.", "struct AOTInductorModel {", *indented(members), "};"]

    def definitions(self) -> list[list[str]]:
        return [c_function(f"bool AOTInductorModel::{name}()", body) for name, body in self._bodies.items()]

    def _add_function(self, steps: Sequence[Step]) -> str:
        """Adds a function that takes these steps, and returns its name."""
        name = f"part_{len(self._bodies)}" if self._bodies else "run_impl"
        body = self._bodies[name] = []
        if _length(steps) <= MOST_STEPS:
            body += self._addresses(walk(steps))
            body += self._statements(steps, outlined=False)
        elif len(steps) == 1:
            body += self._addresses(steps)
            body += self._statements(steps, outlined=True)
        else:
            body += [self._call(part) for part in _parts(steps)]
        body.append("return true;")
        return name

    def _call(self, steps: Sequence[Step]) -> str:
        return or_fail(f"{self._add_function(steps)}()")

    def _addresses(self, steps: Iterable[Step]) -> Iterator[str]:
        for buffer in dict.fromkeys(buffer for step in steps for buffer, _ in accesses(step)):
            if buffer.space in _BASES:
                address = f"{_BASES[buffer.space]} + ({c_expr(self._plan.offsets[buffer])})"
            else:
                address = f"run.{buffer.space}s[{buffer.position}]"
            yield f"void* const {self._names[buffer]} = {address};  // {buffer.dtype}{list(buffer.shape)}"

    def _tensor(self, buffer: Buffer) -> str:
        check_rank(buffer.name, len(buffer.shape))
        return f"contiguous({self._names[buffer]}, {c_dtype(buffer.dtype.value)}, {c_list(map(c_expr, buffer.shape))})"

    def _external(self, step: External) -> str:
        if isinstance(step, Opaque) and not isinstance(step.code, Collective):
            integers = (
                native_integers(step) if isinstance(step.code, NativeCode) else (*step.sizes, *self._backend.grid(step))
            )
            buffers = c_list(self._names[buffer] for buffer, _ in accesses(step))
            return f"launch(run, {step.handle}, {step.name}, {buffers}, {c_list(map(c_expr, integers))})"
        tensors = f"{c_list(map(self._tensor, step.inputs))}, {c_list(map(self._tensor, step.outputs))}"
        call = f"run, {step.handle}, {c_string(step.name)}, call_{step.handle}, {tensors}"
        return (
            f"exchange({call}, {c_list(map(c_expr, step.sizes))})" if isinstance(step, Opaque) else f"call_back({call})"
        )

    def _statements(self, steps: Sequence[Step], outlined: bool) -> Iterator[str]:
        """Yields the C++ for the steps. If `outlined`, each region becomes a function of its own."""

        def region(inner: Sequence[Step]) -> list[str]:
            return indented([self._call(inner)] if outlined else self._statements(inner, outlined))

        buffers, backend = self._names, self._backend
        for step in steps:
            if isinstance(step, Launch | External):
                yield f"// [Provenance debug handles] {step.key}"
            if isinstance(step, Launch):
                integers = (*backend.integers(step), *backend.grid(step))
                operands = f"{c_list(buffers[b] for b in step.buffers)}, {c_list(map(c_expr, integers))}"
                yield or_fail(f"launch(run, {step.handle}, {step.name}, {operands})", step.guard)
            elif isinstance(step, External):
                yield or_fail(self._external(step))
            elif isinstance(step, CheckSizes):
                yield size_check(step, "run.error", "TC_ERROR_ASSERTION")
            elif isinstance(step, ReadSize):
                yield or_fail(f"read_size(run, {buffers[step.buffer]}, {_symbol(step.symbol)}, {c_string(step.node)})")
            elif isinstance(step, SetSize):
                yield f"size[{_symbol(step.symbol)}] = {c_expr(step.value)};"
            elif isinstance(step, Repeat):
                trip = f"size[{_symbol(step.symbol)}]"
                yield from (f"for ({trip} = 0; {trip} < {c_expr(step.trips)}; ++{trip}) {{", *region(step.body), "}")
            elif isinstance(step, Branch):
                yield or_fail(f"read_flag(run, {buffers[step.predicate]}, flag)")
                yield from ("if (flag) {", *region(step.then), "} else {", *region(step.otherwise), "}")
            else:
                test = [or_fail(f"read_flag(run, {buffers[step.predicate]}, flag)"), "if (!flag) break;"]
                yield from ("for (;;) {", *region(step.test), *indented(test), *region(step.body), "}")


def _length(steps: Sequence[Step]) -> int:
    return sum(1 for _ in walk(steps))


def _parts(steps: Sequence[Step]) -> list[list[Step]]:
    """Cuts the steps into runs of at most `MOST_STEPS`. A longer branch or loop is a run by itself."""
    parts: list[list[Step]] = []
    room = 0
    for step in steps:
        length = _length([step])
        if length > room:
            parts.append([])
            room = MOST_STEPS
        parts[-1].append(step)
        room -= length
    return parts


def _buffer_names(plan: Plan) -> dict[Buffer, str]:
    names: dict[Buffer, str] = {}
    taken: set[str] = set()
    for buffer in dict.fromkeys(buffer for step in walk(plan.steps) for buffer, _ in accesses(step)):
        name = c_name(_PREFIXES[buffer.space], buffer.name)
        while name in taken:
            name += f"_{len(names)}"
        names[buffer] = name
        taken.add(name)
    return names


def _symbol(variable: Sym) -> str:
    (name,) = sym.names(variable)
    return c_symbol(name)
