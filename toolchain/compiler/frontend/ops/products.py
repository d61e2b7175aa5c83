"""Matrix products, convolutions and attention. They take 16-bit operands as they are, and give float32."""

import math
from collections.abc import Sequence
from types import NotImplementedType
from typing import Any

from toolchain.compiler.frontend.core.op_builder import OpCall, static
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Operand
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.pytorch.arguments import per_dim

ops = Table()


def _factors(c: OpCall, *operands: Node) -> list[Node]:
    narrow = all(x.dtype is operands[0].dtype and x.dtype.is_half for x in operands)
    return [x if narrow else c.cast(x, DType.I64 if c.dtype is DType.BOOL else c.dtype) for x in operands]


@ops.lower("matmul mm bmm mv dot _int_mm linalg_matmul")
def matmul(c: OpCall, a: Node, b: Node, out_dtype: Any = None) -> Node:
    if (a.dtype, b.dtype) != (DType.I8, DType.I8):
        a, b = _factors(c, a, b)
    if len(b.shape) == 1:
        product = matmul(c, a, c.unsqueeze(b, 1))
        return c.reshape(product, product.shape[:-1])
    if len(a.shape) == 1:
        product = matmul(c, c.unsqueeze(a, 0), b)
        return c.select(product, len(product.shape) - 2, 0)
    batch = c.broadcast(a.shape[:-2], b.shape[:-2])
    if a.shape[-1] == 0:
        return c.full(0, a.dtype.compute, (*batch, a.shape[-2], b.shape[-1]))
    a = c.expand(a, (*batch, *a.shape[-2:]))
    # Where `b` only broadcasts, the trailing batch dimensions are more rows of `a`.
    own = (*[1] * (len(batch) + 2 - len(b.shape)), *b.shape[:-2])
    count = max((d + 1 for d, extent in enumerate(own) if extent != 1), default=0)
    b = c.expand(c.reshape(b, (*own[:count], *b.shape[-2:])), (*batch[:count], *b.shape[-2:]))
    return c.matmul(a, c.fit(b, (*batch[:count], a.shape[-1], b.shape[-1])))


@ops.lower("linear")
def linear(c: OpCall, x: Node, weight: Node, bias: Node | None) -> Node:
    product = matmul(c, x, c.transpose(weight) if len(weight.shape) == 2 else weight)
    return product if bias is None else c.plus(product, c.cast(bias, product.dtype))


@ops.lower("addmm.default baddbmm.default addmv")
def addmm(c: OpCall, bias: Node, a: Node, b: Node, *, beta: Operand, alpha: Operand) -> Node:
    product = c.scaled(matmul(c, a, b), alpha)
    return product if beta == 0 else c.plus(product, c.scaled(c.cast(bias, product.dtype), beta))


