"""How a loop kernel is vectorised and threaded. Matrix kernels are not here: their drivers block at run time."""

from dataclasses import dataclass

from toolchain.compiler.codegen.cpp.windows import Window, find_window
from toolchain.compiler.ir import loops, shapes, sym
from toolchain.compiler.ir.loops import Axis, Kernel, Kind, Role
from toolchain.compiler.ir.scalars import ARG_REDUCTIONS, SCALAR_OPS

UNIT_COST = 16000  # about how much work a thread takes at a time, in the units of ScalarOp.cost
FEWEST_JAMMED_TERMS, MOST_JAMMED_VALUES = 16, 32
FEWEST_SLIDING, MOST_COPIES = 4, 8
SORT_COST = 64  # for each element


@dataclass(frozen=True)
class LoopSchedule:
    vector: Axis | None  # the axis that lanes run along: a parallel axis, or the last reduce axis
    block: int  # elements of a parallel vector axis in one unit of work
    cost: int  # of one point
    jammed: Axis | None = None  # a parallel axis of which `copies` points go through the reduce loops together
    copies: int = 1
    # A parallel axis along which some accesses are contiguous. They are transposed in squares of registers.
    across: Axis | None = None
    window: Window | None = None  # that slides along `jammed`, whose extent `copies` then need not divide


def value_cost(value: loops.Value) -> int:
    return SCALAR_OPS[value.name].cost if isinstance(value, loops.Apply) else int(not isinstance(value, loops.Const))


def row_length(kernel: Kernel) -> sym.Sym:
    """Returns the number of terms in one result: the points of the reduce axes, or a segment's average length."""
    points = sym.product(axis.extent for axis in kernel.with_role(Role.REDUCE))
    for value in loops.values_of(kernel, loops.SegmentReduction).values():
        points = sym.ceildiv(
            points, sym.product(a.extent for a in kernel.axes if a.name in kernel.varies[value.args[1]])
        )
    return points


