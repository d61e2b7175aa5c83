"""What `tc run --profile` says beyond times: work, ceilings, memory, and the files that it saves."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest

from tests.support import ROOT


@pytest.fixture(scope="module")
def saved(tc, transformer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    files = ("--save", folder / "p.json", "--trace", folder / "t.json")
    return tc.json("run", transformer, "--by", "module", "--runs", 3, "--threads", 1, *files), folder


def test_launches_are_held_against_the_ceilings(saved):
    profile, folder = saved
    assert json.loads((folder / "p.json").read_text()) == profile
    (up,) = [launch for launch in profile["launches"] if launch["module"] == "layers.0.up"]
    assert 1 <= up["flops"] / (2 * 128 * 256 * 1024) < 1.2 and up["weight_bytes"] >= 4 * 256 * 1024
    assert up["floor_us"] >= 0.999e6 * up["flops"] / profile["ceilings"]["compute"]["float32"]["flops_per_s"]
    assert up["ceiling_share"] == pytest.approx(up["floor_us"] / up["median_us"])
    assert profile["launches"][-2]["bound"] == "bandwidth"  # a norm
    gains = {launch["key"]: launch["gain_us"] for launch in profile["launches"]}
    listed = [entry["gain_us"] for entry in profile["most_to_gain"]]
    assert listed == [pytest.approx(sum(map(gains.get, entry["keys"]))) for entry in profile["most_to_gain"]]
    assert listed == sorted(listed, reverse=True) and listed[0] >= max(gains.values())


def test_the_module_tree_adds_up(saved):
    def check(branch):
        assert branch["time_us"] == pytest.approx(branch["own_us"] + sum(map(check, branch["children"])))
        return branch["time_us"]

    tree = saved[0]["tree"]
    assert check(tree) == pytest.approx(saved[0]["total_us"])
    (layers,) = [child for child in tree["children"] if child["name"] == "layers"]
    assert [(child["name"], child["type"]) for child in layers["children"]] == [
        (f"layers.{k}", "Layer") for k in (0, 1)
    ]


def test_peak_memory_by_line(tc, transformer, saved):
    memory = saved[0]["memory"]
    lines = {holder["line"]["text"]: holder for holder in memory["lines"] if holder["line"]}
    hidden = next(holder for text, holder in lines.items() if text.startswith("hidden ="))
    assert hidden["live_bytes"] == 4 * 2 * 64 * 1024 and hidden["weight_bytes"] >= 2 * 4 * 256 * 1024
    assert sum(holder["bytes"] for holder in memory["lines"]) == memory["peak_bytes"]
    assert max(memory["timeline"]) == memory["live_bytes"] <= memory["arena_bytes"]
    assert "hidden = " in tc("run", transformer, "--memory", "--runs", 1).stdout


def test_the_chrome_trace_has_slices_that_nest(saved):
    profile, folder = saved
    slices = [event for event in json.loads((folder / "t.json").read_text())["traceEvents"] if event["ph"] == "X"]
    launches = [event for event in slices if event["cat"] == "launches"]
    assert [event["name"] for event in launches] == [launch["key"] for launch in profile["launches"]]
    assert all(a["ts"] + a["dur"] == b["ts"] for a, b in pairwise(launches))
    assert sum(event["dur"] for event in launches) == pytest.approx(profile["total_us"], abs=1)
    spans = [(event["ts"], event["ts"] + event["dur"]) for event in slices if event["cat"] == "modules"]
    assert spans and not any(a < c < b < d for a, b in spans for c, d in spans)


def test_work_and_memory_follow_the_sizes_of_the_call(tc, source, tmp_path):
    tc("build", source, "-o", tmp_path / "m.tc", "--dynamic", "x:0=n:1..100")
    np.savez(tmp_path / "in.npz", x=np.ones((60, 8), "f"))
    profile = tc.json("run", tmp_path / "m.tc", "--inputs", tmp_path / "in.npz", "--profile", "--runs", 1)
    assert profile["sizes"] == {"n": 60} and profile["memory"]["live_bytes"] == 60 * 16 * 4
    assert profile["launches"][0]["flops"] == 20 * tc.json("inspect", tmp_path / "m.tc")["launches"][0]["flops"]


def test_an_artifact_from_before_ceilings_still_profiles(tc, tmp_path):
    old = ROOT / "tests" / "artifact" / "format1.tc"
    names = [port["name"] for port in tc.json("inspect", old)["inputs"]]
    np.savez(tmp_path / "in.npz", **dict.fromkeys(names, np.ones(3, "f")))
    profile = tc.json("run", old, "--inputs", tmp_path / "in.npz", "--trace", tmp_path / "t.json", "--runs", 1)
    assert profile["launches"] and profile["ceilings"] is profile["memory"] is None


def test_saving_destroys_nothing(tc, source, net, saved, tmp_path):
    other = shutil.copy(net, tmp_path / "other.tc")
    for files in (["--save", net], ["--trace", source], ["--save", other], ["--save", "a.json", "--trace", "./a.json"]):
        assert "would be lost" in tc("run", net, *files, status=2).stderr
    assert "Chrome trace" in tc("provenance", 1, net, "--profile", saved[1] / "t.json", status=1).stderr