def _flipped(c: OpCall, x: Node, weight: Node, op: g.Conv, space: Sequence[Sym]) -> Node:
    """With a stride of 1, a transposed convolution is a plain one with the flipped filter."""
    window = weight.shape[2:]
    before = [d * (k - 1) - p for d, k, p in zip(op.dilation, static(*window), op.padding)]
    cropped = [max(-amount, 0) for amount in before]
    x = c.pad(x, (0, 0, *(-cut for cut in cropped)), (*x.shape[:2], *(n - cut for n, cut in zip(x.shape[2:], cropped))))
    inputs, outputs = weight.shape[0] // op.groups, weight.shape[1]
    shape = (outputs * op.groups, inputs, *window)
    o, i, *taps = shapes.axes(shape)
    weight = c.view(weight, shape, (o // outputs * inputs + i, o % outputs, *(k - 1 - t for k, t in zip(window, taps))))
    plain = g.Conv(op.stride, tuple(max(amount, 0) for amount in before), op.dilation, op.groups)
    return c.conv(x, weight, plain, space)


def _by_phases(c: OpCall, x: Node, weight: Node, op: g.Conv, space: Sequence[Sym]) -> Node:
    """Where the stride divides the window, each phase of the output is a plain convolution with some of the taps."""
    window, rank = [k // s for k, s in zip(static(*weight.shape[2:]), op.stride)], len(space)
    inputs, outputs = weight.shape[0] // op.groups, weight.shape[1]
    channels = (op.groups, *op.stride, outputs)
    shape = (sym.product(channels), inputs, *window)
    row, column, *taps = shapes.axes(shape)
    group, *phases, o = shapes.unflatten(row, channels)
    flipped = (phase + s * (k - 1 - tap) for phase, s, k, tap in zip(phases, op.stride, window, taps))
    plain = g.Conv((1,) * rank, tuple(k - 1 for k in window), (1,) * rank, op.groups)
    reach = [n + k - 1 for n, k in zip(x.shape[2:], window)]
    result = c.conv(x, c.view(weight, shape, (group * inputs + column, o, *flipped)), plain, reach)

    shape = (x.shape[0], op.groups * outputs, *space)
    batch, o, *point = shapes.axes(shape)
    pixels = [(y + p) // s for y, p, s in zip(point, op.padding, op.stride)]
    phases = [(y + p) % s for y, p, s in zip(point, op.padding, op.stride)]
    channel = shapes.flatten((o // outputs, *phases, o % outputs), shapes.dense_strides(channels))
    return c.view(result, shape, (batch, channel, *pixels), sym.product(map(sym.lt, pixels, reach)))


def transposed_convolution(c: OpCall, x: Node, weight: Node, op: g.Conv, space: Sequence[Sym]) -> Node:
    """One product gives what each input pixel adds through each tap, and each output pixel sums those that reach it.

    No multiplication is spent on the zeros that a stride puts between the input's pixels.
    """
    if set(op.stride) == {1}:
        return _flipped(c, x, weight, op, space)
    window, rank = static(*weight.shape[2:]), len(space)
    if set(op.dilation) == {1} and all(k % s == 0 for k, s in zip(window, op.stride)):
        return _by_phases(c, x, weight, op, space)
    inputs, outputs = weight.shape[0] // op.groups, weight.shape[1]
    channels = (op.groups, *window, outputs)
    shape = (sym.product(channels), inputs, *[1] * rank)
    row, column = shapes.axes(shape)[:2]
    group, *taps, o = shapes.unflatten(row, channels)
    pointwise = g.Conv((1,) * rank, (0,) * rank, (1,) * rank, op.groups)
    shares = c.conv(x, c.view(weight, shape, (group * inputs + column, o, *taps)), pointwise, x.shape[2:])

    reaching = [k if d > 1 else -(-k // s) for k, s, d in zip(window, op.stride, op.dilation)]
    shape = (x.shape[0], op.groups * outputs, *space, *reaching)
    batch, o, *point = shapes.axes(shape)
    taps, pixels, conditions = [], [], []
    for y, j, k, n, s, p, d in zip(point, point[rank:], window, x.shape[2:], op.stride, op.padding, op.dilation):
        taps.append(j if d > 1 else (y + p) % s + j * s)
        pixels.append((y + p - j * d) // s if d > 1 else (y + p) // s - j)
        conditions += [sym.eq((y + p - j * d) % s, 0) if d > 1 else sym.lt(taps[-1], k), sym.within(pixels[-1], n)]
    channel = shapes.flatten((o // outputs, *taps, o % outputs), shapes.dense_strides(channels))
    reached = c.view(shares, shape, (batch, channel, *pixels), sym.product(conditions))
    return c.reshape(c.reduce("sum", reached, range(2 + rank, 2 + 2 * rank)), shape[: 2 + rank])


@ops.lower("convolution _convolution")
def convolution(
    c: OpCall, x: Node, weight: Node, bias: Any, stride: Any, padding: Any, dilation: Any, transposed: bool, *rest: Any
) -> Node:
    rank, groups = len(weight.shape) - 2, rest[1]
    x, weight = _factors(c, x, weight)
    x = x if len(x.shape) == rank + 2 else c.unsqueeze(x, 0)
    stride, dilation = (static(*per_dim(values, rank)) for values in (stride, dilation))
    if isinstance(padding, str):
        padding = [d * (k - 1) // 2 if padding == "same" else 0 for d, k in zip(dilation, weight.shape[2:])]
    op = g.Conv(stride, static(*per_dim(padding, rank)), dilation, *static(groups))
    space = c.shape[-rank:]
    for extent in space:
        c.require(
            sym.le(1, extent) if x.shape[0] != 0 else 1, "the padded input is smaller than the convolution's window"
        )
    result = transposed_convolution(c, x, weight, op, space) if transposed else c.conv(x, weight, op, space)
    if bias is not None:
        result = c.plus(result, c.along(c.cast(bias, result.dtype), 1, rank + 2))
    return c.reshape(result, c.shape)


@ops.lower("conv1d conv2d conv3d")
def conv(c: OpCall, x: Node, weight: Node, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int) -> Node:
    return convolution(c, x, weight, bias, stride, padding, dilation, False, 0, groups)


@ops.lower("conv_transpose1d conv_transpose2d conv_transpose3d")
def conv_transpose(c: OpCall, x: Node, weight: Node, bias: Any, stride: Any, padding: Any, *rest: Any) -> Node:
    extra, groups, dilation = rest
    return convolution(c, x, weight, bias, stride, padding, dilation, True, extra, groups)


def shared_heads(c: OpCall, x: Node, heads: Sym) -> Node:
    shape = (*x.shape[:-3], heads, *x.shape[-2:])
    *batch, head, row, column = shapes.axes(shape)
    return c.view(x, shape, (*batch, head // (heads // x.shape[-3]), row, column))


@ops.lower("scaled_dot_product_attention")
def attention(
    c: OpCall, q: Node, k: Node, v: Node, mask: Any, dropout: float, causal: bool, *, scale: Any, enable_gqa: bool
) -> Node | NotImplementedType:
    if dropout:
        return NotImplemented
    if 0 in (*c.shape, k.shape[-2]):
        return c.full(0, c.dtype, c.shape)
    q, k, v = _factors(c, q, k, v)
    if enable_gqa:
        k, v = (shared_heads(c, x, q.shape[-3]) for x in (k, v))
    batch, (length, depth), keys = c.shape[:-2], q.shape[-2:], k.shape[-2]
    q, k, v = (c.expand(x, (*batch, *x.shape[-2:])) for x in (q, k, v))
    k, v = c.fit(k, (*batch, keys, depth)), c.fit(v, (*batch, keys, v.shape[-1]))
    compute = q.dtype.compute
    if depth == 0:  # every score is an empty sum, whatever the scale, and one column of zeros gives the same
        q, k = (c.full(0, x.dtype, (*x.shape[:-1], 1)) for x in (q, k))
        scale = 1.0
    if scale is None:
        scale = 1 / math.sqrt(depth) if isinstance(depth, int) else c.pointwise("rsqrt", c.tensor(depth, compute))
    if not isinstance(scale, int | float):
        q, scale = c.cast(c.times(c.cast(q, compute), scale), q.dtype), 1.0
    if mask is not None:
        mask = c.where(mask, c.full(0, compute), -math.inf) if mask.dtype is DType.BOOL else c.cast(mask, compute)
        mask = c.broadcastable(mask, (*batch, length, keys))
    return c.attention(q, k, v, mask, float(scale), causal)
