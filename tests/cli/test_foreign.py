"""Inductor's builds. tests/trace/foreign/make.py made them."""

import zipfile

import pytest

from tests.support import ROOT

FOLDER = ROOT / "tests" / "trace" / "foreign"


@pytest.mark.parametrize("name", ["aot.pt2", "aot.log", "jit.log"])
def test_launches_lead_to_lines_and_back(tc, name):
    document = tc.json("inspect", FOLDER / name)
    assert [launch["line"]["line"] for launch in document["launches"]] == [12, 12, 13, 13] * 2
    assert document["inputs"][0]["shape"] == [4, 8] and document["arena_bytes"] is None
    assert ("the post-grad graph" in document["lacks"]) == (name == "aot.pt2")
    assert "lacks: module paths" in tc("inspect", FOLDER / name).stdout

    assert [launch["handle"] for launch in tc.json("provenance", "net.py:12", FOLDER / name)["launches"]] == [
        1,
        2,
        5,
        6,
    ]
    answer = tc.json("provenance", "cpp_fused_relu_0:2", FOLDER / name)
    assert answer["launches"][0]["post_grad_nodes"][0] == "relu" and "clamp_min" in answer["kernels"][0]["source"]
    assert "net.py:22 in forward" in tc("provenance", 2, FOLDER / name).stdout
    assert "no module paths" in tc("provenance", "blocks.0", FOLDER / name, status=1).stderr


def test_a_diff_of_two_of_inductors(tc):
    changes = tc.json("diff", FOLDER / "aot.log", FOLDER / "jit.log")["launches"]
    assert [(one["lost"], one["gained"]) for one in changes if one["lost"] or one["gained"]] == [(["relu"], ["tanh"])]


@pytest.mark.parametrize("name", ["aot.pt2", "aot.log"])
def test_a_diff_with_tcs_build_shows_what_tc_fused(tc, tmp_path, name):
    tc("build", FOLDER / "net.py", "-o", tmp_path / "m.tc")
    fusions = tc.json("diff", FOLDER / name, tmp_path / "m.tc")["fusions"]
    assert ("fused", ["aoti_torch_cpu_addmm_out:1", "cpp_fused_relu_0:2"]) in [(f["change"], f["old"]) for f in fusions]
    assert "lacks" in tc("diff", FOLDER / name, tmp_path / "m.tc", "--markdown").stdout


def test_a_log_with_several_graphs(tc, tmp_path):
    (tmp_path / "both.log").write_bytes((FOLDER / "aot.log").read_bytes() + (FOLDER / "jit.log").read_bytes())
    assert "--graph N" in tc("inspect", tmp_path).stdout
    assert "tanh" in tc("inspect", tmp_path, "--graph", 2).stdout
    assert "no graph 3" in tc("inspect", tmp_path, "--graph", 3, status=1).stderr


def test_builds_without_provenance_and_damaged_ones(tc, tmp_path):
    with zipfile.ZipFile(FOLDER / "aot.pt2") as old, zipfile.ZipFile(tmp_path / "bare.pt2", "w") as new:
        for name in old.namelist():
            if "kernel_information" not in name:
                new.writestr(name, old.read(name))
    assert "INDUCTOR_PROVENANCE=1" in tc("inspect", tmp_path / "bare.pt2", status=1).stderr
    (tmp_path / "edited.log").write_bytes((FOLDER / "aot.log").read_bytes().replace(b"relu", b"gelu"))
    assert "damaged" in tc("inspect", tmp_path / "edited.log", status=1).stderr
