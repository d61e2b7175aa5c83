"""Whole programs, from export to the C interface, against eager."""

import importlib
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import toolchain
from tests.cuda.graphs import random
from tests.support import check

ROOT = Path(__file__).parents[2]
with mock.patch.object(sys, "path", [str(ROOT / "tests" / "cases"), *sys.path]):
    casekit, *_ = map(importlib.import_module, ("casekit", "core", "reported", "found"))


# Millions of elements take the interpreter a minute. On a real GPU, tests/cases runs these too.
TOO_LONG = ("few_outputs_long_reduction", "long_float32_sum")


@pytest.mark.parametrize("name", [name for name in casekit.CASES if name not in TOO_LONG])
def test_cases(driver, name, monkeypatch):
    build = toolchain.build
    monkeypatch.setattr(toolchain, "build", lambda program, output: build(program, output, arch="sm_90"))
    verdict, error = casekit.run(casekit.CASES[name], "tc", "cpu")
    if verdict != "ok":
        raise error


def test_a_long_reduction_is_split(gpu):
    with check(lambda x: (x.sum(), x.argmin()), random(20_011), **gpu) as model:
        assert max(launch.grid[0] for launch in model.manifest.launches) > 1


@pytest.mark.parametrize("sample", ["cnn", "transformer"])
def test_samples(gpu, sample):
    module, args = runpy.run_path(str(ROOT / "samples" / f"{sample}.py"))["model"]()
    check(module, *(x[:1] for x in args), **gpu)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_grouped_query_attention_with_a_dynamic_length(gpu, dtype):
    def attend(q, k, v, keep):
        causal = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return causal, F.scaled_dot_product_attention(q, k, v, keep, enable_gqa=True)

    def inputs(n):
        q, k, v = (random(1, heads, n, 16 + i, dtype=dtype)[..., :16].contiguous() for i, heads in enumerate((4, 2, 2)))
        return q, k, v, (torch.arange(n) % 3 != 1)[None]

    n = Dim("n", min=2, max=300)
    check(attend, *inputs(9), more=[inputs(140)], dynamic=[{2: n}, {2: n}, {2: n}, {1: n}], **gpu)


def test_kinds_of_convolution_and_pooling(gpu):
    torch.manual_seed(0)
    layers = nn.Sequential(
        nn.Conv2d(3, 8, 5, 2, 2),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.GroupNorm(2, 8),
        nn.ConvTranspose2d(8, 16, 2, 2),
        nn.Conv2d(16, 16, 3, dilation=2, groups=2),
        nn.AdaptiveAvgPool2d(2),
    )
    check(layers, random(2, 3, 17, 15), **gpu)


def test_sorts_scans_and_sizes_from_data(gpu):
    def f(x):
        return *x.topk(3), *x.sort(0, descending=True), x.cumsum(1), *x.cummax(1), x[x > 0.5], (x < 0).nonzero()

    check(f, random(6, 33), more=[(-random(6, 33).abs(),)], **gpu)


def test_a_loop_reads_its_condition_back(gpu):
    def f(x):
        return torch.while_loop(lambda x: x.sum() < 100, lambda x: (x * 2 + 1,), (x,))

    check(f, torch.ones(5), more=[(torch.full((5,), 50.0),)], **gpu)


def test_kernels_over_a_single_point(gpu):
    def f(x, i, row):
        updates = x.index_add(0, i, x), x.scatter_reduce(0, i, x, "prod"), row.index_put((i,), x, accumulate=True)
        return *updates, row[i] ** i, (i**i) << i, row[None, :1] @ x[None], row.argmax(), row.sort()[0][:1]

    check(f, random(1), torch.tensor([0]), random(2), **gpu)
