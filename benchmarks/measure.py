"""Checks and times the contenders of one case, interleaved so that a noisy machine slows them all alike."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.cases import Case, Inputs, other_inputs
from benchmarks.contenders import COMPILERS, load_contender
from benchmarks.probes import peak_flops

_SETTLE_SECONDS = 0.25  # thread pools spin for up to 0.2 s after a call, and would steal the next contender's cores
_TURN_SECONDS = {"cpu": 0.4, "cuda": 0.03}
_FLOAT32_LIMITS = {"cpu": 1e-4, "cuda": 1e-3}
_LOSSY_LIMITS = {"tc-int8": 0.1, "tc-fast": 1e-2}  # these trade accuracy away, so the limit only catches a fault


def measure_case(
    case: Case, contenders: Sequence[str], builds: Mapping[str, dict[str, Any]], rounds: int, threads: int
) -> dict[str, Any]:
    module, example = case.load()
    args = other_inputs(example)
    reference = module(*args)
    floor = _floor(case, module, args, threads) if case.device == "cpu" else {}
    module, args = case.convert(module, args)
    # In 16 bits nothing matches float32 closely, so the yardstick is eager's own error.
    limit = _FLOAT32_LIMITS[case.device] if case.dtype == "float32" else 2 * _error(module(*args), reference)

    calls: dict[str, Callable[[], Any]] = {}
    results: dict[str, dict[str, Any]] = {}
    for name in contenders:
        build = builds.get(COMPILERS[name] or "")
        if build and "failed" in build:
            results[name] = {"failed": build["failed"]}
            continue
        try:
            call = load_contender(name, build["path"], args, threads, case.arch) if build else lambda: module(*args)
            call()  # the second call is the one checked, since the first may differ: it captures a CUDA graph
            error = _error(call(), reference)
        except Exception as failure:  # one contender's fault should not cost the others' results
            results[name] = {"failed": f"{type(failure).__name__}: {failure}"}
            continue
        calls[name] = call
        results[name] = {"error": error, "accurate": error <= _LOSSY_LIMITS.get(name, limit), "build": build}

    for name, times in _time_interleaved(calls, case.device, rounds).items():
        results[name] |= {"median_ms": statistics.median(times), "min_ms": min(times), "calls": len(times)}
    if "tc" in calls:
        results["tc"]["profile"] = _profile(builds["tc"]["path"], threads)
    return {"model": case.model, "batch": case.batch, "error_limit": limit, "contenders": results, **floor}


def _floor(case: Case, module: torch.nn.Module, args: Inputs, threads: int) -> dict[str, float]:
    """The time that the matrix products, convolutions and attention of eager would take at the processor's peak."""
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        module(*(arg[:1] for arg in args))
    peak = peak_flops(case.arch, threads)
    return {"peak_gflops": peak / 1e9, "floor_ms": case.batch * counter.get_total_flops() / peak * 1e3}


def _error(actual: Any, reference: torch.Tensor) -> float:
    """The relative L2 error."""
    actual = torch.as_tensor(actual).to(reference.device)
    if actual.shape != reference.shape:
        raise ValueError(f"the output has shape {list(actual.shape)}, and eager's has {list(reference.shape)}")
    return float((actual.double() - reference.double()).norm() / reference.double().norm())


def _time_interleaved(calls: Mapping[str, Callable[[], Any]], device: str, rounds: int) -> dict[str, list[float]]:
    """The wall time in ms of single calls, each followed by a synchronise on CUDA."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if device == "cpu":
                time.sleep(_SETTLE_SECONDS)
            call()  # wakes its threads and refills the caches
            wait()
            deadline, count = time.perf_counter() + _TURN_SECONDS[device], 0
            while count < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                wait()
                times[name].append((time.perf_counter() - start) * 1e3)
                count += 1
    return times


def _profile(artifact: str, threads: int) -> dict[str, Any]:
    """What a user's `tc run --profile` reports: the sum of the launches, and the unprofiled latency."""
    command = [sys.executable, "-m", "toolchain", "run", artifact, "--profile", "--json", "--threads", str(threads)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        return {"failed": done.stderr.strip()[-2000:]}
    profile = json.loads(done.stdout)
    return {
        "launches": len(profile["launches"]),
        "sum_ms": sum(launch["time_us"] for launch in profile["launches"]) / 1e3,
        "latency_ms": profile["latency_ms"]["median"],
    }
