"""The recipes that round weights."""

import pytest
import torch

from toolchain.compiler.ir import data
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.evaluation import constant_value
from toolchain.compiler.passes.quantization import rounding
from toolchain.compiler.pipeline import plan_graph
from toolchain.compiler.storage import compiled_recipes

KINDS = {
    "normal": lambda *shape: torch.randn(shape),
    "uniform": lambda *shape: torch.rand(shape) * 2 - 1,
    "heavy tails": lambda *shape: torch.randn(shape) * torch.randn(shape).exp(),
    "one sign": lambda *shape: torch.rand(shape) + 5,
    "tiny": lambda *shape: torch.randn(shape) * 1e-30,
    "huge": lambda *shape: torch.randn(shape) * 1e30,
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def restored(weight):
    values = constant_value(weight.codes).double()
    if weight.scales:
        values = values * constant_value(weight.scales).repeat_interleave(weight.group, 1)[:, : values.shape[1]]
    return values * constant_value(weight.column_scales)


def plainly_rounded(w):
    """Each group's largest weight gets the code -8."""
    groups = w.double().unflatten(1, (-1, 32))
    scales = groups.gather(2, groups.abs().argmax(2, keepdim=True)) / -8
    return ((groups / scales).round().clamp(-8, 7) * scales).flatten(1, 2)


@pytest.mark.parametrize("kind", KINDS)
def test_the_search_beats_plain_rounding(kind):
    w = KINDS[kind](1, 256, 48)
    weight = rounding.to_int4(Builder().constant(w), 32)
    assert constant_value(weight.codes).min() >= -8 and constant_value(weight.codes).max() <= 7
    largest = w.abs().unflatten(1, (-1, 32)).amax(2).repeat_interleave(32, 1)
    counts = (w.abs() / largest + 0.5).sqrt()  # the search cares more for a group's large weights
    assert ((restored(weight) - w) * counts).norm() < 0.98 * ((plainly_rounded(w) - w) * counts).norm()


def test_calibration_moves_the_error_to_quiet_channels():
    w, size = torch.randn(1, 100, 64), torch.ones(100)
    size[::16] = 20
    plain, weighed = (restored(rounding.to_int4(Builder().constant(w), 32, given)) for given in (None, size**2))
    assert ((weighed - w) * size[:, None]).norm() < 0.7 * ((plain - w) * size[:, None]).norm()


@pytest.mark.parametrize("to_codes", [rounding.to_int8, rounding.to_float8, lambda w: rounding.to_int4(w, 32)])
def test_zeros_stay_zeros(to_codes):
    w = torch.randn(1, 70, 3)
    w[..., 0], w[:, :32, 1] = 0, 0
    values = restored(to_codes(Builder().constant(w)))
    assert not values[w == 0].any() and (values - w).norm() < 0.15 * w.norm()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("taps", "channels"), [(1, 256), (9, 12), (5, 3)])
def test_no_input_can_overflow_a_short_sum(kind, taps, channels):
    w = KINDS[kind](1, taps * channels, 200)
    weight = rounding.to_int8(Builder().constant(w), channels)
    columns = constant_value(weight.codes)[0].T.long().unflatten(1, (taps, channels))
    words = torch.nn.functional.pad(columns, (0, -channels % 4)).flatten(1)
    lanes = torch.nn.functional.pad(words, (0, -words.shape[1] % 8)).unflatten(1, (-1, 2, 2, 2))
    assert 255 * lanes.clamp(min=0).sum((2, 4)).max() <= 32767 and 255 * lanes.clamp(max=0).sum((2, 4)).min() >= -32768
    assert (restored(weight) - w).norm() < 0.04 * w.double().norm()


def test_compiled_recipes_give_the_bits_of_pytorch(monkeypatch):
    monkeypatch.setattr(compiled_recipes, "WORTH_COMPILING", 1)
    w = Builder().constant(KINDS["heavy tails"](2, 75, 21).bfloat16())
    weights = rounding.to_int4(w, 32, torch.rand(75)), rounding.to_int8(w, 75), rounding.to_float8(w)
    blocks = [data.prepared(x) for one in weights for x in (one.codes, one.scales, one.column_scales) if x]
    expected = [bytes(data.stored_bytes(block)) for block in blocks]
    with compiled_recipes.RecipeRunner(blocks, plan_graph) as runner:
        monkeypatch.delattr(torch, "argmin")  # so that only a kernel can search
        assert [bytes(data.tensor_bytes(runner.value(block))) for block in blocks] == expected
