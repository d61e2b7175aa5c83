"""The profile and `tc verify` on a CUDA artifact."""

import json
import subprocess
from pathlib import Path

import pytest

from tests.faults import planted, scaled
from tests.program import Tc
from tests.support import ROOT
from toolchain.runtime.probe import ptx

MODEL = """
import torch


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = torch.nn.Linear(16, 32), torch.nn.Linear(32, 16)

    def forward(self, x):
        hidden = self.up(x.softmax(1)).tanh() * 0.75
        return self.down(hidden).cumsum(1)


def model():
    return Net().eval(), (torch.randn(4, 16),)
"""
ARITHMETIC = ("float32", "float64", "tf32", "bfloat16", "float16")

tc = Tc()


def flags(gpu):
    return [word for name, value in gpu.items() for word in (f"--{name}", value)]


@pytest.mark.parametrize(("value", "kind"), [(0.5, "mismatch"), (float("nan"), "nan")])
def test_verify_finds_a_planted_fault(gpu, tmp_path, value, kind):
    source, path = tmp_path / "net.py", tmp_path / "m.tc"
    source.write_text(MODEL)
    with planted("tanh", scaled(0.75, value)) as changed:
        tc("build", source, "-o", path, *flags(gpu))
    culprit = tc.json("verify", source, path, "--trials", 0, status=1)["culprit"]
    assert (culprit["key"], culprit["kind"], culprit["module"]) == (f"{changed[0]}:2", kind, "up")


@pytest.mark.parametrize("capability", [80, 90])
def test_the_probes_assemble(tmp_path, capability):
    triton = pytest.importorskip("triton")
    assembler = Path(triton.__file__).parent / "backends" / "nvidia" / "bin" / "ptxas"
    probes = [ptx.memory_probe(), *(probe for kind in ARITHMETIC for probe in ptx.compute_probes(kind, capability))]
    for probe in probes:
        (tmp_path / "probe.ptx").write_text(probe.text)
        arch = "sm_90a" if capability == 90 else "sm_80"
        command = [assembler, f"-arch={arch}", "-v", tmp_path / "probe.ptx", "-o", tmp_path / "probe.cubin"]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == 0 and "0 bytes spill stores" in done.stderr, done.stderr
        assert "Performance Loss" not in done.stderr


def test_a_profile_has_times_grids_and_a_trace(gpu, tmp_path):
    source, path = tmp_path / "net.py", tmp_path / "m.tc"
    source.write_text(MODEL)
    tc("build", source, "-o", path, *flags(gpu))
    profile = tc.json("run", path, "--runs", 2, "--save", tmp_path / "p.json", "--trace", tmp_path / "t.json")
    assert all(launch["time_us"] > 0 and launch["grid"] for launch in profile["launches"])
    assert profile["ceilings"]["compute"].keys() == {"float32", "tf32x3"} and profile["most_to_gain"]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert all(event["args"]["grid"] for event in events if event.get("cat") == "launches")
    tc("report", path, "--profile", tmp_path / "p.json", "-o", tmp_path / "report.html")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_no_launch_beats_the_measured_ceilings(tmp_path, dtype):
    tc("build", ROOT / "samples" / "transformer.py", "-o", tmp_path / "m.tc", "--device", "cuda", "--dtype", dtype)
    profile = tc.json("run", tmp_path / "m.tc", "--profile")
    print(profile["ceilings"])
    assert all(1e12 < peak["flops_per_s"] < 1e16 for peak in profile["ceilings"]["compute"].values())
    assert all(1e11 < point["bytes_per_s"] < 1e14 for point in profile["ceilings"]["bandwidth"])
    assert all(0 < launch["ceiling_share"] < 1 for launch in profile["launches"])
