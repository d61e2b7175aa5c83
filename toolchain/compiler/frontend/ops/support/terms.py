"""Python's arithmetic notation for nodes, for lowerings that are mostly formulas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

from toolchain.compiler.frontend.core.op_builder import OpCall, wrap_dim
from toolchain.compiler.frontend.core.values import Operand
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Shape, Sym

Other: TypeAlias = "Term | Operand"


def _plain(x: Other) -> Operand:
    return x.node if isinstance(x, Term) else x


@dataclass(frozen=True, eq=False)
class Term:
    """A node, and the call that it is being built for. Numbers and sizes take the type of the term beside them."""

    c: OpCall
    node: Node

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    def apply(self, name: str, *others: Other) -> Term:
        return Term(self.c, self.c.pointwise(name, self.node, *map(_plain, others)))

    def like(self, value: Operand) -> Term:
        """Returns `value` as a term of this one's type."""
        return Term(self.c, self.c.tensor(value, self.dtype))

    def to(self, dtype: DType) -> Term:
        return Term(self.c, self.c.cast(self.node, dtype))

    def where(self, if_true: Other, if_false: Other) -> Term:
        """Chooses elementwise, with this term as the condition."""
        return self.apply("where", if_true, if_false)

    def clamp(self, low: Other | None, high: Other | None) -> Term:
        result = self if low is None else self.apply("maximum", low)
        return result if high is None else result.apply("minimum", high)

    def equals(self, other: Other) -> Term:
        return self.apply("eq", other)

    def is_nan(self) -> Term:
        return self.apply("ne", self)

    def reshape(self, shape: Sequence[Sym]) -> Term:
        return Term(self.c, self.c.reshape(self.node, shape))

    def expand(self, shape: Sequence[Sym]) -> Term:
        return Term(self.c, self.c.expand(self.node, shape))

    def transposed(self) -> Term:
        return Term(self.c, self.c.transpose(self.node))

    def __matmul__(self, other: Term) -> Term:
        return Term(self.c, self.c.matmul(self.node, other.node))

    def take(self, dim: int, index: Term) -> Term:
        return Term(self.c, self.c.take(self.node, wrap_dim(dim, len(self.shape)), index.node))

    def reduce(self, kind: str, *dims: int) -> Term:
        """Reduces over `dims`, or by default over all. The dimensions stay, with size 1."""
        rank = len(self.shape)
        return Term(self.c, self.c.reduce(kind, self.node, [wrap_dim(d, rank) for d in dims] or range(rank)))

    def positions(self, dim: int) -> Term:
        """Returns the coordinate along `dim`, shaped to broadcast against this term."""
        dim = wrap_dim(dim, len(self.shape))
        shape = (self.shape[dim], *[1] * (len(self.shape) - 1 - dim))
        return Term(self.c, self.c.iota(shapes.axes(shape)[0], shape))

    def __add__(self, other: Other) -> Term:
        return self.apply("add", other)

    def __sub__(self, other: Other) -> Term:
        return self.apply("sub", other)

    def __mul__(self, other: Other) -> Term:
        return self.apply("mul", other)

    def __truediv__(self, other: Other) -> Term:
        return self.apply("div", other)

    def __radd__(self, other: float) -> Term:
        return self + other

    def __rsub__(self, other: float) -> Term:
        return self.like(other) - self

    def __rmul__(self, other: float) -> Term:
        return self * other

    def __rtruediv__(self, other: float) -> Term:
        return self.like(other) / self

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __abs__(self) -> Term:
        return self.apply("abs")

    def __lt__(self, other: Other) -> Term:
        return self.apply("lt", other)

    def __le__(self, other: Other) -> Term:
        return self.apply("le", other)

    def __gt__(self, other: Other) -> Term:
        return Term(self.c, self.c.compare("gt", self.node, _plain(other)))

    def __ge__(self, other: Other) -> Term:
        return Term(self.c, self.c.compare("ge", self.node, _plain(other)))

    def __and__(self, other: Term) -> Term:
        return self.apply("and", other)

    def __or__(self, other: Term) -> Term:
        return self.apply("or", other)

    def __invert__(self) -> Term:
        return self.apply("not")


def counting(c: OpCall, count: Sym, dtype: DType = DType.I64) -> Term:
    """Returns the vector 0, 1, ..., `count` - 1."""
    return Term(c, c.iota(shapes.axes([count])[0], [count])).to(dtype)
