"""Complex tensors, as pairs of real ones."""

import math
from collections.abc import Callable, Sequence

from toolchain.compiler.frontend.core.functionalize import Recast, Ref, join_pairs, split_pairs
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Complex, ComplexOperand, Operand, Value, each_part, promoted
from toolchain.compiler.frontend.ops import creation, elementwise, indexing, products, reductions
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

ops = Table()


def _recast(c: OpCall, x: Ref, read: Callable[..., Value], write: Callable[..., Value]) -> Ref:
    return x.viewed([Recast(read, write, c.origins)], c.metas[0])


def _negated(c: OpCall, x: Node) -> Node:
    return c.cast(c.pointwise("neg", c.widen(x, x.dtype)), x.dtype)


def _conjugate(c: OpCall, z: Value) -> Value:
    return Complex(z.re, _negated(c, z.im)) if isinstance(z, Complex) else z


@ops.alias("real")
def real(c: OpCall, x: Ref) -> Ref:
    return _recast(c, x, lambda c, z: z.re, lambda c, z, re: Complex(re, z.im)) if x.meta.is_complex else x


ops.alias("imag")(lambda c, x: _recast(c, x, lambda c, z: z.im, lambda c, z, im: Complex(z.re, im)))
ops.alias("view_as_real")(lambda c, x: _recast(c, x, join_pairs, lambda c, _, pairs: split_pairs(c, pairs)))
ops.alias("view_as_complex")(lambda c, x: _recast(c, x, split_pairs, lambda c, _, z: join_pairs(c, z)))
ops.alias("conj _conj prims::conj")(lambda c, x: _recast(c, x, _conjugate, lambda c, _, z: _conjugate(c, z)))
ops.alias("conj_physical _conj_physical")(lambda c, x: _conjugate(c, x.read(c)))


@ops.alias("_neg_view")
def negative_view(c: OpCall, x: Ref) -> Ref:
    def negate(c: OpCall, *values: Value) -> Value:
        return each_part(lambda part: _negated(c, part), values[-1])

    return _recast(c, x, negate, negate)


def pair(c: OpCall, x: ComplexOperand, dtype: DType) -> Complex:
    """Returns a tensor or a number, real or complex, as two nodes in the compute type of `dtype`."""
    if isinstance(x, Complex):
        return Complex(c.widen(x.re, dtype), c.widen(x.im, dtype))
    if isinstance(x, complex):
        return Complex(c.widen(x.real, dtype), c.widen(x.imag, dtype))
    return Complex(c.widen(x, dtype), c.widen(0, dtype))


def _pairs(c: OpCall, *operands: ComplexOperand) -> list[Complex]:
    return [pair(c, x, promoted(*operands)) for x in operands]


def _whole(c: OpCall, re: Node, im: Node) -> Complex:
    return Complex(c.expand(re, c.shape), c.expand(im, c.shape))


def product(c: OpCall, a: Complex, b: Complex, times: Callable[[Node, Node], Node]) -> Complex:
    return Complex(c.minus(times(a.re, b.re), times(a.im, b.im)), c.plus(times(a.re, b.im), times(a.im, b.re)))


ops.complex("complex")(_whole)


@ops.complex("polar")
def polar(c: OpCall, length: Operand, angle: Node) -> Complex:
    return Complex(*(c.times(c.widen(length), c.pointwise(name, c.widen(angle))) for name in ("cos", "sin")))


def _additive(name: str, swapped: bool = False) -> Callable[..., Complex]:
    def lower(c: OpCall, a: ComplexOperand, b: ComplexOperand, alpha: ComplexOperand = 1) -> Complex:
        x, y = _pairs(c, b, a) if swapped else _pairs(c, a, b)
        y = y if alpha == 1 else product(c, y, pair(c, alpha, y.re.dtype), c.times)
        return _whole(c, c.pointwise(name, x.re, y.re), c.pointwise(name, x.im, y.im))

    return lower


ops.complex("add")(_additive("add"))
ops.complex("sub")(_additive("sub"))
ops.complex("rsub")(_additive("sub", swapped=True))


@ops.complex("mul")
def multiply(c: OpCall, a: ComplexOperand, b: ComplexOperand) -> Complex:
    x, y = _pairs(c, a, b)
    return product(c, x, y, c.times)


@ops.complex("div.Tensor div.Scalar true_divide")
def divide(c: OpCall, a: ComplexOperand, b: ComplexOperand) -> Complex:
    """Both sides are scaled by the divisor's larger part, so that squaring it cannot overflow."""
    x, y = _pairs(c, a, b)
    scale = c.pointwise("maximum", c.pointwise("abs", y.re), c.pointwise("abs", y.im))
    unit = Complex(c.over(y.re, scale), c.over(c.pointwise("neg", y.im), scale))
    norm = c.minus(c.times(y.re, unit.re), c.times(y.im, unit.im))
    top, by_zero = product(c, x, unit, c.times), c.compare("eq", scale, 0)
    return Complex(*(c.where(by_zero, c.over(p, scale), c.over(q, norm)) for p, q in ((x.re, top.re), (x.im, top.im))))


ops.complex("reciprocal")(lambda c, z: divide(c, 1, z))


@ops.complex("abs")
def absolute(c: OpCall, z: Complex) -> Node:
    return c.pointwise("hypot", c.widen(z.re), c.widen(z.im))


