"""Sorts and selections. A GPU's runs are short here, so that small rows reach every round of merging."""

import math

import pytest
import torch
from torch.export import Dim

from tests.support import check
from toolchain.compiler.codegen.triton import backend

RUN = 32


@pytest.fixture(autouse=True)
def short_runs(monkeypatch):
    monkeypatch.setattr(backend, "SORT_RUN", RUN)


def with_ties(dtype, *shape):
    """Few distinct values, among them those that the runs are padded with."""
    if dtype.is_floating_point:
        values = [math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-40, -1e-40, *range(-9, 9), 1 + 2e-16, 0.1]
    elif dtype is torch.bool:
        values = [0, 1]
    else:
        values = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, torch.iinfo(dtype).max // 3, *range(9)]
    picks = torch.randint(len(values), shape, generator=torch.Generator().manual_seed(0))
    return torch.tensor(values, dtype=dtype)[picks]


def both_ways(x):
    return *x.sort(dim=0, stable=True), x.argsort(dim=0, descending=True, stable=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool], ids=str)
def test_every_type_keeps_eagers_order(target, dtype):
    check(both_ways, with_ties(dtype, 100, 2), tolerance=0, **target)


def test_a_dynamic_length_may_end_in_any_round(target):
    more = [(with_ties(torch.float32, n, 1),) for n in (2, RUN, RUN + 1, 128, 129, 300)]
    check(
        both_ways, with_ties(torch.float32, 50, 1), more=more, dynamic=[{0: Dim("n", max=300)}], tolerance=0, **target
    )


def test_long_rows_on_the_cpu():
    rows = torch.randn(70_000, 2), torch.randn(5000, 2).double(), torch.randint(-(2**62), 2**62, (5000, 2))
    check(lambda *rows: [both_ways(x) for x in rows], *rows, tolerance=0)


@pytest.mark.parametrize("count", [1, 3, 20])
def test_the_largest_are_selected(target, count):
    def largest(x):
        values, positions = x.topk(count, dim=1)
        return values, x.gather(1, positions), positions.sort(1).values.diff(dim=1).all()

    rising, lowest = torch.arange(700.0)[None], torch.full((1, 77), -math.inf)
    more = [(x,) for x in (torch.randn(1, 21), torch.randn(1, 1500), rising, lowest, with_ties(torch.float32, 1, 400))]
    check(largest, torch.randn(1, 50), more=more, dynamic=[{1: Dim("n", min=21, max=1500)}], tolerance=0, **target)


def test_a_length_from_the_data_may_be_zero(target):
    x = torch.randn(100)
    check(lambda x: x[x > 0].sort(stable=True), x, more=[(-x.abs(),), (x.abs(),)], tolerance=0, **target)


def test_distinct_elements(target):
    def distinct(x, y):
        return x.unique(), y.unique(return_inverse=True, return_counts=True), x.unique_consecutive(return_counts=True)

    check(distinct, with_ties(torch.int64, 150), torch.randint(30, (10, 9)) / 2, tolerance=0, **target)
