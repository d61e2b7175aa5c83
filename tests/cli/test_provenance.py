"""`tc provenance`, and the levels."""

import shutil

import pytest

from toolchain.artifact.reader import Artifact


def keys(document):
    return [launch["key"] for launch in document["launches"]]


def test_provenance_of_a_key(tc, source, net):
    key = tc.json("inspect", net)["launches"][0]["key"]
    (launch,) = tc.json("provenance", key, net)["launches"]
    assert (launch["key"], launch["pre_grad_nodes"]) == (key, ["linear", "relu"])
    assert f'File "{source}"' in launch["stack_traces"][0]

    text = tc("provenance", key, net).stdout
    with Artifact(net) as artifact:
        assert artifact.kernel_source(launch["name"]).strip() in text
    for expected in (
        "aten.linear",
        "first",
        "self.activation(self.first(x))",
        "[bold]</script>",
        *launch["post_grad_nodes"],
    ):
        assert expected in text

    line = f"net.py:{launch['line']['line']}"
    for query in (launch["name"], "relu", launch["post_grad_nodes"][-1], "first", line):
        assert [one["key"] for one in tc.json("provenance", query, net)["launches"]] == [key]
    assert key in tc("provenance", key.replace("fused", "fusd"), net, status=1).stderr


def test_provenance_of_a_node_with_no_launch(tc, net):
    document = tc.json("provenance", "tan", net)
    assert (document["launches"], document["nodes"][0]["fate"]) == ([], "dead")
    assert "dead" in tc("provenance", "tan", net).stdout


def test_wildcards_and_ranges_of_lines(tc, transformer):
    ups = tc.json("provenance", "layers.*.up", transformer)
    assert [launch["module"] for launch in ups["launches"]] == ["layers.0.up", "layers.1.up"]
    assert keys(tc.json("provenance", "self.layers[1].up", transformer)) == keys(ups)[1:]
    assert keys(tc.json("provenance", "kernel:*gelu*", transformer)) == keys(ups)
    line = ups["launches"][0]["line"]["line"]
    both = keys(tc.json("provenance", f"transformer.py:{line}-{line + 1}", transformer))
    assert set(both) == {*keys(tc.json("provenance", f"transformer.py:{line}", transformer))} | {
        *keys(tc.json("provenance", f"transformer.py:{line + 1}", transformer))
    }
    assert "query comes first" in tc("provenance", transformer, "layers", status=2).stderr


def test_the_passes_that_rewrote_a_node(tc, transformer):
    (node,) = tc.json("provenance", "pre:linear_1", transformer)["nodes"]
    steps = {step["pass"]: step for step in node["history"]}
    assert node["module"] == "layers.0.attention.key" and "pack_weights" in steps
    assert sorted(steps["merge_projections"]["partners"]) == ["linear", "linear_2"]
    assert "shared with linear" in tc("provenance", "pre:linear_1", transformer).stdout


def test_a_folded_node_names_its_readers(tc, transformer):
    (node,) = [
        one for one in tc.json("provenance", "slice*", transformer)["nodes"] if "positions" in one["line"]["text"]
    ]
    first = tc.json("provenance", "module:embedding", transformer)["launches"][-1]["key"]
    assert node["fate"] in ("folded", "view") and first in node["launches"] + node["read_by"]


def test_why_two_launches_are_apart(tc, net):
    first, second = tc.json("provenance", "kernel:*", net)["launches"]
    (boundary,) = [one for one in second["not_fused"] if one["earlier"] == first["key"]]
    assert boundary in first["not_fused"] and "contraction" in boundary["reason"]
    assert f"before {second['key']}" in tc("provenance", 1, net).stdout


def test_source_with_launches_and_time_in_the_margin(tc, transformer, tmp_path):
    profile = tc.json("run", transformer, "--runs", 2, "--save", tmp_path / "p.json")
    arguments = ("provenance", "transformer.py", transformer, "--profile", tmp_path / "p.json")
    (listing,) = tc.json(*arguments)["sources"]
    lines = {line["text"].strip(): line for line in listing["lines"]}
    assert sum(line["own_time_us"] for line in listing["lines"]) == pytest.approx(profile["total_us"])
    assert not lines["x = layer(x)"]["own"] and lines["x = layer(x)"]["time_us"] > 0
    assert lines["return x + self.down(hidden)"]["launches"] == keys(tc.json("provenance", "*.down", transformer))
    (row,) = [row for row in tc(*arguments).stdout.splitlines() if "x = layer(x)" in row]
    assert "%" in row and f"{lines['x = layer(x)']['line']} >" in row


def test_a_source_that_has_changed_is_not_shown_as_the_builds(tc, source, tmp_path):
    copy = tmp_path / "moved.py"
    shutil.copy(source, copy)
    tc("build", copy, "-o", tmp_path / "m.tc")
    assert tc.json("provenance", "moved.py", tmp_path / "m.tc")["sources"][0]["found"]
    copy.write_text("# a new first line\n" + copy.read_text())
    (listing,) = tc.json("provenance", "moved.py", tmp_path / "m.tc")["sources"]
    assert not listing["found"] and any("self.first(x)" in line["text"] for line in listing["lines"])


def test_levels_differ_in_what_they_keep_and_not_in_code(tc, source, net, tmp_path):
    for level in (0, 1):
        path = tmp_path / f"{level}.tc"
        tc("build", source, "-o", path, "--provenance-level", level)
        with Artifact(path) as ours, Artifact(net) as full:
            assert ours.read("model.so") == full.read("model.so")
        assert tc.json("provenance", "linear", path)["nodes"][0]["history"] is None
        assert (b"self.first(x)" in path.read_bytes()) == bool(level)
    assert tc.json("provenance", "linear", net)["nodes"][0]["history"]
    assert keys(tc.json("provenance", "second", tmp_path / "0.trace")) == keys(tc.json("provenance", 2, net))


@pytest.mark.parametrize("text", ["gone", "net.py", "other.py", "module", "cpp_fused_linear_relu_0"])
def test_a_number_that_matches_nothing_suggests_that_launch_first(tc, net, text):
    key = tc.json("inspect", net)["launches"][1]["key"]
    assert f"Did you mean:\n  {key}\n" in tc("provenance", f"{text}:2", net, status=1).stderr
