"""Restates a load as a box of a strided tensor, which the tensor memory accelerator (TMA) can fetch.

TMA fills what lies outside the tensor with zeros. So a convolution's padding becomes the size of a dimension.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from toolchain.compiler.codegen.triton.scheduling.estimates import typical
from toolchain.compiler.codegen.triton.scheduling.matrices import VECTOR_BYTES
from toolchain.compiler.codegen.triton.scheduling.schedule import GROUP_ROWS, Schedule, extent
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import Attend, Axis, Dot, Kernel, Load, Role, Value, lookups, values_of
from toolchain.compiler.ir.sym import Sym

COLUMN_GROUP = 32  # a product's columns are reordered within groups of this many
STOP_KEY = "stop_key"
_MOST_DIMENSIONS = 5
_LONGEST = 2**31 - 1
_MOST_BYTES = 2**37  # no operand on a Hopper GPU comes near this


@dataclass(frozen=True)
class Dimension:
    size: Sym
    stride: Sym
    coordinate: Sym  # over the kernel's axes
    box: int = 1


@dataclass(frozen=True)
class TensorMap:
    param: int
    start: Sym  # may be negative: only the elements that the coordinates reach must exist
    dimensions: tuple[Dimension, ...]  # outermost first

    @property
    def box(self) -> list[int]:
        return [dimension.box for dimension in self.dimensions]


@dataclass(frozen=True)
class RowAxis:
    """A row axis of a product, of which a tile takes `box` points that lie `period` apart.

    The period is over 1 if the operand is upsampled along the axis. Only such points read consecutive elements.
    """

    whole: Axis
    period: int
    box: int = 1

    @property
    def strided(self) -> Axis:
        return replace(self.whole, extent=self.whole.extent // self.period)

    @property
    def phase(self) -> Axis:
        return Axis(f"{self.whole.name}_phase", self.period, Role.PARALLEL)


@dataclass(frozen=True)
class ProductMaps:
    rows: tuple[RowAxis, ...]
    left: TensorMap
    right: tuple[TensorMap, ...]  # of each Dot


@dataclass(frozen=True)
class AttentionMaps:
    queries: TensorMap | None  # None if they are computed
    keys: TensorMap
    values: TensorMap


def tensor_map(kernel: Kernel, load: Value, boxes: Sequence[tuple[Axis, int]]) -> TensorMap | None:
    """Returns the map whose boxes cover that many points of each axis, or None. The last axis is the contiguous one."""
    parts = _dimensions(kernel, load, boxes)
    return parts and _with_rest(kernel, load, *parts)


def _bounded_map(kernel: Kernel, load: Value, boxes: Sequence[tuple[Axis, int]], stop: Sym) -> TensorMap | None:
    """As `tensor_map` for two axes, but the points of the first read as zeros from `stop` on, a run-time value.

    The coordinate is moved on until `stop` meets the dimension's end, and the address is moved back as far.
    """
    parts = _dimensions(kernel, load, boxes)
    if parts is None or not isinstance(load, Load) or load.mask != 1:
        return None
    (outer, inner), rest = parts
    moved = replace(outer, coordinate=outer.coordinate + outer.size - stop)
    found = _with_rest(kernel, load, [moved, inner], rest + stop * outer.stride)
    return found and replace(found, start=found.start - outer.size * outer.stride)


def row_boxes(rows: int) -> int:
    """The number of boxes of a tile's rows. Their sides are powers of two, so three consumers need one each."""
    return 3 if rows == 3 * GROUP_ROWS else 1


def product_maps(kernel: Kernel, rows: int, columns: int, reduce: int) -> ProductMaps | None:
    dots = list(values_of(kernel, Dot).values())
    left, (column,), inner = kernel.body[dots[0].args[0]], kernel.with_role(Role.COLUMN), kernel.axes[-1]
    if not isinstance(left, Load) or inner.role is not Role.REDUCE:
        return None
    axes = _with_boxes(kernel, [RowAxis(axis, _period(left, axis)) for axis in kernel.with_role(Role.ROW)], rows)
    by_phase = {axis.whole.name: axis.period * axis.strided.var + axis.phase.var for axis in axes}
    left = replace(left, offset=sym.substitute(left.offset, by_phase), mask=sym.substitute(left.mask, by_phase))
    first = tensor_map(kernel, left, [*((axis.strided, axis.box) for axis in axes), (inner, reduce)])
    rights = [_columns_map(kernel, kernel.body[dot.args[1]], [(column, columns), (inner, reduce)]) for dot in dots]
    return ProductMaps(axes, first, tuple(filter(None, rights))) if first and all(rights) else None


