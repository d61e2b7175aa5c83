"""The gradients of operators that look elements up: bags, masks, grid sampling and edge padding, and of two norms."""

import itertools
import math
from collections.abc import Sequence
from types import NotImplementedType

import torch
from torch import Tensor

from toolchain.compiler.frontend.core.registry import Table

ops = Table()
_MEAN, _MAX = 1, 2  # a bag's modes
_NEAREST, _BICUBIC = 1, 2
_BORDER, _REFLECTION = 1, 2


def _wide(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


@ops.decompose("replication_pad1d_backward replication_pad2d_backward replication_pad3d_backward")
def replication_pad(gradient: Tensor, x: Tensor, padding: Sequence[int]) -> Tensor:
    sums = _wide(gradient)
    for dim, before in zip(range(x.dim() - 1, -1, -1), padding[::2]):
        sources = (torch.arange(sums.shape[dim]) - before).clamp(0, x.shape[dim] - 1)
        sums = sums.new_zeros((*sums.shape[:dim], x.shape[dim], *sums.shape[dim + 1 :])).index_add(dim, sources, sums)
    return sums


def _bag_of_each_id(ids: Tensor, offsets: Tensor) -> Tensor:
    return torch.searchsorted(offsets.long(), torch.arange(ids.shape[0]), right=True) - 1


@ops.decompose("_embedding_bag_backward")
def embedding_bag(
    gradient: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _: Tensor,
    sizes: Tensor,
    winners: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Tensor | None,
    padding: int = -1,
) -> Tensor | NotImplementedType:
    if sparse or by_frequency:
        return NotImplemented
    gradient, count = _wide(gradient), gradient.shape[0]
    table, sizes = gradient.new_zeros((rows, gradient.shape[1])), sizes[:count, None]
    if mode == _MAX:
        return table.scatter_add(0, winners[:count].long().clamp(min=0), torch.where(sizes > 0, gradient, 0))
    shares = (gradient / sizes.clamp(min=1) if mode == _MEAN else gradient)[_bag_of_each_id(ids, offsets)]
    shares = shares if scales is None else shares * scales[:, None]
    return table.index_add(0, ids, torch.where(ids[:, None] == padding, 0, shares))


@ops.decompose("_embedding_bag_per_sample_weights_backward")
def embedding_bag_scales(
    gradient: Tensor, weight: Tensor, ids: Tensor, offsets: Tensor, _: Tensor, mode: int, padding: int = -1
) -> Tensor:
    products = _wide(gradient[_bag_of_each_id(ids, offsets)]) * weight[ids]
    return torch.where(ids == padding, 0, products.sum(1))


@ops.decompose("masked_scatter_backward")
def masked_scatter(gradient: Tensor, mask: Tensor, shape: Sequence[int]) -> Tensor:
    """What the mask leaves out goes to a spare element."""
    count, chosen = math.prod(shape), mask.expand_as(gradient).flatten()
    places = torch.where(chosen, chosen.cumsum(0) - 1, count)
    return gradient.new_zeros(count + 1).index_put([places], gradient.flatten())[:count].view(shape)


@ops.decompose("_weight_norm_interface_backward")
def weight_norm(gradient: Tensor, direction: Tensor, length: Tensor, norms: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    unit = _wide(direction) / norms
    along = (gradient * unit).sum_to_size(norms.shape)
    return length / norms * (gradient - unit * along), along.view(length.shape)


@ops.decompose("_cdist_backward")
def cdist(gradient: Tensor, a: Tensor, b: Tensor, p: float, distances: Tensor) -> Tensor:
    differences, distances = a.unsqueeze(-2) - b.unsqueeze(-3), distances.unsqueeze(-1)
    if p == 2:
        slopes = torch.where(distances == 0, 0, differences / distances)
    elif p in (0, 1):
        slopes = differences.sign() * p
    elif math.isinf(p):
        slopes = differences.sign() * (differences.abs() == distances)
    else:
        slopes = torch.where(differences == 0, 0, differences.sign() * (differences.abs() / distances) ** (p - 1))
    return (slopes * gradient.unsqueeze(-1)).sum(-2)


def _pixel(coordinate: Tensor, size: int, padding: int, corners: bool) -> tuple[Tensor, Tensor]:
    """Returns where a coordinate of a grid lies, in pixels, and the derivative of that."""
    span = size - 1 if corners else size
    place = (coordinate + 1) / 2 * span if corners else ((coordinate + 1) * size - 1) / 2
    slope = torch.ones_like(place) * span / 2
    if padding == _REFLECTION:
        edge = 0 if corners else -0.5
        distance, width = (place - edge).abs(), torch.sym_max(span, 1)
        is_mirrored = (distance / width).floor() % 2 == 1
        slope = torch.where(is_mirrored != (place < edge), -slope, slope)
        place = torch.where(is_mirrored, width - distance.fmod(width), distance.fmod(width)) + edge
    if padding in (_BORDER, _REFLECTION):
        return place.clamp(0, size - 1), torch.where((place <= 0) | (place >= size - 1), 0, slope)
    return place, slope


@ops.decompose("grid_sampler_2d_backward grid_sampler_3d_backward")
def grid_sample(
    gradient: Tensor, image: Tensor, grid: Tensor, mode: int, padding: int, corners: bool, wanted: Sequence[bool]
) -> tuple[Tensor, Tensor] | NotImplementedType:
    if mode == _BICUBIC:
        return NotImplemented
    sizes = image.shape[:1:-1]  # a grid lists the last dimension first
    gradient, pixels, points = _wide(gradient).flatten(2), _wide(image).flatten(2), _wide(grid).flatten(1, -2)[:, None]
    places, slopes = zip(*(_pixel(points[..., d], size, padding, corners) for d, size in enumerate(sizes)))
    lows = [place.round() if mode == _NEAREST else place.floor() for place in places]
    of_image, of_places = torch.zeros_like(pixels), [torch.zeros_like(gradient) for _ in sizes]
    for corner in itertools.product((0,) if mode == _NEAREST else (0, 1), repeat=len(sizes)):
        is_inside, position = torch.ones_like(lows[0], dtype=torch.bool), torch.zeros_like(lows[0], dtype=torch.int64)
        for low, step, size in reversed(list(zip(lows, corner, sizes))):
            is_inside = is_inside & (low + step >= 0) & (low + step < size)
            position = position * size + (low + step).long()
        position = torch.where(is_inside, position, 0).expand_as(gradient)
        if mode == _NEAREST:
            of_image = of_image.scatter_add(2, position, torch.where(is_inside, gradient, 0))
            continue
        weights = [place - low if step else low + 1 - place for place, low, step in zip(places, lows, corner)]
        of_image = of_image.scatter_add(2, position, torch.where(is_inside, math.prod(weights, start=gradient), 0))
        for d, step in enumerate(corner):
            term = math.prod(weights[:d] + weights[d + 1 :], start=gradient * pixels.gather(2, position))
            of_places[d] = of_places[d] + torch.where(is_inside, term if step else -term, 0)
    of_grid = torch.stack([total.sum(1) * slope[:, 0] for total, slope in zip(of_places, slopes)], -1)
    return of_image.view(image.shape), of_grid.view(grid.shape)
