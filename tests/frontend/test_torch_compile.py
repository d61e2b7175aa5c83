"""`torch.compile(model, backend="tc")`."""

import copy
import math

import pytest
import torch
from torch import nn

from tests.support import assert_same
from toolchain.artifact.reader import Artifact
from toolchain.compiler.codegen.build import cache
from toolchain.errors import RunError, UnsupportedError


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.ReLU(inplace=True))
        self.register_buffer("shift", torch.randn(6))

    def forward(self, x):
        return (self.layers(x) + self.shift).view(x.size(0), 2, 3)


@pytest.fixture
def compiled(tmp_path):
    def make(model, dynamic=None, **options):
        return torch.compile(model, backend="tc", dynamic=dynamic, options={"output": tmp_path, **options})

    torch.manual_seed(0)
    yield make
    torch.compiler.reset()


def built(folder):
    return sorted(folder.glob("*.tc"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_one_artifact_serves_every_size_and_names_the_models_lines(compiled, tmp_path, mode, device):
    eager = Net().to(device)
    model = compiled(eager, dynamic=True)
    with mode():
        for rows in (3, 9, 2):
            x = torch.randn(rows, 4, device=device)
            assert_same(model(x), eager(x))
    (path,) = built(tmp_path)
    assert path.name.startswith("test_torch_compile-forward-")
    with Artifact(path) as artifact:
        assert "layers_0_weight" in [port.name for port in artifact.manifest.inputs]
        (node,) = (node for node in artifact.provenance().pre_grad.values() if "linear" in node.op)
    assert (node.module, node.stack[0].file) == ("layers.0", __file__)
    assert "self.layers(x)" in node.stack[0].text


def test_by_default_artifacts_go_to_the_cache_without_the_callers_data(caplog, tmp_path, monkeypatch):
    monkeypatch.setenv("TC_CACHE_DIR", str(tmp_path))
    caplog.set_level("INFO", "toolchain")
    x = torch.randn(3)
    assert_same(torch.compile(lambda x: x.exp(), backend="tc")(x), x.exp())
    (path,) = (record.args[0] for record in caplog.records if record.name == "toolchain")
    with Artifact(path) as artifact:
        assert path.is_relative_to(tmp_path / "compiled") and not artifact.example_inputs()
    assert any(path in entry.files for entry in cache.clear(math.inf, print))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_changed_weights_are_seen(compiled, tmp_path, freeze):
    eager, x = Net(), torch.randn(3, 4)
    model, layer = compiled(eager, freeze=freeze), eager.layers[0]
    changes = [
        lambda: None,
        lambda: eager.load_state_dict(Net().state_dict()),
        lambda: setattr(layer.weight, "data", torch.randn(6, 4)),
        lambda: setattr(eager, "shift", torch.randn(6)),
        lambda: None if freeze else layer.bias.data.add_(1),  # which PyTorch does not count as a change
    ]
    for change in changes:
        change()
        assert_same(model(x), eager(x))
    assert len(built(tmp_path)) == (4 if freeze else 1)


@pytest.mark.parametrize("freeze", [False, True])
@torch.no_grad()
def test_a_write_to_a_buffer_reaches_the_model(compiled, freeze):
    class Total(Net):
        def forward(self, x):
            self.shift += self.layers(x).sum(0)
            return self.shift * 2

    ours = Total()
    theirs, model = copy.deepcopy(ours), compiled(ours, freeze=freeze)
    for x in torch.randn(2, 3, 4):
        assert_same([model(x), ours.shift], [theirs(x), theirs.shift])


@pytest.mark.filterwarnings("ignore:tc leaves a call")
def test_tensors_keep_sharing_memory_across_a_graph_break(compiled, tmp_path):
    def function(x):
        y = x.sin()
        row, (left, right), flat = x.mul_(2)[1], y.chunk(2, 1), y.view(-1)
        if y.sum() > 0:  # a graph break
            row.add_(1)
            left.zero_()
        return flat + 1, right, x

    model = compiled(function)
    for sign in (1, -1):
        ours, theirs = (sign * torch.linspace(0, 3, 12).view(3, 4) for _ in range(2))
        results = model(ours)
        assert_same([results, ours], [function(theirs), theirs])
        assert results[2] is ours
    assert len(built(tmp_path)) == 3


def test_numbers_may_change_between_calls(compiled):
    def function(x, count, scale):
        return x.repeat(count) * scale + count

    model, x = compiled(function, dynamic=True), torch.randn(3)
    for numbers in ((2, 0.5), (3, 1.5), (2, -1.0)):
        assert_same(model(x, *numbers), function(x, *numbers))


def test_autocast_around_the_call_applies(compiled):
    eager, x = nn.Linear(4, 4), torch.randn(3, 4)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        assert_same(compiled(lambda x: eager(x))(x), eager(x))


def test_results_come_with_gradients_enabled_and_asking_for_one_is_an_error(compiled):
    def add_into(total, x):
        total.add_(eager(x))

    eager, x, total = Net(), torch.randn(3, 4), torch.zeros(3, 2, 3)
    compiled(add_into)(total, x)
    for result in (compiled(eager)(x), total):
        assert_same(result, eager(x))
        with pytest.raises(RunError, match="for inference"):
            (result.sum() + eager.layers[0].bias.sum()).backward()


def test_a_refusal_names_the_line_and_the_option_that_helps(compiled):
    def airy(x):
        return x + torch.special.airy_ai(x)

    with pytest.raises(UnsupportedError, match=r'(?s)return x \+ torch.special.airy_ai.*"allow_fallback": True'):
        compiled(airy)(torch.zeros(8))
    torch.testing.assert_close(compiled(airy, allow_fallback=True)(torch.zeros(8)), airy(torch.zeros(8)))
    with pytest.raises(Exception, match=r"no option 'frozen'; it takes .*freeze"):
        compiled(airy, frozen=True)(torch.zeros(8))
