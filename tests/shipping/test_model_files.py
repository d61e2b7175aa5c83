"""Models as people have them, from `tc build` to a call."""

import dataclasses
import json
import sys
import textwrap

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import toolchain
from tests.program import Tc
from toolchain.cli.main import main

FILES = {
    "helpers.py": "def double(x):\n    return x * 2",
    "nets/__init__.py": "",
    "nets/layers.py": "from torch.nn import Tanh as Layer",
    "nets/deep/__init__.py": "",
    "nets/deep/net.py": """
        import torch
        import nets.layers
        from ..layers import Layer

        def model():
            return torch.nn.Sequential(Layer(), nets.layers.Layer()), (torch.ones(3),)
    """,
    "mon réseau.py": """
        import collections, dataclasses, numpy, torch
        from torch import nn
        from helpers import double

        @dataclasses.dataclass
        class Batch:
            x: torch.Tensor
            mask: torch.Tensor | None = None

        class Net(nn.Module):
            def forward(self, x, scale=2.0, mask=None, *, bias=0):
                return {"y": double(x) * scale + bias, "more": [x.sum(), None]}

        class Batched(nn.Module):
            def forward(self, batch):
                return Batch(batch.x + 1, batch.x > 0)

        class Branching(nn.Module):
            def forward(self, x):
                return x if x.sum() > 0 else -x

        X = torch.randn(4, 3)
        keywords = lambda: (Net(), (X,), {"scale": 3.0, "bias": torch.ones(3)})
        tokenized = lambda: (Net(), collections.UserDict(x=X))
        arrays = lambda: (Net(), (numpy.asfortranarray(X.numpy().astype(">f4")),))
        batched = lambda: (Batched(), (Batch(X),))
        branching = lambda: (Branching(), (X,))
        dropping = lambda: (nn.Dropout(), (X,))
        norming = lambda: (nn.BatchNorm1d(3), (X,))
    """,
}


@pytest.fixture
def tc(tmp_path, monkeypatch):
    for name in ("nets", "helpers"):  # another test's SOURCE may have had the name
        monkeypatch.delitem(sys.modules, name, raising=False)
    folder, before = tmp_path / "mes modèles", set(sys.modules)
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield lambda command, source, *more, **options: Tc()(command, f"mes modèles/{source}", *more, **options)
    for name in set(sys.modules) - before:
        if str(folder) in (vars(sys.modules[name]).get("__file__") or ""):
            del sys.modules[name]


@pytest.mark.parametrize(
    "source",
    ["nets/deep/net.py", *(f"mon réseau.py:{name}" for name in ("keywords", "tokenized", "arrays", "batched"))],
)
def test_it_builds_and_agrees_with_eager(tc, source):
    tc("build", source, "-o", "mon modèle.tc")
    assert json.loads(tc("verify", source, "--json").stdout)["passed"]


def test_training_mode_is_named(tc):
    assert "call model.eval()" in tc("build", "mon réseau.py:dropping", "-q").stderr
    assert tc("build", "mon réseau.py:norming", "-q").stderr.startswith("warning: the model is in training mode")


def test_a_failed_export_shows_the_line_and_keeps_the_traceback_for_verbose(tc):
    plain = tc("build", "mon réseau.py:branching", "-q", status=1).stderr
    verbose = CliRunner().invoke(main, ["build", "mes modèles/mon réseau.py:branching", "--verbose"]).stderr
    assert plain.startswith("error: ") and len(plain.splitlines()) == 2 and "torch.cond" in plain
    assert "mon réseau.py:21 (return x if x.sum() > 0 else -x)" in plain
    assert "Traceback" in verbose and verbose.endswith(plain)


@pytest.mark.parametrize("registered", [False, True])
def test_a_field_that_was_none_must_stay_so(tmp_path, registered):
    Batch = dataclasses.make_dataclass("Batch", ["x", ("mask", object, None)])
    if registered:
        torch.export.register_dataclass(Batch)

    class Net(torch.nn.Module):
        def forward(self, batch):
            return batch.x + 1 if batch.mask is None else batch.x * batch.mask

    x = torch.ones(2)
    model = toolchain.load(toolchain.build((Net(), (Batch(x),)), tmp_path / "m.tc"))
    assert model(Batch(x)).tolist() == [2, 2]
    with pytest.raises(toolchain.InputError, match=r"batch\.mask was fixed to None"):
        model(Batch(x, x))


@dataclasses.dataclass(frozen=True)
class Scores:
    values: torch.Tensor

    def __post_init__(self):
        object.__setattr__(self, "values", self.values / 2)


class Scoring(torch.nn.Module):
    def forward(self, scores):
        return [Scores(scores.values + 1)]


def test_a_dataclass_is_not_initialised_twice(tmp_path):
    given = Scores(torch.tensor([4.0, 12]))
    (result,) = toolchain.load(toolchain.build((Scoring(), (given,)), tmp_path / "m.tc"))(given)
    assert type(result) is Scores
    np.testing.assert_array_equal(result.values, [1.5, 3.5])
