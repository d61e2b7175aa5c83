"""Inductor's builds. tests/trace/foreign/make.py made them."""

import hashlib
import json
import re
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


def rewritten(log, folder, edit):
    """A copy of a log, with `edit(header, payload)` applied to each record and its checksum put right."""
    records = []
    for record in re.split(r"\n(?=V\d)", (FOLDER / log).read_text().removesuffix("\n")):
        header, _, payload = record.partition("\n\t")
        payload = edit(header, payload.replace("\n\t", "\n"))
        header = re.sub(r'(?<="has_payload": ")\w+', hashlib.md5(payload.encode()).hexdigest(), header)
        records += [header, "\t" + payload.replace("\n", "\n\t")]
    (folder / log).write_text("\n".join(records) + "\n")
    return folder / log


def by_name(entries, keep=lambda name: True):
    merged = {}
    for key in sorted(entries):
        if keep(name := key.rpartition(":")[0]):
            merged.setdefault(name, []).extend(entries[key])
    return merged


def without_handles(header, payload, keep=lambda name: True):
    """As older releases write it: the maps are keyed by name."""
    if "node_mappings" in header:
        maps = json.loads(payload)
        return json.dumps(maps | {"cppCodeToPost": by_name(maps["cppCodeToPost"], keep)})
    if "stack_traces" in header:
        return json.dumps(by_name(json.loads(payload), keep))
    return re.sub(r".*Provenance debug handles.*\n", "", payload)


def without_library_calls(header, payload):
    return without_handles(header, payload, lambda name: name.startswith("cpp_"))


def launches(tc, log):
    found = tc.json("provenance", "kernel:*", log)["launches"]
    return [(launch["key"], sorted(launch["post_grad_nodes"]), launch["line"]["line"]) for launch in found]


@pytest.mark.parametrize("edit", [without_handles, without_library_calls])
@pytest.mark.parametrize("log", ["aot.log", "jit.log"])
def test_a_log_without_handles_has_the_same_launches(tc, tmp_path, log, edit):
    old = rewritten(log, tmp_path, edit)
    assert [launch[:2] for launch in launches(tc, old)] == [launch[:2] for launch in launches(tc, FOLDER / log)]
    changes = tc.json("diff", old, FOLDER / log)
    assert changes["totals"]["launches"] == {"old": 8, "new": 8}
    assert changes["launches"] == changes["fusions"] == []


def test_a_kernel_that_is_called_twice_has_its_own_nodes_each_time(tc, tmp_path):
    def shared(header, payload):
        return without_handles(header, payload.replace("cpp_fused_relu_2", "cpp_fused_relu_0"))

    found = launches(tc, rewritten("aot.log", tmp_path, shared))
    assert (found[1][0], found[5][0]) == ("cpp_fused_relu_0:2", "cpp_fused_relu_0:6")
    assert [launch[1] for launch in found] == [launch[1] for launch in launches(tc, FOLDER / "aot.log")]


def test_launches_are_in_run_order_whatever_their_handles(tc, tmp_path):
    def renumbered(header, payload):
        return payload.replace("extern_kernels.addmm:1", "extern_kernels.addmm:9")

    found = tc.json("inspect", rewritten("jit.log", tmp_path, renumbered))["launches"]
    assert [launch["handle"] for launch in found] == [9, 2, 3, 4, 5, 6, 7, 8]


def test_calls_in_graph_partitions_are_found(tc, tmp_path):
    def partitioned(header, payload):
        caller = "def call(args):\n    (buf0,) = self.partitions[0](args)\n"
        payload = payload.replace("def call(self, args):", "def partition_0(args):")
        return without_handles(header, payload + "\n" + caller if "output_code" in header else payload)

    assert launches(tc, rewritten("jit.log", tmp_path, partitioned)) == launches(tc, FOLDER / "jit.log")


@pytest.mark.parametrize(
    ("record", "lost"),
    [
        ("before_pre_grad", "the pre-grad graph"),
        ("output_code", "generated code"),
        ("node_mappings", "the maps between launches and nodes"),
        ("stack_traces", "stack traces"),
    ],
)
def test_a_bad_checksum_costs_one_record(tc, tmp_path, record, lost):
    text, count = re.subn(rf'(?m)^(V.*{record}.*"has_payload": ")\w', r"\1x", (FOLDER / "jit.log").read_text())
    (tmp_path / "bad.log").write_text(text)
    result, whole = tc("inspect", tmp_path / "bad.log", "--json"), tc.json("inspect", FOLDER / "jit.log")
    document = json.loads(result.stdout)
    assert result.stderr.count("warning:") == count == 1
    assert [launch["key"] for launch in document["launches"]] == [launch["key"] for launch in whole["launches"]]
    assert set(document["lacks"]) - set(whole["lacks"]) == {lost}
