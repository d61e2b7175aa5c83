"""Convolutions that are no dense product, resampling, and the transpositions around them."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.support import check

LAYERS = {
    "depthwise": (lambda: nn.Conv2d(6, 6, 7, padding=3, groups=6), (2, 6, 8, 27)),
    "depthwise with a stride": (lambda: nn.Conv2d(20, 40, 5, 2, 2, groups=20), (1, 20, 11, 70)),
    "depthwise in 1-d": (lambda: nn.Conv1d(18, 18, 31, padding=15, groups=18), (2, 18, 50)),
    "narrow groups": (lambda: nn.Conv2d(12, 12, 3, padding=1, groups=3), (2, 12, 6, 19)),
    "few outputs": (lambda: nn.Conv2d(20, 3, 3, padding=2, dilation=2), (1, 20, 5, 33)),
    "3-d": (lambda: nn.Conv3d(32, 20, 3, padding=1), (1, 32, 2, 3, 25)),
    "dilated 1-d": (lambda: nn.Conv1d(40, 33, 5, 2, padding=9, dilation=3), (2, 40, 170)),
    "by phases": (lambda: nn.ConvTranspose2d(8, 36, (4, 6), (2, 3), 1, output_padding=(1, 2), groups=2), (2, 8, 5, 9)),
    "by phases, past the input": (lambda: nn.ConvTranspose1d(4, 5, 3, 3, output_padding=2), (2, 4, 7)),
}


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("name", LAYERS)
def test_convolutions_keep_to_their_windows(target, name, channels_last):
    make, shape = LAYERS[name]
    x = torch.randn(shape)
    x[0, 1, ..., shape[-1] // 2] = torch.nan
    check(make(), x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x, **target)


@pytest.mark.parametrize("name", ["depthwise", "dilated 1-d", "few outputs"])
def test_convolutions_of_dynamic_width(name):
    make, shape = LAYERS[name]
    more = [(torch.randn(*shape[:-1], width),) for width in (4, 16, 300)]
    check(make(), torch.randn(shape), more=more, dynamic=[{len(shape) - 1: Dim.DYNAMIC}])


def test_a_large_depthwise_convolution_on_a_gpu(target):
    x = torch.randn(1, 24, 24, 72).movedim(-1, 1)
    check(nn.Sequential(nn.Conv2d(72, 72, 3, padding=1, groups=72), nn.ReLU()), x, **target)


def test_transpositions_at_any_size():
    def moved(x, y):
        padded = F.pad(x, (2, 1)).mT.contiguous()
        return padded, (x + y.mT).contiguous(), (x.mT * 2).contiguous(), (x @ y).mT.contiguous()

    rows, columns = Dim("rows", min=2), Dim("columns", min=2)
    more = [(torch.randn(2, m, n), torch.randn(2, n, m)) for m, n in ((2, 3), (16, 32), (70, 17))]
    dynamic = [{1: rows, 2: columns}, {1: columns, 2: rows}]
    check(moved, torch.randn(2, 33, 47), torch.randn(2, 47, 33), more=more, dynamic=dynamic)


def test_resampling_many_channels(target):
    def resample(x, grid):
        warped = F.grid_sample(x, grid, align_corners=False)
        return (
            warped,
            F.grid_sample(x[:, :3], grid, align_corners=True),
            F.interpolate(x, (5, 7), mode="bicubic", antialias=True),
        )

    x = torch.randn(2, 19, 13, 30)
    x[0, 0, 6, 20] = torch.nan
    check(resample, x, torch.randn(2, 9, 11, 2), **target)


def test_padding_that_repeats_the_image_at_any_width():
    def padded(x):
        return [F.pad(x, (3, 2, 1, 0), mode) for mode in ("reflect", "replicate", "circular")], x.roll(-21, -1)

    more = [(torch.randn(1, 2, 3, width),) for width in (30, 32, 200)]
    check(padded, torch.randn(1, 2, 3, 70), more=more, dynamic=[{3: Dim("width", min=30, max=300)}], tolerance=0)
    check(padded, torch.randn(1, 2, 3, 70), tolerance=0)