def tiles_ahead(depth: int) -> int:
    """For how many tiles an attention has room for the queries."""
    return 2 if depth <= 128 else 1


def attention_maps(kernel: Kernel, schedule: Schedule) -> AttentionMaps | None:
    """With a range, the values' coordinates also read `STOP_KEY`: a cache may hold anything from there on."""
    (attend,) = values_of(kernel, Attend).values()
    q, k, v = (kernel.body[position] for position in attend.args[:3])
    row, column, key, depth = kernel.axes[-4:]
    keys = tensor_map(kernel, k, [(key, schedule.reduce), (depth, schedule.depth)])
    boxes = [(key, schedule.reduce), (column, schedule.columns)]
    stop = sym.axis(STOP_KEY, key.extent + 1)
    values = _bounded_map(kernel, v, boxes, stop) if attend.key_range else tensor_map(kernel, v, boxes)
    queries = tensor_map(kernel, q, [(row, GROUP_ROWS), (depth, schedule.depth)])
    return AttentionMaps(queries, keys, values) if keys and values else None


def _period(load: Load, axis: Axis) -> int:
    divisors = {atom.args[1] for atom in sym.atoms(load.offset) if atom.kind == "div" and axis.name in atom.names}
    period = divisors.pop() if len(divisors) == 1 else 1
    return period if isinstance(period, int) and axis.extent % period == 0 else 1


def _with_boxes(kernel: Kernel, axes: Sequence[RowAxis], rows: int) -> tuple[RowAxis, ...]:
    """Shares a tile's rows out among the axes, so that there are the fewest tiles. The inner axes get most."""
    sizes = [rows >> k for k in range(rows.bit_length())]
    inside_out = (box for box in itertools.product(sizes, repeat=len(axes)) if math.prod(box) == rows)
    extents = [typical(kernel, axis.strided.extent) for axis in reversed(axes)]
    best = min(inside_out, key=lambda box: math.prod(math.ceil(n / side) for n, side in zip(extents, box)))
    return tuple(replace(axis, box=box) for axis, box in zip(axes, reversed(best)))


