"""`OpCall`: the builder that an operator's lowering works with."""

import math
from collections.abc import Sequence
from typing import cast

from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.narrow_casts import E4M3_OVERFLOW, e4m3_overflows_to_nan, is_clamped
from toolchain.compiler.frontend.core.symbols import SizeEnv
from toolchain.compiler.frontend.core.values import Number, Operand, Refusal, promoted
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.shapes import replaced
from toolchain.compiler.ir.sym import Expr, Shape, Sym
from toolchain.compiler.pytorch.arguments import OpValue


def wrap_dim(dim: int, rank: int) -> int:
    """Returns a dimension counted from the front. A 0-d tensor accepts 0 and -1."""
    return dim % max(rank, 1)


def static(*values: OpValue) -> tuple[OpValue, ...]:
    """Returns its arguments, and refuses the call if one of them is not known at build time."""
    if any(isinstance(value, Expr | Number) for value in values):
        raise Refusal("this argument must be known at build time, but it depends on a dynamic size or on the data")
    return values


class OpCall(Builder):
    """One operator call being lowered. It adds nodes to the current graph, with the call's origin.

    `dtype` and `shape` describe the first result as eager gives it. Whatever a lowering returns is cast to that dtype,
    so it may stay in the compute type.
    """

    def __init__(self, sizes: SizeEnv, results: Sequence[Meta] = ()) -> None:
        self.nodes, self.origins = sizes.builder.nodes, sizes.builder.origins
        self.sizes, self.metas = sizes, results

    @property
    def dtype(self) -> DType:
        return self.metas[0].dtype

    @property
    def shape(self) -> Shape:
        return self.metas[0].shape

    # Operands

    def cast(self, x: Node, dtype: DType) -> Node:
        """Converts as eager does. The IR's cast to float8_e4m3fn saturates, and some releases give NaN instead."""
        may_overflow = dtype is DType.F8E4M3 and x.dtype is not dtype and not is_clamped(x, E4M3_OVERFLOW)
        if dtype.is_int and dtype.size < 4 and is_clamped(x, 2**16):  # which spares the slow way through int64
            x = super().cast(x, DType.I32)
        elif may_overflow and e4m3_overflows_to_nan():
            x = super().cast(x, DType.F32)
            x = self.where(self.compare("gt", self.pointwise("abs", x), E4M3_OVERFLOW), math.nan, x)
        return super().cast(x, dtype)

    def tensor(self, x: Operand, dtype: DType) -> Node:
        """Returns a tensor, a number or a size as a node of `dtype`."""
        if isinstance(x, Node):
            return self.cast(x, dtype)
        if isinstance(x, Number):
            return self.cast(x.node, dtype)
        if isinstance(x, Expr):
            return self.cast(self.iota(x), dtype)
        return self.full(x, dtype)

    def widen(self, x: Operand, dtype: DType | None = None) -> Node:
        """Returns `x` in the compute type of `dtype`, which is by default the result's dtype.

        The compute type of a 16-bit float is float32. As in eager, a tensor is rounded to `dtype` first, and a number
        is not.
        """
        dtype = dtype or self.dtype
        return self.cast(self.cast(x, dtype), dtype.compute) if isinstance(x, Node) else self.tensor(x, dtype.compute)

    def promote(self, *operands: Operand, to_float: bool = False) -> list[Node]:
        """Returns the operands in their common compute type. With `to_float`, integers take the result's type."""
        dtype = promoted(*operands)
        return [self.widen(x, self.dtype if to_float and not dtype.is_float else dtype) for x in operands]

    # Arithmetic. Numbers and sizes take the type of the tensor operands, which must agree.

    def pointwise(self, name: str, *operands: Operand) -> Node:
        values = operands[1:] if name == "where" else operands
        dtype = next(x.dtype for x in values if isinstance(x, Node))
        args = [x if isinstance(x, Node) else self.tensor(x, dtype) for x in operands]
        shape = self.broadcast(*(x.shape for x in args))
        return super().pointwise(name, *(self.broadcastable(x, shape) for x in args))

    def plus(self, a: Operand, b: Operand) -> Node:
        return self.pointwise("add", a, b)

    def minus(self, a: Operand, b: Operand) -> Node:
        return self.pointwise("sub", a, b)

    def times(self, a: Operand, b: Operand) -> Node:
        return self.pointwise("mul", a, b)

    def over(self, a: Operand, b: Operand) -> Node:
        return self.pointwise("div", a, b)

    def where(self, test: Node, a: Operand, b: Operand) -> Node:
        return self.pointwise("where", test, a, b)

    def scaled(self, x: Node, factor: Operand) -> Node:
        return x if factor == 1 else self.times(x, factor)

    def clamp(self, x: Node, low: Operand | None, high: Operand | None) -> Node:
        x = x if low is None else self.pointwise("maximum", x, low)
        return x if high is None else self.pointwise("minimum", x, high)

    def compare(self, name: str, a: Operand, b: Operand) -> Node:
        """Compares elementwise. `name` is eq, ne, lt, le, gt or ge."""
        if name == "gt":
            return self.pointwise("lt", b, a)
        if name == "ge":
            return self.pointwise("le", b, a)
        return self.pointwise(name, a, b)

    def _signs_differ(self, rest: Node, b: Node) -> Node:
        differ = self.pointwise("xor", self.compare("lt", rest, 0), self.compare("lt", b, 0))
        return self.pointwise("and", self.compare("ne", rest, 0), differ)

    def remainder(self, a: Node, b: Node) -> Node:
        """Python's `%`: the result has the divisor's sign."""
        rest = self.pointwise("fmod", a, b)
        return rest if a.dtype.is_unsigned else self.where(self._signs_differ(rest, b), self.plus(rest, b), rest)

    def floor_divide(self, a: Node, b: Node) -> Node:
        """Python's `//`."""
        if a.dtype.is_unsigned:
            return self.pointwise("truncdiv", a, b)
        rest = self.pointwise("fmod", a, b)
        step = self.cast(self._signs_differ(rest, b), a.dtype)
        if a.dtype.is_int:
            return self.minus(self.pointwise("truncdiv", a, b), step)
        # The remainder is exact, so the quotient is within rounding of the right whole number.
        exact = self.minus(self.over(self.minus(a, rest), b), step)
        low, plain = self.pointwise("floor", exact), self.over(a, b)
        whole = self.where(self.compare("gt", self.minus(exact, low), 0.5), self.plus(low, 1), low)
        whole = self.where(self.compare("eq", exact, 0), self.pointwise("copysign", 0, plain), whole)
        return self.where(self.compare("eq", b, 0), plain, whole)

    def mean(self, x: Node, dims: Sequence[int]) -> Node:
        """Returns the mean over `dims`, which stay with size 1."""
        return self.over(self.reduce("sum", x, dims), sym.product(x.shape[d] for d in dims))

    # Shapes

    def fit(self, x: Node, shape: Sequence[Sym]) -> Node:
        """Returns `x` with `shape`, whose formulas must give the same sizes as its own. That is checked at run time."""
        if x.shape == tuple(shape):
            return x
        if len(x.shape) != len(shape):
            raise Refusal(f"a tensor of shape {list(x.shape)} stands where one of shape {list(shape)} is needed")
        for have, need in zip(x.shape, shape):
            self.require(sym.eq(have, need), f"the sizes {have} and {need} must be equal")
        return self.add(g.View(shapes.axes(shape), 1, g.Full(x.dtype.convert(0))), (x,), x.dtype, shape)

    def stretches(self, extent: Sym, to: Sym) -> bool:
        """Whether `extent` broadcasts to `to`. A formula does if it did in the example, and must then stay 1."""
        if isinstance(extent, int) or extent == to:
            return extent == 1
        symbols = self.sizes.symbols
        known = symbols.from_data.isdisjoint(sym.names(extent) | sym.names(to))
        return known and symbols.example(extent) == 1 and symbols.example(to) != 1

    def broadcast(self, *operands: Shape) -> Shape:
        return shapes.broadcast_shapes(*operands, stretches=self.stretches)

    def broadcastable(self, x: Node, shape: Sequence[Sym]) -> Node:
        """Returns `x` with each size either a plain 1 or the very formula that `shape` has."""
        tail = shape[len(shape) - len(x.shape) :]
        return self.fit(x, [1 if self.stretches(have, need) else need for have, need in zip(x.shape, tail)])

    def expand(self, x: Node, shape: Sequence[Sym]) -> Node:
        return super().expand(self.broadcastable(x, shape), shape)

    def concat(self, parts: Sequence[Node], dim: int) -> Node:
        return super().concat([self.fit(p, replaced(parts[0].shape, dim, p.shape[dim])) for p in parts], dim)

    def unsqueeze(self, x: Node, dim: int) -> Node:
        dim %= len(x.shape) + 1
        return self.reshape(x, (*x.shape[:dim], 1, *x.shape[dim:]))

    def select(self, x: Node, dim: int, position: Sym) -> Node:
        shape = replaced(x.shape, dim)
        point = shapes.axes(shape)
        return self.view(x, shape, (*point[:dim], position, *point[dim:]))

    def stack(self, parts: Sequence[Node], dim: int) -> Node:
        return self.concat([self.unsqueeze(part, dim) for part in parts], dim)

    def along(self, x: Node, dim: int, rank: int) -> Node:
        """Reshapes a 1-d tensor so that it broadcasts along `dim` of a tensor of `rank` dimensions."""
        return self.reshape(x, (sym.product(x.shape), *[1] * (rank - 1 - dim)))

    def take(self, x: Node, dim: int, index: Node) -> Node:
        """Gathers `x` along `dim` at the int64 positions `index`, which broadcast to the result and are in range."""
        index = self.reshape(index, (*[1] * (len(x.shape) - len(index.shape)), *index.shape))
        shape = replaced(x.shape, dim, index.shape[dim])
        return self.view(x, shape, replaced(shapes.axes(shape), dim, g.looked_up(0)), lookups=[index])

    # Checks

    def require(self, condition: Sym, message: str) -> None:
        """Requires a condition on sizes. It is decided now if it can be, and otherwise checked at run time."""
        if condition == 0:
            raise Refusal(message)
        if condition != 1:
            self.effect(g.Check(condition, message))

    def ensure(self, condition: Node, message: str, detail: Node | None = None) -> None:
        """Asserts a condition on the data. `{value}` in the message stands for `detail` at a failing element."""
        if condition.op != g.Full(True) and 0 not in condition.shape:
            self.effect(g.Assert(message), condition, *([] if detail is None else [detail]))

    def checked(self, index: Node, extent: Sym, wrap: bool = False) -> Node:
        """Returns indices as int64, after a range check. With `wrap`, negative ones count from the end."""
        index = self.cast(index, DType.I64)
        if 0 in index.shape:
            return index
        low = self.compare("ge", index, -extent if wrap else 0)
        message = f"index {{value}} is out of range for a dimension of size {extent}"
        self.effect(g.Assert(message, index=True), self.pointwise("and", low, self.compare("lt", index, extent)), index)
        return self.where(self.compare("lt", index, 0), self.plus(index, extent), index) if wrap else index

    def new_size(self, count: Node, most: Sym) -> Sym:
        """Returns a size that is read from a 0-d int64 tensor, whose value is known to lie between 0 and `most`."""
        if sym.bounds(most)[1] == 0:
            return 0
        size = self.sizes.symbols.new("count", 0, sym.bounds(most)[1])
        if isinstance(most, Expr):  # the bound follows the inputs' actual sizes
            size = cast(Expr, sym.axis(min(size.names), most + 1))
        self.read_size(size, count)
        return size
