import json
import runpy
import sys

import numpy as np
import pytest
import torch

from toolchain.artifact.tensor_files.formats import write_tensors
from toolchain.artifact.tensor_files.values import read_value


def test_the_example_inputs_are_announced(tc, net):
    assert "example inputs" in tc("run", net, "--runs", 2).stdout
    result = tc("run", net, "--runs", 2, "--json")
    assert "example inputs" in result.stderr
    document = tc.json("run", net, "--threads", 1)
    assert 0 < document["latency_ms"]["median"] <= document["latency_ms"]["p99"]
    assert document["threads"] == 1 and document["runs"] >= 10
    assert "launches" not in document


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_input_and_output_files(tc, source, net, tmp_path, suffix):
    module, _ = runpy.run_path(str(source))["model"]()
    x = torch.randn(3, 8)
    write_tensors(tmp_path / f"in{suffix}", {"x": x.numpy()})
    tc("run", net, "--inputs", tmp_path / f"in{suffix}", "--output", tmp_path / f"out{suffix}", "--runs", 1)
    expected = module(x)["logits"].detach().numpy()
    np.testing.assert_allclose(read_value(tmp_path / f"out{suffix}")["logits"], expected, atol=1e-5)


def test_outputs_are_those_of_the_first_call(tc, source, tmp_path):
    tc("build", f"{source}:counter", "-o", tmp_path / "m.tc")
    tc("run", tmp_path / "m.tc", "--profile", "--runs", 5, "--output", tmp_path / "out.npz")
    assert [array.tolist() for array in read_value(tmp_path / "out.npz").values()] == [[3, 3, 3, 3]]


@pytest.mark.parametrize(
    ("arrays", "words"),
    [
        ({"y": np.zeros((3, 8), "f")}, ["x", "y"]),
        ({"x": np.zeros((3, 9), "f")}, ["8", "9"]),
        ({"x": np.full((3, 8), 1j)}, ["does not fit float32"]),
    ],
)
def test_wrong_inputs(tc, net, tmp_path, arrays, words):
    np.savez(tmp_path / "in.npz", **arrays)
    result = tc("run", net, "--inputs", tmp_path / "in.npz", "--json", status=1)
    assert result.stdout == ""
    assert all(word in result.stderr for word in words)


def test_an_index_out_of_range_names_its_line(tc, transformer, tmp_path):
    np.savez(tmp_path / "in.npz", tokens=np.full((2, 64), 4321))
    message = tc("run", transformer, "--inputs", tmp_path / "in.npz", status=1).stderr
    assert "4321" in message and "transformer.py" in message


def test_outputs_never_replace_the_inputs(tc, net, tmp_path):
    np.savez(tmp_path / "in.npz", x=np.zeros((3, 8), "f"))
    tc("run", net, "--inputs", tmp_path / "in.npz", "--output", tmp_path / "in.npz", status=2)
    tc("run", net, "--output", tmp_path / "out.txt", status=2)


@pytest.mark.parametrize("by", ["kernel", "line", "module"])
def test_groups_sum_to_the_launches(tc, transformer, by):
    document = tc.json("run", transformer, "--by", by, "--runs", 3)
    assert [one["key"] for one in document["launches"]] == [
        one["key"] for one in tc.json("inspect", transformer)["launches"]
    ]
    assert all(launch["time_us"] > 0 and launch["calls"] == 1 for launch in document["launches"])
    total = sum(launch["time_us"] for launch in document["launches"])
    assert sum(group["time_us"] for group in document["groups"]) == pytest.approx(total)
    assert (
        document["attribution"] == "measured"
        and "by sampling" in tc("run", transformer, "--by", by, "--runs", 1).stdout
    )


def test_the_profile_fits_80_columns_with_whole_keys(tc, transformer):
    text = tc("run", transformer, "--profile", "--runs", 2, env={"COLUMNS": "80"}).stdout
    assert max(map(len, text.splitlines())) <= 80
    piped = tc("run", transformer, "--profile", "--runs", 2).stdout.partition("\n\n")[0]
    for launch in tc.json("inspect", transformer)["launches"]:
        assert launch["key"] in text.split()
        (row,) = [line.split() for line in piped.splitlines() if launch["key"] in line.split()]
        assert row[-2:] == [launch["module"] or "(root)", f"transformer.py:{launch['line']['line']}"]


def test_a_bfloat16_output_is_saved_as_such_without_ml_dtypes(tc, source, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    tc("build", source, "-o", tmp_path / "m.tc", "--dtype", "bfloat16")
    for name in ("out.npz", "out.safetensors"):
        tc("run", tmp_path / "m.tc", "--runs", 1, "-o", tmp_path / name)
    data = (tmp_path / "out.safetensors").read_bytes()
    assert json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["logits"]["dtype"] == "BF16"
    narrow, wide = (read_value(tmp_path / name)["logits"] for name in ("out.safetensors", "out.npz"))
    np.testing.assert_array_equal(narrow, wide)
