"""`python -m tests.opaque.ranks RANK FOLDER`: one of two ranks, which meet through a file in the folder."""

import os
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.export import Dim

import toolchain
from tests.support import assert_same, export


def every_collective(x):
    """`x` has two columns for each rank."""
    group, ranks, rows = dist.group.WORLD, dist.get_world_size(), x.shape[0]
    doubled = x * 2
    dist.all_reduce(doubled, dist.ReduceOp.MAX)
    results = (
        functional.all_reduce(x, "sum", group),
        functional.all_gather_tensor(x.t().contiguous().long(), 0, group),
        functional.reduce_scatter_tensor(x.t().contiguous(), "avg", 0, group),
        functional.all_to_all_single(x.repeat(ranks, 1), [rows] * ranks, [rows] * ranks, group),
        functional.broadcast(x.sin(), ranks - 1, group),
    )
    return doubled, *(result + 1 for result in results)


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
    assert [launch.time_us > 0 for launch in timed if launch.kind == "collective"] == [True] * 6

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