def _cost_along(kernel: Kernel, axis: Axis, width: int) -> float:
    """The cost of one point if lanes run along this axis."""
    extent = max(shapes.estimate(axis.extent), 1)
    reduced = {a.name for a in kernel.with_role(Role.REDUCE)}
    lanes = {axis.name: sym.axis("q", sym.ceildiv(axis.extent, width)) * width + sym.axis("l", min(width, extent))}
    cost = float(sum(map(value_cost, kernel.body)))
    for item in kernel.items:
        if isinstance(item, loops.Load | loops.Store):
            looked_up = frozenset[str]().union(*(kernel.varies[k] for k in loops.lookups(*item.formulas)))
            parts = sym.linear(sym.substitute(item.offset, lanes), "l")
            steps = (-1, 0, 1, 2) if isinstance(item, loops.Load) and item.dtype.size == 4 else (0, 1)
            if axis.name in looked_up or parts is None or parts[0] not in steps:
                outside_row_loop = reduced and reduced.isdisjoint(sym.names(item.offset) | looked_up)
                cost_per_lane = 1.5 if isinstance(item, loops.Load) else 2.0
                cost += (0.25 if outside_row_loop else cost_per_lane) * width
    if axis.role is Role.REDUCE and kernel.kind is not Kind.REDUCTION:
        cost += width
    return cost * -(-extent // width) / extent


def _step(access: loops.Load | loops.Store, axis: Axis) -> sym.Sym | None:
    parts = sym.linear(access.offset, axis.name)
    return parts[0] if parts else None


def slides_with(kernel: Kernel, tap: Axis, position: Axis) -> bool:
    """Whether some load moves as far along one axis as along the other, as it does in a sliding window."""
    loads = loops.values_of(kernel, loops.Load).values()
    return any(_step(load, tap) == _step(load, position) not in (0, None) for load in loads)


def transposed(kernel: Kernel, vector: Axis, across: Axis) -> list[int]:
    """The positions in `kernel.items` of the accesses that are contiguous along `across`, and not along `vector`."""
    return [
        k
        for k, item in enumerate(kernel.items)
        if isinstance(item, loops.Load | loops.Store)
        if kernel.params[item.param].dtype.size == 4 and not loops.lookups(*item.formulas)
        if _step(item, across) == 1 and _step(item, vector) not in (0, 1, None)
    ]


def _transposing_axis(kernel: Kernel, vector: Axis, width: int) -> Axis | None:
    """For a pointwise kernel that transposes: the axis along which most of its scattered accesses are contiguous."""
    if kernel.kind is not Kind.POINTWISE:
        return None
    long = [axis for axis in kernel.axes if shapes.estimate(axis.extent) >= width // 2]
    best = max(long, key=lambda axis: len(transposed(kernel, vector, axis)), default=None)
    return best if best and vector in long and transposed(kernel, vector, best) else None


def _can_jam(kernel: Kernel, vector: Axis) -> bool:
    reductions = loops.values_of(kernel, loops.Reduction).values()
    if kernel.kind is not Kind.REDUCTION or vector.role is not Role.PARALLEL or len(reductions) != 1:
        return False
    if any(effect.inner for effect in kernel.effects) or any(r.kind in ARG_REDUCTIONS for r in reductions):
        return False
    return len(kernel.body) <= MOST_JAMMED_VALUES


def _sliding(kernel: Kernel, vector: Axis) -> tuple[Window, int] | None:
    """Returns a window and how many of its positions are reduced together. The last group may overlap another."""
    for axis in reversed(kernel.with_role(Role.PARALLEL)):
        least, extent = sym.bounds(axis.extent)[0], shapes.estimate(axis.extent)
        if axis is not vector and least >= FEWEST_SLIDING and (window := find_window(kernel, axis, vector)):
            costs = {n: -(-extent // n) * (n + 2) for n in range(int(min(least, MOST_COPIES)), FEWEST_SLIDING - 1, -1)}
            return window, min(costs, key=costs.__getitem__)
    return None


def _unroll_and_jam(kernel: Kernel, vector: Axis) -> tuple[Axis | None, int]:
    """Returns the parallel axis of which several points are reduced together, and how many, or (None, 1).

    Sums that run side by side hide each other's latency, and share the loads that they have in common. Short
    ones gain only if their results are stored across the lanes: neighbouring points then fill a cache line together.
    """
    reductions = loops.values_of(kernel, loops.Reduction).values()
    terms = sym.product(axis.extent for axis in kernel.with_role(Role.REDUCE))
    axes = kernel.with_role(Role.PARALLEL)
    if shapes.estimate(terms) < FEWEST_JAMMED_TERMS:
        axes = tuple(axis for axis in axes if any(k >= len(kernel.body) for k in transposed(kernel, vector, axis)))
    looped = kernel.needed_for([k for reduction in reductions for k in reduction.args])
    vector_loads = [kernel.varies[k] for k in looped if isinstance(kernel.body[k], loops.Load)]
    vector_loads = [names for names in vector_loads if vector.name in names]
    choices = [
        (axis, copies)
        for axis in reversed(axes)
        if axis is not vector and isinstance(axis.extent, int)
        for copies in range(MOST_COPIES, 1, -1)
        if axis.extent % copies == 0
    ]
    return max(choices, key=lambda c: sum(c[0].name not in names for names in vector_loads), default=(None, 1))


def _is_as_good(kernel: Kernel, jammed: Axis, window: Window) -> bool:
    """Whether plain jamming shares as many loads as the window would.

    It does if the input stays the same along that axis, as for a group's outputs. With no padding in the way, the C++
    compiler also finds the window's equal loads itself.
    """
    if jammed is window.position:
        return not window.line_tests and not window.end_tests
    return all(jammed.name not in kernel.varies[k] for k in window.sliding)


def schedule(kernel: Kernel, width: int) -> LoopSchedule:
    """Chooses the vector axis with the least estimated cost, and the size of a thread's unit of work."""
    inner = kernel.with_role(Role.REDUCE)
    choices = [*inner[-1:], *(() if kernel.kind is Kind.SORT else reversed(kernel.with_role(Role.PARALLEL)))]
    for value in kernel.body:
        if isinstance(value, loops.SegmentReduction):  # all lanes must be in one segment
            ends = kernel.varies[value.args[1]] | kernel.varies[value.args[2]]
            choices = [axis for axis in kernel.with_role(Role.PARALLEL) if axis.name not in ends]
    vector = min(choices, key=lambda axis: _cost_along(kernel, axis, width), default=None)
    cost = sum(map(value_cost, kernel.body)) + 2 * len(kernel.effects) + (SORT_COST if kernel.kind is Kind.SORT else 0)
    per_element = cost * max(shapes.estimate(row_length(kernel)), 1)
    block = max(UNIT_COST // per_element // 16, 1) * 16
    if vector and (across := _transposing_axis(kernel, vector, width)):
        return LoopSchedule(vector, max(block // 256, 1) * 16, cost, copies=width, across=across)
    if not (vector and _can_jam(kernel, vector)):
        return LoopSchedule(vector, block, cost)
    jammed, copies = _unroll_and_jam(kernel, vector)
    if (slid := _sliding(kernel, vector)) and not (jammed and _is_as_good(kernel, jammed, slid[0])):
        return LoopSchedule(vector, block, cost, slid[0].position, slid[1], window=slid[0])
    return LoopSchedule(vector, block, cost, jammed, copies)