@ops.complex("angle")
def angle(c: OpCall, z: Complex) -> Node:
    return c.pointwise("atan2", c.widen(z.im), c.widen(z.re))


@ops.lower("angle")
def real_angle(c: OpCall, x: Node) -> Node:
    x = c.widen(x)
    return c.where(c.compare("ne", x, x), x, c.where(c.compare("lt", x, 0), c.full(math.pi, x.dtype), 0))


def _nonzero(c: OpCall, x: Value) -> Node:
    return x if isinstance(x, Node) else c.pointwise("or", c.cast(x.re, DType.BOOL), c.cast(x.im, DType.BOOL))


def _equality(name: str, join: str) -> Callable[..., Node]:
    def lower(c: OpCall, a: ComplexOperand, b: ComplexOperand) -> Node:
        x, y = _pairs(c, a, b)
        return c.pointwise(join, c.compare(name, x.re, y.re), c.compare(name, x.im, y.im))

    return lower


ops.complex("eq")(_equality("eq", "and"))
ops.complex("ne")(_equality("ne", "or"))
ops.complex("isnan")(lambda c, z: _equality("ne", "or")(c, z, z))


@ops.complex("where.self where.ScalarSelf where.ScalarOther where.Scalar")
def where(c: OpCall, test: Node, a: ComplexOperand, b: ComplexOperand) -> Complex:
    x, y = _pairs(c, a, b)
    return _whole(c, c.where(test, x.re, y.re), c.where(test, x.im, y.im))


ops.complex("masked_fill")(lambda c, x, mask, value: where(c, mask, value, x))


@ops.complex("matmul mm bmm mv dot")
def matmul(c: OpCall, a: Complex, b: Complex) -> Complex:
    return product(c, a, b, lambda x, y: products.matmul(c, x, y))


@ops.complex("constant_pad_nd")
def constant_pad(c: OpCall, z: Complex, amounts: Sequence[Sym], value: complex) -> Complex:
    parts = ((z.re, complex(value).real), (z.im, complex(value).imag))
    return Complex(*(creation.constant_pad(c, part, amounts, fill) for part, fill in parts))


ops.complex("isinf")(lambda c, z: c.pointwise("or", elementwise.isinf(c, z.re), elementwise.isinf(c, z.im)))
for _name in ("and", "or", "xor", "not"):
    ops.complex(f"logical_{_name}")(
        lambda c, *operands, name=_name: c.pointwise(name, *(c.cast(_nonzero(c, x), DType.BOOL) for x in operands))
    )
ops.complex("any")(lambda c, z, *rest: reductions.truth("max")(c, _nonzero(c, z), *rest))
ops.complex("all")(lambda c, z, *rest: reductions.truth("min")(c, _nonzero(c, z), *rest))
ops.complex("nonzero")(lambda c, z: indexing.nonzero(c, _nonzero(c, z)))
ops.complex("linalg_vector_norm")(lambda c, z, *rest: reductions.vector_norm(c, absolute(c, z), *rest))


def _moments(root: bool, with_mean: bool) -> Callable[..., Node | tuple[Node, Complex]]:
    def lower(c: OpCall, z: Complex, dims: Sequence[int] | None, **options: object) -> Node | tuple[Node, Complex]:
        (a, re), (b, im) = (reductions.moments(False, True)(c, part, dims, **options) for part in (z.re, z.im))
        spread = c.pointwise("sqrt", c.plus(a, b)) if root else c.plus(a, b)
        return (spread, Complex(re, im)) if with_mean else spread

    return lower


for _name in ("var", "std", "var_mean", "std_mean"):
    ops.complex(f"{_name}.correction")(_moments(_name.startswith("std"), _name.endswith("mean")))


def _partwise(real: Callable[..., Node]) -> Callable[..., Complex]:
    """Makes the complex lowering of an operator that writes its last argument to some places of its first."""

    def lower(c: OpCall, z: Complex, dim: int, index: Node, source: ComplexOperand) -> Complex:
        new = pair(c, source, c.dtype)
        return Complex(real(c, z.re, dim, index, new.re), real(c, z.im, dim, index, new.im))

    return lower


ops.complex("scatter.src scatter.value")(_partwise(indexing.scatter))
ops.complex("index_fill")(_partwise(indexing.index_fill))


def _with_bias(
    c: OpCall, z: Complex, bias: Complex | None, place: Callable[[Node], Node] = lambda part: part
) -> Complex:
    if bias is None:
        return z
    return Complex(c.plus(z.re, place(c.widen(bias.re))), c.plus(z.im, place(c.widen(bias.im))))


@ops.complex("linear")
def linear(c: OpCall, x: Complex, weight: Complex, bias: Complex | None) -> Complex:
    return _with_bias(c, product(c, x, weight, lambda a, b: products.linear(c, a, b, None)), bias)


def _convolving(real: Callable[..., Node]) -> Callable[..., Complex]:
    def lower(c: OpCall, x: Complex, weight: Complex, bias: Complex | None, *rest: object) -> Complex:
        result = product(c, x, weight, lambda a, b: real(c, a, b, None, *rest))
        return _with_bias(c, result, bias, lambda part: c.along(part, 0, len(weight.shape) - 1))

    return lower


ops.complex("convolution")(_convolving(products.convolution))
ops.complex("conv1d conv2d conv3d")(_convolving(products.conv))
ops.complex("conv_transpose1d conv_transpose2d conv_transpose3d")(_convolving(products.conv_transpose))
