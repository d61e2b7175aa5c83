"""The gradients of layers, against eager's."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.support import check


class Gradients(nn.Module):
    """For each function and its inputs, the gradients of a fixed random weighting of its result."""

    def __init__(self, *calls):
        super().__init__()
        self.functions, self.counts = [call[0] for call in calls], [len(call) - 1 for call in calls]

    def forward(self, *tensors):
        found, tensors = [], list(tensors)
        for function, count in zip(self.functions, self.counts):
            result, backward = torch.func.vjp(function, *(tensors.pop(0) for _ in range(count)))
            weighting = torch.arange(result.numel(), device=result.device).float().sin().view(result.shape)
            found += [result, *backward(weighting.to(result.dtype))]
        return found


def check_gradients(where, *calls, dtype=torch.float32, tolerance=2e-4):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(where, dtype) for _, *shapes in calls for shape in shapes]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return check(Gradients(*calls), *inputs, tolerance=tolerance)


def test_convolutions(device):
    check_gradients(
        device,
        (partial(F.conv2d, padding=1), (2, 16, 7, 6), (20, 16, 3, 3), (20,)),
        (partial(F.conv2d, stride=2, padding=3), (2, 3, 12, 11), (16, 3, 7, 7)),
        (partial(F.conv2d, stride=(2, 3), dilation=(2, 1), groups=2), (1, 32, 10, 12), (6, 16, 3, 2)),
        (partial(F.conv2d, padding=1, groups=6), (3, 6, 5, 5), (6, 1, 3, 3), (6,)),
        (partial(F.conv1d, stride=2), (2, 4, 13), (9, 4, 4)),
        (partial(F.conv3d, padding=1, stride=2), (1, 2, 4, 5, 6), (3, 2, 2, 3, 3)),
        (partial(F.conv_transpose2d, stride=2, padding=1, output_padding=1), (2, 8, 4, 5), (8, 16, 3, 3), (16,)),
        (partial(F.conv_transpose1d, stride=3, dilation=2, groups=2), (2, 4, 6), (4, 3, 3)),
    )


def test_pooling(device):
    image, volume = (2, 3, 11, 8), (1, 2, 5, 6, 7)
    check_gradients(
        device,
        (lambda x: F.max_pool2d(x.round(), 3, 2, 1) * F.avg_pool2d(x, 3, 2, 1), image),
        (lambda x: F.max_pool2d(x, (2, 3), (3, 1), 0, 2, ceil_mode=True), image),
        (lambda x: F.max_pool1d(x, 2), (2, 3, 9)),
        (lambda x: F.max_pool3d(x, 2), volume),
        (lambda x: F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False), image),
        (lambda x: F.avg_pool3d(x, 2, 3, divisor_override=5), volume),
        (lambda x: F.adaptive_avg_pool2d(x, (4, 13)), image),
        (lambda x: F.adaptive_avg_pool3d(x, (5, 3, 2)), volume),
        (lambda x: F.adaptive_max_pool2d(x, (3, 5)), image),
    )


def test_resizing(device):
    image = (2, 3, 7, 10)
    check_gradients(
        device,
        (partial(F.interpolate, scale_factor=2), image),
        (partial(F.interpolate, size=(11, 4)), image),
        (partial(F.interpolate, scale_factor=1.7, mode="nearest-exact"), image),
        (partial(F.interpolate, scale_factor=(2.3, 0.6), mode="bilinear"), image),
        (partial(F.interpolate, size=(7, 15), mode="bilinear", align_corners=True), image),
        (partial(F.interpolate, size=(12, 5), mode="bicubic"), image),
        (partial(F.interpolate, size=9, mode="linear"), (2, 3, 4)),
        (partial(F.interpolate, scale_factor=2, mode="trilinear"), (1, 2, 3, 2, 4)),
        (partial(F.interpolate, size=(3, 13), mode="bicubic", antialias=True), image),
    )


def test_lookups_and_distances(device):
    ids, offsets = torch.tensor([1, 4, 4, 0, 2], device=device), torch.tensor([0, 2, 2], device=device)
    sample = partial(F.grid_sample, align_corners=False)
    check_gradients(
        device,
        (sample, (2, 3, 5, 4), (2, 3, 6, 2)),
        (partial(sample, padding_mode="reflection"), (1, 2, 3, 5, 4), (1, 2, 3, 2, 3)),
        (partial(F.pad, pad=(2, -1, 0, 3), mode="replicate"), (2, 3, 5, 4)),
        (lambda w, scales: F.embedding_bag(ids, w, offsets, mode="sum", per_sample_weights=scales), (5, 8), (5,)),
        (lambda w: F.embedding_bag(ids, w, offsets, mode="max") + F.embedding_bag(ids, w, offsets), (5, 8)),
        (torch.cdist, (2, 5, 3), (2, 4, 3)),
        (lambda v, g: torch._weight_norm(v, g, 0), (3, 4, 2), (3, 1, 1)),
        (lambda v, g: torch._weight_norm(v, g, 1), (3, 4), (1, 4)),
        (lambda x: torch.fake_quantize_per_tensor_affine(x, 0.25, 1, -2, 3), (6, 5)),
        (lambda x: torch.fake_quantize_per_tensor_affine(x, x.new_ones(1) / 4, x.new_ones(1).int(), -2, 3), (6, 5)),
        (lambda x, source: x.masked_scatter(x[0] > 0, source), (3, 5), (4, 4)),
        (
            lambda a: torch.det(a) + torch.det(a.mT * 2) + torch.slogdet(a + 3 * torch.eye(3, device=device))[1],
            (2, 3, 3),
        ),
    )


def test_norms_and_embeddings(device):
    ids = torch.tensor([[1, 4, 4], [0, 2, 4]], device=device)
    check_gradients(
        device,
        (lambda x, w, b: F.layer_norm(x, (12,), w, b), (3, 5, 12), (12,), (12,)),
        (lambda x, w: F.rms_norm(x, (12,), w), (5, 12), (12,)),
        (lambda x, w, b: F.group_norm(x, 2, w, b), (2, 6, 4, 5), (6,), (6,)),
        (lambda x, w, b: F.batch_norm(x, None, None, w, b, training=True), (4, 6, 3, 3), (6,), (6,)),
        (lambda x: F.instance_norm(x), (2, 3, 9)),
        (lambda w: F.embedding(ids, w, padding_idx=2), (5, 8)),
        (lambda x: F.cross_entropy(x, ids[0]), (3, 7)),
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-4), (torch.bfloat16, 3e-2)])
def test_attention(device, dtype, tolerance):
    attention, q, kv = F.scaled_dot_product_attention, (2, 4, 9, 16), (2, 4, 16, 16)
    seen = (torch.arange(16, device=device) % 3 != 0).expand(9, 16)
    loaded = check_gradients(
        device,
        (attention, q, kv, kv),
        (partial(attention, is_causal=True, scale=0.3), kv, kv, kv),
        (partial(attention, attn_mask=seen), q, kv, kv),
        (partial(attention, enable_gqa=True), q, (2, 2, 16, 16), (2, 2, 16, 16)),
        (attention, q, kv, kv, (2, 4, 9, 16)),
        dtype=dtype,
        tolerance=tolerance,
    )
    assert sum(launch.kind == "attention" for launch in loaded.manifest.launches) >= 3


def test_dynamic_sizes():
    def layers(x, w):
        y = F.max_pool2d(F.conv2d(x, w, padding=1).tanh(), 2)
        return F.avg_pool2d(F.interpolate(y, scale_factor=2.0, mode="bilinear"), 3, 1)

    def gradients(x, w):
        return torch.func.grad(lambda x, w: layers(x, w).square().mean(), (0, 1))(x, w)

    w, sizes = torch.randn(8, 3, 3, 3), {0: Dim.DYNAMIC(max=8), 2: Dim.DYNAMIC(min=8, max=64)}
    more = [(torch.randn(n, 3, height, 10), w) for n, height in ((5, 31), (2, 8))]
    check(gradients, torch.randn(3, 3, 12, 10), w, more=more, dynamic=(sizes, None))
