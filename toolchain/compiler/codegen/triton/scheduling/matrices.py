"""Recognises the accesses of a product that are plain row-major matrices, which faster hardware paths need."""

from dataclasses import dataclass

from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import Axis, Dot, Effect, Kernel, Load, Role, Store, Value, values_of

VECTOR_BYTES = 16  # the widest access of a thread, and the alignment that TMA needs
_MOST_ROWS = 2**31 - 1024


@dataclass(frozen=True)
class Matrix:
    """The elements at `start + outer * stride + inner` of a parameter."""

    param: int
    start: int
    stride: int
    outer: Axis
    inner: Axis
    vector: int  # elements in `VECTOR_BYTES`

    @property
    def is_aligned(self) -> bool:
        return self.start % self.vector == self.stride % self.vector == 0


@dataclass(frozen=True)
class Operands:
    left: Matrix  # rows by depth
    right: tuple[Matrix, ...]  # columns by depth, for each Dot


def as_matrix(kernel: Kernel, item: Value | Effect, outer: Role, inner: Role) -> Matrix | None:
    if not isinstance(item, Load | Store) or item.mask != 1 or len(kernel.axes) != 3:
        return None
    (slow,), (fast,) = kernel.with_role(outer), kernel.with_role(inner)
    start, second = (sym.substitute(item.offset, {slow.name: k, fast.name: 0}) for k in (0, 1))
    if not (isinstance(start, int) and isinstance(second, int)):
        return None
    stride = second - start
    plain = item.offset == start + slow.var * stride + fast.var and stride >= sym.bounds(fast.extent)[1]
    vector = VECTOR_BYTES // kernel.params[item.param].dtype.size
    return Matrix(item.param, start, stride, slow, fast, vector) if plain else None


def plain_operands(kernel: Kernel) -> Operands | None:
    """The operands, if each is an aligned matrix that is contiguous along the sum."""
    dots = list(values_of(kernel, Dot).values())
    reads = [(dots[0].args[0], Role.ROW), *((dot.args[1], Role.COLUMN) for dot in dots)]
    found = [as_matrix(kernel, kernel.body[k], role, Role.REDUCE) for k, role in reads]
    usable = [m for m in found if m and m.is_aligned and sym.bounds(m.outer.extent)[1] < _MOST_ROWS]
    return Operands(usable[0], tuple(usable[1:])) if len(usable) == len(found) else None


def result_matrices(kernel: Kernel) -> dict[Effect, Matrix]:
    found = {effect: as_matrix(kernel, effect, Role.ROW, Role.COLUMN) for effect in kernel.effects if not effect.inner}
    return {effect: matrix for effect, matrix in found.items() if matrix}


def misaligned_result(kernel: Kernel) -> Matrix | None:
    """The one result of a product, if its rows do not all start at a whole vector."""
    results = list(result_matrices(kernel).values())
    return results[0] if len(results) == len(kernel.effects) == 1 and not results[0].is_aligned else None
