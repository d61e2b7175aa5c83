"""How each load and store of a kernel visits memory."""

from toolchain.compiler.ir import loops, shapes, sym
from toolchain.compiler.ir.loops import Axis, Kernel, Kind, Role
from toolchain.trace.record.statements import Access

_SHORTEST_VECTOR = 8  # neither back end runs its lanes along a shorter axis if it has a longer one
_FEW_POINTS = 64  # so few take the same time however they lie

_Accesses = dict[int, loops.Load | loops.Store]


def varying_axes(kernel: Kernel, position: int) -> list[Axis]:
    """Returns the axes over which a statement varies."""
    item = kernel.items[position]
    if isinstance(item, loops.Value):
        names = kernel.varies[position]
    else:
        names = sym.names(*item.formulas).union(*(kernel.varies[k] for k in loops.reads(item)))
    return [axis for axis in kernel.axes if axis.name in names]


def classify(kernel: Kernel, device: str) -> dict[int, Access]:
    """Returns the kind of each access, by its position in `kernel.items`."""
    accesses = {k: item for k, item in enumerate(kernel.items) if isinstance(item, loops.Load | loops.Store)}
    if kernel.with_role(Role.COLUMN):
        return {k: _in_matrix_kernel(kernel, access, device) for k, access in accesses.items()}
    is_tiny = sym.bounds(sym.product(axis.extent for axis in kernel.axes))[1] <= _FEW_POINTS
    axis = None if is_tiny else _vector_axis(kernel, accesses)
    return {k: _along(kernel, access, axis) if axis else "contiguous" for k, access in accesses.items()}


def _along(kernel: Kernel, access: loops.Load | loops.Store, axis: Axis) -> Access:
    if any(axis.name in kernel.varies[k] for k in loops.lookups(access.offset)):
        return "gathered"
    step = sym.substitute(access.offset, {axis.name: 1}) - sym.substitute(access.offset, {axis.name: 0})
    if loops.lookups(step) or abs(shapes.estimate(step)) <= 1:
        return "contiguous"
    return "strided"


def _vector_axis(kernel: Kernel, accesses: _Accesses) -> Axis | None:
    """Returns the axis along which the fewest elements lie apart. Later axes win a tie."""
    row = kernel.with_role(Role.REDUCE)[-1:]
    passes_again = kernel.kind is Kind.REDUCTION and any(effect.inner for effect in kernel.effects)
    if row and (passes_again or kernel.kind in (Kind.SORT, Kind.KEY_SORT)):
        choices = list(row)  # a row that lies apart has left the cache before the next pass over it
    else:
        choices = [*row, *reversed(kernel.with_role(Role.PARALLEL))]
    choices = [axis for axis in choices if shapes.estimate(axis.extent) >= _SHORTEST_VECTOR] or choices
    counts = {k: shapes.estimate(sym.product(axis.extent for axis in varying_axes(kernel, k))) for k in accesses}

    def elements_apart(axis: Axis) -> int:
        return sum(counts[k] for k, access in accesses.items() if _along(kernel, access, axis) != "contiguous")

    return min(choices, key=elements_apart, default=None)


def _in_matrix_kernel(kernel: Kernel, access: loops.Load | loops.Store, device: str) -> Access:
    """An operand may be contiguous along the sum or the columns, and an epilogue's access along the columns.

    A GPU turns a tile round before it stores it, so there a store may be contiguous along the rows too.
    """
    names = kernel.names_in(access.offset)
    if kernel.kind in (Kind.FOURIER, Kind.FACTOR):
        choices = list(kernel.axes)  # these transpose their blocks in any case
    else:
        choices = [*kernel.with_role(Role.REDUCE)[-1:], *kernel.with_role(Role.DEPTH, Role.COLUMN)]
        choices += kernel.with_role(Role.ROW)[-1:] if device == "cuda" and isinstance(access, loops.Store) else ()
    kinds = {_along(kernel, access, axis) for axis in choices if axis.name in names}
    if not kinds or "contiguous" in kinds:
        return "contiguous"
    return "gathered" if "gathered" in kinds else "strided"
