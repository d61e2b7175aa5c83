"""--math fast, --quantize, --inline-kernels and --tune on the CPU."""

import json
import math

import pytest
import torch
from torch import nn
from torch.export import Dim

from samples import cnn, transformer
from tests.compiler.test_cpp_kernels import ARCHES, SPECIAL
from tests.support import assert_same, check, compiled
from toolchain.compiler.codegen.cpp.tune import tuner
from toolchain.errors import BuildError


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("arch", ARCHES)
def test_fast_math_keeps_its_documented_bounds(arch):
    bounds = {torch.exp: 1e-5, torch.sigmoid: 1e-5, torch.tanh: 1e-5, torch.erf: 5e-5}
    special = [x for x in SPECIAL if x != 88.7]
    x = torch.cat([torch.tensor(special), torch.linspace(-8, 8, 80001), torch.linspace(-87, 88.3, 9999)])
    model = compiled(lambda x: [f(x) for f in bounds], x, arch=arch, math="fast")
    assert model.manifest.math == "fast"
    for got, (function, bound) in zip(model(x), bounds.items()):
        want = function(x.double()).float()
        torch.testing.assert_close(got, want, rtol=bound, atol=1e-38, equal_nan=True)
        assert not torch.allclose(got, want, rtol=5e-7, atol=1e-38, equal_nan=True)


def round_weights(model):
    """What the artifact should compute."""
    for layer in model.modules():
        if isinstance(layer, nn.Linear) and layer.weight.numel() >= 4096:
            scale = layer.weight.float().abs().amax(1, keepdim=True).clamp_min(1e-30) / 127
            layer.weight.data.copy_((layer.weight / scale).round() * scale)
    return model


@pytest.mark.parametrize("arch", ARCHES)
def test_int8_weights_give_the_product_of_the_rounded_weights(arch):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.up, self.down, self.small = (
                nn.Linear(*sizes) for sizes in ((300, 75), (300, 75), (75, 130), (130, 3))
            )
            self.down.weight.data[5] = 0

        def forward(self, x):
            wide = self.down(self.gate(x).sigmoid() * self.up(x))
            return wide, self.small(wide)

    model = Gated()
    loaded = compiled(model, torch.randn(4, 300), dynamic=({0: Dim("rows", min=1)},), arch=arch, quantize="int8")
    assert loaded.manifest.quantize == "int8" and len(loaded.manifest.launches) == 3
    x = torch.randn(200, 300)
    with torch.no_grad():
        exact = model(x)[0]
        assert 1e-4 < (loaded(x)[0] - exact).norm() / exact.norm() < 2e-2
        round_weights(model)
        for rows in (1, 5, 13, 200):
            assert_same(loaded(x[:rows]), model(x[:rows]), tolerance=1e-5)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tied_embedding_is_stored_once_in_int8(dtype):
    model = nn.Sequential(nn.Embedding(1024, 64), nn.Linear(64, 1024, bias=False)).to(dtype)
    model[1].weight = model[0].weight
    model[0].weight.data /= 8
    tokens = torch.randint(0, 1024, (3, 5))
    loaded = compiled(model, tokens, quantize="int8")
    assert loaded.manifest.weight_bytes < 1.1 * 1024 * 64
    with torch.no_grad():
        assert_same(loaded(tokens), round_weights(model)(tokens))
    with pytest.raises(IndexError):
        loaded(tokens + 1024)


def test_weights_that_are_not_finite_are_not_rounded():
    model = nn.Linear(80, 80)
    model.weight.data[3, 3] = math.inf
    check(model, torch.randn(2, 80), quantize="int8")


def test_inline_kernels_give_the_same_bits_and_can_be_profiled():
    module, args = transformer.model()
    plain, inline = (compiled(module, *args, inline_kernels=flag) for flag in (False, True))
    assert_same(inline(*args), plain(*args), tolerance=0)
    with inline.bench(inline.artifact.example_inputs()) as bench:
        assert list(bench.profile()) == [launch.key for launch in plain.manifest.launches]


def test_an_inline_kernel_reports_its_failure():
    table = torch.randn(9, 4)
    model = check(
        lambda table, index: table[index].sort(0).values,
        *(table, torch.tensor([1, 8, 3])),
        dynamic=(None, {0: Dim("count")}),
        inline_kernels=True,
    )
    with pytest.raises(IndexError):
        model(table, torch.tensor([1, 9]))


def test_tuning_stores_a_winner_for_each_product_and_reuses_it(tmp_path):
    (module, args), file = cnn.model(), tmp_path / "tuning.json"
    stages = []
    model = check(module, *args, tune=True, tuning=file, progress=lambda stage, *_: stages.append(stage))
    winners = json.loads(file.read_text())["winners"].values()
    assert {w["kernel"] for w in winners} == {at.name for at in model.manifest.launches if at.kind == "contraction"}
    assert all(w["time_us"] > 0 for w in winners) and "Timing candidates" in stages

    stages.clear()
    check(module, *args, tune=True, tuning=file, progress=lambda stage, *_: stages.append(stage))
    assert "Timing candidates" not in stages


def test_tuning_picks_the_blocking_that_the_clock_favours(tmp_path, monkeypatch):
    def made_up_times(self, blockings):
        names = list(blockings) or real_run(self, {})
        return {name: {(96, 0): 70.0, (0, 0): 100.0}.get(blockings.get(name), 130.0) for name in names}

    real_run, file = tuner.TuningRun.run, tmp_path / "tuning.json"
    monkeypatch.setattr(tuner.TuningRun, "run", made_up_times)
    model = check(nn.Linear(40, 24), torch.randn(200, 40), tune=True, tuning=file)
    (winner,) = json.loads(file.read_text())["winners"].values()
    assert (winner["schedule"], winner["time_us"], winner["default_us"]) == ({"rows": 96, "depth": 0}, 70, 100)
    assert "{96, 0}" in model.artifact.kernel_source(winner["kernel"])


def test_any_stored_blocking_is_right_and_a_damaged_one_is_refused(tmp_path):
    model = nn.Sequential(nn.Conv2d(64, 72, 3, padding=1), nn.Conv2d(72, 600, 2), nn.Conv2d(600, 20, 1))
    x, file = torch.randn(2, 64, 19, 18), tmp_path / "tuning.json"
    check(model, x, tune=True, tuning=file)
    document = json.loads(file.read_text())

    def build_with(schedule):
        for winner in document["winners"].values():
            winner["schedule"] = schedule
        file.write_text(json.dumps(document))
        return check(model, x, tuning=file)

    for rows, depth in ((1, 1), (7, 50), (4096, 4096)):
        loaded = build_with({"rows": rows, "depth": depth})
        assert f"{{{rows}, {depth}}}" in loaded.artifact.kernel_source(loaded.manifest.launches[-1].name)
    for schedule in ({"rows": -1}, {"rows": "6"}, {"warps": 4}, [1]):
        with pytest.raises(BuildError, match="does not suit"):
            build_with(schedule)
