"""`python -m tests.opaque.ranks RANK FOLDER`: one of two ranks, which meet through a file in the folder."""

import copy
import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.export import Dim

import toolchain
from tests.support import assert_same, export


def every_collective(x):
    """`x` has two columns for each rank."""
    group, ranks, rows = dist.group.WORLD, dist.get_world_size(), x.shape[0]
    doubled = x * 2
    dist.all_reduce(doubled, dist.ReduceOp.MAX)
    sent, gathered = x.cos(), x.new_empty(ranks * rows, x.shape[1])
    handles = dist.broadcast(sent, ranks - 1, async_op=True), dist.all_gather_into_tensor(gathered, x, async_op=True)
    for handle in handles:
        handle.wait()
    results = (
        sent,
        gathered,
        functional.all_reduce(x, "sum", group),
        functional.all_gather_tensor(x.t().contiguous().long(), 0, group),
        functional.reduce_scatter_tensor(x.t().contiguous(), "avg", 0, group),
        functional.all_to_all_single(x.repeat(ranks, 1), [rows] * ranks, [rows] * ranks, group),
        functional.broadcast(x.sin(), ranks - 1, group),
    )
    return doubled, *(result + 1 for result in results)


def check_dtensors(path):
    torch.manual_seed(0)
    whole, x = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 6), nn.Linear(6, 4)).eval(), torch.randn(3, 5, 4)
    styles = {"0": ColwiseParallel(), "2": RowwiseParallel(), "3": ColwiseParallel(output_layouts=Replicate())}
    sharded = parallelize_module(copy.deepcopy(whole), init_device_mesh("cpu", (2,)), styles)
    model = toolchain.load(toolchain.build((sharded, (x,)), path), threads=1)
    assert_same(model(x), whole(x))
    assert sum(launch.kind == "collective" for launch in model.manifest.launches) == 2

    model = toolchain.load(toolchain.build((sharded, (x,)), path, replaceable=True), threads=1)
    model.load_weights({name: weight * 0 for name, weight in sharded.state_dict().items()})
    assert not model(x).any()

    def saliency(x):
        return torch.autograd.grad(sharded(x.requires_grad_()).square().sum(), x)

    with pytest.raises(toolchain.BuildError, match=r"lost track of a tensor.*DTensor"):
        toolchain.build((saliency, (x.clone(),)), path)


def check_a_collective_in_a_backward_pass(path):
    def summed(gradient):
        dist.all_reduce(gradient := gradient.clone())
        return gradient

    def model(x):
        (y := x.requires_grad_().sin()).register_hook(summed)
        return torch.autograd.grad(y.square().sum(), x)[0]

    x = torch.randn(5)
    assert_same(toolchain.load(toolchain.build((model, (x.clone(),)), path), threads=1)(x), model(x.clone()))


def main(rank, folder):
    store = dist.FileStore(str(folder / "store"), 2)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=2, timeout=timedelta(seconds=120))
    impatient = dist.new_group(timeout=timedelta(seconds=3))
    torch.manual_seed(rank)
    program = export(every_collective, (torch.randn(3, 4),), [{0: Dim("rows")}])
    model = toolchain.load(toolchain.build(program, folder / f"rank{rank}.tc"), threads=1)
    for rows in (3, 7):
        x = 5 * torch.randn(rows, 4)
        assert_same(model(x), every_collective(x.clone()))
    timed = toolchain.profile(folder / f"rank{rank}.tc", threads=1).launches
    assert [launch.time_us > 0 for launch in timed if launch.kind == "collective"] == [True] * 8

    check_dtensors(folder / f"dtensors{rank}.tc")
    check_a_collective_in_a_backward_pass(folder / f"backward{rank}.tc")

    program = export(lambda x: functional.all_reduce(x, "sum", impatient) + 1, (x,))
    model = toolchain.load(toolchain.build(program, folder / f"impatient{rank}.tc"), threads=1)
    dist.barrier()
    if rank == 1:  # as good as dead: it never joins
        store.wait(["gave up"], timedelta(seconds=60))
    else:
        with pytest.raises(toolchain.RunError, match=r"(?s)all_reduce failed on rank 0 of 2.*Timed out.*impatient"):
            model(x)
        store.set("gave up", "")
    os._exit(0)


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
