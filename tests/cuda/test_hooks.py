"""Hooks, `torch.profiler` and DLPack on a GPU, simulated or real."""

import pytest
import torch
from torch.export import Dim
from torch.profiler import ProfilerActivity, profile

from tests.runtime.test_dlpack import Foreign
from tests.support import assert_same, compiled


def two_launches(x, y):
    return {"sum": (x.cumsum(1) @ y).relu(), "rest": (None,)}


def inputs(rows, device="cpu"):
    generator = torch.Generator().manual_seed(rows)
    return [torch.randn(shape, generator=generator).to(device) for shape in ((rows, 8), (8, 5))]


def test_hooks_see_every_run_and_its_grid_though_a_graph_exists(gpu):
    with compiled(two_launches, *inputs(4), dynamic=[{0: Dim("n")}, None], **gpu) as model:
        model(*inputs(4))
        seen = []
        with model.hooks(seen.append), profile(activities=[ProfilerActivity.CPU], record_shapes=True) as profiler:
            for rows in (4, 6):
                assert_same(model(*inputs(rows))["sum"], two_launches(*inputs(rows))["sum"])
        assert_same(model(*inputs(6))["sum"], two_launches(*inputs(6))["sum"])
        launches = model.manifest.launches
    assert [launch.key for launch in seen] == [launch.key for launch in launches] * 2
    assert [launch.grid for launch in seen[: len(launches)]] == [(*launch.grid, 1, 1) for launch in launches]
    events = [event for event in profiler.events() if event.name == launches[0].key]
    assert [event.input_shapes for event in events] == [[[4, 8]], [[6, 8]]]
    assert events[0].kwinputs["grid"] == str(list(seen[0].grid))


@pytest.mark.gpu
def test_torch_profiler_gives_each_launch_its_kernels_time():
    args = inputs(4, "cuda")
    with compiled(two_launches, *args) as model:
        model(*args)
        with profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA]) as profiler:
            model(*args)
        keys = [launch.key for launch in model.manifest.launches]
    assert [len(event.kernels) for event in profiler.events() if event.name in keys] == [1] * len(keys)


@pytest.mark.gpu
def test_dlpack_tensors_stay_on_the_gpu_and_a_structured_result_waits():
    table, ids = torch.randn(10, 4, device="cuda"), torch.tensor([1, 9], device="cuda")
    with compiled(lambda table, ids: (table[ids], table + 1), table, ids) as model:
        assert_same(model(Foreign(table), Foreign(ids)), (table[ids], table + 1))
        with pytest.raises(IndexError, match="90"):
            model(table, ids * 10)
        assert_same(model(table, ids), (table[ids], table + 1))
