"""Every command on an artifact of several functions, and `tc weights`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import toolchain
from tests.functions import nets
from tests.program import Tc
from tests.support import ROOT, assert_same

SOURCE = nets.__file__
tc = Tc()


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("commands") / "m.tc"
    tc("build", SOURCE, "-o", path, "--replaceable", "--input", "read.y=6x8", "--dynamic", "x:0=rows:1..16")
    return path


@pytest.fixture(scope="module")
def keys(path):
    built = toolchain.inspect(path)
    return {one.name: [built.launches[handle - 1].key for handle in one.handles] for one in built.functions}


def test_options_reach_the_function_that_has_the_input(path, tmp_path):
    shapes = {one["name"]: one["inputs"][0]["shape"] for one in tc.json("inspect", path)["functions"]}
    assert shapes == {"add": ["rows", 8], "read": [6, 8], "look": [1, 4, 9, 9]}
    with pytest.raises(toolchain.BuildError, match=r"no input named z; its inputs are add.x, read.y, look.image"):
        toolchain.build(SOURCE, tmp_path / "m.tc", inputs="z=1")


def test_inspect_prints_each_function_and_the_state(path):
    text = tc("inspect", path).stdout
    assert all(part in text for part in ("Inputs of read", "Launches of look", "State", "total", "replaceable"))


@pytest.mark.parametrize("function", ["add", "read", "look"])
def test_a_profile_is_of_one_function(path, keys, function, tmp_path):
    saved, trace = tmp_path / "p.json", tmp_path / "t.json"
    run = tc.json("run", path, "--function", function, "--runs", 3, "--by", "line", "--save", saved, "--trace", trace)
    assert run["function"] == function and [one["key"] for one in run["launches"]] == keys[function]
    assert all(one["calls"] for one in run["launches"]) and len(run["memory"]["timeline"]) == len(keys[function])
    assert {group["line"]["function"] for group in run["groups"] if group["line"]} == {function}
    assert tc.json("provenance", keys[function][0], path, "--profile", saved)["launches"][0]["time_us"] > 0
    assert tc.json("diff", path, path, "--profiles", saved, saved)["causes"] == []
    assert tc.json("check", path, "--profiles", saved, saved, "--max-slowdown", 5)["passed"]
    page = toolchain.report(path, tmp_path / "r.html", profile=saved).read_text()
    assert {name for name in keys if f'"key":"{keys[name][0]}"' in page} == {function}


def test_profiles_of_two_functions_are_not_compared(path):
    profiles = [toolchain.profile(path, function=name, runs=2) for name in ("add", "read")]
    with pytest.raises(toolchain.ToolchainError, match="different functions: add, and read"):
        toolchain.check(path, profiles=profiles, max_slowdown=5, no_config=True)


def test_verify_compares_all_and_finds_the_wrong_launch(path, keys):
    result = toolchain.verify(SOURCE, path, trials=1)
    assert result.passed and [trial.function for trial in result.trials] == ["add"] * 2 + ["read"] * 2 + ["look"] * 2
    result = toolchain.verify(f"{SOURCE}:other_head", path, trials=1)
    assert not result.passed and result.culprit.key in keys["read"] and result.culprit.module == "head"
    assert toolchain.verify(f"{SOURCE}:other_head", path, function="look").passed


def test_verify_leaves_the_callers_state(path):
    net = nets.randomised(nets.Memory(), 0)
    assert toolchain.verify(nets.programs(net), path).passed and not net.total.any()


def test_repro_runs_the_launchs_own_function(path, keys, tmp_path):
    toolchain.repro(path, keys["look"][-1], tmp_path / "r")
    assert subprocess.run([sys.executable, tmp_path / "r" / "run.py"], capture_output=True).returncode == 0


def test_tlparse_maps_every_function(path, keys):
    (mapping,) = path.with_suffix(".trace").glob("*node_mappings*.json")
    maps = json.loads(mapping.read_text())
    for function, own in keys.items():
        origins = {pre for key in own for post in maps["cppCodeToPost"][key] for pre in maps["postToPre"][post]}
        assert {name.partition(".")[0] for name in origins} == {function}


def test_weights_are_replaced_with_no_pytorch_and_no_compiler(path, tmp_path):
    net = nets.other_head()["read"][0].__self__
    save_file(net.state_dict(), tmp_path / "new.safetensors")
    program = "import sys; sys.modules['torch'] = None; from toolchain.cli.main import main; main()"
    command = [sys.executable, "-c", program, "weights", "replace", path, "new.safetensors", "-o", "new.tc", "--json"]
    done = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT), "PATH": ""}, capture_output=True)
    assert json.loads(done.stdout)["changed"] == ["head.weight"], done.stderr
    new = tmp_path / "new.tc"
    assert toolchain.check(new, no_config=True).passed and toolchain.verify(f"{SOURCE}:other_head", new).passed
    assert [one["name"] for one in tc.json("diff", path, new)["changed_weights"]] == ["head.weight"]
    assert "The weights differ: head.weight." in tc("diff", path, new).stdout


def test_the_list_of_weights(path, keys):
    weights = {one["name"]: one for one in tc.json("weights", "list", path)["weights"]}
    assert weights.keys() == nets.Memory().state_dict().keys()
    assert weights["head.weight"]["bytes"] == 4 * 32 * 4 and weights["head.weight"]["keys"] == keys["read"][-1:]
    assert "norm.weight" in weights["conv.weight"]["needs"] and weights["norm.num_batches_tracked"]["keys"] == []
    assert set(weights["total"]["keys"]) & set(keys["add"]) and set(weights["total"]["keys"]) & set(keys["read"])
    assert "head.weight" in tc("weights", "list", path).stdout


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the stored file is for x86-64")
def test_the_stored_artifact_runs_and_takes_new_weights(tmp_path):
    """functions.tc was built from nets.py with --replaceable and ABI 3. Never remake it."""
    stored = Path(__file__).with_name("functions.tc")
    assert toolchain.verify(SOURCE, stored).passed
    net, y = nets.randomised(nets.Memory(), 5), torch.randn(5, 8)
    toolchain.replace_weights(stored, net.state_dict(), tmp_path / "new.tc")
    with toolchain.load(tmp_path / "new.tc") as model:
        assert_same(model["read"](y), net.read(y))
