"""The sample workflow's commands, on a change that adds a launch."""

import subprocess

import yaml

from tests.manual import programs_on_path
from tests.support import ROOT

MODEL = """
import torch

def model():
    return torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range({}))).eval(), (torch.randn(2, 8),)
"""


def test_the_gate_fails_on_growth_and_says_why(tmp_path):
    workflow = yaml.safe_load((ROOT / "samples" / "workflow.yml").read_text())
    for side, layers in (("base", 1), ("head", 2)):
        (tmp_path / side).mkdir()
        (tmp_path / side / "model.py").write_text(MODEL.format(layers))
    summary = tmp_path / "summary.md"
    environment = programs_on_path(tmp_path) | workflow["env"] | {"GITHUB_STEP_SUMMARY": str(summary)}
    statuses = [
        subprocess.run(
            ["bash", "-eo", "pipefail", "-c", step["run"].replace("avx2", "generic")],
            cwd=tmp_path / step.get("working-directory", "."),
            env=environment,
        ).returncode
        for job in workflow["jobs"].values()
        for step in job["steps"]
        if "run" in step and step["name"] != "Install"
    ]
    assert statuses == [0, 0, 0, 1]
    assert "tc diff" in summary.read_text() and "| **FAILED** | launches" in summary.read_text()