def _columns_map(kernel: Kernel, load: Value, boxes: Sequence[tuple[Axis, int]]) -> TensorMap | None:
    """Returns a map that fetches a product's columns in another order.

    The matrix units leave each thread two columns out of every eight. In this order, the eight that it gets out of a
    group are neighbours, so the epilogue loads and stores whole vectors.
    """
    parts = _dimensions(kernel, load, boxes)
    if parts is None or not isinstance(load, Load) or load.mask != 1:
        return None
    (column, inner), rest = parts
    if column.size % COLUMN_GROUP != 0:
        return None
    size, stride, coordinate = column.size // COLUMN_GROUP, column.stride, column.coordinate // COLUMN_GROUP
    groups = Dimension(size, stride * COLUMN_GROUP, coordinate, column.box // COLUMN_GROUP)
    pair, thread, member = (Dimension(count, step * stride, 0, count) for count, step in ((4, 2), (4, 8), (2, 1)))
    return _with_rest(kernel, load, [groups, pair, thread, member, inner], rest)


def _dimensions(kernel: Kernel, load: Value, boxes: Sequence[tuple[Axis, int]]) -> tuple[list[Dimension], Sym] | None:
    """Returns a dimension for each axis, and the part of the offset that they leave."""
    if not isinstance(load, Load) or lookups(*load.formulas) or len(sym.terms(load.mask)) != 1:
        return None
    ((tests, _),) = sym.terms(load.mask).items()
    names = {axis.name for axis, _ in boxes}
    if any(test.kind != "nonneg" or len(test.names & names) != 1 for test in tests):
        return None
    dimensions, rest = [], load.offset
    for axis, box in boxes:
        line = sym.linear(load.offset, axis.name)
        reach = _reach(kernel, axis, [test.args[0] for test in tests if axis.name in test.names])
        if line is None or reach is None or not sym.names(line[0]).isdisjoint(a.name for a in kernel.axes):
            return None
        stride = line[0] if axis.var != 0 else VECTOR_BYTES // load.dtype.size
        dimensions.append(Dimension(reach[0], stride, reach[1], box))
        rest -= stride * reach[1]
    return (dimensions, rest) if names.isdisjoint(sym.names(rest)) else None


def _reach(kernel: Kernel, axis: Axis, tests: Sequence[Sym]) -> tuple[Sym, Sym] | None:
    """Returns a size and a coordinate that lies within it just where none of the `tests` is negative."""
    if not tests:
        return axis.extent, axis.var
    if axis.role in (Role.REDUCE, Role.DEPTH):  # a sum relies on zeros past the axis's own end
        return None
    slopes = [line[0] if (line := sym.linear(test, axis.name)) else None for test in tests]
    by_sign = {slope > 0: (abs(slope), test) for slope, test in zip(slopes, tests) if isinstance(slope, int)}
    if len(by_sign) != len(tests) or len({step for step, _ in by_sign.values()}) != 1:
        return None
    step = next(iter(by_sign.values()))[0]
    loops = {atom.name: 0 for test in tests for atom in sym.atoms(test) if atom.name and atom.limit is not None}
    index = by_sign[True][1] if True in by_sign else sym.substitute(by_sign[False][1], loops) - by_sign[False][1]
    last = index + by_sign[False][1] if False in by_sign else sym.upper(index)
    if last is None or not sym.names(last) <= sym.names(*kernel.sizes) or (last + 1) % step != 0:
        return None
    return ((last + 1) // step, index // step) if True in by_sign or sym.proves_nonneg(index) else None


def _is_positive(kernel: Kernel, e: Sym) -> bool:
    """Whether the formula is at least 1 in every launch. None is made over an empty result."""
    points = extent(kernel.with_role(Role.PARALLEL, Role.ROW, Role.COLUMN))
    needed = (size for size in kernel.sizes if sym.substitute(points, {str(size): 0}) == 0)
    return sym.proves_nonneg(sym.substitute(e, {str(n): sym.size(str(n), max(n.lo, 1), n.hi) for n in needed}) - 1)


def _with_rest(kernel: Kernel, load: Value, dimensions: list[Dimension], rest: Sym) -> TensorMap | None:
    """Returns the map, if TMA can take it. `rest` gets a dimension, or where none is left, joins the contiguous one."""
    assert isinstance(load, Load)
    vector, (lowest, highest) = VECTOR_BYTES // load.dtype.size, sym.bounds(rest)
    *outer, inner = dimensions
    aligned = all(e % vector == 0 for e in (rest, *(dimension.stride for dimension in outer)))
    if not aligned or inner.stride != 1 or sym.as_atom(inner.coordinate) is None or lowest < -_LONGEST:
        return None
    if not all(_is_positive(kernel, d.size) and _is_positive(kernel, d.stride) and d.box <= 256 for d in dimensions):
        return None
    start = int(lowest) // vector * vector
    step = math.gcd(*sym.terms(rest - start).values())
    if rest != start and len(dimensions) < _MOST_DIMENSIONS:
        if step * (_LONGEST + 1) < min(highest - start + 2 * step, _MOST_BYTES // load.dtype.size):
            return None
        outer.insert(0, Dimension(_LONGEST, step, (rest - start) // step))
    elif rest != start:
        if inner.size % inner.box != 0 or highest - start + sym.bounds(inner.size)[1] > _LONGEST:
            return None
        inner = replace(inner, size=_LONGEST, coordinate=inner.coordinate + rest - start)
    return TensorMap(load.param, start, (*outer, inner)) if len(dimensions) <= _MOST_DIMENSIONS else None
