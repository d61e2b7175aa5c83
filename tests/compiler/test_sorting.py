"""Sorts in runs. The runs are short here, and compiled for the CPU, so that small rows reach every round."""

import math
from functools import partial

import pytest
import torch
from torch.export import Dim

from tests.support import check
from toolchain.compiler.codegen.cpp import backend
from toolchain.compiler.target import Target

RUN = 8


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(backend, "Target", partial(Target, sort_run=RUN))


def with_ties(dtype, *shape):
    """Few distinct values, among them those that the runs are padded with."""
    if dtype.is_floating_point:
        values = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40, *range(-9, 9)]
    else:
        values = [0, 1] if dtype is torch.bool else [torch.iinfo(dtype).min, torch.iinfo(dtype).max, *range(9)]
    picks = torch.randint(len(values), shape, generator=torch.Generator().manual_seed(0))
    return torch.tensor(values, dtype=dtype)[picks]


def both_ways(x):
    return *x.sort(dim=0, stable=True), x.argsort(dim=0, descending=True, stable=True)


def scatters(model):
    return sum(launch.kind == "scatter" for launch in model.manifest.launches)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool], ids=str)
def test_every_type_keeps_eagers_order(dtype):
    assert scatters(check(both_ways, with_ties(dtype, 131, 3), tolerance=0)) == 2 * 2


def test_any_length_takes_at_most_three_rounds():
    more = [(with_ties(torch.float32, n, 2),) for n in (2, RUN, RUN + 1, 128, 129, 2049, 40_003)]
    model = check(both_ways, with_ties(torch.float32, 50, 2), more=more, dynamic=[{0: Dim("n")}], tolerance=0)
    assert scatters(model) == 2 * 3


@pytest.mark.parametrize(("count", "merges"), [(2, 0), (3, 3)])
def test_a_few_largest_are_found_without_merging(count, merges):
    def largest(x):
        values, positions = x.topk(count, dim=1)
        return values, x.gather(1, positions), positions.sort(1).values.diff(dim=1).all()

    lowest = torch.full((2, 77, 2), -math.inf)
    more = [(torch.randn(2, n, 2),) for n in (4, 9, 3000)] + [(lowest,), (with_ties(torch.float32, 2, 99, 2),)]
    dynamic = [{1: Dim("n", min=4, max=3000)}]
    assert scatters(check(largest, torch.randn(2, 50, 2), more=more, dynamic=dynamic, tolerance=0)) == merges


def test_a_length_from_the_data_may_be_zero():
    x = torch.randn(300)
    check(lambda x: x[x > 0].sort(stable=True), x, more=[(-x.abs(),), (x.abs(),)], tolerance=0)
