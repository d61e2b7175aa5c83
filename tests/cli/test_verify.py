"""`tc verify` names the first launch that goes wrong, in the fused artifact as built."""

import math
import shutil
import textwrap

import numpy as np
import pytest

from tests.faults import planted, scaled, swapped
from tests.support import ROOT

TRANSFORMER = ROOT / "samples" / "transformer.py"

MODELS = """
    import torch
    from torch import nn


    class Roots(nn.Module):
        def forward(self, x):
            hidden = torch.where(x > 0, x.cumsum(0).log(), 0).cumsum(1)
            roots = (hidden + x).sqrt().cumsum(0)
            return roots.softmax(1)


    class Remembers(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("past", torch.zeros(4))

        def forward(self, x):
            result = (x + self.past).cumsum(0)
            self.past.copy_(result.softmax(0) * 3)
            return result


    class Loops(nn.Module):
        def forward(self, x):
            def body(step, x):
                return step + 1, (x.cumsum(0) * 0.25).softmax(0)

            x = torch.while_loop(lambda step, x: step < 3, body, (torch.tensor(0), x))[1]
            return torch.cond(x.sum() > 0, lambda x: (x * 7).cumsum(0).sin(), torch.cos, (x,)).cumsum(0)


    class Counts(nn.Module):
        calls = 0

        def forward(self, x):
            Counts.calls += not torch.compiler.is_exporting()
            return x.cumsum(0) + (0 if torch.compiler.is_exporting() else Counts.calls)


    def roots():
        return Roots(), (torch.full((3, 4), 2.0),)


    def remembers():
        return Remembers(), (torch.randn(4),)


    def loops():
        return Loops(), (torch.randn(6),)


    def counts():
        return Counts(), (torch.randn(6),)
"""


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    path = tmp_path_factory.mktemp("verify") / "models.py"
    path.write_text(textwrap.dedent(MODELS))
    return path


def blamed(tc, source, path, word, fault, *options):
    """What `verify` says, and the first launch of the kernel with the fault."""
    with planted(word, fault) as changed:
        tc("build", source, "-o", path, *options)
    first = next(launch for launch in tc.json("inspect", path)["launches"] if launch["name"] == changed[0])
    return tc.json("verify", source, path, status=1)["culprit"], first


@pytest.mark.parametrize(
    ("word", "fault", "kind", "text"),
    [
        ("gelu", scaled(0.5, 0.505), "mismatch", "hidden = nn.functional.gelu("),
        ("gelu", scaled(0.5, math.nan), "nan", "hidden = nn.functional.gelu("),
        ("linear", swapped("add", "sub"), "mismatch", "q = self.query(x)"),  # Q, K and V are one product
    ],
)
def test_a_planted_fault_is_traced_to_its_launch_and_line(tc, tmp_path, word, fault, kind, text):
    culprit, launch = blamed(tc, TRANSFORMER, tmp_path / "m.tc", word, fault)
    assert (culprit["key"], culprit["kind"], culprit["trial"]) == (launch["key"], kind, "example")
    assert culprit["module"].startswith("layers.0.") and culprit["line"]["text"].startswith(text)
    assert kind == "nan" or culprit["input_error"] < 1e-5 < 1e-4 < culprit["error"]


def test_a_fault_in_a_convolution_with_dynamic_sizes(tc, tmp_path):
    cnn, path = ROOT / "samples" / "cnn.py", tmp_path / "m.tc"
    name = tc.json("build", cnn, "-o", path)["inputs"][0]["name"]
    culprit, launch = blamed(tc, cnn, path, "add", swapped("add", "sub"), "--dynamic", f"{name}:0=n:1..8")
    assert culprit["key"] == launch["key"] and culprit["unchecked"] == []
    text = tc("verify", cnn, path, "--trials", 0, status=1).stdout
    assert f"tc provenance {launch['key']}" in text and f"cnn.py:{launch['line']['line']}" in text


@pytest.mark.parametrize(("word", "fault"), [("mul", scaled(0.25, 0.5)), ("mul", scaled(7, 6))])
def test_a_fault_inside_a_loop_or_a_branch(tc, models, tmp_path, word, fault):
    culprit, launch = blamed(tc, f"{models}:loops", tmp_path / "m.tc", word, fault)
    assert culprit["key"] == launch["key"]


def test_a_fault_that_only_the_next_call_shows(tc, models, tmp_path):
    culprit, launch = blamed(tc, f"{models}:remembers", tmp_path / "m.tc", "softmax", scaled(3, 2))
    assert (culprit["key"], culprit["trial"]) == (launch["key"], "new inputs 1")


def test_a_nan_that_eager_gives_too_is_traced_and_is_no_failure(tc, models, tmp_path):
    source, path = f"{models}:roots", tmp_path / "m.tc"
    tc("build", source, "-o", path)
    assert tc.json("verify", source, path, "--trials", 0)["culprit"] is None
    np.savez(tmp_path / "in.npz", x=np.full((3, 4), -2, "f"))  # the logarithm's NaN is masked, and the root's is not
    culprit = tc.json("verify", source, path, "--inputs", tmp_path / "in.npz")["culprit"]
    assert culprit["kind"] == "nan" and [culprit["key"]] == [
        launch["key"] for launch in tc.json("provenance", "pre:sqrt", path)["launches"]
    ]


def test_a_source_that_is_not_the_builds(tc, source, net):
    assert tc.json("verify", f"{source}:reseeded", net, status=1)["culprit"]["module"] == "first"
    culprit = tc.json("verify", f"{source}:edited", net, status=1)["culprit"]
    assert culprit["handle"] == 1 and "aten.relu" in culprit["detail"]


def test_what_export_does_not_record_is_said(tc, models, tmp_path):
    tc("build", f"{models}:counts", "-o", tmp_path / "m.tc")
    (note,) = tc.json("verify", f"{models}:counts", tmp_path / "m.tc", status=1)["culprit"]["notes"]
    assert "agrees with the exported program" in note


def test_the_verdict_stands_without_provenance(tc, source, tmp_path):
    tc("build", source, "-o", tmp_path / "m.tc", "--provenance", 0)
    assert tc.json("verify", f"{source}:reseeded", tmp_path / "m.tc", status=1)["culprit"]["module"] == "first"
    shutil.rmtree(tmp_path / "m.trace")
    result = tc("verify", f"{source}:reseeded", tmp_path / "m.tc", status=1)
    assert "does not match" in result.stdout and "trace folder" in result.stderr
