"""A kernel that grows as later launches are fused into it, and the rules that map their axes to its own."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

from toolchain.compiler.ir import loops, scalars, shapes, sym
from toolchain.compiler.ir.body import Body, Item
from toolchain.compiler.ir.loops import Axis, Kind, Role
from toolchain.compiler.ir.plan import Buffer, Launch
from toolchain.compiler.ir.sym import Sym

MOST_VALUES = 400
MOST_BUFFERS = 40
FEWEST_TRANSPOSED, SHORTEST_TRANSPOSED = 1 << 18, 64  # elements in all, and along each of the two dimensions


class CannotFuse(Exception):
    """Why a launch cannot join a kernel."""


@dataclass(frozen=True)
class Alignment:
    variables: Mapping[str, Sym]  # each axis of the joining launch, in the axes of the fused kernel
    inner: bool  # whether that launch's points range over the fused kernel's reduce axes too


def _varying(axes: Sequence[Axis]) -> list[Axis]:
    return [axis for axis in axes if axis.extent != 1]


def _volume(axes: Sequence[Axis]) -> Sym:
    return sym.product(axis.extent for axis in axes)


def _position(axes: Sequence[Axis], values: Mapping[str, Sym] | None = None) -> Sym:
    """Returns the row-major position of a point of `axes`: that of `values`, or of the axes' own variables."""
    point = [values.get(axis.name, 0) if values else axis.var for axis in axes]
    return shapes.flatten(point, shapes.dense_strides([axis.extent for axis in axes]))


def solve(offset: Sym, axes: Sequence[Axis], buffer: Buffer, equal_to: Sym) -> dict[str, Sym]:
    """Returns the point of `axes` at which `offset` equals `equal_to`.

    Raises `CannotFuse` unless `offset` visits each element of the buffer exactly once.
    """
    strides, rest = {}, offset
    for axis in axes:
        if axis.name in sym.names(offset):
            parts = sym.linear(rest, axis.name)
            if parts is None:
                raise CannotFuse(f"it reads {buffer.name} in an order that cannot be inverted")
            strides[parts[0]], rest = axis, parts[1]
    solution: dict[str, Sym] = {}
    step: Sym = 1
    while step in strides:
        axis = strides.pop(step)
        solution[axis.name] = equal_to // step % axis.extent
        step = step * axis.extent
    if (
        rest != 0
        or step != sym.product(buffer.shape)
        or not sym.names(offset).isdisjoint(axis.name for axis in axes if axis.name not in solution)
    ):
        raise CannotFuse(f"it does not read each element of {buffer.name} exactly once")
    return solution


def _aggregate_inputs(launch: Launch, kind: type[loops.Aggregate]) -> tuple[list[loops.Value], list[Buffer]]:
    """The values that the launch's aggregates of this kind read, and their buffers, in a form that can be compared."""
    kernel, body = launch.kernel, Body()
    moved: dict[int, int] = {}
    for k in kernel.live_values(k for value in kernel.body if isinstance(value, kind) for k in value.args):
        moved[k] = body.add(body.copy(kernel.body[k], moved, {}, launch.buffers))
    operands = [body.copy(value, moved, {}, launch.buffers) for value in kernel.body if isinstance(value, kind)]
    return [*body.values, *(loops.Compound(value.dtype, value.args) for value in operands)], list(body.buffers)


def _transform_key(launch: Launch) -> Hashable:
    """Returns a key that is the same for the real and the imaginary part of one Fourier transform."""
    (op,) = (value.op for value in launch.kernel.body if isinstance(value, loops.Fourier))
    values, buffers = _aggregate_inputs(launch, loops.Fourier)
    return replace(op, imaginary=False), tuple(values), tuple(buffers)


def _with_layout(item: Item, layout: str) -> Item:
    """Gives a load or a store the view that orders it, unless it has one."""
    if layout and isinstance(item, loops.Load | loops.Store) and not item.origin.layout:
        return replace(item, origin=loops.Origin(item.origin.node, layout))  # type: ignore[arg-type, return-value]
    return item


def joint_costs(launches: Sequence[Launch]) -> tuple[tuple[str, int], ...]:
    """Returns the cost of each post-grad node, summed over the launches."""
    costs: Counter[str] = Counter()
    for launch in launches:
        costs.update(dict(launch.costs))
    return tuple(costs.items())


