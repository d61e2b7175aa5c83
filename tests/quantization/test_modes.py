"""`--quantize` on the CPU, from the model to the artifact."""

import copy
import math

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim

import toolchain
from tests.support import assert_same, compiled

# The relative error of one product with random operands, and the bits that a weight takes.
MODES = {"int8": (0.01, 8), "w8a8": (0.025, 8), "int4": (0.09, 4.25)}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


def precisions(loaded):
    return [launch.precision for launch in toolchain.inspect(loaded.artifact.path).launches if "x" in launch.precision]


def built(tmp_path, model, *args, **options):
    return toolchain.load(toolchain.build((model.eval(), args), tmp_path / "m.tc", **options))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.gate, self.up = nn.RMSNorm(250), nn.Linear(250, 448), nn.Linear(250, 448)

    def forward(self, x):
        return self.gate(y := self.norm(x)).sigmoid() * self.up(y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("mode", MODES)
def test_any_number_of_rows_is_close_and_a_bad_row_spoils_only_itself(mode, dtype):
    model, (allowed, bits) = Gated().to(dtype), MODES[mode]
    x = torch.randn(300, 250).to(dtype)
    loaded = compiled(model, x[:4], dynamic=({0: Dim("rows", min=1)},), quantize=mode)
    assert loaded.manifest.weight_bytes < 2 * 448 * (256 * bits / 8 + 16)
    assert len(loaded.manifest.launches) == 2  # the norm quantises too
    for rows in (1, 3, 7, 300):
        assert 1e-4 < error(loaded(x[:rows]), model(x[:rows])) < allowed
    clean = loaded(x[:6])
    x[1, 5], x[2, 249], x[3] = math.nan, math.inf, 0
    spoiled = loaded(x[:6])
    assert spoiled[1:3].isnan().all() and torch.equal(spoiled[[0, 4, 5]], clean[[0, 4, 5]])
    assert_same(spoiled[3], model(x[3]))


@pytest.mark.parametrize("size", [1e-30, 1e30])
@pytest.mark.parametrize("mode", MODES)
def test_inputs_of_any_size_keep_their_accuracy(mode, size):
    model, x = nn.Linear(128, 64, bias=False), torch.randn(8, 128) * size
    assert error(compiled(model, x, quantize=mode)(x), model(x)) < MODES[mode][0]


class Tables(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.bags = nn.Embedding(500, 96), nn.EmbeddingBag(500, 96)
        self.register_buffer("angles", torch.randn(500, 16))

    def forward(self, ids):
        return self.words(ids), self.bags(ids), self.angles[ids]


@pytest.mark.parametrize("mode", MODES)
def test_embeddings_are_rounded_and_other_tables_are_not(mode):
    model, ids = Tables(), torch.randint(500, (3, 7))
    loaded = compiled(model, ids, quantize=mode)
    assert loaded.manifest.weight_bytes < 1000 * (96 * MODES[mode][1] / 8 + 6) + model.angles.nbytes
    *ours, angles = loaded(ids)
    assert all(1e-4 < error(a, b) < MODES[mode][0] for a, b in zip(ours, model(ids)))
    assert torch.equal(angles, model.angles[ids])
    with pytest.raises(IndexError):
        loaded(ids - 500)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = torch.tensor([1, 100, 0.01, 1]).view(4, 1, 1)
        self.grouped, self.stacked = (nn.Parameter((torch.randn(4, 72, 64) * sizes).bfloat16()) for _ in range(2))

    def forward(self, x, ends):
        return torch._grouped_mm(x, self.grouped.mT, ends), x.view(4, -1, 64) @ self.stacked.mT


@pytest.mark.parametrize("mode", MODES)
def test_each_expert_has_its_own_scales(mode):
    model, x, ends = Experts(), torch.randn(24, 64).bfloat16(), torch.tensor([1, 9, 24, 24], dtype=torch.int32)
    loaded = compiled(model, x, ends, quantize=mode)
    assert loaded.manifest.weight_bytes < 8 * 80 * (64 * MODES[mode][1] / 8 + 10)
    for given in (ends, torch.tensor([0, 0, 5, 24], dtype=torch.int32)):
        for ours, theirs in zip(loaded(x, given), model(x, given)):
            assert max(map(error, ours.flatten(0, -2), theirs.flatten(0, -2))) < 1.5 * MODES[mode][0]


@pytest.mark.parametrize("mode", ["int8", "int4"])
def test_experts_that_an_index_picks_are_stored_narrow(mode, tmp_path):
    model = Experts().float()
    model.forward = lambda x, ids: torch.einsum("ti,taoi->tao", x, model.grouped[ids])
    x, ids = torch.randn(5, 64), torch.randint(4, (5, 2))
    loaded = built(tmp_path, model, x, ids, quantize=mode)
    assert loaded.manifest.weight_bytes < 4 * 72 * (64 * MODES[mode][1] / 8 + 8)
    assert error(loaded(x, ids), model(x, ids)) < MODES[mode][0]


def test_a_layer_that_saw_only_zeros_finds_its_scales_in_each_call(tmp_path):
    model, x = nn.Linear(96, 96), torch.randn(8, 96) / 10
    with pytest.warns(UserWarning, match="only with zeros"):
        loaded = built(tmp_path, model, x, quantize="w8a8", calibrate=[(x * 0,)])
    assert error(loaded(x), model(x)) < MODES["w8a8"][0]


def test_a_thin_layer_does_not_grow(tmp_path):
    with pytest.warns(UserWarning, match="fewer than 8 terms"):
        assert precisions(built(tmp_path, nn.Linear(2, 4096), torch.randn(3, 2), quantize="int4")) == []


def test_verify_lets_a_few_labels_change(tmp_path):
    class Labels(nn.Linear):
        def forward(self, x):
            return super().forward(x).argmax(-1)

    source = Labels(96, 300), (torch.randn(256, 96),)
    path = toolchain.build(source, tmp_path / "m.tc", quantize="int4")
    assert toolchain.verify(source, path).passed and not toolchain.verify(source, path, tolerance=0.01).passed


def test_replaced_weights_lose_the_measured_error(tmp_path):
    model, x = nn.Linear(64, 64), torch.randn(8, 64)
    old = toolchain.build((model, (x,)), tmp_path / "m.tc", quantize="int8", replaceable=True, max_error=0.1)
    toolchain.replace_weights(old, {"weight": torch.randn(64, 64)}, tmp_path / "new.tc")
    assert toolchain.inspect(old).quantization.error and not toolchain.inspect(tmp_path / "new.tc").quantization.error


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 32, 7, 2, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(32, 48, 3, 1, 1),
        nn.GELU(), nn.Conv2d(48, 60, 3, 1, 2, 2, groups=2), nn.ReLU(), nn.Conv2d(60, 80, 1),
    )  # fmt: skip


def test_convolutions_find_their_scales_for_each_image(tmp_path):
    model, x = convolutions(), torch.randn(2, 3, 37, 41)
    x[1] *= 1000
    loaded = built(tmp_path, model, x, quantize="w8a8")
    assert [name.removeprefix("u") for name in precisions(loaded)] == ["int8 x int8"] * 4
    assert max(map(error, loaded(x), model(x))) < 0.04


def test_calibrated_convolutions_pass_each_other_bytes(tmp_path):
    model, calls = convolutions(), [(torch.randn(2, 3, 37, 41),) for _ in range(9)]
    loaded = built(tmp_path, model, *calls[0], quantize="w8a8", calibrate=calls[1:])
    assert len(loaded.manifest.launches) == 6  # the input's codes, four convolutions and the pool
    assert error(loaded(*calls[0]), model(*calls[0])) < 0.04


def test_calibration_tames_a_channel_of_outliers(tmp_path):
    model, size = nn.Linear(128, 64), torch.ones(128)
    size[7], model.weight[:, 7] = 200, model.weight[:, 7] / 200
    x, *others = (torch.randn(64, 128) * size for _ in range(5))
    plain = error(built(tmp_path, model, x, quantize="w8a8")(x), model(x))
    calibrated = built(tmp_path, model, x, quantize="w8a8", calibrate=[(other,) for other in others])
    assert error(calibrated(x), model(x)) < plain / 2


def test_a_short_calibration_leaves_room_for_larger_values(tmp_path):
    model, (seen, unseen) = nn.Linear(128, 64), ((torch.randn(rows, 128) * torch.randn(rows, 128)) for rows in (8, 999))
    loaded = built(tmp_path, model, unseen[:8], quantize="w8a8", calibrate=[(seen,)])
    assert error(torch.cat([loaded(x) for x in unseen[:800].split(8)]), model(unseen[:800])) < 0.05


def test_a_computed_table_is_not_a_layer(tmp_path):
    class Bands(nn.Linear):
        def forward(self, x):
            return x @ self.filters, super().forward(x)

    model, x = Bands(128, 64), torch.randn(3, 128)
    model.register_buffer("filters", torch.rand(128, 80), persistent=False)
    loaded = built(tmp_path, model, x, quantize="int4")
    assert precisions(loaded) == ["float32 x int4"]
    assert_same(loaded(x)[0], x @ model.filters)


def test_channels_of_large_weights_do_not_cost_their_neighbours_precision(tmp_path):
    model, size = nn.Linear(128, 256), torch.ones(128)
    size[::32] = 30
    model.weight *= size
    x = torch.randn(16, 128) / size
    assert error(built(tmp_path, model, x, quantize="int4")(x), model(x)) < MODES["int4"][0]


def test_weights_on_the_left_are_quantised(tmp_path):
    class Left(nn.Linear):
        def forward(self, x):
            return self.weight @ x, self.weight @ x[0], self.weight @ x[1, :, 0]

    model, x = Left(96, 64), torch.randn(3, 96, 5)
    loaded = built(tmp_path, model, x, quantize="int8", calibrate=[(x,)], max_error=0.5)
    assert loaded.manifest.quantization.error > 0
    assert precisions(loaded) == ["float32 x int8"] * 3 and loaded.manifest.weight_bytes < 1.1 * 96 * 64
    assert max(map(error, loaded(x), model(x))) < MODES["int8"][0]


@pytest.mark.parametrize(
    "weight",
    [
        lambda m: m.codes * m.scales[m.order],
        lambda m: m.codes * m.scales[0] + m.scales.T @ m.scales,
        lambda m: m.codes * m.scales[0] * m.kept,
        lambda m: m.kept * m.scales[0],
        lambda m: m.wide * m.scales[0],
    ],
    ids=["act-order", "low-rank term", "pruned", "bits", "int16"],
)
def test_folding_widens_neither_a_weight_nor_what_is_added_to_it(weight, tmp_path):
    model, x = nn.Module(), torch.randn(3, 128)
    model.forward = lambda x: x @ weight(model)
    tensors = {"codes": torch.randint(-128, 128, (128, 128), dtype=torch.int8), "scales": torch.randn(4, 128) / 100}
    tensors |= {"order": torch.randperm(128) // 32, "kept": tensors["codes"] > 0, "wide": tensors["codes"].short() * 99}
    for name, tensor in tensors.items():
        model.register_buffer(name, tensor)
    loaded = built(tmp_path, model, x)
    assert loaded.manifest.weight_bytes < 2.3 * 128 * 128
    assert error(loaded(x), model(x)) < 1e-6


def test_weights_inside_a_branch_are_quantised(tmp_path):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            return torch.cond(x.sum() > 0, self.a, self.b, (x,))

    model, x = Branching(), torch.rand(5, 64)
    loaded = built(tmp_path, model, x, quantize="int4")
    assert precisions(loaded) == ["float32 x int4"] * 2
    assert error(loaded(x), model.a(x)) < 0.09 and error(loaded(-x), model.b(-x)) < 0.09


@pytest.mark.parametrize(("mode", "calibrated"), [("int4", False), ("int4", True), ("w8a8", False), ("w8a8", True)])
def test_replaced_weights_are_rounded_as_a_build_rounds_them(mode, calibrated, tmp_path):
    old, x = nn.Linear(70, 90), torch.randn(5, 70)
    new = copy.deepcopy(old)
    new.weight.normal_()
    options = {"quantize": mode} | ({"calibrate": [(x,)]} if calibrated else {})
    swapped = built(tmp_path, old, x, replaceable=True, **options)
    swapped.load_weights(new.state_dict())
    assert torch.equal(swapped(x), built(tmp_path, new, x, **options)(x))


@pytest.mark.parametrize("mode", ["int4", "w8a8"])
def test_a_language_model_generates_with_its_weights_stored_once(mode, tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=200, tie_word_embeddings=True, **sizes)).eval()
    model.lm_head.weight *= 5  # each token then predicts itself by a margin that no rounding closes
    path = toolchain.build(model, tmp_path / "m.tc", task="generate", context=32, quantize=mode)
    prompt, layers = [5, 9, 77], sum(p.numel() for p in model.model.layers.parameters())
    with toolchain.load(path) as loaded:
        assert loaded.manifest.weight_bytes < 1.15 * (layers * MODES[mode][1] / 8 + model.lm_head.weight.numel())
        wanted = model.generate(torch.tensor([prompt]), max_new_tokens=5, do_sample=False)[0, 3:].tolist()
        assert loaded.generate(prompt, 5).tokens == [wanted]
