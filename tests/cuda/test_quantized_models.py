"""Quantised models on a real GPU, at sizes and in builds that take the simulated one too long."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim

import toolchain

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "cuda"}


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Nibbles(nn.Module):
    """A layer as people write it: 4-bit codes in groups of 128, which the model scales itself."""

    def __init__(self, length, columns):
        super().__init__()
        self.register_buffer("codes", torch.randint(-8, 8, (columns, length // 128, 128), dtype=torch.int8))
        self.register_buffer("scales", (torch.rand(columns, length // 128, 1) / 200).bfloat16())

    def forward(self, x):
        return nn.functional.linear(x, (self.codes.to(x.dtype) * self.scales).flatten(1))


@pytest.mark.parametrize(("length", "columns"), [(4096, 14336), (14336, 4096)])
def test_a_large_layer_equals_eager_at_every_row_count(tmp_path, length, columns):
    net, x = Nibbles(length, columns).cuda(), torch.randn(1100, length, dtype=torch.bfloat16, device="cuda")
    path = toolchain.build((net, (x[:4],)), tmp_path / "m.tc", dynamic_shapes=({0: Dim("rows", min=1, max=8192)},))
    assert toolchain.inspect(path).launches[-1].precision.startswith("bfloat16 x int")
    with toolchain.load(path) as model:
        for rows in (1, 5, 40, 300, 1100):
            torch.testing.assert_close(model(x[:rows]), net(x[:rows]), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("mode", ["int8", "int4", "w8a8", "fp8"])
def test_a_language_model_generates(tmp_path, mode):
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=200, tie_word_embeddings=True, **sizes)).bfloat16().eval()
    model.lm_head.weight *= 5  # each token then predicts itself by a margin that no rounding closes
    path = toolchain.build(model, tmp_path / "m.tc", task="generate", context=32, quantize=mode, **ON_GPU)
    wanted = model.generate(torch.tensor([[5, 9, 77]]), max_new_tokens=5, do_sample=False)[0, 3:].tolist()
    with toolchain.load(path) as loaded:
        assert loaded.generate([5, 9, 77], 5).tokens == [wanted]


@pytest.mark.parametrize("mode", ["int4", "w8a8", "fp8"])
def test_replaced_weights_are_rounded_and_ordered_as_in_a_build(tmp_path, mode):
    old = nn.Sequential(nn.Conv2d(32, 32, 3, padding=1), nn.Flatten(), nn.Linear(32 * 25, 90)).half()
    new, x = copy.deepcopy(old), torch.randn(3, 32, 5, 5).half().relu()
    for weight in new.parameters():
        weight.normal_(std=0.05)
    swapped = toolchain.load(
        toolchain.build((old, (x,)), tmp_path / "old.tc", replaceable=True, quantize=mode, **ON_GPU)
    )
    swapped.load_weights(new.state_dict())
    fresh = toolchain.load(toolchain.build((new, (x,)), tmp_path / "new.tc", quantize=mode, **ON_GPU))
    assert torch.equal(swapped(x), fresh(x))
    assert (fresh(x).cpu() - new(x)).float().norm() < 0.15 * new(x).float().norm()


def test_calibration_takes_tensors_that_lie_on_the_gpu(tmp_path):
    net = nn.Sequential(nn.Conv2d(32, 64, 3, padding=1), nn.ReLU(), nn.Conv2d(64, 32, 3, padding=1)).cuda()
    x = torch.randn(4, 32, 12, 12, device="cuda")
    model = toolchain.load(toolchain.build((net, (x,)), tmp_path / "m.tc", quantize="w8a8", calibrate=[(x,)]))
    assert 0 < (model(x) - net(x)).norm() < 0.05 * net(x).norm()
