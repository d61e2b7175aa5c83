"""Which launches a program becomes. No C++ compiler runs here."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.support import planned
from toolchain.compiler.ir import loops
from toolchain.compiler.ir.plan import Loop, Space, accesses

x, y = torch.randn(8, 48), torch.randn(8, 48)


def kinds(model, *args, **options):
    return [str(launch.kernel.kind) for launch in planned(model, *args, **options).plan.sites()]


def arena_buffers(plan):
    return [buffer for buffer in plan.offsets if buffer.space is Space.ARENA]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x, y: (x + y).tanh() * (x + y), ["pointwise"]),
        (lambda x, y: (x * y).t().reshape(-1, 4).flip(0).exp(), ["pointwise"]),
        (lambda x, y: torch.cat([x.sin(), y.cos()], 1) + 1, ["pointwise"]),
        (lambda x, y: (x + y).softmax(1) * 2, ["reduction"]),
        (lambda x, y: F.layer_norm(x * y + 1, (48,)).relu(), ["reduction"]),
        (lambda x, y: x.max(1), ["reduction"]),
        (lambda x, y: (x.sum(0), x.sum(1)), ["reduction", "reduction"]),
        (lambda x, y: x.cumsum(1) * y, ["scan"]),
        (lambda x, y: F.gelu(x @ y.t() + 1).t().contiguous(), ["contraction"]),
    ],
)
def test_launch_counts(function, expected):
    plan = planned(function, x, y).plan
    assert [str(launch.kernel.kind) for launch in plan.sites()] == expected
    assert plan.arena_bytes == 0


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64, bias=i != 1) for i in range(4))
        self.gate, self.up, self.down = nn.Linear(64, 96), nn.Linear(64, 96), nn.Linear(96, 64)
        self.norm = nn.LayerNorm(64)

    def forward(self, x):
        heads = (layer(x).unflatten(-1, (4, 16)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = self.norm(x + self.out(F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)))
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


BLOCK = ["contraction", "attention", "contraction", "reduction", "contraction", "contraction"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_transformer_block_is_six_launches(dtype):
    assert kinds(Block().to(dtype), torch.randn(2, 10, 64, dtype=dtype)) == BLOCK


def test_dynamic_sizes_lose_no_fusion():
    sizes = ({0: torch.export.Dim("batch", max=8), 1: torch.export.Dim("length", max=100)},)
    assert kinds(Block(), torch.randn(2, 10, 64), dynamic=sizes) == BLOCK


def test_gate_and_up_share_a_kernel():
    launch = planned(Block(), torch.randn(2, 10, 64)).plan.sites()[4]
    assert sum(isinstance(value, loops.Dot) for value in launch.kernel.body) == 2


def test_equal_layers_share_kernels_and_memory_but_not_handles():
    two, six = (planned(nn.Sequential(*(Block() for _ in range(n))), torch.randn(2, 10, 64)).plan for n in (2, 6))
    assert list(two.kernels) == list(six.kernels)
    assert [launch.handle for launch in six.sites()] == list(range(1, 37))
    assert six.arena_bytes == two.arena_bytes


def test_batch_norm_bias_and_activation_ride_with_the_convolution():
    model = nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
    model[1].running_var.uniform_(0.5, 2)
    model[1].running_mean.normal_()
    (launch,) = planned(model, torch.randn(1, 16, 9, 9).contiguous(memory_format=torch.channels_last)).plan.sites()
    assert [value.name for value in launch.kernel.body if isinstance(value, loops.Apply)].count("mul") == 0


def test_a_refusal_gives_its_reason():
    _, second = planned(lambda x, y: (x @ y.t()).sum(1), x, y).plan.sites()
    assert "reduction work cannot run inside the contraction kernel" in second.refusals[0]


def test_independent_branches_do_not_share_memory():
    plan = planned(lambda x, y: ((x @ y.t()).sum(0), (y.exp() @ x.t()).amax(0)), x, y).plan
    first, last = arena_buffers(plan)[0], arena_buffers(plan)[-1]
    assert plan.offsets[first] != plan.offsets[last]


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1024, 48))

    def forward(self, key, position):
        self.keys.index_copy_(0, position, key)
        return self.keys @ key.t()


def test_a_cache_update_touches_only_its_rows():
    plan = planned(Cache(), torch.randn(2, 48), torch.tensor([3, 4])).plan
    writers = [s for s in plan.sites() if any(b.space is Space.STATE and written for b, written in accesses(s))]
    assert [launch.kernel.kind for launch in writers] == [loops.Kind.SCATTER]
    assert writers[0].bytes < 1024
    assert plan.arena_bytes == 0


def test_a_product_that_is_read_later_is_stored_after_its_cast():
    a, b = (nn.Linear(48, 16).bfloat16().requires_grad_(False) for _ in range(2))
    plan = planned(lambda x, y: a(x) + b(y), x.bfloat16(), y.bfloat16()).plan
    assert [str(buffer.dtype) for buffer in arena_buffers(plan)] == ["bf16"]


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Linear(48, 48)

    def forward(self, x):
        def body(i, h, rows):
            h = self.step(h).tanh()
            return i + 1, h, rows.index_copy(0, i[None], h[:1])

        return torch.while_loop(lambda i, *_: i < 500, body, (torch.tensor(0), x, torch.zeros(500, 48)))[2]


def test_a_loop_packs_its_weights_and_updates_its_rows_in_place():
    (loop,) = (step for step in planned(Recurrence(), x).plan.steps if isinstance(step, Loop))
    values = [value for launch in loop.body for value in launch.kernel.body]
    assert [value.panel > 0 for value in values if isinstance(value, loops.Dot)] == [True]
    assert max(launch.bytes for launch in loop.body) < 500 * 48
