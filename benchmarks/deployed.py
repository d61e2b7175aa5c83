"""Times tc on the GPU at deployed sizes, beside eager PyTorch and Inductor, each replayed as a CUDA graph.

The workloads are prepared side by side, and timed one at a time. Exits with status 1 if tc fails on one, or if its
error against float32 eager is over twice that of bfloat16 eager.
"""

import argparse
import fcntl
import multiprocessing
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import toolchain
from benchmarks import large_models
from benchmarks.cases import Inputs
from benchmarks.command import log, save
from benchmarks.contenders import compile_here, replayed
from benchmarks.measure import relative_error, time_interleaved
from benchmarks.tables import Result, table

CONTENDERS = ("eager", "inductor", "tc")
_TURN_SECONDS = 0.15  # long enough for the power limit to set the clock


@contextmanager
def _in_float32(module: torch.nn.Module) -> Iterator[None]:
    """Makes the module compute in float32. Each `Linear` is widened only for its call, so that a large model fits."""
    layers = [layer for layer in module.modules() if isinstance(layer, torch.nn.Linear)]
    narrow = {id(weight) for layer in layers for weight in layer.parameters()}
    tied = {id(layer.weight) for layer in module.modules() if isinstance(layer, torch.nn.Embedding)}
    tensors = [t for t in (*module.parameters(), *module.buffers()) if t.dtype == torch.bfloat16]
    widened = [(t, t.data) for t in tensors if id(t) in tied or id(t) not in narrow]
    for tensor, data in widened:
        tensor.data = data.float()
    for layer in layers:
        layer.forward = lambda x, of=layer: torch.nn.functional.linear(x, *(w.float() for w in of.parameters()))
    yield
    for layer in layers:
        del layer.forward
    for tensor, data in widened:
        tensor.data = data


def _reference(module: torch.nn.Module, args: Inputs) -> torch.Tensor:
    with _in_float32(module), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return module(*(arg.float() if arg.is_floating_point() else arg for arg in args))


def _prepare(name: str, module: torch.nn.Module, args: Inputs, artifact: Path, patience: int) -> Callable[[], Any]:
    if name == "eager":
        return replayed(module, args)
    if name == "inductor":
        if isinstance(module, large_models.Decode):  # Dynamo cannot trace its caches, and export can
            module = torch.export.export(module, args).module()
        return compile_here(module, args, patience, mode="default")
    model = toolchain.load(toolchain.build((module, args), artifact), verify=False)
    return lambda: model(*args)


def _run(workload: str, options: argparse.Namespace, folder: Path) -> Result:
    torch.set_grad_enabled(False)
    artifact, calls, results = folder / f"{workload}.tc", {}, {}
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        module, args = large_models.make(workload)
        reference = _reference(module, args)
        limit = 2 * relative_error(module(*args), reference)
        for name in options.contenders:
            start = time.perf_counter()
            try:
                calls[name] = _prepare(name, module, args, artifact, options.patience)
                error = relative_error(calls[name](), reference)
                results[name] = {"error": error, "accurate": error <= limit, "seconds": time.perf_counter() - start}
            except Exception:  # one contender's fault should not cost the others' results
                calls.pop(name, None)
                results[name] = {"failed": traceback.format_exc()[-2000:]}
            torch.cuda.empty_cache()
        fcntl.flock(lock, fcntl.LOCK_EX)
        time_interleaved(calls, "cuda", 1, _TURN_SECONDS)  # else the first contender would have a cool GPU
        for name, times in time_interleaved(calls, "cuda", options.rounds, _TURN_SECONDS).items():
            results[name]["median_ms"] = statistics.median(times)
    return {"workload": workload, "gpu": torch.cuda.get_device_name(), "error_limit": limit, "contenders": results}


def _speedup(case: Result) -> float | None:
    """The fastest peer's time over tc's."""
    times = {name: entry["median_ms"] for name, entry in case["contenders"].items() if "median_ms" in entry}
    ours = times.pop("tc", None)
    return min(times.values()) / ours if ours and times else None


def markdown(cases: list[Result], contenders: list[str]) -> str:
    rows, means = [], []
    for group, workloads in large_models.GROUPS.items():
        members = [case for name in workloads for case in cases if case["workload"] == name]
        for case in members:
            entries, speedup = case["contenders"], _speedup(case)
            times = ["failed" if "failed" in entries[n] else f"{entries[n]['median_ms']:.4g}" for n in contenders]
            errors = [f"{error:.1e}" for error in (entries.get("tc", {}).get("error", 0), case["error_limit"] / 2)]
            rows.append([case["workload"], *times, f"{speedup:.2f}" if speedup else "", *errors])
        if speedups := [speedup for case in members if (speedup := _speedup(case))]:
            means.append(f"{group}: {statistics.geometric_mean(speedups):.2f}, and at worst {min(speedups):.2f}")
    header = [f"{cases[0]['gpu']}, median ms", *contenders, "fastest peer over tc", "tc's error", "eager's"]
    return "\n".join([table(header, rows), "", *means, ""])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.deployed", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", metavar="NAME", help=f"default: all of {', '.join(large_models.WORKLOADS)}")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--rounds", type=int, default=3, help="turns that each contender gets")
    add("--jobs", type=int, default=1, metavar="N", help="prepare N workloads at once")
    add("--patience", type=int, default=3600, metavar="S", help="seconds that Inductor may take on a workload")
    add("--output", type=Path, default=Path("build/benchmark"), metavar="DIR", help="for the results")
    options = parser.parse_args()
    if unknown := [name for name in options.workloads if name not in large_models.WORKLOADS]:
        parser.error(f"unknown workload {unknown[0]}")
    cases, names = [], options.workloads or list(large_models.WORKLOADS)
    tasks = None if options.jobs >= len(names) else 1  # with enough jobs, no process ends while another is timed
    with (
        tempfile.TemporaryDirectory(prefix="tc-benchmark-") as folder,
        ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=tasks) as pool,
    ):
        for job in as_completed([pool.submit(_run, name, options, Path(folder)) for name in names]):
            cases.append(job.result())
            log(f"{cases[-1]['workload']}: timed")
            save(options.output / "deployed", {"version": 1, "cases": cases}, markdown(cases, options.contenders))
    print(markdown(cases, options.contenders))
    return int(not all(case["contenders"].get("tc", {"accurate": True}).get("accurate") for case in cases))


if __name__ == "__main__":
    sys.exit(main())
