"""Recognises a reduction over a window that slides along an image whose channels are contiguous."""

from dataclasses import dataclass

from toolchain.compiler.codegen.triton.scheduling.estimates import contiguous_axes
from toolchain.compiler.ir import scalars, sym
from toolchain.compiler.ir.loops import Axis, Kernel, Kind, Load, Reduction, Role, values_of

_WIDEST = 16


@dataclass(frozen=True)
class Window:
    channels: Axis
    along: Axis  # the parallel axis along which neighbouring windows overlap
    across: Axis  # the reduce axis that runs the same way
    others: tuple[Axis, ...]  # the remaining parallel axes


def sliding_window(kernel: Kernel) -> Window | None:
    reductions, parallel, across = values_of(kernel, Reduction), kernel.with_role(Role.PARALLEL), kernel.axes[-1:]
    if kernel.kind is not Kind.REDUCTION or len(reductions) != 1 or len(parallel) < 2:
        return None
    ((_, reduction),), (*others, along, channels) = reductions.items(), parallel
    width = across[0].extent
    if reduction.kind in scalars.ARG_REDUCTIONS or any(effect.inner for effect in kernel.effects):
        return None
    if next(iter(contiguous_axes(kernel)), "") != channels.name or not isinstance(width, int) or width > _WIDEST:
        return None

    def overlaps(load: Load) -> bool:
        moved = sym.substitute(load.offset, {along.name: along.var + 1})
        shifted = (sym.substitute(load.offset, {across[0].name: across[0].var + k}) for k in range(1, width))
        return moved != load.offset and moved in shifted

    terms = (kernel.body[k] for k in kernel.needed_for(reduction.args))
    found = any(isinstance(value, Load) and overlaps(value) for value in terms)
    return Window(channels, along, across[0], tuple(others)) if found else None
