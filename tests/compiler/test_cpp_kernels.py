"""The C++ back end against eager, at sizes that reach every tail, block edge and thread split."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from tests.support import all_source, assert_same, check, compiled
from toolchain.compiler.codegen.cpp.machines import MACHINES, find_machine

SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, 1.5, 2.5, -2.5, 1e-40, 3e38, -3e38, 88.7, -103.0, math.inf, -math.inf, math.nan]


def runs_here(machine):
    return not machine.foreign and set(machine.features) <= set(find_machine(None).features)


ARCHES = [
    pytest.param(
        name, marks=pytest.mark.skipif(not runs_here(machine), reason=f"this processor cannot run {name} code")
    )
    for name, machine in MACHINES.items()
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("arch", ARCHES)
def test_polynomial_functions_are_good_to_a_few_ulp(arch):
    functions = (torch.exp, torch.log, torch.erf, torch.tanh, torch.sigmoid, torch.rsqrt)
    spread = torch.logspace(-44, 38, 20001)
    x = torch.cat([torch.tensor(SPECIAL), torch.linspace(-20, 20, 40001), torch.linspace(-85, 88, 999), spread])
    for got, function in zip(compiled(lambda x: [f(x) for f in functions], x, arch=arch)(x), functions):
        torch.testing.assert_close(got, function(x.double()).float(), rtol=5e-7, atol=1e-38, equal_nan=True)


@pytest.mark.parametrize("arch", ARCHES)
def test_saturating_functions_reach_their_limits_and_never_pass_them(arch):
    def f(x):
        return x.erf(), x.tanh(), x.sigmoid()

    far = torch.tensor([110, 1e10, 3e38, math.inf])
    x = torch.cat([far, -far, torch.linspace(-30, 30, 60001)])
    for got, want in zip(compiled(f, x, arch=arch)(x), f(x)):
        assert torch.equal(got[:8], want[:8]) and got.abs().max() == 1


@pytest.mark.parametrize("arch", ARCHES)
def test_maximum_and_minimum_keep_nan_from_either_side(arch):
    def f(a, b):
        return a.maximum(b), a.minimum(b), a.clamp(-1, 2), a.relu(), a.maximum(torch.tensor(math.nan))

    values = torch.tensor(SPECIAL)
    check(f, *(x.contiguous() for x in torch.meshgrid(values, values, indexing="ij")), arch=arch, tolerance=0)


def test_rounding_and_sixteen_bit_casts_are_exact():
    def f(x, raw):
        halves = raw.view(torch.float16).float(), raw.view(torch.bfloat16).float()
        return x.floor(), x.ceil(), x.round(), x.trunc(), x.half(), x.bfloat16(), x.double().floor(), *halves

    raw = torch.arange(-32768, 32768).to(torch.int16)
    values = raw.view(torch.float16).float().sort().values
    x = torch.cat([torch.tensor(SPECIAL), (values[1:] + values[:-1]) / 2, torch.randn(999) * 1e7])
    check(f, x, raw, tolerance=0)


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.int32, torch.int64])
def test_integer_operators_match_at_the_edges(dtype):
    def f(a, b):
        return a * b, a << b, a >> b, a.maximum(b), a.abs(), a ^ b, a < b, a ** (b & 7), a.sum(1), a.float()

    info = torch.iinfo(dtype)
    values = torch.tensor([info.min, info.max, 0, 1, 2, 7, 8, 31, 32, 63, 64, -1, -3]).to(dtype)
    check(f, *(x.contiguous() for x in torch.meshgrid(values, values, indexing="ij")))


@pytest.mark.parametrize("arch", ARCHES)
def test_products_of_any_size(arch):
    def f(a, b, c):
        return (a @ b).relu(), a @ c.transpose(1, 2), a.transpose(1, 2) @ a

    def inputs(batch, m, k, n):
        return torch.randn(batch, m, k) / k**0.25, torch.randn(k, n) / k**0.25, torch.randn(batch, n, k) / k**0.25

    b, m, k, n = (Dim(name, min=1) for name in ("batch", "rows", "depth", "columns"))
    sizes = [(1, 1, 1, 1), (1, 150, 300, 70), (3, 7, 513, 17), (2, 290, 33, 129), (1, 5, 2100, 8)]
    dynamic = ({0: b, 1: m, 2: k}, {0: k, 1: n}, {0: b, 1: n, 2: k})
    check(f, *inputs(2, 3, 5, 7), more=[inputs(*s) for s in sizes], dynamic=dynamic, arch=arch)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.float16])
def test_packed_weights(dtype):
    model = nn.Sequential(nn.Linear(300, 75), nn.GELU(), nn.Linear(75, 3)).to(dtype)
    more = [(torch.randn(rows, 300, dtype=dtype),) for rows in (1, 13, 400, 1000)]
    check(model, torch.randn(4, 300, dtype=dtype), more=more, dynamic=({0: Dim("rows", min=1)},))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(3, 20, 7, 2, 3), (2, 3, 33, 30)),
        (lambda: nn.Conv2d(20, 40, 3, 1, 1), (2, 20, 13, 14)),
        (lambda: nn.Conv2d(64, 72, 3, 1, 1), (2, 64, 17, 14)),
        (lambda: nn.Conv2d(24, 36, (3, 2), (2, 1), (2, 0), (2, 3), groups=2), (1, 24, 11, 12)),
        (lambda: nn.Conv2d(21, 42, 3, 2, 1, groups=21), (2, 21, 9, 10)),
        (lambda: nn.Conv2d(16, 12, 3, 1, 1), (2, 16, 5, 31)),
        (lambda: nn.Conv2d(3, 16, 3, 2, 1), (2, 3, 9, 61)),
        (lambda: nn.Conv2d(48, 33, 3, 1, 1), (1, 48, 14, 15)),
        (lambda: nn.Conv1d(32, 17, 1, 2), (3, 32, 25)),
        (lambda: nn.Conv3d(17, 8, 3, 1, 1), (1, 17, 4, 5, 6)),
    ],
)
def test_convolutions(layer, shape):
    check(nn.Sequential(layer(), nn.ReLU()), torch.randn(shape))


@pytest.mark.parametrize("arch", ARCHES)
def test_winograd_is_accurate_and_keeps_nan_and_infinity_in_place(arch):
    model = nn.Sequential(nn.Conv2d(160, 140, 3, padding=1, groups=2), nn.ReLU()).eval()
    sizes = ({0: Dim("batch", min=1), 2: Dim("height", min=3), 3: Dim("width", min=3)},)
    loaded = compiled(model, torch.randn(2, 160, 9, 10), dynamic=sizes, arch=arch)
    assert "convolve_3x3" in all_source(loaded)
    with torch.no_grad():
        for shape in ((1, 3, 3), (1, 7, 7), (3, 14, 13), (1, 30, 41)):
            x = torch.randn(shape[0], 160, *shape[1:])
            assert_same(loaded(x), model(x), tolerance=2e-5)
        x[0, 3, 10, 10], x[0, 90, 20, 0] = math.nan, math.inf
        assert_same(loaded(x), model(x))


def uneven_images(x, large):
    """Images in which some values are `large` times those a pixel or two away."""
    filled, spiked, holed = x.clone(), x.clone(), x.abs()
    filled[..., 10:] = -large
    spiked[:, 5, ::7, ::7], spiked[:, :, 3, 17] = large, large
    holed[..., 3:12, 5:14] /= large
    return filled, spiked, holed, x * (x[:, :1] > 1), x * (x > 2.5)


@pytest.mark.parametrize("arch", ARCHES)
@pytest.mark.parametrize("channels", [32, 64])
@torch.no_grad()
def test_a_winograd_outputs_error_depends_on_its_own_window(arch, channels):
    conv, x = nn.Conv2d(channels, 76, 3, padding=1, bias=False), torch.randn(1, channels, 18, 21)
    x, w = x.contiguous(memory_format=torch.channels_last), conv.weight
    w[:8], w[16:24, :, 2], w[32:40, 1::2], w[48:56] = 1, 0, -w[32:40, ::2], 0  # equal, masked, cancelling and pruned
    w[70] = F.pad(torch.eye(channels)[3, :, None, None], (1, 1, 1, 1))  # copies one channel
    loaded = compiled(conv, x, arch=arch)
    assert "convolve_3x3" in all_source(loaded)
    for large in (1, 30, 100, 300, 1e3, 1e9, 1e30):
        for image in uneven_images(x, large):
            exact, magnitudes = (F.conv2d(f(image.double()), f(w.double()), padding=1) for f in (torch.clone, abs))
            direct_bound = 9 * channels * 2**-24 * magnitudes
            assert ((loaded(image) - exact).abs() <= 2 * direct_bound).all()


@torch.no_grad()
def test_fast_math_leaves_winograd_unguarded_but_keeps_nan_in_place():
    conv, x = nn.Conv2d(64, 64, 3, padding=1, bias=False), torch.randn(1, 64, 16, 16)
    x[..., 5:14, 5:14] = 0
    fast = compiled(conv, x, math="fast")
    assert fast(x)[..., 6:13, 6:13].any() and not compiled(conv, x)(x)[..., 6:13, 6:13].any()
    x[0, 3, 2, 2] = math.nan
    assert_same(fast(x), conv(x))


@pytest.mark.parametrize("arch", ARCHES)
def test_attention_of_any_length(arch):
    def f(q, k, v, keep):
        attend = F.scaled_dot_product_attention
        masks = ({"attn_mask": keep}, {"attn_mask": keep[-1:]}, {"is_causal": True})
        return [attend(q, k, v, enable_gqa=True, **mask) for mask in masks]

    def inputs(queries, keys):
        keep = torch.rand(queries, keys) > 0.3
        keep[0] = False
        return torch.randn(1, 4, queries, 20) * 2, torch.randn(1, 2, keys, 20), torch.randn(1, 2, keys, 37), keep

    l, s = Dim("queries", min=1), Dim("keys", min=1)
    more = [inputs(*sizes) for sizes in ((1, 1), (2, 300), (310, 530), (300, 9))]
    check(f, *inputs(5, 7), more=more, dynamic=({2: l}, {2: s}, {2: s}, {0: l, 1: s}), arch=arch)


@pytest.mark.parametrize("arch", ARCHES)
def test_rows_of_any_length(arch):
    def f(x):
        return x.softmax(1), x.log_softmax(0), x.argmax(1), x.argmin(0), x.cumsum(1), x.cumsum(0), x.mean(), x.sort(1)

    more = [(torch.randn(shape),) for shape in ((1, 1), (3, 8), (70, 1031), (1031, 3))]
    check(f, torch.randn(5, 7), more=more, dynamic=({0: Dim("rows", min=1), 1: Dim("columns", min=1)},), arch=arch)


def test_long_rows():
    x = torch.randn(2, 200_003)
    check(lambda x: (x.topk(5), x.sort(descending=True, stable=True), x.argmax(1), x.softmax(1) * 1e5), x)


def test_results_do_not_depend_on_the_thread_count():
    model, x = nn.Sequential(nn.Linear(200, 300), nn.LayerNorm(300), nn.Linear(300, 90)), torch.randn(170, 200)
    assert_same(compiled(model, x, threads=1)(x), compiled(model, x, threads=5)(x), tolerance=0)


def test_a_failed_run_makes_no_later_update():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3))

        def forward(self, x, table, index):
            scaled = x.exp()
            picked = table[index]
            self.total.add_(scaled)
            return picked, scaled, self.total * 1

    x, table = torch.zeros(3), torch.randn(4)
    model = compiled(Counter(), x, table, torch.tensor([1]))
    with pytest.raises(IndexError):
        model(x, table, torch.tensor([9]))
    assert model(x, table, torch.tensor([2]))[2].tolist() == [1, 1, 1]


def test_carried_values_may_swap_or_stay():
    def f(a, b, c):
        def body(i, a, b, c):
            return i + 1, b.clone(), a + c, c.clone()

        return torch.while_loop(lambda i, *_: i < 5, body, (torch.tensor(0), a, b, c))

    check(f, *(torch.randn(3, 11) for _ in range(3)))


def test_a_tied_embedding_is_stored_once():
    model = nn.Sequential(nn.Embedding(1000, 40), nn.Linear(40, 1000, bias=False))
    model[1].weight = model[0].weight
    loaded = check(model, torch.randint(0, 1000, (3, 50)), device=torch.device("cpu"))
    assert loaded.manifest.weight_bytes < 1.1 * 1000 * 40 * 4


@pytest.mark.parametrize("rows", [5, 37])
def test_a_transposed_left_operand(rows):
    check(lambda a, b: a.t() @ b, torch.randn(45, rows), torch.randn(45, 33))


def test_long_windows_that_run_several_at_a_time():
    check(lambda x: x.unfold(0, 3000, 1).mean(-1), torch.randn(3020, 40) + 1)
