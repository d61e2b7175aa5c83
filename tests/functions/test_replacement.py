"""Replaced weights give what a build of those weights gives."""

import copy
import threading

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import toolchain
from samples.transformer import Layer
from tests.functions.nets import Memory, programs, randomised
from tests.support import assert_same
from toolchain.artifact.reader import Artifact
from toolchain.errors import UnsupportedError


class Folded(nn.Module):
    """Arithmetic on weights alone, of the kinds that a fixed build folds or specialises on."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.zeros(16, 16)), nn.Parameter(torch.ones(16, 16))
        self.scale, self.shift = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.zeros(16))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Linear(16, 16))

    def forward(self, x):
        return self.normed(x @ (self.a @ self.b.t()).softmax(-1)) * self.scale.exp() + self.shift


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.embed(ids).tanh())


def convolutions():
    return nn.Sequential(
        nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, groups=32)
    )


MODELS = {
    "folded": (Folded, lambda: torch.randn(4, 16), {}),
    "tied": (Tied, lambda: torch.randint(50, (2, 7)), {}),
    "attention": (lambda: Layer(32, 2), lambda: torch.randn(2, 9, 32), {}),
    "convolutions": (convolutions, lambda: torch.randn(1, 32, 20, 20), {}),
    "recurrent": (lambda: nn.LSTM(8, 16), lambda: torch.randn(5, 2, 8), {}),
    "bfloat16": (lambda: Layer(32, 2).bfloat16(), lambda: torch.randn(2, 9, 32).bfloat16(), {}),
    "int8": (lambda: nn.Linear(256, 256), lambda: torch.randn(2, 256), {"quantize": "int8"}),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_replacement_equals_a_fresh_build(name, device, tmp_path):
    make, example, options = MODELS[name]
    if "quantize" in options and device == "cuda":
        pytest.skip("tests/cuda/test_quantized_models.py replaces quantised weights on CUDA")
    old, x = make().eval().requires_grad_(False).to(device), example().to(device)
    new = randomised(copy.deepcopy(old), 1)
    before, fresh = (
        toolchain.build((module, (x,)), tmp_path / f"{k}.tc", replaceable=True, **options)
        for k, module in enumerate((old, new))
    )
    toolchain.replace_weights(before, new.state_dict(), tmp_path / "replaced.tc")
    assert (tmp_path / "replaced.tc").read_bytes() == fresh.read_bytes()
    with toolchain.load(before) as swapped, toolchain.load(fresh) as built:
        swapped(x)
        swapped.load_weights(new.state_dict())
        assert_same(swapped(x), built(x), 0)
    assert toolchain.verify((new, (x,)), tmp_path / "replaced.tc", trials=1).passed


@pytest.fixture(scope="module")
def path(tmp_path_factory, device):
    functions = programs(randomised(Memory(), 0).to(device), device)
    return toolchain.build(functions, tmp_path_factory.mktemp("replaceable") / "m.tc", replaceable=True)


def test_a_part_reaches_every_instance_and_leaves_the_state(path, device, tmp_path):
    net = randomised(Memory(), 0).to(device)
    (_, (x,)), (_, (y,)), _ = programs(net, device).values()
    with toolchain.load(path) as model, model.new_instance() as other:
        other(x), net.add(x)
        save_file({"head.bias": net.head.bias.add_(1).cpu()}, tmp_path / "part.safetensors")
        model.load_weights(tmp_path / "part.safetensors")
        assert_same(other["read"](y), net.read(y))
    with toolchain.load(path) as again:  # the file is as it was
        assert_same(again["read"](y), randomised(Memory(), 0).to(device).read(y))


def test_one_of_several_merged_projections_is_replaced_alone(device, tmp_path):
    class Projections(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = (nn.Linear(64, 64) for _ in range(3))

        def forward(self, x):
            return self.q(x) * self.k(x) + self.v(x)

    net, x = randomised(Projections(), 0).to(device), torch.randn(4, 64, device=device)
    path = toolchain.build((net, (x,)), tmp_path / "m.tc", replaceable=True)
    part = {"k.weight": net.k.weight.neg_()}
    assert toolchain.replace_weights(path, part, tmp_path / "new.tc").changed == ["k.weight"]
    with toolchain.load(path) as live, toolchain.load(tmp_path / "new.tc") as stored:
        live.load_weights(part)
        assert_same((live(x), stored(x)), (net(x), net(x)), 1e-3)


def test_all_that_is_wrong_is_reported_before_anything_changes(path, device, tmp_path):
    y = torch.randn(5, 8, device=device)
    wrong = {
        "head.bias": torch.ones(4),
        "module.embed.bias": torch.ones(32),
        "head.weight": torch.ones(32, 4),
        "embed.weight": torch.ones(32, 8).double(),
        "conv.weight": torch.ones(8, 4, 3, 3),
    }
    with toolchain.load(path) as model:
        before = model["read"](y)
        for attempt in (
            lambda: model.load_weights(wrong),
            lambda: toolchain.replace_weights(path, wrong, tmp_path / "n.tc"),
        ):
            with pytest.raises(toolchain.InputError) as caught:
                attempt()
            for part in ("did you mean 'embed.bias'", "float32[32, 4]", "float64", "'norm.running_var' is needed too"):
                assert part in str(caught.value)
        assert torch.equal(model["read"](y), before) and not list(tmp_path.iterdir())


def test_fixed_weights_are_refused_with_the_way_out(tmp_path):
    layer = nn.Linear(4, 4)
    path = toolchain.build((layer, (torch.ones(1, 4),)), tmp_path / "m.tc")
    with toolchain.load(path) as model, pytest.raises(toolchain.ArtifactError, match="--replaceable"):
        model.load_weights(layer.state_dict())


def test_damage_is_not_copied_under_a_new_checksum(path, tmp_path):
    data = bytearray(path.read_bytes())
    with Artifact(path) as artifact:
        data[artifact.members["weights.bin"].offset + 3] ^= 1
    (tmp_path / "bad.tc").write_bytes(data)
    with pytest.raises(toolchain.ArtifactError, match="checksum"):
        toolchain.replace_weights(tmp_path / "bad.tc", {"head.bias": torch.ones(4)}, tmp_path / "new.tc")


def test_a_call_sees_the_old_weights_or_the_new(device, tmp_path):
    versions = [randomised(nn.Sequential(*(nn.Linear(64, 64) for _ in range(6))), k).to(device) for k in range(2)]
    x = torch.randn(2, 64, device=device)
    with toolchain.load(toolchain.build((versions[0], (x,)), tmp_path / "m.tc", replaceable=True), 1) as model:
        answers, seen, done = [], [], threading.Event()
        for version in versions:
            model.load_weights(version.state_dict())
            answers.append(model(x).tolist())

        def call(instance):
            while not done.is_set():
                seen.append(instance(x).tolist())

        threads = [threading.Thread(target=call, args=(one,)) for one in (model, model.new_instance())]
        [thread.start() for thread in threads]
        for swap in range(60):
            model.load_weights(versions[swap % 2].state_dict())
        done.set(), [thread.join() for thread in threads]
    assert seen and all(answer in answers for answer in seen)


@pytest.mark.parametrize("view", [torch.t, lambda weight: weight[2:]])
def test_a_stored_view_of_a_weight_is_refused(tmp_path, view):
    class Tied(nn.Linear):
        def forward(self, x):
            return super().forward(x) @ self.back.t()

    net = Tied(8, 8).requires_grad_(False)
    net.back = view(net.weight)
    with pytest.raises(UnsupportedError, match="back is a view of it"):
        toolchain.build((net, (torch.ones(2, 8),)), tmp_path / "m.tc", replaceable=True)
