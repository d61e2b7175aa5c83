"""Recurrent layers and embedding bags: loops whose count is known, and loops whose count is in the data."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from tests.support import check, planned
from toolchain.compiler.ir import plan


@pytest.mark.parametrize("steps", [1, 4, 5])
def test_both_directions_advance_in_one_loop(target, steps):
    layers = nn.LSTM(6, 8, 2, bidirectional=True, proj_size=5, batch_first=True)
    check(layers, torch.randn(3, steps, 6), **target)


def test_a_step_is_two_launches_and_waits_for_no_flag():
    steps = planned(nn.LSTM(6, 32), torch.randn(100, 4, 6)).plan.steps
    (loop,) = (step for step in plan.walk(steps) if plan.regions(step))
    assert isinstance(loop, plan.Repeat) and (loop.trips, len(loop.body)) == (50, 4)


def test_a_loop_replays_with_new_tensors(target):
    def running(x):
        return torch._higher_order_ops.scan(lambda total, row: (total + row, total * row), x[0] * 0, x)

    more = [(torch.randn(n, 4),) for n in (30, 30, 2)]
    check(running, torch.randn(30, 4), more=more, dynamic=[{0: Dim("n", max=50)}], **target)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("options", [{}, {"padding_idx": 3, "include_last_offset": True}], ids=str)
def test_bags_of_any_length_need_no_scatter(target, mode, options):
    table, ids = nn.EmbeddingBag(9, 20, mode=mode, **options), torch.randint(9, (90,))
    model = check(table, ids, torch.tensor([0, 0, 1, 70, 70, 75, 90]), **target)
    assert "scatter" not in [launch.kind for launch in model.manifest.launches]


def test_an_empty_bag_is_zero_though_every_id_is_the_same(target):
    table = nn.EmbeddingBag(5, 4, mode="sum")
    check(table, torch.tensor([3]), torch.tensor([0, 1]), **target)
