"""Reshapes a kernel's loop nest without changing what it computes: splits axes, merges them, and names them."""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

from toolchain.compiler.ir import loops, sym
from toolchain.compiler.ir.body import restate
from toolchain.compiler.ir.loops import Axis, Kernel, Kind, Role
from toolchain.compiler.ir.plan import Launch, Step, map_steps
from toolchain.compiler.ir.sym import Sym

# The roles of which a kernel of each kind has exactly one axis. A product has a depth axis only if it is grouped.
_FIXED_ROLES = MappingProxyType(
    dict.fromkeys((Kind.SCAN, Kind.SORT, Kind.KEY_SORT, Kind.SEGMENTS), (Role.REDUCE,))
    | {
        Kind.FOURIER: (Role.COLUMN, Role.REDUCE),
        Kind.FACTOR: (Role.ROW, Role.COLUMN, Role.REDUCE),
        Kind.CONTRACTION: (Role.COLUMN, Role.DEPTH),
        Kind.ATTENTION: (Role.ROW, Role.COLUMN, Role.REDUCE, Role.DEPTH),
    }
)


def _formulas(kernel: Kernel) -> list[Sym]:
    return list(dict.fromkeys(f for item in kernel.items for f in item.formulas if not isinstance(f, int)))


def _restated(launch: Launch, axes: Sequence[Axis], variables: dict[str, Sym]) -> Launch:
    kernel, buffers = restate(launch.kernel, launch.buffers, axes, variables)
    return replace(launch, kernel=kernel, buffers=buffers)


def split_axes(launch: Launch) -> Launch:
    """Splits each axis that a formula divides by a factor of its extent, so that the division goes away."""
    kernel = launch.kernel
    if kernel.kind in (Kind.CONTRACTION, Kind.ATTENTION):
        return launch
    free = {axis.name: axis for axis in kernel.axes if axis.role not in _FIXED_ROLES.get(kernel.kind, ())}
    for atom in (atom for formula in _formulas(kernel) for atom in sym.atoms(formula) if atom.kind in ("div", "mod")):
        variable, divisor = sym.as_atom(atom.args[0]), atom.args[1]
        axis = free.get(variable.name) if variable else None
        if axis is None or not sym.names(divisor).isdisjoint(a.name for a in kernel.axes) or loops.lookups(divisor):
            continue
        count, left = sym.divide(axis.extent, divisor)
        if left == 0 and count != 1:
            outer, inner = Axis(axis.name + "o", count, axis.role), Axis(axis.name + "i", divisor, axis.role)
            axes = [new for old in kernel.axes for new in ((outer, inner) if old is axis else (old,))]
            return split_axes(_restated(launch, axes, {axis.name: outer.var * divisor + inner.var}))
    return launch


def _can_merge(formula: Sym, outer: Axis, inner: Axis) -> bool:
    """Whether the formula reads the two axes only as `outer * inner.extent + inner`."""
    if sym.names(formula).isdisjoint((outer.name, inner.name)):
        return True
    first, second = sym.linear(formula, outer.name), sym.linear(formula, inner.name)
    if first and second:
        return first[0] == second[0] * inner.extent and outer.name not in sym.names(second[0])
    # The formula is not linear. Rewrite it over the merged axis, split that again, and see if it is unchanged.
    merged = sym.axis("merged", outer.extent * inner.extent)
    candidate = sym.substitute(formula, {outer.name: 0, inner.name: merged})
    return sym.substitute(candidate, {"merged": outer.var * inner.extent + inner.var}) == formula


def canonical(launch: Launch) -> Launch:
    """Merges axes where it can, and renames axes and sizes, so that kernels that do the same work compare equal."""
    kernel = launch.kernel
    formulas, fixed = _formulas(kernel), _FIXED_ROLES.get(kernel.kind, ())
    runs: list[list[Axis]] = []
    for axis in kernel.axes:
        if axis.var == 0 and axis.extent == 1 and axis.role not in fixed:
            continue
        last = runs[-1][-1] if runs else None
        if last and last.role is axis.role and all(_can_merge(formula, last, axis) for formula in formulas):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    needed = {Kind.CONTRACTION: (Role.ROW, Role.REDUCE), Kind.REDUCTION: (Role.REDUCE,)}.get(kernel.kind, ())
    runs += [[Axis("", 1, role)] for role in needed if all(run[0].role is not role for run in runs)]
    runs.sort(key=lambda run: list(Role).index(run[0].role))

    extents = [sym.product(axis.extent for axis in run) for run in runs]
    local = {axis.name for axis in kernel.axes} | {loops.ValueName.of(k) for k in loops.lookups(*formulas)}
    symbols = {a.name: a for e in (*extents, *formulas) for a in sym.atoms(e) if a.name and a.name not in local}
    sizes = [sym.size(f"n{k}", atom.lo, atom.hi) for k, atom in enumerate(symbols.values())]
    variables: dict[str, Sym] = dict(zip(symbols, sizes))
    axes = []
    for k, (run, extent) in enumerate(zip(runs, extents)):
        inner = run[0].role in (Role.REDUCE, Role.DEPTH)
        axes.append(Axis(f"{'r' if inner else 'x'}{k}", sym.substitute(extent, dict(zip(symbols, sizes))), run[0].role))
        variables.update({axis.name: 0 for axis in run[:-1]} | {run[-1].name: axes[-1].var})
    new, buffers = restate(kernel, launch.buffers, axes, variables, sizes)

    nonempty = [e for run, e in zip(runs, extents) if run[0].role in (Role.PARALLEL, Role.ROW, Role.COLUMN)]
    if kernel.kind in (Kind.SCATTER, Kind.SCAN, Kind.SORT, Kind.KEY_SORT):
        nonempty = extents
    guard = sym.product(sym.le(1, extent) for extent in nonempty)
    values = tuple(sym.from_terms({(atom,): 1}) for atom in symbols.values())
    return replace(launch, kernel=new, buffers=buffers, sizes=values, guard=guard)


def canonicalize(steps: Sequence[Step]) -> tuple[Step, ...]:
    return map_steps(steps, lambda step: canonical(step) if isinstance(step, Launch) else step)
