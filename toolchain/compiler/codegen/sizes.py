"""The size symbols of a plan: which the input shapes decide, how each is derived, and a typical value of each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.plan import CheckSizes, External, Launch, Opaque, Plan, Repeat, SetSize, SetsSymbol, walk
from toolchain.compiler.ir.program import Program
from toolchain.compiler.ir.sym import Atom, Sym
from toolchain.errors import InternalError, UnsupportedError


@dataclass(frozen=True)
class Binding:
    """Dimension `dim` of input `input` is `scale * symbol + offset`. The offset reads only symbols bound earlier."""

    symbol: Atom
    input: int
    dim: int
    scale: int
    offset: Sym


@dataclass(frozen=True)
class SizeBindings:
    bindings: tuple[Binding, ...]
    from_data: tuple[Atom, ...]  # set during a run
    examples: dict[str, int]

    @property
    def symbols(self) -> list[Atom]:
        """In the order of the runtime's array."""
        return [binding.symbol for binding in self.bindings] + list(self.from_data)

    def is_bound(self, *exprs: Sym) -> bool:
        """Whether the input shapes decide the expressions."""
        return sym.names(*exprs) <= {binding.symbol.name for binding in self.bindings}

    def example(self, e: Sym) -> int:
        return shapes.estimate(sym.substitute(e, self.examples))


def input_sizes(program: Program) -> SizeBindings:
    """Returns the sizes that the input shapes decide, which are known before there is a plan."""
    bindings = _solve(program)
    return SizeBindings(tuple(bindings), (), _example_values(program, bindings, ()))


def analyse_sizes(program: Program, plan: Plan) -> SizeBindings:
    bindings = _solve(program)
    set_by_steps = (step.symbol for step in walk(plan.steps) if isinstance(step, SetsSymbol))
    from_data = _variables(set_by_steps)
    examples = _example_values(program, bindings, from_data.values())
    for loop in walk(plan.steps):
        if isinstance(loop, Repeat):  # the middle trip, or else the first, which is the only one that every loop has
            examples[min(loop.symbol.names)] = (loop.trips - 1) // 2 if isinstance(loop.trips, int) else 0
    sizes = SizeBindings(tuple(bindings), tuple(from_data.values()), examples)
    early = [plan.arena_bytes, *plan.capacities, *plan.offsets.values()]
    early += [stride for port in program.signature.inputs for stride in port.strides]
    if late := [e for e in early if not sizes.is_bound(e)]:
        raise InternalError(f"{late[0]} is needed before a run, but the input shapes do not decide it")
    if unknown := sym.names(*_expressions(program, plan)) - sizes.examples.keys():
        raise InternalError(f"nothing gives a value to the sizes {sorted(unknown)}")
    return sizes


def _variables(exprs: Iterable[Sym]) -> dict[str, Atom]:
    return {atom.name: atom for e in exprs for atom in sym.atoms(e) if atom.name}


def _solve(program: Program) -> list[Binding]:
    """Finds a dimension to read each symbol from, plain ones first, so that errors speak of what the user declared."""
    ports = program.signature.inputs
    dimensions = [(k, d, extent) for k, port in enumerate(ports) for d, extent in enumerate(port.shape)]
    dimensions.sort(key=lambda entry: sym.as_atom(entry[2]) is None)
    unsolved = _variables(extent for _, _, extent in dimensions)
    bindings: list[Binding] = []
    while unsolved:
        for k, d, extent in dimensions:
            names = sym.names(extent) & unsolved.keys()
            form = sym.linear(extent, min(names)) if len(names) == 1 else None
            if form is not None and isinstance(form[0], int):
                name = min(names)
                bindings.append(Binding(_variables([extent])[name], k, d, form[0], form[1]))
                del unsolved[name]
                break
        else:
            listed = ", ".join(f"{port.name}{list(port.shape)}" for port in ports)
            raise UnsupportedError(
                f"the input shapes {listed} do not decide {', '.join(unsolved)}: "
                "each dynamic size must appear in some input dimension as a*size + b"
            )
    return bindings


def _example_values(program: Program, bindings: list[Binding], from_data: Iterable[Atom]) -> dict[str, int]:
    values = {atom.name: shapes.estimate(sym.of_atom(atom)) for atom in from_data}
    for binding in bindings:
        if program.examples is None:
            value = shapes.estimate(sym.of_atom(binding.symbol))
        else:
            offset = shapes.estimate(sym.substitute(binding.offset, values))
            value = (program.examples[binding.input].shape[binding.dim] - offset) // binding.scale
        values[binding.symbol.name] = value
    return values


def _expressions(program: Program, plan: Plan) -> Iterator[Sym]:
    for port in program.signature.outputs:
        yield from (*port.shape, *port.strides)
    for step in walk(plan.steps):
        if isinstance(step, Launch):
            yield from (*step.sizes, step.guard)
        elif isinstance(step, External):
            yield from step.sizes if isinstance(step, Opaque) else ()
            yield from (extent for buffer in (*step.inputs, *step.outputs) for extent in buffer.shape)
        elif isinstance(step, CheckSizes):
            yield step.condition
        elif isinstance(step, SetSize):
            yield step.value
        elif isinstance(step, Repeat):
            yield step.trips
