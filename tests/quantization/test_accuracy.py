"""The options that go with `--quantize`, `tc verify --by`, and each launch's precision."""

import numpy as np
import pytest
import torch

import toolchain
from tests.program import Tc
from toolchain.compiler.accuracy import error_budget
from toolchain.compiler.accuracy.search import fewest_to_spare
from toolchain.compiler.sources.load import load_models
from toolchain.errors import BuildError, OptionError

# An outlier that meets a zero input takes all of a column's range, and so spoils `block.value` and, less, `head`.
SOURCE = """
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        q, k = self.query(x), self.key(x)
        v = self.value(x)
        return torch.cat([q + k + v, x], -1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head, self.tiny = Block(), nn.Linear(128, 64), nn.Linear(64, 8)
        self.register_buffer("mask", (torch.arange(64) > 0).float())
        self.block.value.weight.data[:, 0] = 30
        self.head.weight.data[:, 64] = 3

    def forward(self, x):
        return self.tiny(self.head(self.block(x * self.mask)))


def model():
    return Net().eval(), (torch.randn(16, 64),)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("accuracy") / "net.py"
    path.write_text(SOURCE)
    return path


@pytest.fixture(scope="module")
def int8(source):
    return toolchain.build(source, source.with_name("int8.tc"), quantize="int8")


@pytest.fixture(scope="module")
def kept(source):
    return toolchain.build(source, source.with_name("kept.tc"), quantize="int8", keep_float=["*.value", "head"])


def example_error(source, path, **options):
    return toolchain.verify(source, path, trials=0, **options).trials[0].outputs[0].error


def float_layers(path):
    return {layer.name: layer.reason for layer in toolchain.inspect(path).quantization.float_layers}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_float": "head"}, "--keep-float goes with --quantize"),
        ({"max_error": 0.1}, "--max-error goes with --quantize"),
        ({"calibrate": []}, "--calibrate goes with --quantize"),
        *(({"quantize": "int8", "max_error": e}, "above 0") for e in (0, -1, float("nan"), float("inf"), "1", True)),
        ({"quantize": "int8", "keep_float": [3]}, "a list of names"),
        ({"quantize": "int8", "keep_float": "haed"}, "no module 'haed'. Did you mean head"),
        ({"quantize": "int8", "keep_float": "value"}, "Did you mean block.value"),
        ({"quantize": "fp8"}, "sm_89.*cpu.*int8, int4, w8a8"),
    ],
)
def test_senseless_options_are_refused(source, tmp_path, options, message):
    with pytest.raises(BuildError, match=message):
        toolchain.build(source, tmp_path / "m.tc", **options)
    assert not list(tmp_path.iterdir())


def test_the_build_says_what_stayed_float(kept):
    tc = Tc()
    summary = tc.json("inspect", kept)["quantization"]
    assert (summary["quantized_layers"], summary["layers"]) == (2, 5)
    named = "--keep-float names it"
    assert float_layers(kept) == {"block.value": named, "head": named, "tiny": "it has fewer than 4096 weights"}
    text = tc("inspect", kept).stdout
    assert "2 of 5 layers" in text and f"block.value and head: {named}" in text and "float32 x int8" in text


def test_a_kept_projection_leaves_its_siblings_quantised(kept):
    products = [one for one in toolchain.inspect(kept).launches if one.kind == "contraction"]
    quantised = {module for one in products if one.precision == "float32 x int8" for module in one.modules}
    assert quantised - {"", "block"} == {"block.query", "block.key"}


def test_quantising_nothing_warns_and_verifies_as_float(source, tmp_path):
    with pytest.warns(UserWarning, match="quantised nothing"):
        path = toolchain.build(source, tmp_path / "m.tc", quantize="int8", keep_float=["block", "head.weight"])
    assert toolchain.verify(source, path, trials=0).trials[0].outputs[0].tolerance == 1e-4
    with pytest.raises(OptionError, match="nothing to rank"):
        toolchain.verify(source, path, by="module")


def test_the_ranking_predicts_real_builds(source, int8, kept):
    ranking = toolchain.verify(source, int8, by="module", trials=0).ranking
    assert [layer.module for layer in ranking.layers[:2]] == ["block.value", "head"]
    assert {layer.module for layer in ranking.layers[2:]} == {"block.query", "block.key"}
    assert ranking.error == pytest.approx(example_error(source, int8), rel=1e-3)
    assert ranking.keep_float == ["block.value"] and ranking.error_if_kept < ranking.error / 2
    by_line = toolchain.verify(source, int8, by="line", trials=0).ranking.layers
    assert by_line[0].line.text == "v = self.value(x)"
    assert by_line[2].keep_float == ["block.query", "block.key"]
    assert by_line[2].error == pytest.approx(example_error(source, kept), rel=1e-3)


def test_the_command_gives_flags_to_paste(source, int8):
    tc = Tc()
    assert "--by module" in tc("verify", source, int8, "--tolerance", "1e-3", status=1).stdout
    assert "--keep-float block.value" in tc("verify", source, int8, "--by", "line", "--tolerance", "1").stdout
    document = tc.json("verify", source, int8, "--by", "module", "--tolerance", "1")
    assert sum(layer["share"] for layer in document["ranking"]["layers"]) == pytest.approx(1)


def test_max_error_spares_the_fewest_and_holds_on_every_call(source, tmp_path):
    calls = np.random.default_rng(0).normal(size=(3, 16, 64)).astype(np.float32)
    path = toolchain.build(source, tmp_path / "m.tc", quantize="int8", calibrate=calls, max_error=0.25)
    assert [name for name, reason in float_layers(path).items() if "--max-error" in reason] == ["block.value"]
    summary = toolchain.inspect(path).quantization
    errors = [trial.outputs[0].error for trial in toolchain.verify(source, path, inputs={"x": calls}, trials=0).trials]
    assert len(errors) == 3 and errors[1] == example_error(source, path, inputs={"x": calls[1]})
    assert summary.error_is_measured and summary.error == pytest.approx(max(errors), rel=1e-3) and max(errors) <= 0.25
    assert sorted(one.name for one in tmp_path.iterdir()) == ["m.tc", "m.trace"]


def test_an_artifact_that_is_worse_than_its_simulation_is_built_again(source, tmp_path, monkeypatch):
    measure = error_budget._measured_error
    monkeypatch.setattr(error_budget, "_measured_error", lambda *given: 10 * measure(*given))
    path = toolchain.build(source, tmp_path / "m.tc", quantize="int8", max_error=0.25)
    assert float_layers(path).keys() == {"block.value", "head", "tiny"}


def test_an_error_that_float_cannot_meet_is_refused(source, tmp_path):
    with pytest.raises(BuildError, match="cannot be met: with every layer in float"):
        toolchain.build(source, tmp_path / "m.tc", quantize="int8", max_error=1e-12)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("needed", ["a", "b", "ab", "ae", "cdg", "abcdefg"])
def test_the_search_spares_only_what_is_needed(needed):
    assert fewest_to_spare(list("abcdefg"), set(needed).issubset, retries=7) == list(needed)


@pytest.mark.parametrize("mode", ["w8a8", "int4"])
def test_a_calibrated_build_is_ranked_without_its_data(source, tmp_path, mode):
    calls = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    path = toolchain.build(source, tmp_path / "m.tc", quantize=mode, calibrate=calls, keep_float="*.value")
    result = toolchain.verify(source, path, by="module", trials=0)
    assert result.ranking.layers[0].module == "head"
    assert result.ranking.error == pytest.approx(result.trials[0].outputs[0].error, rel=0.02)
    precisions = {launch.precision for launch in toolchain.inspect(path).launches}
    assert precisions & {"w8a8": {"int8 x int8", "uint8 x int8"}, "int4": {"float32 x int4"}}[mode]


def test_calls_of_several_sizes_are_ranked_together(source, tmp_path):
    path = toolchain.build(source, tmp_path / "m.tc", quantize="int8", dynamic="x:0=rows:1..32")
    calls = torch.randn(12, 64, generator=torch.Generator().manual_seed(0)).split([3, 9])
    result = toolchain.verify(source, path, by="module", inputs=calls, trials=0)
    assert result.ranking.calls == 2
    assert result.ranking.error == pytest.approx(max(trial.outputs[0].error for trial in result.trials), rel=1e-3)


def test_max_error_bounds_the_fraction_of_labels_that_change(source, tmp_path):
    net = load_models(str(source))["forward"][0]
    program = lambda x: net(x).argmax(-1), (torch.randn(256, 64, generator=torch.Generator().manual_seed(0)),)
    path = toolchain.build(program, tmp_path / "m.tc", quantize="int8", max_error=0.05)
    result = toolchain.verify(program, path, trials=0)
    assert result.passed and result.trials[0].outputs[0].error == result.quantization.error <= 0.05
    assert 0 < result.quantization.quantized_layers < 4


@pytest.mark.parametrize("mode", ["int4", "w8a8"])
def test_integer_products_are_held_against_an_integer_ceiling(source, tmp_path, mode):
    profile = toolchain.profile(toolchain.build(source, tmp_path / "m.tc", quantize=mode), runs=1, threads=1)
    assert {one.arithmetic for one in profile.launches if " x " in one.precision} == {"int8"}
    assert profile.ceilings.compute["int8"].instructions.startswith("four times")


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine that cannot run the artifact")
def test_a_build_for_an_absent_gpu_calibrates_and_simulates(source, tmp_path):
    calls = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    with pytest.raises(BuildError, match=r"sm_89.*sm_80.*int8, int4, w8a8"):
        toolchain.build(source, tmp_path / "m.tc", arch="sm_80", quantize="fp8")
    with pytest.warns(UserWarning, match="in simulation only"):
        path = toolchain.build(source, tmp_path / "m.tc", arch="sm_90", quantize="fp8", calibrate=calls, max_error=0.2)
    build = toolchain.inspect(path)
    assert 0 < build.quantization.error <= 0.2 and not build.quantization.error_is_measured
    assert "float8_e4m3fn x float8_e4m3fn" in {launch.precision for launch in build.launches}


def test_level_0_names_no_layer(source, tmp_path):
    path = toolchain.build(source, tmp_path / "m.tc", quantize="int8", keep_float=["*.value", "head"], provenance=0)
    assert b"block.value" not in path.read_bytes()
    with pytest.raises(OptionError, match="provenance level 0"):
        toolchain.verify(source, path, by="module")


def test_a_change_of_precision_is_a_difference_and_a_cause(tmp_path):
    net, x = torch.nn.Sequential(torch.nn.Linear(1024, 1024)).eval(), torch.ones(1, 1024)
    old = toolchain.build((net, (x,)), tmp_path / "old.tc", quantize="int8")
    new = toolchain.build((net, (x,)), tmp_path / "new.tc")
    result = toolchain.diff(old, new)
    (change,) = result.launches
    assert "precision" in change.differences
    assert (change.precision.old, change.precision.new) == ("float32 x int8", "float32")
    assert "from float32 x int8 to float32" in result.causes[0].reason
    assert toolchain.provenance(old.with_suffix(".trace"), 1).launches[0].precision == "float32 x int8"
    with pytest.raises(OptionError, match="built without it"):
        toolchain.verify((net, (x,)), new, by="module")


def test_torch_compile_takes_the_options(source, tmp_path):
    net, (x,), _ = load_models(str(source))["forward"]
    options = {"quantize": "int8", "keep_float": ["head"], "max_error": 0.25, "output": tmp_path}
    torch._dynamo.reset()
    with torch.no_grad():
        got = torch.compile(net, backend="tc", options=options | {"calibrate": iter([x, -x])})(x)
        assert 1e-4 < (got - net(x)).norm() / net(x).norm() <= 0.25
    assert float_layers(next(tmp_path.glob("*.tc"))).keys() == {"block.value", "head", "tiny"}
