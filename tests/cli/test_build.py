"""The commands that need PyTorch: build, verify and ops."""

import re
import runpy
from pathlib import Path

import pytest
import torch

SAMPLES = Path(__file__).parents[2] / "samples"


@pytest.mark.parametrize("name", ["mlp", "cnn", "transformer"])
def test_samples_build_and_match_eager(tc, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    result = tc("build", SAMPLES / f"{name}.py")
    assert "Built model.tc" in result.stdout
    assert result.stderr.count("...\n") >= 3  # the stages
    assert (tmp_path / "model.trace" / "trace.log").exists()
    document = tc.json("verify", SAMPLES / f"{name}.py")
    assert [trial["status"] for trial in document["trials"]] == ["passed"] * 4


def test_options_reach_the_artifact(tc, source, tmp_path):
    path, dump = tmp_path / "m.tc", tmp_path / "ir"
    options = ["--input", "x=5x8", "--dynamic", "x:0=rows:1..64", "--dtype", "bfloat16", "--dump", dump]
    document = tc.json("build", source, "-o", path, *options)
    assert [(port["dtype"], port["shape"]) for port in document["inputs"]] == [("bfloat16", ["rows", 8])]
    assert len(list(dump.iterdir())) > 3
    assert "1..64" in tc("inspect", path).stdout

    trials = tc.json("verify", source, path)["trials"]
    assert {trial["status"] for trial in trials} == {"passed"}
    assert {1, 5} < {trial["sizes"]["rows"] for trial in trials}


def test_a_saved_program(tc, source, tmp_path):
    torch.export.save(torch.export.export(*runpy.run_path(str(source))["model"]()), tmp_path / "m.pt2")
    assert tc("build", tmp_path / "m.pt2", "-o", tmp_path / "m.tc", "--quiet").output == ""
    assert tc.json("verify", tmp_path / "m.pt2", tmp_path / "m.tc")["passed"]


def test_verify_fails_on_other_weights(tc, source, net):
    document = tc.json("verify", f"{source}:reseeded", net, status=1)
    assert not document["passed"]
    assert all(trial["outputs"][0]["error"] > 0.1 for trial in document["trials"])
    assert "logits" in tc("verify", f"{source}:reseeded", net, status=1).stdout


def test_verify_follows_state_and_mutated_inputs(tc, source, tmp_path):
    tc("build", f"{source}:counter", "-o", tmp_path / "m.tc")
    document = tc.json("verify", f"{source}:counter", tmp_path / "m.tc")
    assert [len(trial["outputs"]) for trial in document["trials"]] == [2] * 4


def test_unsupported_operators_and_the_fallback(tc, source, tmp_path):
    path = tmp_path / "m.tc"
    refusal = tc("build", f"{source}:opaque", "-o", path, status=1).stderr
    assert "mystery" in refusal and "net.py" in refusal
    assert not path.exists()

    assert "needs PyTorch" in tc("build", f"{source}:opaque", "-o", path, "--allow-fallback").stdout
    assert "cli_tests.mystery" in tc("provenance", "1", path).stdout
    assert tc.json("verify", f"{source}:opaque", path)["passed"]
    tc("check", path, "--max-fallbacks", "0", status=1)


def test_a_failed_build_names_the_cause_and_keeps_the_old_artifact(tc, source, tmp_path):
    path = tmp_path / "m.tc"
    path.write_bytes(b"earlier")
    assert "no such checkpoint" in tc("build", f"{source}:broken", "-o", path, status=1).stderr
    assert "missing.py" in tc("build", tmp_path / "missing.py", "-o", path, status=1).stderr
    assert path.read_bytes() == b"earlier"
    assert "--dynamic" in tc("build", source, "-o", path, "--dynamic", "x", status=2).stderr
    assert "would be lost" in tc("build", f"{source}:model", "-o", source, status=2).stderr


def test_level_0_keeps_only_keys(tc, source, tmp_path):
    path = tmp_path / "m.tc"
    tc("build", source, "-o", path, "--provenance", "0")
    assert b"net.py" not in path.read_bytes()
    assert tc.json("provenance", "first", path)["launches"][0]["line"]["file"].endswith("net.py")
    path = path.rename(path.with_name("without its trace folder.tc"))
    assert all(launch["line"] is None for launch in tc.json("run", path, "--profile", "--runs", 2)["launches"])
    for command in (["provenance", "1"], ["trace"], ["report"], ["run", "--by", "line"]):
        assert "provenance level 0" in tc(*command, path, status=1).stderr
    assert tc.json("diff", path, path)["identical"]
    tc("check", path)


def test_a_cuda_artifact_is_explained_without_a_gpu(tc, source, tmp_path):
    pytest.importorskip("triton")
    path = tmp_path / "m.tc"
    tc("build", source, "-o", path, "--device", "cuda", "--arch", "sm_90")
    assert re.search(r"triton_\w+:1 .*grid [\dx]+, block \d+, registers \d+, shared \d", tc("inspect", path).stdout)
    assert "@triton.jit" in tc("provenance", "first", path).stdout
    tc("check", path)


def test_ops(tc):
    names = [operator["name"] for operator in tc.json("ops")["operators"]]
    assert any("linear" in name for name in names) and len(names) > 200
    listed = tc("ops", "conv").stdout
    assert "conv2d" in listed and "linear" not in listed
    assert "--allow-fallback" in tc("ops", "no_such_operator", status=1).stderr


def test_verify_works_out_the_dtype_of_a_bare_module(tc, source, tmp_path):
    tc("build", f"{source}:bare", "-o", tmp_path / "m.tc", "--input", "x=5x8", "--dtype", "bfloat16")
    assert tc.json("verify", f"{source}:bare", tmp_path / "m.tc")["passed"]


def test_verify_pads_a_mask_of_ones(tc, source, tmp_path):
    tc("build", f"{source}:masked", "-o", tmp_path / "m.tc")
    assert tc.json("verify", f"{source}:masked", tmp_path / "m.tc")["passed"]
    trials = tc.json("verify", f"{source}:unmasked", tmp_path / "m.tc", status=1)["trials"]
    assert [trial["status"] for trial in trials] == ["passed", "passed", "failed", "failed"]


def test_verify_passes_added_inputs_to_a_hugging_face_model(tc, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.BertConfig(hidden_size=8, num_hidden_layers=0, num_attention_heads=2, vocab_size=64)
    transformers.BertModel(config).save_pretrained(tmp_path)
    tc("build", f"hf:{tmp_path}", "-o", tmp_path / "m.tc", "--input", "position_ids=1x6:int64")
    assert tc.json("verify", f"hf:{tmp_path}", tmp_path / "m.tc")["passed"]


def test_only_an_artifact_is_overwritten(tc, source, net, tmp_path):
    (tmp_path / "other.py").write_text("precious")
    assert "not an artifact" in tc("build", source, "-o", tmp_path / "other.py", status=2).stderr
    assert (tmp_path / "other.py").read_text() == "precious"
    (tmp_path / "model.bin").write_bytes(net.read_bytes())
    tc("build", source, "-o", tmp_path / "model.bin")


def test_swapped_arguments_are_put_right(tc, net):
    assert f"tc provenance 1 {net}" in tc("provenance", net, "1", status=2).stderr
