"""The benchmark's arithmetic, and one whole run on a sample. No time is asserted."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from benchmarks import deployed, tiling
from benchmarks.tables import markdown, summarize
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.codegen.triton.scheduling.specialised import microseconds


def entry(median_ms, seconds, alone=True):
    build = {"seconds": seconds, "alone": alone, "reused": False, "cpu_seconds": seconds, "cores": 1}
    return {"median_ms": median_ms, "error": 0.0, "accurate": True, "build": build}


def test_geometric_means_cover_only_what_is_comparable():
    cases = [
        {"model": "a", "batch": 1, "contenders": {"aoti": entry(2, 30), "tc": entry(1, 10)}},
        {"model": "b", "batch": 1, "contenders": {"aoti": entry(80, 60), "tc": entry(10, 5)}},
        {"model": "c", "batch": 1, "contenders": {"aoti": {"failed": "no"}, "tc": entry(1, 1)}},
        {"model": "a", "batch": 32, "contenders": {"aoti": entry(3, 30, alone=False), "tc": entry(1, 1)}},
    ]
    summary = summarize(cases)
    assert [(row["models"], row["latency_ratio"], row.get("build_ratio")) for row in summary] == [
        (2, pytest.approx(4), pytest.approx(6)),
        (1, pytest.approx(3), None),
    ]
    text = markdown({"setup": {}, "cases": cases, "summary": summary})
    assert "| c | 1 | failed | 1 |" in text and "not comparable" in text


def test_deployed_sizes_are_compared_with_the_fastest_peer_that_ran():
    def case(name, **entries):
        return {"workload": name, "gpu": "GPU", "error_limit": 1.0, "contenders": entries}

    cases = [
        case("vit", eager=entry(9, 0), inductor=entry(8, 0), tc=entry(1, 0)),
        case("vae", eager=entry(2, 0), inductor={"failed": "no"}, tc=entry(1, 0)),
    ]
    text = deployed.markdown(cases, list(deployed.CONTENDERS))
    assert "dense: 4.00, and at worst 2.00" in text and "| vae | 2 | failed | 1 | 2.00 |" in text


def test_the_fit_learns_which_tiles_another_gpu_prefers():
    def estimate(p, schedule, rates):
        return microseconds(p, schedule, p.programs(schedule), rates)

    gpu = find_gpu("sm_90")
    other = replace(gpu.rates.specialised, bytes=4e4)
    problems = tiling.problems(tiling.LARGE[1:6], True, gpu)
    timed = [(one, [estimate(one.shape, s, other) for s in one.schedules]) for one in problems]
    _, current, fitted = tiling.report(timed, gpu.rates.specialised, estimate).splitlines()
    assert "fitted: 0.0% slower" in fitted and "current: 0.0% slower" not in current


def test_a_whole_run(tmp_path):
    options = ["--models", "samples/mlp.py", "--contenders", "eager", "tc", "--rounds", "1", "--output", tmp_path]
    subprocess.run([sys.executable, "-m", "benchmarks.run", *options], check=True, cwd=Path(__file__).parents[1])
    (case,) = json.loads((tmp_path / "results.json").read_text())["cases"]
    ours = case["contenders"]["tc"]
    assert ours["error"] < 1e-5 and ours["build"]["alone"] and ours["profile"]["launches"] >= 3
    assert "| eager | 1 | 1 |" in (tmp_path / "results.md").read_text()


def test_the_other_costs(tmp_path):
    options = ["--parts", "start", "call", "--models", "samples/mlp.py", "--contenders", "tc", "--rounds", "1"]
    command = [sys.executable, "-m", "benchmarks.costs", *options, "--output", tmp_path]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[1])
    results = json.loads((tmp_path / "costs.json").read_text())
    _, mebibytes = results["start"]["samples/mlp.py"]["tc"]
    assert 10 < mebibytes < 100  # it would be more with PyTorch in the process
    assert list(results["call"]) == ["tc", "tc, NumPy", "eager"]
