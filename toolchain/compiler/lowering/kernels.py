"""Builds the loop kernel of one root. Formulas still read the program's size symbols, and nothing is fused yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MappingProxyType

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import loops, scalars, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.loops import Axis, Kind, Role
from toolchain.compiler.ir.plan import Buffer, Failure, Launch, Space
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.lowering.ops import MergeRuns, SortKeys
from toolchain.compiler.lowering.scalar_body import ScalarBody

MEMORY_COST = 2  # of storing one element, in the units of ScalarOp.cost
SORT_COST = 16

# Returns a root's buffer. It is given the order of dimensions that the kernel writes best, and may choose another.
Allocate = Callable[[Sequence[int]], Buffer]


@dataclass(frozen=True)
class Destination:
    """Where the elements of a value go: `start` plus their index times `strides`."""

    buffer: Buffer
    strides: Shape
    start: Sym = 0


def _axes(shape: Shape, role: Role, prefix: str = "x") -> list[Axis]:
    return [Axis(f"{prefix}{d}", extent, role) for d, extent in enumerate(shape)]


def _point(axes: Sequence[Axis]) -> Shape:
    return tuple(axis.var for axis in axes)


def _estimated_stride(offset: Sym, axis: Axis) -> int:
    """About how far an offset moves when the axis advances by one."""
    if parts := sym.linear(offset, axis.name):
        return abs(shapes.estimate(parts[0]))
    origin: dict[str, Sym] = {a.name: 0 for a in sym.atoms(offset) if a.name and a.limit is not None}
    steps = (sym.substitute(offset, {**origin, axis.name: k}) - sym.substitute(offset, origin) for k in (1, 2, 4, 64))
    return next((abs(shapes.estimate(step)) for step in steps if step != 0), 0)


def _order_of(offset: Sym, axes: Sequence[Axis]) -> list[int]:
    """Returns the positions of `axes` by falling stride in `offset`. Axes that it does not read keep their place."""
    read = [d for d, axis in enumerate(axes) if axis.name in sym.names(offset)]
    ranked = iter(sorted(read, key=lambda d: -_estimated_stride(offset, axes[d])))
    return [next(ranked) if d in read else d for d in range(len(axes))]


def _reading_order(scalar: ScalarBody, axes: Sequence[Axis]) -> list[int]:
    """Returns the order of `axes` in memory, outermost first, for the load that reads the most of them."""
    names = {axis.name for axis in axes}
    offsets = [value.offset for value in scalar.body.values if isinstance(value, loops.Load)]
    return _order_of(max(offsets, key=lambda offset: len(sym.names(offset) & names), default=0), axes)


def _by_role(axes: Sequence[Axis]) -> list[Axis]:
    return sorted(axes, key=lambda axis: list(Role).index(axis.role))


def _launch(
    scalar: ScalarBody, kind: Kind, axes: Sequence[Axis], effect: loops.Effect, points: Sym, flops: Sym = 0
) -> Launch:
    """The launch of a kernel with one effect. `points` is how often each value of the body is computed.

    The root is the node that was charged last. It is the origin of each statement that has none yet.
    """
    count, root, buffers = shapes.estimate(points), scalar.last_charged, tuple(scalar.body.buffers)
    written = buffers[effect.param] if isinstance(effect, loops.Store) else None
    layout = written.layout if written else ""
    forced = layout if written and written.space is Space.OUTPUT else ""  # it orders the loops, and so every access
    origins = [loops.Origin(value.origin.node or root, forced or value.origin.layout) for value in scalar.body.values]
    origins.append(loops.Origin(root, layout))
    return Launch(
        kernel=scalar.body.kernel(kind, _by_role(axes), [effect]).with_origins(origins),
        buffers=buffers,
        costs=tuple((name, cost * count) for name, cost in scalar.costs.items()),
        flops=flops if flops != 0 else points * sum(isinstance(v, loops.Compound) for v in scalar.body.values),
    )


def _store(scalar: ScalarBody, buffer: Buffer, index: Shape, value: int, inner: bool = False) -> loops.Store:
    return loops.Store(scalar.body.param(buffer), shapes.flatten(index, buffer.strides), value, inner=inner)


def copy(scalar: ScalarBody, source: Node | Buffer, to: Destination | Allocate, owner: Node) -> Launch:
    """Returns a pointwise launch that stores `source`. Its cost is charged to `owner`.

    A node that has no buffer yet is computed. `to` is either a place, or a function that allocates one.
    """
    shape = source.shape
    if isinstance(to, Destination):  # an expanded output holds each element once
        shape = tuple(1 if stride == 0 else extent for extent, stride in zip(shape, to.strides))
    axes = _axes(shape, Role.PARALLEL)
    index = _point(axes)
    value = scalar.load(source, index) if isinstance(source, Buffer) else scalar.read(source, index)
    scalar.charge(owner, MEMORY_COST)
    if not isinstance(to, Destination):
        buffer = to(_reading_order(scalar, axes))
        to = Destination(buffer, buffer.strides)
    offset = to.start + shapes.flatten(index, to.strides)
    store = loops.Store(scalar.body.param(to.buffer), offset, value)
    return _launch(scalar, Kind.POINTWISE, [axes[d] for d in _order_of(offset, axes)], store, sym.product(shape))


def assertion(scalar: ScalarBody, node: Node) -> tuple[Launch, Failure]:
    assert isinstance(node.op, g.Assert)
    axes = _axes(node.args[0].shape, Role.PARALLEL)
    condition, *detail = (scalar.read(arg, shapes.broadcast_index(arg.shape, _point(axes))) for arg in node.args)
    scalar.charge(node, 1)
    effect = loops.Require(condition, 0, detail[0] if detail else None)
    launch = _launch(scalar, Kind.POINTWISE, axes, effect, sym.product(node.args[0].shape))
    return launch, Failure(node.op.message, node.origins[0], node.op.index)


def scatter(scalar: ScalarBody, node: Node, buffer: Buffer) -> Launch:
    """Writes the source into `buffer`, which already holds the base."""
    op, (_, source, *lookups) = node.op, node.args
    assert isinstance(op, g.Scatter)
    # Two points cannot collide if they differ along a dimension that alone decides some index of the base.
    separating = {
        name
        for formula in op.index
        if len(sym.names(formula)) == 1
        for name in sym.names(formula)
        if sym.linear(formula, name)
    }
    distinct = op.one_to_one or (not lookups and op.combine == "set")
    roles = [Role.PARALLEL if distinct or f"i{d}" in separating else Role.REDUCE for d in range(len(source.shape))]
    axes = [Axis(f"x{d}", extent, role) for d, (extent, role) in enumerate(zip(source.shape, roles))]
    variables = scalar.variables(lookups, _point(axes))
    offset = shapes.flatten([sym.substitute(formula, variables) for formula in op.index], buffer.strides)
    value = scalar.read(source, _point(axes))
    scalar.charge(node, 2 * MEMORY_COST)
    store = loops.Store(scalar.body.param(buffer), offset, value, sym.substitute(op.mask, variables), True, op.combine)
    return _launch(scalar, Kind.SCATTER, axes, store, sym.product(source.shape))


def along_rows(scalar: ScalarBody, node: Node, allocate: Allocate) -> Launch:
    """Returns the launch of a reduction, a scan or a sort."""
    op, (x,) = node.op, node.args
    assert isinstance(op, g.Reduce | g.Scan | g.ArgSort)
    dims = op.dims if isinstance(op, g.Reduce) else (op.dim,)
    axes = [Axis(f"x{d}", extent, Role.REDUCE if d in dims else Role.PARALLEL) for d, extent in enumerate(x.shape)]
    index = _point(axes)
    operand = (scalar.read(x, index),)
    order = _reading_order(scalar, axes)
    buffer, body = allocate(order), scalar.body
    scalar.charge(node, SORT_COST if isinstance(op, g.ArgSort) else MEMORY_COST)
    ordered = [axes[d] for d in order]
    if isinstance(op, g.Reduce):
        kind, value = Kind.REDUCTION, body.add(loops.Reduction(node.dtype, operand, op.kind))
        store = _store(scalar, buffer, shapes.broadcast_index(node.shape, index), value)
        if op.kind in scalars.ARG_REDUCTIONS:
            ordered = [axis for axis in ordered if axis.role is Role.PARALLEL] + [axes[d] for d in dims]
    elif isinstance(op, g.Scan):
        kind, value = Kind.SCAN, body.add(loops.Running(node.dtype, operand, op.kind))
        store = _store(scalar, buffer, index, value, inner=True)
    else:
        kind, value = Kind.SORT, body.add(loops.Ranking(node.dtype, operand, op.descending))
        wanted = sym.lt(index[op.dim], node.shape[op.dim])
        store = loops.Store(body.param(buffer), shapes.flatten(index, buffer.strides), value, wanted, inner=True)
    return _launch(scalar, kind, ordered, store, sym.product(x.shape))


def key_sort(scalar: ScalarBody, node: Node, allocate: Allocate) -> Launch:
    axes = [*_axes(node.shape[:-1], Role.PARALLEL), Axis("r0", node.shape[-1], Role.REDUCE)]
    operands = tuple(scalar.read(x, shapes.broadcast_index(x.shape, _point(axes))) for x in node.args)
    op = node.op
    value = (
        loops.Merged(node.dtype, operands, op.unit) if isinstance(op, MergeRuns) else loops.Sorted(node.dtype, operands)
    )
    scalar.charge(node, SORT_COST)
    store = _store(scalar, allocate(range(len(axes))), _point(axes), scalar.body.add(value), inner=True)
    return _launch(scalar, Kind.KEY_SORT, axes, store, sym.product(node.shape))


def segments(scalar: ScalarBody, node: Node, allocate: Allocate) -> Launch:
    op, (x, *limits), body = node.op, node.args, scalar.body
    assert isinstance(op, g.ReduceSegments)
    (segment, column), row = _axes(node.shape, Role.PARALLEL), Axis("r0", x.shape[0], Role.REDUCE)

    def clamped(limit: Node) -> int:
        low = body.add(
            loops.Apply(DType.I64, (scalar.read(limit, (segment.var,)), body.const(0, DType.I64)), "maximum")
        )
        return body.add(loops.Apply(DType.I64, (low, body.add(loops.Index(DType.I64, row.extent))), "minimum"))

    operands = (scalar.read(x, (row.var, column.var)), *map(clamped, limits))
    scalar.charge(node, MEMORY_COST)
    value = body.add(loops.SegmentReduction(node.dtype, operands, op.kind))
    store = _store(scalar, allocate((0, 1)), (segment.var, column.var), value)
    return _launch(scalar, Kind.SEGMENTS, [segment, column, row], store, sym.product(x.shape))


def fourier(scalar: ScalarBody, node: Node, allocate: Allocate) -> Launch:
    op, signal = node.op, node.args[0]
    assert isinstance(op, g.Fourier) and isinstance(op.length, int)
    batch = _axes(node.shape[:-1], Role.PARALLEL)
    column, point = Axis("c0", node.shape[-1], Role.COLUMN), Axis("r0", signal.shape[-1], Role.REDUCE)
    operands = tuple(scalar.read(part, _point([*batch, point])) for part in node.args)
    order = _reading_order(scalar, [*batch, point])
    value = scalar.body.add(loops.Fourier(node.dtype, operands, op))
    store = _store(scalar, allocate(order), _point([*batch, column]), value)
    axes = [*(batch[d] for d in order if d < len(batch)), column, point]
    return _matrix_launch(scalar, node, Kind.FOURIER, axes, store, op.length.bit_length())


def factor(scalar: ScalarBody, node: Node, allocate: Allocate) -> Launch:
    op, (x, *triangle) = node.op, node.args
    assert isinstance(op, g.Factor)
    batch = _axes(node.shape[:-2], Role.PARALLEL)
    row, column = Axis("m0", node.shape[-2], Role.ROW), Axis("c0", node.shape[-1], Role.COLUMN)
    point = Axis("r0", row.extent if triangle else 1, Role.REDUCE)
    index = _point([*batch, row, column])
    operands = [scalar.padded(x, index, sym.lt(column.var, x.shape[-1]), g.Full(0))]
    operands += [scalar.read(a, _point([*batch, row, point])) for a in triangle]
    value = scalar.body.add(loops.Factored(node.dtype, tuple(operands), op))
    store = _store(scalar, allocate(range(len(node.shape))), index, value)
    depth = sym.ceildiv(row.extent if triangle else column.extent, 2)
    return _matrix_launch(scalar, node, Kind.FACTOR, [*batch, row, column, point], store, depth)


def _matrix_launch(
    scalar: ScalarBody, node: Node, kind: Kind, axes: Sequence[Axis], store: loops.Store, depth: Sym
) -> Launch:
    """The launch of a matrix kernel. `depth` is the number of multiply-adds per element of the result."""
    scalar.charge(node, max(shapes.estimate(depth), 1))
    points = sym.product(node.shape)
    return _launch(scalar, kind, axes, store, points, 2 * points * depth)


def matmul(scalar: ScalarBody, node: Node, allocate: Allocate) -> Launch:
    op, (a, b) = node.op, node.args
    assert isinstance(op, g.Matmul)
    split = len(b.shape) - 2
    batch, rows = _axes(a.shape[:split], Role.PARALLEL), _axes(a.shape[split:-1], Role.ROW, "m")
    column, depth = Axis("c0", node.shape[-1], Role.COLUMN), Axis("r0", a.shape[-1], Role.REDUCE)
    operands = scalar.read(a, _point([*batch, *rows, depth])), scalar.read(b, _point([*batch, depth, column]))
    value = scalar.body.add(loops.Dot(node.dtype, operands, op.panel, op.encoding))
    store = _store(scalar, allocate(range(len(node.shape))), _point([*batch, *rows, column]), value)
    axes = [*batch, *(rows or _axes((1,), Role.ROW, "m")), column, depth]
    return _matrix_launch(scalar, node, Kind.CONTRACTION, axes, store, depth.extent)


def grouped_matmul(scalar: ScalarBody, node: Node, allocate: Allocate) -> Launch:
    op, (a, b, ends) = node.op, node.args
    assert isinstance(op, g.GroupedMatmul)
    row, column = Axis("m0", node.shape[0], Role.ROW), Axis("c0", node.shape[1], Role.COLUMN)
    depth, groups = Axis("r0", a.shape[1], Role.REDUCE), Axis("d0", b.shape[0], Role.DEPTH)
    group = scalar.body.add(loops.RowGroup(DType.I64, (scalar.read(ends, (groups.var,)),)))
    operands = scalar.read(a, _point([row, depth])), scalar.read(b, (loops.value_of(group), depth.var, column.var))
    value = scalar.body.add(loops.Dot(node.dtype, (*operands, group), op.panel, op.encoding))
    store = _store(scalar, allocate((0, 1)), _point([row, column]), value)
    return _matrix_launch(scalar, node, Kind.CONTRACTION, [row, column, depth, groups], store, depth.extent)


def conv(scalar: ScalarBody, node: Node, allocate: Allocate) -> Launch:
    op, (x, w) = node.op, node.args
    assert isinstance(op, g.Conv)
    group, column = Axis("x0", op.groups, Role.PARALLEL), Axis("c0", node.shape[1] // op.groups, Role.COLUMN)
    rows = _axes((node.shape[0], *node.shape[2:]), Role.ROW, "m")
    depth = _axes((*w.shape[2:], w.shape[1]), Role.REDUCE, "r")
    (batch, *positions), (*window, channel) = _point(rows), _point(depth)
    index, inside = op.source(x.shape, tuple(positions), tuple(window))
    out = group.var * column.extent + column.var
    a = scalar.padded(x, (batch, group.var * w.shape[1] + channel, *index), inside, g.Full(op.fill))
    operands = a, scalar.read(w, (out, channel, *window))
    value = scalar.body.add(loops.Dot(node.dtype, operands, op.panel, op.encoding))
    store = _store(scalar, allocate((0, *range(2, len(node.shape)), 1)), (batch, out, *positions), value)
    return _matrix_launch(
        scalar, node, Kind.CONTRACTION, [group, *rows, column, *depth], store, sym.product(w.shape[1:])
    )


def attention(scalar: ScalarBody, node: Node, allocate: Allocate) -> Launch:
    op, (q, k, *_) = node.op, node.args
    assert isinstance(op, g.Attention)
    batch = _axes(node.shape[:-2], Role.PARALLEL)
    row, column = Axis("m0", node.shape[-2], Role.ROW), Axis("c0", node.shape[-1], Role.COLUMN)
    key, depth = Axis("r0", k.shape[-2], Role.REDUCE), Axis("d0", q.shape[-1], Role.DEPTH)
    reads = zip(node.args, ((row, depth), (key, depth), (key, column), *[(row, key)] * 5))
    operands = tuple(scalar.read(x, shapes.broadcast_index(x.shape, _point([*batch, *last]))) for x, last in reads)
    attend = loops.Attend(node.dtype, operands, op.scale, op.causal)
    if isinstance(op, g.WrittenAttention):
        attend = loops.WrittenAttend(node.dtype, operands, op.scale, op.causal, op.steps)
    elif isinstance(op, g.FlexAttention):
        attend = loops.FlexAttend(node.dtype, operands, op.scale, op.causal, op.statistic)
    value = scalar.body.add(attend)
    store = _store(scalar, allocate(range(len(node.shape))), _point([*batch, row, column]), value)
    per_element = key.extent * sym.ceildiv(depth.extent + column.extent, column.extent)
    return _matrix_launch(scalar, node, Kind.ATTENTION, [*batch, row, column, key, depth], store, per_element)


_BUILDERS = MappingProxyType(
    dict.fromkeys((g.Reduce, g.Scan, g.ArgSort), along_rows)
    | dict.fromkeys((SortKeys, MergeRuns), key_sort)
    | dict.fromkeys((g.Cholesky, g.Lu, g.SolveTriangular), factor)
    | dict.fromkeys((g.Attention, g.WrittenAttention, g.FlexAttention), attention)
    | {g.ReduceSegments: segments, g.Fourier: fourier}
    | {g.Matmul: matmul, g.GroupedMatmul: grouped_matmul, g.Conv: conv}
)


def builder_for(op: g.Op) -> Callable[[ScalarBody, Node, Allocate], Launch] | None:
    """The function that builds the kernel of an operator with an aggregate, or None for any other operator."""
    return _BUILDERS.get(type(op))
