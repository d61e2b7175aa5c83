"""Files that are huge or deeply nested get an error at once."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support import ROOT

ARTIFACT = ROOT / "tests" / "artifact" / "format1.tc"
DEEP = "[" * 100_000 + "]" * 100_000


@pytest.mark.parametrize(
    "text",
    [
        f"x = {DEEP}",
        "x = " + "{a = " * 5000 + "1" + "}" * 5000,
        "a" + ".a" * 200_000 + " = 1",
        "[a" + '."b"' * 100_000 + "]",
    ],
    ids=["arrays", "tables", "key", "header"],
)
def test_deeply_nested_toml(tc, tmp_path, text):
    (tmp_path / "deep.toml").write_text(text)
    assert "nested too deeply" in tc("check", ARTIFACT, "--config", tmp_path / "deep.toml", status=2).stderr


def test_a_deeply_nested_budget(tc, tmp_path):
    (tmp_path / "deep.toml").write_text("[tool.tc]\nmax-size = " + ("{a" + ".a" * 30 + " = ") * 100 + "1" + "}" * 100)
    assert "is not a size" in tc("check", ARTIFACT, "--config", tmp_path / "deep.toml", status=2).stderr


def test_deeply_nested_json(tc, tmp_path):
    profile = tmp_path / "deep.json"
    profile.write_text(f'{{"launches": [], "more": {DEEP}}}')
    assert "is not the output of" in tc("diff", ARTIFACT, ARTIFACT, "--profiles", profile, profile, status=1).stderr
    log = shutil.copy(ROOT / "tests" / "trace" / "foreign" / "jit.log", tmp_path / "deep.log")
    with log.open("a") as file:
        file.write(f'V0101 00:00:00.000000 1 a.py:1] {{"artifact": {DEEP}}}\n')
    assert len(tc.json("inspect", log)["launches"]) == 8


def test_huge_files(tc, tmp_path):
    huge = tmp_path / "huge"
    with huge.open("wb") as file:
        file.truncate(1 << 32)
    assert "limit of 1 MiB" in tc("check", ARTIFACT, "--config", huge, status=1).stderr
    assert "limit of 256 MiB" in tc("diff", ARTIFACT, ARTIFACT, "--profiles", huge, huge, status=1).stderr


def test_a_large_profile_with_little_memory(tmp_path):
    profile = tmp_path / "large.json"
    profile.write_text(json.dumps({"launches": [{"key": f"k:{n}", "time_us": 1.0} for n in range(330_000)]}))
    command = [sys.executable, "-m", "toolchain", "diff", ARTIFACT, ARTIFACT, "--profiles", profile, profile]
    limited = ["bash", "-c", 'ulimit -v 400000 && exec "$@"', "-", *map(str, command)]
    done = subprocess.run(limited, capture_output=True, text=True, timeout=120)
    assert done.returncode == 1 and "the profile of another build" in done.stderr
