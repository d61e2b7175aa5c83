"""The reference meaning of each tensor operator, in eager PyTorch: for constant folding and for the interpreter."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, reduce
from types import MappingProxyType
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import scalars, shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node, recipe_nodes
from toolchain.compiler.ir.sym import Sym
from toolchain.errors import InternalError

_RENAMED = MappingProxyType(
    {"not": "bitwise_not", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
    | {"shl": "bitwise_left_shift", "shr": "bitwise_right_shift"}
)
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # PyTorch stores these, but has few kernels for them
_SIGN = -(2**63)


def _cast(x: Tensor, dtype: DType) -> Tensor:
    if dtype.is_float:
        return dtype.rounded(x)
    if x.is_floating_point() and dtype.is_int and dtype is not DType.I32:
        x = x.long()
    return x.to(dtype.torch)


def _unsigned64(name: str, a: Tensor, b: Tensor) -> Tensor:
    """The operators whose result differs when int64 bits are read as unsigned."""
    if name in ("lt", "le", "maximum", "minimum"):
        result = getattr(torch, name)(a ^ _SIGN, b ^ _SIGN)
        return result if result.dtype is torch.bool else result ^ _SIGN
    x, y = (t.view(torch.uint64).numpy() for t in (a, b if name == "shr" else b + (b == 0)))
    result = torch.tensor({"shr": operator.rshift, "truncdiv": operator.floordiv, "fmod": operator.mod}[name](x, y))
    return result.view(torch.int64) * (1 if name == "shr" else b != 0)


def _philox(seed: Tensor, stream: Tensor, position: Tensor) -> Tensor:
    word = 0xFFFFFFFF
    (k0, k1), (c2, c3), (c0, c1) = ((x & word, x >> 32 & word) for x in (seed, stream, position))
    for _ in range(10):
        first, second = c0 * 0xD2511F53, c2 * 0xCD9E8D57
        c0, c1, c2, c3 = (second >> 32 ^ c1 ^ k0) & word, second & word, (first >> 32 ^ c3 ^ k1) & word, first & word
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c1 << 32 | c0


def _pointwise(name: str, args: Sequence[Tensor], dtype: DType) -> Tensor:
    if name == "cast":
        return _cast(args[0], dtype)
    if name == "bitcast":
        return args[0].view(dtype.torch)
    if name == "philox":
        return _philox(*args)
    if args[-1].dtype in _WIDE_UNSIGNED:
        signed = [x if x.dtype is torch.bool else x.long() for x in args]
        differs = name in ("lt", "le", "maximum", "minimum", "shr", "truncdiv", "fmod")
        if args[-1].dtype is torch.uint64 and differs:
            return _unsigned64(name, *signed).to(dtype.torch)
        return _pointwise("cast" if name == "abs" else name, signed, DType.I64).to(dtype.torch)
    if dtype.is_int and name in ("truncdiv", "fmod"):
        a, b = args
        minus_one = b.long() == -1
        safe = torch.where((b == 0) | minus_one, 1, b)
        if name == "fmod":
            return torch.fmod(a, safe)
        return torch.where(minus_one, -a, torch.div(a, safe, rounding_mode="trunc")) * (b != 0)
    return getattr(torch, _RENAMED.get(name, name))(*args)


def _formula(e: Sym, values: Mapping[str, Tensor]) -> Tensor:
    """`e` at every point, as a tensor that broadcasts along the axes that it does not read."""

    def atom(a: sym.Atom) -> Tensor:
        if a.name:
            return values[a.name]
        args = [_formula(x, values) for x in a.args]
        if a.kind in ("div", "mod"):
            return (operator.floordiv if a.kind == "div" else operator.mod)(args[0], args[1].clamp(min=1))
        return torch.maximum(*args) if a.kind == "max" else (args[0] >= 0).long()

    parts = [reduce(operator.mul, map(atom, m), torch.tensor(c)) for m, c in sym.terms(e).items()]
    return reduce(operator.add, parts) if parts else torch.tensor(0)


def _points(shape: Sequence[int], lookups: Sequence[Tensor] = ()) -> dict[str, Tensor]:
    axes = {f"i{d}": torch.arange(n).view(n, *[1] * (len(shape) - 1 - d)) for d, n in enumerate(shape)}
    return axes | {g.lookup_name(k): lookup for k, lookup in enumerate(lookups)}


def _strided(x: Tensor, index: Sequence[Sym], shape: Sequence[int]) -> Tensor | None:
    """The view as plain strides over `x`, where there are such."""
    found = _strides_and_offset(tuple(index), x.stride(), len(shape))
    return None if found is None else x.as_strided(shape, found[0], x.storage_offset() + found[1])


@lru_cache(4096)
def _strides_and_offset(index: sym.Shape, source: tuple[int, ...], rank: int) -> tuple[tuple[int, ...], int] | None:
    rest = shapes.flatten(index, source)
    strides = []
    for d in range(rank):
        split = sym.linear(rest, f"i{d}")
        if split is None or not isinstance(split[0], int) or split[0] < 0:
            return None
        strides.append(split[0])
        rest = split[1]
    return (tuple(strides), rest) if isinstance(rest, int) else None


def _view(op: g.View, x: Tensor, lookups: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    if 0 in shape or x.numel() == 0 or op.mask == 0:
        return torch.full(shape, op.fill.value, dtype=x.dtype)
    if not lookups and op.mask == 1:
        result = _strided(x, op.index, shape)
        result = _strided(x.contiguous(), op.index, shape) if result is None else result
        if result is not None:
            return result
    elif not lookups and op.mask == sym.product(map(sym.within, op.index, x.shape)):
        # Plain padding, as in packed weights: pad once, and what remains may be strides.
        reach = [(max(0, -sym.bounds(i)[0]), max(0, sym.bounds(i)[1] + 1 - n)) for i, n in zip(op.index, x.shape)]
        if math.prod(n + a + b for n, (a, b) in zip(x.shape, reach)) <= 2 * math.prod(shape):
            padded = torch.full([int(n + a + b) for n, (a, b) in zip(x.shape, reach)], op.fill.value, dtype=x.dtype)
            padded[tuple(slice(int(a), int(a + n)) for n, (a, _) in zip(x.shape, reach))] = x
            return _view(g.View(tuple(i + int(a) for i, (a, _) in zip(op.index, reach))), padded, (), shape)
    points = _points(shape, lookups)
    index = [_formula(i, points) for i in op.index]
    if op.mask == 1:
        return x[tuple(index)].expand(shape)
    result = x[tuple(i.clamp(0, n - 1) for i, n in zip(index, x.shape))]
    return torch.where(_formula(op.mask, points) != 0, result, torch.tensor(op.fill.value, dtype=x.dtype)).expand(shape)


def _scatter(op: g.Scatter, base: Tensor, source: Tensor, lookups: Sequence[Tensor]) -> Tensor:
    points = _points(source.shape, lookups)
    result = base.clone(memory_format=torch.contiguous_format)
    kept = (_formula(op.mask, points) != 0).expand(source.shape)
    offsets = _formula(shapes.flatten(op.index, result.stride()), points).expand(source.shape)[kept]
    if op.combine == "set":
        result.view(-1).scatter_(0, offsets, source[kept])
    else:
        kind = {"max": "amax", "min": "amin"}.get(op.combine, op.combine)
        result.view(-1).scatter_reduce_(0, offsets, source[kept], kind)
    return result


def _reduce(op: g.Reduce, x: Tensor, shape: Sequence[int]) -> Tensor:
    others = [d for d in range(x.dim()) if d not in op.dims]
    rows = x.permute(*others, *op.dims).flatten(len(others))
    if rows.shape[-1] == 0:
        return torch.full(shape, scalars.identity(op.kind, DType.of(x.dtype)), dtype=x.dtype)
    name = {"max": "amax", "min": "amin"}.get(op.kind, op.kind)
    return getattr(torch, name)(rows.byte() if x.dtype is torch.bool else rows, -1).reshape(shape)


def _conv(op: g.Conv, x: Tensor, weight: Tensor, shape: Sequence[int]) -> Tensor:
    if 0 in shape or x.numel() == 0:
        return x.new_zeros(shape)
    padding: list[int] = []
    for d, before in enumerate(op.padding):
        needed = (shape[2 + d] - 1) * op.stride[d] + (weight.shape[2 + d] - 1) * op.dilation[d] + 1
        padding = [before, needed - before - x.shape[2 + d], *padding]
    convolve: Callable[..., Tensor] = (F.conv1d, F.conv2d, F.conv3d)[len(op.stride) - 1]
    return convolve(F.pad(x, padding, value=op.fill), weight, None, op.stride, 0, op.dilation, op.groups)


def _causal(scores: Tensor) -> Tensor:
    return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)


def _weighted(scores: Tensor, v: Tensor) -> Tensor:
    return scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0) @ v


def _attention(op: g.Attention, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None = None) -> Tensor:
    scores = q @ k.mT * op.scale + (0 if bias is None else bias)
    return _weighted(_causal(scores) if op.causal else scores, v)


def _flex_attention(op: g.FlexAttention, q: Tensor, k: Tensor, v: Tensor, *rest: Tensor) -> Tensor:
    *mask, scores = rest
    scores = scores.expand(*q.shape[:-1], k.shape[-2])
    scores = torch.where(mask[0] == 0, scores, -math.inf) if mask else scores
    if op.causal:
        scores = _causal(scores)
    if op.statistic is g.Statistic.MAXIMUM:
        return scores.amax(-1, keepdim=True)
    return scores.logsumexp(-1, keepdim=True) if op.statistic else _weighted(scores, v)


def _written_attention(op: g.WrittenAttention, q: Tensor, k: Tensor, v: Tensor, *bias: Tensor) -> Tensor:
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ k.to(wide).mT
    for step in op.steps:
        if step == "fill":
            scores = torch.where(bias[0] != 0, bias[0], scores)
        elif step == "round":
            scores = scores.to(q.dtype).to(wide)
        else:
            scores = scores * op.scale if step == "scale" else scores + bias[0]
    return scores.softmax(-1) @ v.to(wide)


def _grouped_matmul(x: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    result, start = x.new_zeros(len(x), weights.shape[-1]), 0
    for matrix, end in zip(weights, ends.tolist()):
        stop = max(start, end)
        result[start:stop], start = x[start:stop] @ matrix, stop
    return result


def _reduce_segments(op: g.ReduceSegments, x: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    result = x.new_empty(len(starts), x.shape[1])
    for k, (start, stop) in enumerate(zip(starts.clamp(min=0).tolist(), stops.clamp(min=0).tolist())):
        result[k] = _reduce(g.Reduce(op.kind, (0,)), x[start:stop], x.shape[1:])
    return result


def _fourier(op: g.Fourier, parts: Sequence[Tensor], kept: int) -> Tensor:
    signal = torch.complex(*parts) if parts[1:] else parts[0]
    if op.hermitian:
        transform = torch.fft.irfft if op.inverse else torch.fft.hfft
    else:
        transform = torch.fft.ifft if op.inverse else torch.fft.fft
    result = transform(signal, op.length, norm="forward" if op.inverse else "backward")[..., :kept]
    return result.imag if op.imaginary else result.real


def _cholesky(a: Tensor) -> Tensor:
    a = a.clone()
    for k in range(a.shape[-1]):
        a[..., k:, k] = a[..., k:, k] / a[..., k, k, None].sqrt()
        a[..., k + 1 :, k + 1 :] -= a[..., k + 1 :, k, None] * a[..., None, k + 1 :, k]
    return a.tril()


def _lu(a: Tensor) -> Tensor:
    factors, pivots, _ = torch.linalg.lu_factor_ex(a)
    sources = torch.lu_unpack(factors, pivots, unpack_data=False)[0].argmax(-2)
    swaps = F.pad(pivots - 1, (0, a.shape[-2] - pivots.shape[-1]))
    return torch.cat([factors, sources[..., None], swaps[..., None]], -1)


def _arithmetic(op: g.Op, args: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    x = args[0]
    match op:
        case g.Relayout():
            return x
        case g.Concat():
            return torch.cat(list(args), op.dim)
        case g.Scatter():
            return _scatter(op, x, args[1], args[2:])
        case g.Reduce():
            return _reduce(op, x, shape)
        case g.Scan():
            result = getattr(torch, f"cum{op.kind}")(x, op.dim)
            return result if op.kind in ("sum", "prod") else result.values
        case g.ArgSort():
            return x.argsort(dim=op.dim, descending=op.descending, stable=True).narrow(op.dim, 0, shape[op.dim])
        case g.Softmax():
            return x.log_softmax(op.dim) if op.log else x.softmax(op.dim)
        case g.Norm():
            x = x - x.mean(op.dims, keepdim=True) if op.centered else x
            return x * ((x * x).mean(op.dims, keepdim=True) + op.eps).rsqrt()
        case g.ReduceSegments():
            return _reduce_segments(op, *args)
        case g.Fourier():
            return _fourier(op, args, shape[-1])
        case g.Cholesky():
            return _cholesky(x)
        case g.Lu():
            return _lu(x)
        case g.SolveTriangular():
            return torch.linalg.solve_triangular(args[1], x, upper=op.upper, unitriangular=op.unit)
        case g.GroupedMatmul():
            return _grouped_matmul(*args)
        case g.Matmul():
            batch = args[1].dim() - 2
            rows = x.reshape(*x.shape[:batch], math.prod(x.shape[batch:-1]), x.shape[-1])
            return (rows @ args[1]).reshape(shape)
        case g.Conv():
            return _conv(op, x, args[1], shape)
        case g.Scores():
            return x @ args[1].mT * op.scale
        case g.FlexAttention():
            return _flex_attention(op, *args)
        case g.Attention():
            return _attention(op, *args[:4])
    raise InternalError(f"{type(op).__name__} has no value of its own")


def evaluate_node(node: Node, args: Sequence[Tensor]) -> Tensor:
    """The value of a tensor node whose sizes are all known. It may share memory with `args`, with any strides."""
    op, dtype = node.op, node.dtype
    shape = cast(tuple[int, ...], node.shape)
    match op:
        case g.Constant():
            return data_value(op.data)
        case g.Full():
            return torch.tensor(op.value, dtype=dtype.torch).expand(shape)
        case g.Iota():
            return _formula(op.value, _points(shape)).to(dtype.torch).expand(shape)
        case g.Pointwise():
            return _pointwise(op.name, args, dtype)
        case g.View() if dtype.torch in _WIDE_UNSIGNED:
            signed = replace(op, fill=g.Full(DType.I64.convert(op.fill.value)))
            return _view(signed, args[0].long(), args[1:], shape).to(dtype.torch)
        case g.View():
            return _view(op, args[0], args[1:], shape)
        case g.Scatter() if dtype.is_float8:  # PyTorch has no kernel for it
            return _scatter(op, args[0].view(torch.uint8), args[1].view(torch.uint8), args[2:]).view(dtype.torch)
        case g.WrittenAttention():
            return _written_attention(op, *args)
    if isinstance(op, g.Matmul | g.Conv) and node.args[1].dtype.size == 1 and dtype.size > 1:
        # Products of bytes are exact in float64, for which PyTorch has faster kernels than for integers.
        wide = [x.to(dtype.torch if dtype.is_float else torch.float64) for x in args[:2]]
        return _cast(_arithmetic(op, [*wide, *args[2:]], shape), dtype if dtype.is_float else DType.I64).to(dtype.torch)
    if dtype is DType.F32:
        args = [x.float() if x.is_floating_point() else x for x in args]
    return _arithmetic(op, [x.long() if x.dtype in _WIDE_UNSIGNED else x for x in args], shape).to(dtype.torch)


def constant_value(recipe: Node, value_of: Callable[[g.Data], Tensor] | None = None) -> Tensor:
    """The value of a node that depends on constants alone. Each step's value is freed after its last use.

    `value_of` takes the place of `data_value` for its leaves.
    """
    nodes = recipe_nodes(recipe)
    last_readers = {arg: node for node in nodes for arg in node.args}
    values: dict[Node, Tensor] = {}
    for node in nodes:
        if value_of and isinstance(node.op, g.Constant):
            values[node] = value_of(node.op.data)
        else:
            values[node] = evaluate_node(node, [values[arg] for arg in node.args])
        for arg in set(node.args):
            if last_readers[arg] is node:
                del values[arg]
    return values[recipe]


def data_value(data: g.Data) -> Tensor:
    """The value on the CPU. A recipe is evaluated anew in every call."""
    return constant_value(data.source) if isinstance(data.source, Node) else data.source.cpu()
