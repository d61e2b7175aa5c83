"""Checks and times the contenders of one case, interleaved so that a noisy machine slows them all alike."""

import functools
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks.cases import Case, other_inputs
from benchmarks.contenders import COMPILERS, compile_here, load_contender
from benchmarks.floors import count_work, measure_floor
from benchmarks.gpu_probes import memory_needed

_SETTLE_SECONDS = 0.25  # thread pools spin for up to 0.2 s after a call, and would steal the next contender's cores
_TURN_SECONDS = {"cpu": 0.4, "cuda": 0.03}
_FLOAT32_LIMITS = {"cpu": 1e-4, "cuda": 1e-3}
_LOSSY_LIMITS = {"tc-int8": 0.1, "tc-fast": 1e-2}  # these trade accuracy away, so the limit only catches a fault


class Comparison:
    """Making one does the slow preparations, which may share the machine. `measure` needs it alone."""

    def __init__(self, case: Case, contenders: Sequence[str], patience: int) -> None:
        self.case, self.contenders = case, contenders
        module, example = case.load()
        args = other_inputs(example)
        self._reference, self._work = module(*args), count_work(case, module, args)
        self._module, self._args = case.convert(module, args)
        self._eager = functools.partial(self._module, *self._args)
        # In 16 bits nothing matches float32 closely, so the yardstick is eager's own error.
        exact = case.dtype == "float32"
        self._limit = _FLOAT32_LIMITS[case.device] if exact else 2 * relative_error(self._eager(), self._reference)
        self._calls: dict[str, Callable[[], Any]] = {"eager": self._eager}
        self._results: dict[str, dict[str, Any]] = {name: {} for name in contenders}
        if "max-autotune" in contenders:
            with self._excused("max-autotune"):
                self._calls["max-autotune"] = compile_here(self._module, self._args, patience)

    @contextmanager
    def _excused(self, name: str) -> Iterator[None]:
        """One contender's fault should not cost the others' results."""
        try:
            yield
        except Exception as failure:
            self._results[name] = {"failed": f"{type(failure).__name__}: {failure}"[:2000]}

    def _check(self, name: str, build: dict[str, Any] | None, threads: int) -> None:
        def start() -> None:
            if build:
                self._calls[name] = load_contender(name, build["path"], self._args, threads, self.case.arch)
            self._calls[name]()  # the second call is the one checked, since the first may differ: it captures a graph

        memory = {}
        if build and self.case.device == "cuda":
            memory["device_bytes"] = memory_needed(start)
        else:
            start()
        error = relative_error(self._calls[name](), self._reference)
        accurate = error <= _LOSSY_LIMITS.get(name, self._limit)
        self._results[name] = {"error": error, "accurate": accurate, "build": build, **memory}

    def measure(self, builds: Mapping[str, dict[str, Any]], rounds: int, threads: int) -> dict[str, Any]:
        case, results = self.case, self._results
        for name in self.contenders:
            build = builds.get(COMPILERS[name] or "")
            if build and "failed" in build:
                results[name] = build
            if "failed" not in results[name]:
                with self._excused(name):
                    self._check(name, build, threads)
        calls = {name: self._calls[name] for name in self.contenders if "failed" not in results[name]}
        for name, times in time_interleaved(calls, case.device, rounds, _TURN_SECONDS[case.device]).items():
            results[name] |= {"median_ms": statistics.median(times), "min_ms": min(times), "calls": len(times)}
        if "tc" in calls:
            results["tc"]["profile"] = _profile(builds["tc"]["path"], threads)
        floor = measure_floor(case, *self._work, threads)
        return {"model": case.model, "batch": case.batch, "error_limit": self._limit, "contenders": results, **floor}


def relative_error(actual: Any, reference: torch.Tensor) -> float:
    """The relative L2 error."""
    actual = torch.as_tensor(actual).to(reference.device)
    if actual.shape != reference.shape:
        raise ValueError(f"the output has shape {list(actual.shape)}, and eager's has {list(reference.shape)}")
    return float((actual.double() - reference.double()).norm() / reference.double().norm())


def time_interleaved(
    calls: Mapping[str, Callable[[], Any]], device: str, rounds: int, turn_seconds: float
) -> dict[str, list[float]]:
    """The wall time in ms of single calls, each followed by a synchronise on CUDA."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            if device == "cpu":
                time.sleep(_SETTLE_SECONDS)
            call()  # wakes its threads and refills the caches
            wait()
            deadline, count = time.perf_counter() + turn_seconds, 0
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
