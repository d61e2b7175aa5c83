"""Programs with many steps: shared kernels, a wrapper in parts, and an arena in banks. Also sizes that overflow."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import toolchain
from benchmarks import long_programs
from tests.support import check, planned
from toolchain.compiler.codegen.host import launch_sequence
from toolchain.compiler.planning import arena


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(launch_sequence, "MOST_STEPS", 3)
    monkeypatch.setattr(arena, "MOST_SEARCHED", 3)


@pytest.mark.parametrize("name", ["unrolled", "filled", "joined"])
def test_unrolled_steps_share_kernels(name, small_limits):
    module, args = long_programs.PROGRAMS[name](24)
    assert len(check(module, *args).artifact.manifest.kernels) <= 9


def shifted_rows(x, ids):
    """Each step has its own literals of three types, its own offset, and its own edge of a mask."""
    rows = []
    for t in range(1, 7):
        scaled = F.pad(x[:, t], (t, -t)) * (t + 0.5) + (ids * (2**40 + t) % 7)
        rows.append(torch.where(scaled > 2, scaled.bfloat16(), -0.0 if t % 2 else float("inf")).cumsum(1))
    return rows


def test_literals_offsets_and_masks_become_arguments(small_limits):
    inputs = [(torch.randint(-4, 5, (n, 7, 19)).float(), torch.randint(9, (19,))) for n in (3, 5)]
    model = check(shifted_rows, *inputs[0], more=inputs[1:], dynamic=[{0: Dim("n")}, None], tolerance=0)
    assert len(model.artifact.manifest.kernels) < 6


def test_a_few_similar_kernels_keep_their_constants():
    plan = planned(lambda x: [(x[t] * (t + 2)).cumsum(0) for t in range(3)], torch.ones(3, 8)).plan
    assert len(plan.kernels) == 3 and not any(kernel.sizes for kernel in plan.kernels.values())


def test_long_regions_are_cut_into_parts(small_limits):
    def scanned(x, sign=1):
        for _ in range(4):
            x = (x * sign).cumsum(0).clamp(-5, 5)
        return x

    def program(x, trips):
        def body(i, x):
            return i + 1, torch.cond(i % 2 == 0, scanned, lambda x: scanned(x, -1), (scanned(x),))

        return scanned(torch.while_loop(lambda i, x: i < trips, body, (torch.zeros_like(trips), x))[1])

    x = torch.tensor([1.0, -2, 0, 1])
    check(program, x, torch.tensor(3), more=[(x, torch.tensor(0)), (x, torch.tensor(2))])


def test_banks_are_used_again_by_later_layers(monkeypatch):
    def layers(x, count):
        for _ in range(count):
            states = [x[0].cumsum(0)]
            for step in x[1:]:
                states.append((step + states[-1]).cumsum(0))
            x = torch.stack([state * states[-1] for state in states])
        return x

    def arena_bytes():
        return planned(lambda x: layers(x, 5), torch.ones(24, 64)).plan.arena_bytes

    in_one_bank = arena_bytes()
    monkeypatch.setattr(arena, "MOST_SEARCHED", 8)
    assert arena_bytes() < 1.5 * in_one_bank


def cube(x):
    return x[:, None, None] * x[:, None] * x


@pytest.mark.parametrize(
    "program",
    [
        lambda x: cube(x).cumsum(0)[-1, 0, :2] + 1,  # the arena's size wraps to 0
        lambda x: cube(x).sum(),  # nothing is stored, but the number of terms wraps
        lambda x: cube(x),
    ],
)
def test_sizes_that_overflow_are_refused(program):
    x = torch.tensor([1.0, 2, 3])
    model = check(program, x, dynamic=[{0: Dim("n", min=2)}])
    for n in (2**21, 2**22):
        with pytest.raises(toolchain.ToolchainError, match=rf"too large at these sizes.*{n}"):
            model(torch.ones(n))
    torch.testing.assert_close(model(x), program(x))
