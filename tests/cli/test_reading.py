"""The commands that only read an artifact."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from toolchain.artifact.reader import Artifact

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["triton"] = None
from toolchain.cli.main import main
main()
"""


def test_inspect(tc, net):
    document = tc.json("inspect", net)
    assert (document["format_version"], document["device"]) == (1, "cpu")
    ports = [(port["name"], port["dtype"], port["shape"]) for port in document["inputs"] + document["outputs"]]
    assert ports == [("x", "float32", [3, 8]), ("logits", "float32", [3, 4])]
    assert document["arena_bytes"] >= 3 * 16 * 4 and document["weight_bytes"] >= (8 * 16 + 16 * 4) * 4
    first, second = document["launches"]
    assert (first["key"], second["handle"]) == (f"{first['name']}:1", 2)
    assert (first["modules"], second["modules"]) == (["first", ""], ["second"])
    assert first["flops"] >= 2 * 3 * 8 * 16 and first["bytes"] > 0


def test_finding_the_artifact(tc, net, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "no *.tc" in tc("inspect", status=2).stderr
    shutil.copy(net, "a.tc")
    assert tc.json("inspect")["artifact"] == "a.tc"
    shutil.copy(net, "b.tc")
    assert "  a.tc\n  b.tc" in tc("inspect", status=2).stderr
    assert tc.json("inspect", env={"TC_ARTIFACT": "b.tc"})["artifact"] == "b.tc"
    assert tc.json("inspect", "a.tc", env={"TC_ARTIFACT": "b.tc"})["artifact"] == "a.tc"
    assert "TC_ARTIFACT" in tc("inspect", env={"TC_ARTIFACT": "c.tc"}, status=1).stderr
    assert "c.tc" in tc("inspect", "c.tc", status=1).stderr
    tc("no-such-command", status=2)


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


def test_text_fits_80_columns(tc, transformer):
    for command in (["inspect"], ["provenance", "layers.0"], ["provenance", "layers", "--all", "--no-code"], ["check"]):
        lines = tc(*command, transformer, env={"COLUMNS": "80"}).stdout.splitlines()
        assert [line for line in lines if len(line) > 80 and str(transformer) not in line] == []


def test_the_artifact_alone_writes_the_trace_folder(tc, net, tmp_path):
    tc("trace", shutil.copy(net, tmp_path / "copy.tc"))
    written, original = (
        {file.name: file.read_bytes() for file in folder.iterdir()}
        for folder in (tmp_path / "copy.trace", net.with_suffix(".trace"))
    )
    assert written.keys() == original.keys() and written["trace.log"] == original["trace.log"]


def test_diff_lines_launches_up_by_module(tc, source, net, tmp_path):
    assert "identical" in tc("diff", net, net).stdout
    tc("build", f"{source}:edited", "-o", tmp_path / "new.tc")
    document = tc.json("diff", net, tmp_path / "new.tc")
    assert document["totals"]["launches"] == {"old": 2, "new": 3}
    changed, *_, added = document["launches"]
    assert changed["old"].endswith(":1") and changed["new"].endswith(":1")
    assert changed["notes"][:2] == ["now computes aten.tanh.default", "no longer computes aten.relu.default"]
    assert (added["change"], added["module"]) == ("added", "extra")
    assert "1 removed" in tc("diff", tmp_path / "new.tc", net).stdout

    tc("check", net, "--baseline", tmp_path / "new.tc")
    tc("check", tmp_path / "new.tc", "--baseline", net, status=1)
    tc("check", tmp_path / "new.tc", "--baseline", net, "--max-growth", 400)


def test_budgets(tc, net):
    size = net.stat().st_size
    assert tc.json("check", net, "--max-launches", 2, "--max-size", size, "--max-arena", "1.5 MiB")["passed"]
    document = tc.json("check", net, "--max-launches", 1, "--max-size", "1kB", "--max-weights", "1GiB", status=1)
    assert {c["name"]: c["limit"] for c in document["checks"] if not c["passed"]} == {"launches": 1, "file_bytes": 1000}
    tc("check", net, "--max-size", "big", status=2)


@pytest.mark.parametrize("damage", ["a flipped weight", "cut off"])
def test_check_finds_damage(tc, net, tmp_path, damage):
    data = bytearray(net.read_bytes())
    with Artifact(net) as artifact:
        data[artifact.members["weights.bin"].offset] ^= 1
    (tmp_path / "m.tc").write_bytes(data[:-100] if damage == "cut off" else data)
    (check,) = [check for check in tc.json("check", tmp_path / "m.tc", status=1)["checks"] if not check["passed"]]
    assert "damaged" in check["detail"]


def test_the_report_is_self_contained_and_keeps_text_as_text(tc, net, transformer, tmp_path):
    (tmp_path / "profile.json").write_text(tc("run", net, "--profile", "--json", "--runs", 2).stdout)
    tc("report", net, "-o", tmp_path / "report.html", "--profile", tmp_path / "profile.json")
    page = (tmp_path / "report.html").read_text()
    assert "<img" not in page and not re.search(r"<(script|link)[^>]* (src|href)=", page)
    data = json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page, re.S)[1])
    assert data["timed"] and len(data["launches"]) == len(data["sources"]) == 2
    assert any(frame["text"].endswith("</script><img src=x>") for frame in data["frames"])
    assert "another build" in tc("report", transformer, "--profile", tmp_path / "profile.json", status=1).stderr


def test_only_building_needs_pytorch(source, net, tmp_path):
    def run(*arguments):
        command = [sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)

    reading = [["inspect"], ["provenance", "1"], ["diff", net], ["check"], ["report"], ["trace", "-o", "t"]]
    for command in [*reading, ["run", "--profile", "--runs", 2], ["--help"]]:
        done = run(*command, net)
        assert done.returncode == 0, done.stderr
    done = run("build", source)
    assert done.returncode == 1 and done.stderr.strip().endswith("pip install torch")
