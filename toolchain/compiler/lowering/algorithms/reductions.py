"""Reductions and scans, which take two stages where rows are long and few, and the operators that are built on them."""

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import scalars, shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.target import Target

_SHORTEST_CHUNK = 256
_HELD_CHUNK = 128


def _needs_two_stages(target: Target, rows: Sym, length: Sym) -> bool:
    long = target.split_length * (1 if isinstance(length, int) else 16)
    return shapes.estimate(rows) < target.min_rows and sym.bounds(length)[1] >= long


def _chunk_length(target: Target) -> int:
    return max(target.split_length // 4, 2)


def reduce(b: Builder, target: Target, kind: str, x: Node, dims: tuple[int, ...]) -> Node:
    kept = [d for d in range(len(x.shape)) if d not in dims]
    rows, length = sym.product(x.shape[d] for d in kept), sym.product(x.shape[d] for d in dims)
    if not _needs_two_stages(target, rows, length):
        return b.reduce(kind, x, dims)
    if target.device == "cpu" and kind not in scalars.ARG_REDUCTIONS:
        # Whole dimensions make better chunks: a flat position costs divisions in every lane if an operand is strided.
        for count in range(1, len(dims)):
            parts, rest = (sym.product(x.shape[d] for d in some) for some in (dims[:count], dims[count:]))
            if sym.bounds(rows * parts)[0] >= target.min_rows and sym.bounds(rest)[0] >= _SHORTEST_CHUNK:
                return b.reduce(kind, b.reduce(kind, x, dims[count:]), dims[:count])

    chunk = _chunk_length(target)
    lined = b.reshape(b.permute(x, [*kept, *dims]), [*(x.shape[d] for d in kept), length])
    chunks = b.chunks(lined, chunk, scalars.identity(kind, x.dtype))
    partial = b.reduce(scalars.ARG_REDUCTIONS.get(kind, kind), chunks, [len(kept) + 1])
    result = b.reduce(kind, partial, [len(kept)])
    if kind in scalars.ARG_REDUCTIONS:
        inside = b.reduce(kind, chunks, [len(kept) + 1])
        outer = shapes.axes(lined.shape[:-1])
        picked = b.view(inside, result.shape, (*outer, g.looked_up(0), 0), lookups=[result])
        result = b.pointwise("add", b.pointwise("mul", result, chunk), picked)
    return b.reshape(result, [1 if d in dims else extent for d, extent in enumerate(x.shape)])


def scan(b: Builder, target: Target, op: g.Scan, x: Node) -> Node | None:
    """A long scan in parallel: the chunks' totals are scanned, and each chunk starts from the total of those before.

    Chunks that waited for each other would read `x` only once, but the order of their sums would vary from run to run.
    A product of floats stays whole, since a chunk may overflow where the running product does not.
    """
    others = [d for d in range(len(x.shape)) if d != op.dim]
    rows, length = sym.product(x.shape[d] for d in others), x.shape[op.dim]
    if not _needs_two_stages(target, rows, length) or (op.kind == "prod" and x.dtype.is_float):
        return None
    size, last = _chunk_length(target), len(others)
    if isinstance(length, int):  # without padding, what follows the scan can join its kernel
        size = max((n for n in range(size // 2 + 4, size + 1, 4) if length % n == 0), default=size)
    dtype = DType.F64 if (op.kind, x.dtype) == ("sum", DType.F32) and target.device == "cpu" else x.dtype  # as eager
    identity = scalars.identity(op.kind, dtype)

    def chunks() -> Node:
        return b.chunks(b.cast(b.permute(x, [*others, op.dim]), dtype), size, identity)

    through = b.scan(op.kind, b.reduce(op.kind, chunks(), [last + 1]), last)
    before = b.pad(through, [*[0] * last, 1, 0], through.shape, identity)
    result = b.cast(b.pointwise(scalars.COMBINE[op.kind], before, b.scan(op.kind, chunks(), last + 1)), x.dtype)
    point = shapes.axes(x.shape)
    return b.view(result, x.shape, (*(point[d] for d in others), point[op.dim] // size, point[op.dim] % size))


def _mean(b: Builder, target: Target, x: Node, dims: tuple[int, ...]) -> Node:
    count = sym.product(x.shape[d] for d in dims)
    divisor = count if isinstance(count, int) else b.cast(b.iota(count), x.dtype)
    return b.pointwise("div", reduce(b, target, "sum", x, dims), divisor)


def softmax(b: Builder, target: Target, op: g.Softmax, x: Node) -> Node:
    apply = b.pointwise
    largest = reduce(b, target, "max", x, (op.dim,))
    powers = apply("exp", apply("sub", x, largest))
    total = reduce(b, target, "sum", powers, (op.dim,))
    if not op.log:
        return apply("mul", powers, apply("div", 1, total))
    # The difference is taken again, so that a loss, which picks one element of each row, stores no row.
    return apply("sub", apply("sub", x, largest), apply("log", total))


def _moments(b: Builder, x: Node, dims: tuple[int, ...]) -> tuple[Node, Node]:
    """Returns the mean and the variance over the last dimensions, and reads `x` only once.

    Chunks of the last dimension are short enough to be held for two passes. Each gives its mean and its squared
    deviations from that, which are then pooled, as Chan, Golub and LeVeque do. No large sums are subtracted.
    """
    apply, last, length = b.pointwise, len(x.shape) - 1, x.shape[-1]
    means, squares, size = x, None, 1  # `size` is how many elements of `x` an entry stands for

    def counts(shape: Shape, entry: Sym, size: int) -> Node:
        count = sym.minimum(sym.maximum(length - entry * size, 0), size)
        return b.cast(b.iota(count, shape), x.dtype)

    def pooled(means: Node, squares: Node | None, weights: Node, total: Node, over: tuple[int, ...]) -> list[Node]:
        mean = apply("div", b.reduce("sum", apply("mul", means, weights), over), total)
        deviation = apply("mul", apply("sub", means, mean), weights)
        spread = apply("mul", deviation, apply("sub", means, mean))
        return [mean, b.reduce("sum", spread if squares is None else apply("add", spread, squares), over)]

    while size == 1 or shapes.estimate(sym.product(means.shape[d] for d in dims)) > 8 * _HELD_CHUNK:
        if size > 1 and shapes.estimate(means.shape[-1]) < 16:
            break
        chunk = min(_HELD_CHUNK, 1 << (shapes.estimate(means.shape[-1]) - 1).bit_length())
        parts, rests = b.chunks(means, chunk, 0), squares and b.chunks(squares, chunk, 0)
        which, within = shapes.axes(parts.shape[-2:])
        weights = counts(parts.shape[-2:], which * chunk + within, size)
        size *= chunk
        found = pooled(parts, rests, weights, counts((parts.shape[-2], 1), which, size), (last + 1,))
        means, squares = (b.reshape(node, parts.shape[:-1]) for node in found)
    total = b.cast(b.iota(sym.product(x.shape[d] for d in dims)), x.dtype)
    weights = counts(means.shape[-1:], shapes.axes(means.shape[-1:])[0], size)
    mean, spread = pooled(means, squares, weights, total, dims)
    return mean, apply("div", spread, total)


def norm(b: Builder, target: Target, op: g.Norm, x: Node) -> Node:
    apply = b.pointwise
    is_long = shapes.estimate(sym.product(x.shape[d] for d in op.dims)) >= target.split_length
    by_chunks = op.dims[-1] == len(x.shape) - 1 and shapes.estimate(x.shape[-1]) >= _HELD_CHUNK
    if target.device == "cuda" and op.centered and is_long and by_chunks:
        mean, variance = _moments(b, x, op.dims)
        return apply("mul", apply("sub", x, mean), apply("rsqrt", apply("add", variance, op.eps)))
    if op.centered:
        x = apply("sub", x, _mean(b, target, x, op.dims))
    return apply("mul", x, apply("rsqrt", apply("add", _mean(b, target, apply("mul", x, x), op.dims), op.eps)))
