"""`tc check`."""

import shutil

import pytest

from toolchain.artifact.reader import Artifact


def breaches(document):
    return {check["name"]: check.get("limit") for check in document["checks"] if not check["passed"]}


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


def test_growth_over_a_baseline(tc, net, edited):
    tc("check", net, "--baseline", edited)
    tc("check", edited, "--baseline", net, status=1)
    tc("check", edited, "--baseline", net, "--max-growth", 400)
    assert breaches(tc.json("check", net, "--baseline", "absent.tc", status=1)) == {"baseline": None}
    tc("check", net, "--max-growth", 5, status=2)


def test_budgets_from_pyproject(tc, net, edited, tmp_path, monkeypatch):
    (tmp_path / "build").mkdir()
    monkeypatch.chdir(tmp_path / "build")
    shutil.copy(net, tmp_path / "base.tc")
    shutil.copy(edited, "big.tc")
    shutil.copy(edited, "small.tc")
    (tmp_path / "pyproject.toml").write_text(
        '[tool.tc]\nmax-launches = 2\nmax_size = "1 GiB"\n'
        '[tool.tc.artifacts."big*.tc"]\nmax-launches = 3\nbaseline = "base.tc"\nmax-growth = "400%"\n'
    )
    assert breaches(tc.json("check", "small.tc", status=1)) == {"launches": 2}
    assert tc.json("check", "big.tc")["baseline"] == str(tmp_path / "base.tc")
    tc("check", "small.tc", "--max-launches", 3)
    tc("check", "small.tc", "--no-config")
    text = tc("check", "small.tc", "--markdown", status=1).stdout
    assert "| **FAILED** | launches | 3, over the limit of 2 by 1 |" in text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.tc]\nmax-lanches = 2", "unknown key 'max-lanches'"),
        ("[tool.tc.artifacts.'other.tc']\nmax-arena = 'big'", "not a size"),
        ("[tool.tc]\nmax-launches = true", "not a count"),
        ("[tool.tc", "not valid TOML"),
        ("[tool.other]", "no [tool.tc]"),
    ],
)
def test_a_mistake_in_the_budgets_cannot_pass(tc, net, tmp_path, text, message):
    (tmp_path / "budgets.toml").write_text(text)
    assert message in tc("check", net, "--config", tmp_path / "budgets.toml", status=2).stderr


def test_the_trace_folder_of_another_build_fails(tc, net, edited, tmp_path):
    shutil.copy(net, tmp_path / "m.tc")
    shutil.copytree(edited.with_suffix(".trace"), tmp_path / "m.trace")
    assert breaches(tc.json("check", tmp_path / "m.tc", status=1)) == {"trace_folder": None}
    tc("trace", tmp_path / "m.tc")
    tc("check", tmp_path / "m.tc")
