"""Sliding windows and image statistics on the CPU, at sizes that reach every edge and every overlapping group."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.support import all_source, check, planned

SHARES_LOADS = "for (int at = 0;"

WINDOWS = {
    "3x3": lambda: nn.Conv2d(20, 20, 3, padding=1, groups=20),
    "wider than the image": lambda: nn.Conv2d(20, 20, (3, 9), padding=(2, 8), groups=20),
    "with a stride": lambda: nn.Conv2d(20, 20, 5, 2, 2, groups=20),
    "without padding": lambda: nn.Conv2d(20, 20, (1, 4), groups=20),
    "largest": lambda: nn.MaxPool2d(5, 1, 2),
    "average": lambda: nn.AvgPool2d(3, 1, 1, count_include_pad=False),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def image(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("width", [7, 19])
@pytest.mark.parametrize("name", WINDOWS)
def test_neighbouring_windows_share_their_loads(name, width):
    x = image(2, 20, 3, width) - 2
    x[0, 1, 0, -1], x[1, 2, 2, 0] = math.nan, math.inf
    assert SHARES_LOADS in all_source(check(WINDOWS[name](), x))


def test_windows_over_a_dynamic_width():
    more = [(image(1, 20, 3, width),) for width in (6, 7, 12, 31)]
    loaded = check(WINDOWS["3x3"](), image(1, 20, 3, 9), more=more, dynamic=[{3: Dim("width", min=6)}])
    assert SHARES_LOADS in all_source(loaded)


def test_padding_meets_an_infinite_factor():
    def weighted(x, w):
        return (F.pad(x, (1, 1, 1, 1)).unfold(2, 3, 1).unfold(3, 3, 1) * w).sum((-2, -1))

    w = torch.randn(3, 3)
    w[0, 1] = math.inf
    assert SHARES_LOADS in all_source(check(weighted, image(1, 16, 4, 9), w))


def test_a_pooling_window_far_larger_than_the_image_costs_no_more_than_the_image():
    def pooled(x):
        largest = F.max_pool2d(x, 301, 301, 100, ceil_mode=True, return_indices=True)
        return F.avg_pool2d(x, 1000, ceil_mode=True), F.avg_pool2d(x, 9, 4, 4), largest

    x = torch.randn(2, 3, 4, 7)
    assert sum(launch.flops for launch in check(pooled, x).manifest.launches) < 1e6


STATISTICS = {
    "mean": lambda: nn.AdaptiveAvgPool2d(1),
    "group norm": lambda: nn.GroupNorm(4, 24),
    "one group": lambda: nn.GroupNorm(1, 24),
    "instance norm": lambda: nn.InstanceNorm2d(24, affine=True),
}


@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_of_a_convolutions_result_take_two_stages(name):
    model = nn.Sequential(nn.Conv2d(16, 24, 1), nn.ReLU(), STATISTICS[name]())
    for parameter in model[2].parameters():
        nn.init.normal_(parameter)
    loaded = check(model, image(2, 16, 15, 18) + 3, more=[(image(3, 16, 15, 18),)], dynamic=[{0: Dim("batch")}])
    reductions = [launch for launch in loaded.manifest.launches if launch.kind == "reduction"]
    assert len(reductions) == (2 if name == "mean" else 4)


@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_of_other_images_take_one(name):
    assert len(planned(STATISTICS[name](), torch.randn(2, 24, 15, 18)).plan.kernels) == 1
