"""Files that commit 5f51288, the first release, made from released/net.py. Never make them again.

answers.json holds what that release printed for them, by command line.
"""

import json
import os
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import toolchain
from tests.program import Tc
from toolchain.artifact.reader import Artifact
from toolchain.trace.profile.saved import load_times
from toolchain.trace.record.json_io import encode

FOLDER = Path(__file__).parent / "released"
ANSWERS = json.loads((FOLDER / "answers.json").read_text())

on_x86 = pytest.mark.skipif(os.uname().machine != "x86_64", reason="the stored files are for x86-64")


def like(today, released):
    """Today's document, less the fields that it has gained."""
    if isinstance(today, dict) and isinstance(released, dict):
        return {key: like(value, released[key]) for key, value in today.items() if key in released}
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return [like(*pair) for pair in zip(today, released)]
    return today


def model():
    return runpy.run_path(str(FOLDER / "net.py"))["model"]()


@pytest.mark.parametrize("command", ANSWERS)
def test_every_field_keeps_its_value(command, monkeypatch):
    monkeypatch.chdir(FOLDER)
    assert like(Tc().json(*command.split()), ANSWERS[command]) == ANSWERS[command]


@on_x86
def test_the_artifacts_run_and_verify():
    module, _ = model()
    with toolchain.load(FOLDER / "net.tc") as loaded, torch.no_grad():
        for batch in (1, 16):
            x = torch.randn(batch, 2, 8)
            torch.testing.assert_close(loaded(x), module(x))
    assert toolchain.verify(FOLDER / "net.py", FOLDER / "private.tc").passed
    profile = toolchain.profile(FOLDER / "private.tc", runs=2, by="module", threads=1)
    assert profile.ceilings and profile.memory and {"conv", "head"} <= {group.name for group in profile.groups}


def test_the_profile_is_read_whole(tmp_path):
    file = FOLDER / "net.profile.json"
    saved = json.loads(file.read_text())
    profile = load_times(file, [launch["key"] for launch in saved["launches"]]).profile
    assert like(json.loads(encode(profile)), saved) == saved
    page = toolchain.report(FOLDER / "net.tc", tmp_path / "report.html", profile=file).read_text()
    assert str(saved["launches"][1]["floor_us"]) in page


def test_the_trace_folder_is_written_again_and_accepted(tmp_path):
    Tc()("trace", shutil.copy(FOLDER / "net.tc", tmp_path))
    checks = toolchain.check(tmp_path / "net.tc", no_config=True).checks
    assert [check.name for check in checks if check.passed] == ["checksums", "provenance", "trace_folder"]


@on_x86
def test_the_tuning_file_still_steers_a_build(tmp_path):
    file = FOLDER / "net.tuning.json"
    with Artifact(toolchain.build(model(), tmp_path / "m.tc", arch="avx2", tuning=file)) as artifact:
        code = "".join(artifact.kernel_source(kernel.name) for kernel in artifact.manifest.kernels)
    for winner in json.loads(file.read_text())["winners"].values():
        assert "{{{rows}, {depth}}}".format(**winner["schedule"]) in code
