"""The commands that only read an artifact."""

import shutil
import subprocess
import sys

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["triton"] = None
from toolchain.cli.main import main
try:
    main()
finally:
    if sys.argv[1] not in ("run", "--help"):
        assert "toolchain.runtime.abi" not in sys.modules, "it could have loaded the artifact's code"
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
