"""Times tc beside eager PyTorch, AOTInductor and `torch.compile` (freezing on), ONNX Runtime and OpenVINO.

Exits with status 1 if tc fails on a model or misses its error limit: 1e-4 in float32 on the CPU, 1e-3 on CUDA, and in
a 16-bit type twice eager's own error against float32.
"""

import argparse
import fcntl
import multiprocessing
import os
import queue
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, as_completed
from pathlib import Path

import numpy as np
import torch

from benchmarks.build import Cores, build_package
from benchmarks.cases import Case
from benchmarks.command import add_common_options, describe_setup, log, package_folder, save
from benchmarks.contenders import COMPILERS, enters, usual_contenders
from benchmarks.measure import Comparison
from benchmarks.peers import AVX2_ENVIRONMENT
from benchmarks.tables import Result, markdown, summarize


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", metavar="M", help="names in models.py (default: six), or files like samples/mlp.py")
    add("--contenders", nargs="+", choices=list(COMPILERS), help="default: tc and every peer that applies")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--arch", choices=["native", "avx2"], default="native", help="avx2 holds tc and its peers to AVX2")
    add("--batch", nargs="+", type=int, default=[1], metavar="N")
    add("--rounds", type=int, default=9, help="turns that each contender gets")
    add("--rebuild", nargs="+", default=[], choices=list(COMPILERS), metavar="C", help="build these even if kept")
    add("--jobs", type=int, default=1, metavar="N", help="prepare N cases at once; they are timed one at a time")
    add("--build-only", action="store_true", help="time only the builds, each on its share of the cores")
    add("--patience", type=int, default=3600, metavar="S", help="seconds that a compiler may take on a case")
    add("--name", default="results", help="of the .json and .md files in --output")
    add_common_options(parser)
    arguments = parser.parse_args()
    arguments.contenders = arguments.contenders or usual_contenders(arguments.device)
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of PyTorch")
    if not arguments.models or not all(name.endswith(".py") for name in arguments.models):
        from benchmarks.models import MODELS, REFERENCE

        arguments.models = arguments.models or list(REFERENCE)
        if unknown := [name for name in arguments.models if name not in MODELS and not name.endswith(".py")]:
            parser.error(f"unknown model {unknown[0]}; choose from {', '.join(MODELS)}")
    return arguments


def _build(case: Case, compiler: str, arguments: argparse.Namespace, folder: Path, cores: Cores = None) -> Result:
    alone = arguments.jobs == 1 or cores is not None
    result = build_package(case, compiler, folder, alone, compiler not in arguments.rebuild, cores, arguments.patience)
    outcome = f"FAILED\n{result['failed']}" if "failed" in result else f"{result['seconds']:.1f} s"
    log(f"{case.label}: {compiler} {'kept' if result.get('reused') else 'build'}, {outcome}")
    return result


def _compilers(case: Case, arguments: argparse.Namespace) -> list[str]:
    return list(dict.fromkeys(c for name in arguments.contenders if enters(name, case) and (c := COMPILERS[name])))


def _build_only(cases: list[Case], arguments: argparse.Namespace, folder: Path) -> Iterator[Result]:
    """Each build has an equal share of the cores to itself."""
    cores = sorted(os.sched_getaffinity(0))
    shares: queue.SimpleQueue[list[int]] = queue.SimpleQueue()
    for share in np.array_split(cores[: len(cores) - len(cores) % arguments.jobs], arguments.jobs):
        shares.put(share.tolist())

    def build(case: Case, compiler: str) -> Result:
        share = shares.get()
        result = _build(case, compiler, arguments, folder, share or None)
        shares.put(share)
        return result if "failed" in result else {"build": result}

    work = [(case, compiler) for case in cases for compiler in _compilers(case, arguments)]
    with ThreadPoolExecutor(arguments.jobs) as pool:
        jobs = {job: pool.submit(build, *job) for job in sorted(work, key=lambda job: job[1].startswith("tc"))}
        for case in cases:
            built = {compiler: jobs[case, compiler].result() for compiler in _compilers(case, arguments)}
            yield {"model": case.model, "batch": case.batch, "contenders": built}


def _run_case(case: Case, arguments: argparse.Namespace, folder: Path) -> Result:
    """Cases share the machine while they build, and have it alone while they are timed."""
    torch.set_grad_enabled(False)
    torch.set_num_threads(arguments.threads)
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32, for the reference and for every contender
    names, compilers = [name for name in arguments.contenders if enters(name, case)], _compilers(case, arguments)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with ThreadPoolExecutor(arguments.jobs) as pool:
            builds = {compiler: pool.submit(_build, case, compiler, arguments, folder) for compiler in compilers}
            if arguments.jobs == 1:
                pool.shutdown()
            comparison = Comparison(case, names, arguments.patience)
        log(f"{case.label}: ready")
        fcntl.flock(lock, fcntl.LOCK_EX)
        result = comparison.measure(
            {c: build.result() for c, build in builds.items()}, arguments.rounds, arguments.threads
        )
    for name, entry in result["contenders"].items():
        log(f"{case.label}: {name} " + (entry.get("failed") or f"{entry['median_ms']:.4g} ms, {entry['error']:.1e}"))
    return result


def _run_cases(cases: list[Case], arguments: argparse.Namespace, folder: Path) -> Iterator[Result]:
    """A process lives on until all are done if there are enough jobs, so that none ends while another is timed."""
    tasks = None if arguments.jobs >= len(cases) else 1
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn"), max_tasks_per_child=tasks) as pool:
        for job in as_completed([pool.submit(_run_case, case, arguments, folder) for case in cases]):
            yield job.result()


def _run(arguments: argparse.Namespace, folder: Path) -> bool:
    """Whether tc ran every case within its error limit."""
    cases = [
        Case(model, batch, arguments.device, arguments.dtype, not arguments.random_weights, arguments.arch)
        for batch in arguments.batch
        for model in arguments.models
        if model != "smollm2_decode" or batch == arguments.batch[0]
    ]
    setup = describe_setup(arguments, arguments.device, arguments.dtype, arguments.arch)
    results: Result = {"version": 1, "setup": setup, "cases": [], "summary": []}
    for result in (_build_only if arguments.build_only else _run_cases)(cases, arguments, folder):
        results["cases"].append(result)
        results["cases"].sort(key=lambda case: (case["batch"], arguments.models.index(case["model"])))
        results["summary"] = summarize(results["cases"])
        save(arguments.output / arguments.name, results, markdown(results))
    print(markdown(results))
    ours = [entry for case in results["cases"] for name, entry in case["contenders"].items() if name.startswith("tc")]
    return all("failed" not in entry and entry.get("accurate", True) for entry in ours)


def main() -> int:
    arguments = _arguments()
    if arguments.arch == "avx2" and not AVX2_ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **AVX2_ENVIRONMENT})
    if arguments.device == "cuda" and arguments.jobs > 1 and not arguments.build_only:
        os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # spares each build and load a long probe of the host's processor
    with package_folder(arguments) as folder:
        return 0 if _run(arguments, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
