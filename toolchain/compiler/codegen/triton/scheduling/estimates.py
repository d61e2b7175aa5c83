"""Estimates a kernel's sizes and memory traffic at build time, when dynamic sizes are not known."""

from collections import Counter
from collections.abc import Mapping

from toolchain.compiler.codegen.triton.scheduling.schedule import extent
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import (
    Kernel,
    Load,
    Role,
    Store,
    lookups,
    steps_by_one,
    values_of,
)
from toolchain.compiler.ir.sym import Sym

_TYPICAL_SIZE = 256  # of a dynamic size, as far as its range allows


def typical(kernel: Kernel, e: Sym) -> int:
    """Returns the formula's value, at least 1, with each dynamic size as near `_TYPICAL_SIZE` as its range allows."""
    sizes = {str(size): int(min(max(_TYPICAL_SIZE, size.lo), size.hi)) for size in kernel.sizes}
    return max(1, int(sym.bounds(sym.substitute(e, sizes))[1]))


def typical_count(kernel: Kernel, *roles: Role) -> int:
    """Returns the typical number of points of the axes with these roles."""
    return typical(kernel, extent(kernel.with_role(*roles)))


def largest_count(kernel: Kernel, *roles: Role) -> float:
    """Returns an upper bound on the number of points of the axes with these roles. It may be infinite."""
    return sym.bounds(extent(kernel.with_role(*roles)))[1]


def contiguous_axes(kernel: Kernel) -> Mapping[str, int]:
    """Returns, for each axis, the bytes of the accesses that are contiguous along it, in falling order."""
    accesses = [(load.offset, load.dtype) for load in values_of(kernel, Load).values()]
    accesses += [(e.offset, kernel.params[e.param].dtype) for e in kernel.effects if isinstance(e, Store)]
    traffic: Counter[str] = Counter()
    for offset, dtype in accesses:
        names = sym.names(offset).union(*(kernel.varies[k] for k in lookups(offset)))
        axes = [axis for axis in kernel.axes if axis.name in names]
        if axis := next((axis for axis in reversed(axes) if steps_by_one(offset, axis)), None):
            traffic[axis.name] += dtype.size * typical(kernel, extent(tuple(axes)))
    return dict(traffic.most_common())
