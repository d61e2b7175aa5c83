"""Reductions, scans and sorting."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from toolchain.compiler.frontend.core.op_builder import OpCall, wrap_dim
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Operand
from toolchain.compiler.frontend.ops.elementwise import power
from toolchain.compiler.frontend.ops.support.looping import repeated
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.shapes import replaced
from toolchain.compiler.ir.sym import Sym

ops = Table()
Dims = int | Sequence[int] | None


def reduced_dims(x: Node, dims: Dims) -> list[int]:
    """No dimensions means all of them."""
    if not x.shape or dims is None or dims == []:
        return list(range(len(x.shape)))
    return sorted(wrap_dim(d, len(x.shape)) for d in ([dims] if isinstance(dims, int) else dims))


def _arithmetic(kind: str, x: Node) -> str:
    return {"sum": "max", "prod": "min"}.get(kind, kind) if x.dtype is DType.BOOL else kind


def _accumulating(kind: str) -> Callable[..., Node]:
    def lower(c: OpCall, x: Node, dims: Dims = None, keepdim: bool = False, *, output_dtype: Any = None) -> Node:
        x = c.widen(x)
        return c.reshape(c.reduce(_arithmetic(kind, x), x, reduced_dims(x, dims)), c.shape)

    return lower


ops.linear("sum prims::sum")(_accumulating("sum"))
ops.lower("prod prims::prod")(_accumulating("prod"))


@ops.linear("mean")
def mean(c: OpCall, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
    return c.reshape(c.mean(c.widen(x), reduced_dims(x, dims)), c.shape)


def _extreme(c: OpCall, kind: str, x: Node, dims: Dims) -> Node:
    chosen = reduced_dims(x, dims)
    for dim in chosen:
        c.require(sym.le(1, x.shape[dim]), f"{kind} needs at least one element, so {x.shape[dim]} must not be 0")
    return c.reshape(c.reduce(kind, c.widen(x, x.dtype), chosen), c.shape)


def _extremes(*kinds: str) -> Callable[..., Any]:
    def lower(c: OpCall, x: Node, dim: Dims = None, keepdim: bool = False, *, output_dtype: Any = None) -> Any:
        results = [_extreme(c, kind, x, dim) for kind in kinds]
        return results if len(kinds) > 1 else results[0]

    return lower


for _kind in ("max", "min"):
    ops.lower(f"a{_kind} {_kind}.default prims::a{_kind}")(_extremes(_kind))
    ops.lower(f"arg{_kind}")(_extremes(f"arg{_kind}"))
    ops.lower(f"{_kind}.dim")(_extremes(_kind, f"arg{_kind}"))
ops.lower("aminmax")(_extremes("min", "max"))


def truth(kind: str) -> Callable[..., Node]:
    def lower(c: OpCall, x: Node, dims: Dims = None, keepdim: bool = False) -> Node:
        return c.reshape(c.reduce(kind, c.cast(x, DType.BOOL), [] if dims == [] else reduced_dims(x, dims)), c.shape)

    return lower


ops.lower("any _is_any_true")(truth("max"))
ops.lower("all _is_all_true")(truth("min"))


def moments(root: bool, with_mean: bool) -> Callable[..., Any]:
    def lower(c: OpCall, x: Node, dims: Dims, *, correction: Operand | None, keepdim: bool) -> Any:
        x, chosen = c.widen(x), reduced_dims(x, dims)
        center = c.mean(x, chosen)
        offset = c.minus(x, center)
        count = c.tensor(sym.product(x.shape[d] for d in chosen), x.dtype)
        freedom = c.clamp(c.minus(count, 1 if correction is None else correction), 0, None)
        spread = c.over(c.reduce("sum", c.times(offset, offset), chosen), freedom)
        spread = c.reshape(c.pointwise("sqrt", spread) if root else spread, c.shape)
        return (spread, c.reshape(center, c.shape)) if with_mean else spread

    return lower


for _name in ("var", "std", "var_mean", "std_mean"):
    ops.lower(f"{_name}.correction")(moments(_name.startswith("std"), _name.endswith("mean")))


@ops.lower("linalg_vector_norm")
def vector_norm(c: OpCall, x: Node, order: Any, dims: Dims, keepdim: bool) -> Any:
    if not isinstance(order, int | float):
        return NotImplemented
    x, chosen = c.widen(x), reduced_dims(x, dims)
    size = x if order == 2 else c.pointwise("abs", x)
    if math.isinf(order):
        return _extreme(c, "max" if order > 0 else "min", size, dims)
    terms = c.cast(c.compare("ne", x, 0), x.dtype) if order == 0 else power(c, size, order)
    return c.reshape(power(c, c.reduce("sum", terms, chosen), 1 / (order or 1)), c.shape)


def _scanning(kind: str) -> Callable[..., Node]:
    def lower(c: OpCall, x: Node, dim: int) -> Node:
        x = c.widen(x)
        return c.scan(_arithmetic(kind, x), x, wrap_dim(dim, len(x.shape))) if x.shape and 0 not in x.shape else x

    return lower


ops.linear("cumsum")(_scanning("sum"))
ops.lower("cumprod")(_scanning("prod"))


@ops.lower("logcumsumexp _logcumsumexp")
def logcumsumexp(c: OpCall, x: Node, dim: int) -> Node:
    """Each trip doubles the reach of the partial sums. One shift for a whole row would lose its early terms."""
    if not x.shape or 0 in x.shape:
        return x
    dim = wrap_dim(dim, len(x.shape))

    def combine(k: Term, a: Term) -> list[Term]:
        earlier = a.positions(dim) - k.like(1).apply("shl", k)
        b = (earlier < 0).where(-math.inf, a.take(dim, earlier))
        gap = a.equals(b).where(0, abs(a - b))
        return [a.apply("maximum", b) + (-gap).apply("exp").apply("log1p")]

    length = x.shape[dim]
    trips = Term(c, c.tensor(length, DType.F64)).apply("log2").apply("ceil").clamp(0, None).to(DType.I64)
    return repeated(c, (length - 1).bit_length() if isinstance(length, int) else trips, combine, Term(c, c.widen(x)))[
        0
    ].node


def _running_extreme(kind: str) -> Callable[..., Any]:
    def lower(c: OpCall, x: Node, dim: int) -> Any:
        if not x.shape or 0 in x.shape:
            return x, c.full(0, DType.I64, x.shape)
        x, dim = c.widen(x), wrap_dim(dim, len(x.shape))
        best = c.scan(kind, x, dim)
        record = c.pointwise("or", c.compare("eq", x, best), c.compare("ne", x, x))
        return best, c.scan("max", c.where(record, c.iota(shapes.axes(x.shape)[dim], x.shape), 0), dim)

    return lower


ops.lower("cummax")(_running_extreme("max"))
ops.lower("cummin")(_running_extreme("min"))


def _sorted(c: OpCall, x: Node, dim: int, descending: bool, count: Sym | None = None) -> tuple[Node, Node]:
    if not x.shape or 0 in c.shape:
        return c.reshape(x, c.shape), c.full(0, DType.I64, c.shape)
    dim = wrap_dim(dim, len(x.shape))
    if count is not None:
        c.require(
            sym.le(count, x.shape[dim]), f"{count} elements cannot be taken from a dimension of size {x.shape[dim]}"
        )
    order = c.fit(c.argsort(c.widen(x, x.dtype), dim, descending, count), replaced(x.shape, dim, c.shape[dim]))
    return c.take(x, dim, order), order


@ops.lower("sort")
def sort(c: OpCall, x: Node, dim: int, descending: bool, stable: bool | None = None) -> tuple[Node, Node]:
    return _sorted(c, x, dim, descending)


@ops.lower("topk")
def topk(c: OpCall, x: Node, count: Sym, dim: int, largest: bool, ordered: bool) -> tuple[Node, Node]:
    return _sorted(c, x, dim, largest, count)
