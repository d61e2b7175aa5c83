"""Collectives on the caller's process group. Ranks meet through a file, and talk over the loopback interface."""

import contextlib
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist

import toolchain
from tests.opaque.ranks import every_collective
from tests.support import ROOT, assert_same, compiled
from toolchain import BuildError, RunError

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


@contextlib.contextmanager
def only_rank(backend):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK.items():
            patch.setenv(name, value)
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        try:
            yield
        finally:
            dist.destroy_process_group()


@pytest.fixture(scope="module")
def of_two_ranks(tmp_path_factory):
    """Rank 0's artifact, after ranks.py has checked the results, the profile and the timeout."""
    folder = tmp_path_factory.mktemp("ranks")
    commands = [[sys.executable, "-m", "tests.opaque.ranks", str(rank), folder] for rank in range(2)]
    ranks = [subprocess.Popen(command, cwd=ROOT, env=os.environ | LOOPBACK) for command in commands]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder / "rank0.tc"


def test_the_artifact_says_that_it_needs_pytorch(of_two_ranks):
    manifest = toolchain.load(of_two_ranks).manifest
    assert manifest.needs_pytorch and "_c10d_functional.all_to_all_single.default" in manifest.fallback_ops
    assert sum(launch.name.startswith("collective_all_reduce_") for launch in manifest.launches) == 2
    assert toolchain.check(of_two_ranks, max_fallbacks=0).passed


def test_a_missing_group_is_an_error(of_two_ranks):
    with pytest.raises(RunError, match=r"(?s)needs the process group '0'.*init_process_group.*dist.all_reduce"):
        toolchain.load(of_two_ranks)(torch.ones(3, 4))


@pytest.mark.parametrize("exchange", [lambda x: dist.reduce(x, 0), lambda x: dist.barrier()])
def test_other_exchanges_are_refused_with_their_line(exchange):
    def model(x):
        exchange(x)
        return x + 1

    with only_rank("gloo"), pytest.raises(BuildError, match=r"test_collectives.py.*write it with all_reduce"):
        compiled(model, torch.ones(3))


def test_a_wrong_world_size_is_an_error(of_two_ranks):
    with only_rank("gloo"), pytest.raises(RunError, match="built for a world size of 2, but the process group has 1"):
        toolchain.load(of_two_ranks)(torch.ones(3, 4))


@pytest.mark.gpu
def test_nccl_is_ordered_on_the_stream_with_no_wait():
    with only_rank("nccl"):
        x = 5 * torch.randn(3, 2, device="cuda")
        model, expected = compiled(every_collective, x), every_collective(x.clone())
        assert_same(model(x), expected)
        with torch.cuda.stream(torch.cuda.Stream()):
            model(x)
            torch.cuda.synchronize()
            torch.cuda._sleep(2_000_000_000)
            results = model.enqueue(x)
            assert not torch.cuda.current_stream().query()
        torch.cuda.synchronize()
        assert_same(results, expected)
