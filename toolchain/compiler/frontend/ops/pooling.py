"""Pooling."""

from collections.abc import Callable, Sequence

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.pytorch.arguments import per_dim

ops = Table()
PerDim = Sym | Sequence[Sym]  # one number for each dimension, or one for all


class _Windows:
    """Every window of a pooling operator, as a view of shape [*leading, *outputs, *taps]."""

    def __init__(self, c: OpCall, x: Node, taps: Sequence[Sym]) -> None:
        self.c, self.x, self.rank = c, x, len(taps)
        self.shape = (*c.shape, *taps)
        point, rank = shapes.axes(self.shape), self.rank
        self.leading, self.outputs, self.taps = point[: -2 * rank], point[-2 * rank : -rank], point[-rank:]
        self.space = x.shape[-rank:]
        self.positions: Shape = ()
        self.mask: Sym = 1
        for extent in c.shape[-rank:]:
            c.require(sym.le(1, extent) if not isinstance(extent, int) else 1, "the input is smaller than the window")

    def reduced(self, kind: str, values: Node) -> Node:
        return self.c.reshape(self.c.reduce(kind, values, range(len(self.c.shape), len(self.shape))), self.c.shape)

    def values(self, fill: float) -> Node:
        wide = self.c.widen(self.x)
        return self.c.view(wide, self.shape, (*self.leading, *self.positions), self.mask, fill)

    def largest(self) -> Node | Sequence[Node]:
        c, lowest = self.c, self.c.dtype.lowest
        values = self.values(lowest)
        best = self.reduced("max", values)
        if len(c.metas) == 1:
            return best
        # As in eager, the index is that of the first largest element that is not padding, or of the last NaN.
        place = c.iota(shapes.flatten(self.positions, shapes.dense_strides(self.space)), self.shape)
        hit = c.compare("eq", values, c.reshape(best, (*c.shape, *[1] * self.rank)))
        hit = c.pointwise("and", hit, c.cast(c.iota(self.mask, self.shape), DType.BOOL))
        first = self.reduced("min", c.where(hit, place, DType.I64.highest))
        last_nan = self.reduced("max", c.where(c.compare("ne", values, values), place, -1))
        return best, c.where(c.compare("lt", last_nan, 0), first, last_nan)

    def average(self, counts: Callable[[Sequence[Sym]], Sym]) -> Node:
        c, outputs = self.c, self.c.shape[-self.rank :]
        total, count = self.reduced("sum", self.values(0)), counts(shapes.axes(outputs))
        divisor = c.cast(c.iota(count, () if isinstance(count, int) else outputs), total.dtype)
        return c.pointwise("div" if total.dtype.is_float else "truncdiv", total, divisor)


def _sliding(c: OpCall, x: Node, size: Shape, stride: Shape, padding: Shape, dilation: Shape) -> _Windows:
    # A window may be far larger than the input. No tap beyond the input's end, as the first window sees it, is real.
    reach = [sym.ceildiv(n + p, d) for n, p, d in zip(x.shape[-len(size) :], padding, dilation)]
    w = _Windows(c, x, [min(k, n) if isinstance(k, int) and isinstance(n, int) else k for k, n in zip(size, reach)])
    w.positions = tuple(o * s + t * d - p for o, s, t, d, p in zip(w.outputs, stride, w.taps, dilation, padding))
    w.mask = sym.product(map(sym.within, w.positions, w.space))
    return w


def _max_pool(rank: int) -> Callable[..., Node | Sequence[Node]]:
    def lower(
        c: OpCall, x: Node, size: PerDim, stride: PerDim, padding: PerDim, dilation: PerDim, ceil_mode: bool
    ) -> Node | Sequence[Node]:
        return _sliding(c, x, *(per_dim(v, rank) for v in (size, stride or size, padding, dilation))).largest()

    return lower


def window_divisor(
    space: Shape, size: Shape, stride: Shape, padding: Shape, with_pad: bool, divisor: int | None
) -> Callable[[Sequence[Sym]], Sym]:
    """Returns a function that gives an average's divisor, from the coordinates of its window."""

    def count(outputs: Sequence[Sym]) -> Sym:
        lengths = []
        for o, k, s, p, n in zip(outputs, size, stride, padding, space):
            start, margin = o * s - p, p if with_pad else 0
            lengths.append(sym.minimum(start + k, n + margin) - sym.maximum(start, -margin))
        return sym.product(lengths) if divisor is None else divisor

    return count


def adaptive_bounds(window: Sym, inputs: Sym, outputs: Sym) -> tuple[Sym, Sym]:
    """Returns where an adaptive pooling's window starts and stops."""
    return window * inputs // outputs, sym.ceildiv((window + 1) * inputs, outputs)


def _avg_pool(rank: int) -> Callable[..., Node]:
    def lower(
        c: OpCall,
        x: Node,
        size: PerDim,
        stride: PerDim,
        padding: PerDim,
        ceil_mode: bool,
        with_pad: bool,
        divisor: int | None = None,
    ) -> Node:
        size, stride, padding = (per_dim(v, rank) for v in (size, stride or size, padding))

        counts = window_divisor(x.shape[-rank:], size, stride, padding, with_pad, divisor)
        return _sliding(c, x, size, stride, padding, (1,) * rank).average(counts)

    return lower


def _adaptive(rank: int, average: bool) -> Callable[..., Node | Sequence[Node]]:
    def lower(c: OpCall, x: Node, output_size: PerDim) -> Node | Sequence[Node]:
        if 0 in c.shape:
            return c.full(0, c.dtype, c.shape) if average else [c.full(0, m.dtype, m.shape) for m in c.metas]
        pairs = list(zip(x.shape[-rank:], c.shape[-rank:]))

        def bounds(outputs: Sequence[Sym]) -> list[tuple[Sym, Sym]]:
            return [adaptive_bounds(o, n, m) for o, (n, m) in zip(outputs, pairs)]

        w = _Windows(c, x, [n // m if n % m == 0 else sym.ceildiv(n, m) + 1 for n, m in pairs])
        w.positions = tuple(start + t for (start, _), t in zip(bounds(w.outputs), w.taps))
        w.mask = sym.product(sym.lt(i, end) for i, (_, end) in zip(w.positions, bounds(w.outputs)))
        return w.average(lambda outputs: sym.product(b - a for a, b in bounds(outputs))) if average else w.largest()

    return lower


for _rank in (1, 2, 3):
    ops.lower(f"max_pool{_rank}d max_pool{_rank}d_with_indices")(_max_pool(_rank))
    ops.lower(f"avg_pool{_rank}d")(_avg_pool(_rank))
    ops.lower(f"adaptive_avg_pool{_rank}d")(_adaptive(_rank, average=True))
    ops.lower(f"adaptive_max_pool{_rank}d")(_adaptive(_rank, average=False))
for _rank in (2, 3):
    ops.lower(f"_adaptive_avg_pool{_rank}d")(_adaptive(_rank, average=True))


@ops.lower("max_unpool2d max_unpool3d")
def max_unpool(c: OpCall, x: Node, places: Node, size: Sequence[Sym], *_: object) -> Node:
    leading, area = x.shape[: -len(size)], sym.product(size)
    index = (*shapes.axes(x.shape)[: len(leading)], g.looked_up(0))
    planes = c.scatter(c.full(0, x.dtype, (*leading, area)), x, index, [c.checked(c.fit(places, x.shape), area)])
    return c.reshape(planes, c.shape)
