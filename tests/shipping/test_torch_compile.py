"""`torch.compile(model, backend="tc")`."""

import inspect

import pytest
import torch
from torch import nn

from samples.transformer import Layer, rms_norm
from tests.support import assert_same
from toolchain.artifact.reader import Artifact
from toolchain.compiler.dynamo.backend import compile_graph
from toolchain.errors import RunError


@pytest.fixture(autouse=True)
def inference():
    torch._dynamo.reset()
    with torch.no_grad():
        yield


def compiled(model, dynamic=None, **options):
    """tests/shipping/test_install.py asks for the back end by its name, which needs an install."""
    return torch.compile(model, backend=compile_graph, dynamic=dynamic, options=options or None)


def test_sizes_vary_and_launches_know_their_lines_and_modules(tmp_path):
    module = nn.Sequential(Layer(16, 2)).eval()
    model = compiled(module, output=tmp_path)
    for length in (4, 6, 9, 5):
        x = torch.randn(2, length, 16)
        assert_same(model(x), module(x))
    paths = list(tmp_path.glob("*.tc"))
    assert len(paths) == 2  # for the first size, and for any
    for path in paths:
        with Artifact(path) as artifact:
            record = artifact.provenance()
        assert {"0.up", "0.attention.query"} <= {name for one in record.launches for name in record.modules(one)}
        lines = {(frame.file, frame.function) for one in record.launches if (frame := record.line(one))}
        assert (inspect.getfile(rms_norm), "rms_norm") in lines


@pytest.mark.parametrize("freeze", [False, True])
def test_changed_weights_and_written_buffers_are_followed(freeze):
    class Counting(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x) + self.calls

    module, x = Counting(4, 4), torch.randn(2, 4)
    module.calls = nn.Buffer(torch.zeros(()))
    model = compiled(module, freeze=freeze)
    for calls in (1, 2, 3):
        assert_same(model(x), x @ module.weight.T + module.bias + calls)
        assert module.calls == calls
        module.weight.mul_(calls)


def test_views_still_share_memory_across_a_graph_break():
    def function(x):
        y = x.cos()
        row, own = y[0], x.t()
        torch._dynamo.graph_break()
        row.add_(1)
        own.mul_(2)
        return y, x + 1

    ours = torch.randn(2, 3)
    theirs = ours.clone()
    with pytest.warns(UserWarning, match="to PyTorch: the model writes to input 'own', which shares memory"):
        assert_same((compiled(function)(ours), ours), (function(theirs), theirs))


def test_a_gradient_is_an_error_and_never_a_silent_zero():
    module, x = nn.Sequential(nn.Linear(4, 4), nn.Tanh()), torch.randn(2, 4)
    with torch.enable_grad():
        y = compiled(module)(x)
        assert_same(y, module(x))
        with pytest.raises(RunError, match="is for inference"):
            y.sum().backward()


def test_mistakes_are_named():
    with pytest.raises(Exception, match=r"no option 'frieze'; it takes .*freeze"):
        compiled(lambda x: x + 1, frieze=True)(torch.ones(2))
    with pytest.raises(IndexError, match=f"(?s)7.*{__file__}"):
        compiled(lambda x, ids: x[ids] * 2)(torch.ones(2), torch.tensor([7]))