class FusedKernel:
    def __init__(self, kind: Kind, axes: Sequence[Axis]) -> None:
        self.kind, self.axes = kind, tuple(axes)
        self.body = Body()
        self.effects: list[loops.Effect] = []
        self.full_stores: dict[Buffer, loops.Store] = {}  # buffers of which each point of the kernel stores one element
        self.consumed: Counter[Buffer] = Counter()  # how many of a buffer's readers are inside the kernel
        self.members: list[Launch] = []

    def launch(self, unread: frozenset[Buffer] = frozenset()) -> Launch:
        """The kernel as one launch, with no store to the `unread` buffers."""
        buffers = tuple(self.body.buffers)
        effects = [e for e in self.effects if not (isinstance(e, loops.Store) and buffers[e.param] in unread)]
        return replace(
            self.members[0],
            kernel=self.body.kernel(self.kind, self.axes, effects),
            buffers=buffers,
            costs=joint_costs(self.members),
            flops=sym.total(member.flops for member in self.members),
        )

    def _written(self) -> set[Buffer]:
        buffers = list(self.body.buffers)
        return {buffers[effect.param] for effect in self.effects if isinstance(effect, loops.Store)}

    def own_loads(self, launch: Launch) -> list[tuple[loops.Load, Buffer]]:
        """The launch's loads of buffers that this kernel writes."""
        written = self._written()
        loads = [(v, launch.buffers[v.param]) for v in launch.kernel.body if isinstance(v, loops.Load)]
        return [(load, buffer) for load, buffer in loads if buffer in written]

    def absorb(self, launch: Launch, alignment: Alignment | None = None) -> None:
        """Adds the launch's work, or raises `CannotFuse`. With no alignment, the launch has this kernel's axes."""
        variables = alignment.variables if alignment else {}
        own = dict(self.own_loads(launch))
        for load, buffer in own.items():
            store = self.full_stores.get(buffer)
            if store is None or load.mask != 1 or sym.substitute(load.offset, variables) != store.offset:
                raise CannotFuse(f"it reads elements of {buffer.name} that other points of that kernel compute")
        if self.members and len(self.body.values) + len(launch.kernel.body) > MOST_VALUES:
            raise CannotFuse("the kernel would grow too long")
        if self.members and len(self.body.buffers) + len(launch.buffers) > MOST_BUFFERS:
            raise CannotFuse("the kernel would touch too many buffers")

        # If the launch read this kernel's results through a view, that view now orders its other accesses.
        views = (load.origin.layout or self.full_stores[buffer].origin.layout for load, buffer in own.items())
        layout = next(filter(None, views), "")
        moved: dict[int, int] = {}
        for k, value in enumerate(launch.kernel.body):
            if isinstance(value, loops.Load) and value in own:
                moved[k] = self.full_stores[own[value]].value
            else:
                moved[k] = self.body.add(_with_layout(self.body.copy(value, moved, variables, launch.buffers), layout))
        for effect in launch.kernel.effects:
            new = _with_layout(self.body.copy(effect, moved, variables, launch.buffers), layout)
            if alignment and alignment.inner and launch.kernel.kind is Kind.POINTWISE:
                new = replace(new, inner=True)
            self.effects.append(new)
            if isinstance(effect, loops.Store) and isinstance(new, loops.Store) and new.mask == 1:
                buffer = launch.buffers[effect.param]
                domain = [a for a in self.axes if a.role is not Role.DEPTH and (new.inner or a.role is not Role.REDUCE)]
                if self.kind not in (Kind.SCATTER, Kind.SORT) and _volume(domain) == sym.product(buffer.shape):
                    self.full_stores[buffer] = new
        self.consumed.update(set(own.values()))
        self.members.append(launch)

    def aligning_load(self, launch: Launch) -> tuple[loops.Load, Buffer]:
        """Returns the launch's load of this kernel's results that fixes the most axes, and its buffer."""
        loads = [(load, buffer) for load, buffer in self.own_loads(launch) if buffer in self.full_stores]
        if not loads:
            raise CannotFuse(f"its operand comes from a {self.kind} kernel that writes it piecemeal")
        return max(loads, key=lambda pair: (self.full_stores[pair[1]].inner, len(sym.names(pair[0].offset))))

    def align(self, launch: Launch) -> Alignment:
        """Maps the axes of a launch that reads this kernel's results to this kernel's axes.

        The launch is pointwise or a reduction. Raises `CannotFuse` if there is no such map.
        """
        kernel = launch.kernel
        if kernel.kind is not Kind.POINTWISE and not (kernel.kind is self.kind is Kind.REDUCTION):
            raise CannotFuse(f"{kernel.kind} work cannot run inside the {self.kind} kernel")
        load, buffer = self.aligning_load(launch)
        store = self.full_stores[buffer]
        variables = solve(load.offset, kernel.axes, buffer, store.offset)
        broadcast = [axis for axis in _varying(kernel.axes) if axis.name not in variables]
        reduced = _varying([axis for axis in self.axes if axis.role is Role.REDUCE])
        if broadcast:
            if self.kind is not Kind.REDUCTION or store.inner or _volume(broadcast) != _volume(reduced):
                raise CannotFuse(f"it reads each element of {buffer.name} several times")
            digits = shapes.unflatten(_position(reduced), [axis.extent for axis in broadcast])
            variables.update(zip((axis.name for axis in broadcast), digits))
        if kernel.kind is Kind.REDUCTION:
            theirs = _varying(kernel.with_role(Role.REDUCE))
            names = {axis.name for axis in reduced}
            rows = [variables[axis.name] for axis in _varying(kernel.with_role(Role.PARALLEL))]
            along = _position(theirs, variables)
            parallel = {axis.name for axis in self.axes} - names
            ordered = any(isinstance(v, loops.Reduction) and v.kind in scalars.ARG_REDUCTIONS for v in kernel.body)
            if (
                _volume(theirs) != _volume(reduced)
                or sym.names(*rows) & names
                or sym.names(along) & parallel
                or not (store.inner or broadcast)
                or (ordered and along != _position(reduced))
            ):
                raise CannotFuse("it reduces along other axes than that kernel")
        if self.kind is Kind.REDUCTION and kernel.kind is Kind.POINTWISE and store.inner:
            self._check_not_across_rows(launch, variables, store)
        return Alignment(variables, store.inner or bool(broadcast))

    def _check_not_across_rows(self, launch: Launch, variables: Mapping[str, Sym], source: loops.Store) -> None:
        """A row kernel would write a transposed result one element to a cache line. A pointwise one writes squares."""
        rows = _varying([axis for axis in self.axes if axis.role is Role.REDUCE])
        if len(rows) != 1 or shapes.estimate(_volume(self.axes)) < FEWEST_TRANSPOSED:
            return
        for effect in launch.kernel.effects:
            line = sym.linear(sym.substitute(effect.formulas[0], variables), rows[0].name) if effect.formulas else None
            is_across = line is not None and min(map(shapes.estimate, (line[0], rows[0].extent))) >= SHORTEST_TRANSPOSED
            if is_across and loops.steps_by_one(source.offset, rows[0]):
                raise CannotFuse("it stores the rows of that kernel transposed, which a kernel of its own does faster")

    def fused_into_reduction(self, launch: Launch) -> "FusedKernel":
        """Returns a new kernel: the reduction `launch`, with this pointwise kernel inside its loops."""
        load, buffer = self.aligning_load(launch)
        if len(solve(load.offset, launch.kernel.axes, buffer, load.offset)) != len(_varying(launch.kernel.axes)):
            raise CannotFuse(f"it reads each element of {buffer.name} several times")
        variables = solve(self.full_stores[buffer].offset, self.axes, buffer, load.offset)
        group = FusedKernel(Kind.REDUCTION, launch.kernel.axes)
        group.absorb(self.launch(), Alignment(variables, True))
        group.absorb(launch)
        group.consumed.update(self.consumed)
        return group

    def is_sibling(self, launch: Launch) -> bool:
        """Whether the launch has this kernel's loops, and gains from sharing its reads."""
        kernel = launch.kernel
        if (kernel.kind, kernel.axes) != (self.kind, self.axes):
            return False
        if self.kind is Kind.FOURIER:  # the other part of the same transform
            return _transform_key(launch) == _transform_key(self.members[0])
        if self.kind is not Kind.CONTRACTION:
            return self.kind in (Kind.POINTWISE, Kind.REDUCTION)
        ours, theirs = ([v for v in body if isinstance(v, loops.Dot)] for body in (self.body.values, kernel.body))
        a, b = self.body.values[ours[0].args[0]], kernel.body[theirs[0].args[0]]
        return (
            len(ours) == 1
            and (ours[0].panel, ours[0].encoding) == (theirs[0].panel, theirs[0].encoding)
            and _aggregate_inputs(launch, loops.RowGroup) == _aggregate_inputs(self.members[0], loops.RowGroup)
            and not self.own_loads(launch)
            and isinstance(a, loops.Load)
            and isinstance(b, loops.Load)
            and not loops.lookups(*a.formulas)
            and (a.formulas, a.param) == (b.formulas, self.body.buffers.get(launch.buffers[b.param]))
        )
