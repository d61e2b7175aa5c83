"""How a loop kernel is vectorised and threaded. Matrix kernels are not here: their drivers block at run time."""

from dataclasses import dataclass

from toolchain.compiler.ir import loops, shapes, sym
from toolchain.compiler.ir.loops import Axis, Kernel, Kind, Role
from toolchain.compiler.ir.scalars import SCALAR_OPS

UNIT_COST = 16000  # about how much work a thread takes at a time, in the units of ScalarOp.cost
SORT_COST = 64  # for each element


@dataclass(frozen=True)
class LoopSchedule:
    vector: Axis | None  # the axis that lanes run along: a parallel axis, or the last reduce axis
    block: int  # elements of a parallel vector axis in one unit of work
    cost: int  # of one point


def value_cost(value: loops.Value) -> int:
    return SCALAR_OPS[value.name].cost if isinstance(value, loops.Apply) else int(not isinstance(value, loops.Const))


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
                rare = reduced and reduced.isdisjoint(sym.names(item.offset) | looked_up)
                cost += (0.25 if rare else 1.5 if isinstance(item, loops.Load) else 2.0) * width
    if axis.role is Role.REDUCE and kernel.kind is not Kind.REDUCTION:
        cost += width
    return cost * -(-extent // width) / extent


def schedule(kernel: Kernel, width: int) -> LoopSchedule:
    inner = kernel.with_role(Role.REDUCE)
    choices = [*inner[-1:], *(() if kernel.kind is Kind.SORT else reversed(kernel.with_role(Role.PARALLEL)))]
    for value in kernel.body:
        if isinstance(value, loops.SegmentReduction):  # all lanes must be in one segment
            ends = kernel.varies[value.args[1]] | kernel.varies[value.args[2]]
            choices = [axis for axis in kernel.with_role(Role.PARALLEL) if axis.name not in ends]
    vector = min(choices, key=lambda axis: _cost_along(kernel, axis, width), default=None)
    cost = sum(map(value_cost, kernel.body)) + 2 * len(kernel.effects) + (SORT_COST if kernel.kind is Kind.SORT else 0)
    per_element = cost * max(shapes.estimate(sym.product(axis.extent for axis in inner)), 1)
    return LoopSchedule(vector, max(UNIT_COST // per_element // 16, 1) * 16, cost)
