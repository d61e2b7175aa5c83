"""Operators that are plainest in terms of other PyTorch operators. The table of PyTorch's own covers the rest."""

import math
from collections.abc import Callable, Sequence
from types import NotImplementedType

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table

from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.pytorch.arguments import OpValue

ops = Table()
_PADDING_MASK = 1


@ops.decompose("addbmm")
def addbmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return torch.addmm(bias, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta=beta, alpha=alpha)


@ops.decompose("bilinear")
def bilinear(a: Tensor, b: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    pairs = (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2)
    return F.linear(pairs, weight.flatten(1), bias)


@ops.decompose("_trilinear")
def trilinear(
    a: Tensor,
    b: Tensor,
    c: Tensor,
    new_dims_a: list[int],
    new_dims_b: list[int],
    new_dims_c: list[int],
    sum_dims: list[int],
    unroll_dim: int = 1,
) -> Tensor:
    factors = []
    for x, new_dims in ((a, new_dims_a), (b, new_dims_b), (c, new_dims_c)):
        for dim in sorted(new_dims):
            x = x.unsqueeze(dim)
        factors.append(x)
    product = factors[0] * factors[1] * factors[2]
    return product.sum(sum_dims) if sum_dims else product


@ops.decompose("_cdist_forward")
def cdist(a: Tensor, b: Tensor, p: float, compute_mode: int | None) -> Tensor:
    differences = a.unsqueeze(-2) - b.unsqueeze(-3)
    last = differences.dim() - 1
    return differences.sum(last) if a.shape[-1] == 0 else torch.linalg.vector_norm(differences, p, last)


@ops.decompose("_pdist_forward")
def pdist(x: Tensor, p: float = 2) -> Tensor:
    first, second = torch.triu_indices(x.shape[0], x.shape[0], 1)
    return cdist(x[first].unsqueeze(1), x[second].unsqueeze(1), p, None).flatten()


@ops.decompose("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, source: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int | None = None
) -> Tensor | NotImplementedType:
    if x.storage_offset() != 0:
        return NotImplemented
    result = x.clone()
    result.as_strided(shape, strides, offset or 0).copy_(source)
    return result


@ops.decompose("binary_cross_entropy")
def binary_cross_entropy(x: Tensor, target: Tensor, *args: object, **kwargs: object) -> Tensor:
    """PyTorch's decomposition, with the checks that its kernel makes."""
    for name, values in (("input", x), ("target", target)):
        inside = ((values >= 0) & (values <= 1)).all()
        torch._assert_async(inside, f"binary_cross_entropy: all elements of the {name} must be between 0 and 1")
    return decomposition_table[torch.ops.aten.binary_cross_entropy.default](x, target, *args, **kwargs)


ops.decompose("take")(lambda x, index: x.reshape(-1)[index.reshape(-1)].reshape(index.shape))


@ops.decompose("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    return x.reshape(-1).index_put([index.reshape(-1)], source.reshape(-1), accumulate).reshape(x.shape)


@ops.decompose("embedding_renorm")
def embedding_renorm(weight: Tensor, ids: Tensor, most: float, order: float) -> Tensor:
    rows = weight[ids.reshape(-1)]
    norms = torch.linalg.vector_norm(rows, order, 1, keepdim=True)
    return weight.index_put([ids.reshape(-1)], torch.where(norms > most, rows * (most / (norms + 1e-7)), rows))


@ops.decompose("kaiser_window")
def kaiser_window(length: int, periodic: bool = True, beta: float = 12.0, **options: OpValue) -> Tensor:
    spare = int(periodic and length > 1)
    return torch.signal.windows.kaiser(length + spare, beta=beta, dtype=options.get("dtype"))[:length]


def _for_each(op: Callable[..., Tensor], in_place: bool = False) -> Callable[..., list[Tensor] | None]:
    """A list among the arguments has one item for each call; anything else goes to all calls."""

    def decomposition(*args: object, **kwargs: object) -> list[Tensor] | None:
        count = len(next(x for x in args if isinstance(x, list)))
        results = [op(*(x[k] if isinstance(x, list) else x for x in args), **kwargs) for k in range(count)]
        return None if in_place else results

    return decomposition


_FOR_EACH = (
    "add sub mul div neg abs sqrt rsqrt exp log pow lerp clamp_min clamp_max reciprocal sigmoid sign "
    "sin cos tanh erf floor ceil round copy zero"
)
for _name in _FOR_EACH.split():
    if hasattr(torch, _name):
        ops.decompose(f"_foreach_{_name}")(_for_each(getattr(torch, _name)))
    if _in_place := getattr(Tensor, f"{_name}_", None):
        for _overload in getattr(torch.ops.aten, f"_foreach_{_name}_").overloads():
            ops.decompose(f"_foreach_{_name}_.{_overload}")(_for_each(_in_place, True))
ops.decompose("_foreach_norm")(_for_each(torch.linalg.vector_norm))


@ops.decompose("_native_multi_head_attention")
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The fast path of `nn.MultiheadAttention`. Any nonzero element of the mask hides a key."""
    q, k, v = (
        F.linear(x, weight, bias).unflatten(-1, (heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3))
    )
    if mask is not None:
        if mask_type == _PADDING_MASK and mask.dim() == 2:
            mask = mask[:, None, None]
        mask = mask == 0
    weights = None
    if need_weights:
        scores = q @ k.mT / math.sqrt(width // heads)
        weights = (scores if mask is None else torch.where(mask, scores, -math.inf)).softmax(-1)
        mixed = weights @ v
        if average:
            weights = weights.mean(1)
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, mask)
        if mask is not None:  # here a query that sees no key gives NaN
            mixed = torch.where(mask.any(-1, keepdim=True), mixed, math.nan)
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


@ops.decompose("_transformer_encoder_layer_fwd")
def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    eps: float,
    norm1_weight: Tensor,
    norm1_bias: Tensor,
    norm2_weight: Tensor,
    norm2_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    mask_type: int | None = None,
) -> Tensor:
    """The fast path of `nn.TransformerEncoderLayer`."""

    def attend(x: Tensor) -> Tensor:
        projections = (in_weight, in_bias, out_weight, out_bias)
        result, _ = multi_head_attention(
            x, x, x, width, heads, *projections, mask, need_weights=False, mask_type=mask_type
        )
        return result

    def feed_forward(x: Tensor) -> Tensor:
        hidden = F.linear(x, up_weight, up_bias)
        return F.linear(F.gelu(hidden) if use_gelu else F.relu(hidden), down_weight, down_bias)

    for block, weight, bias in ((attend, norm1_weight, norm1_bias), (feed_forward, norm2_weight, norm2_bias)):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x
