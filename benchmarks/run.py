"""Times tc beside eager PyTorch, AOTInductor (freezing on) and, where they are installed, ONNX Runtime and OpenVINO.

Exits with status 1 if tc fails on a model or misses its error limit: 1e-4 in float32 on the CPU, 1e-3 on CUDA, and in
a 16-bit type twice eager's own error against float32.
"""

import argparse
import gc
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.build import build_package
from benchmarks.cases import Case
from benchmarks.command import add_common_options, describe_setup, log, package_folder, save
from benchmarks.contenders import COMPILERS, enters, usual_contenders
from benchmarks.measure import measure_case
from benchmarks.peers import AVX2_ENVIRONMENT
from benchmarks.tables import markdown, summarize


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
    add("--jobs", type=int, default=1, metavar="N", help="build N packages at once; build times then mean little")
    add("--build-only", action="store_true", help="fill the --keep folder, and time no model")
    add("--name", default="results", help="of the .json and .md files in --output")
    add_common_options(parser)
    arguments = parser.parse_args()
    arguments.contenders = arguments.contenders or usual_contenders(arguments.device)
    if arguments.build_only and not arguments.keep:
        parser.error("--build-only needs --keep")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of PyTorch")
    if not arguments.models or not all(name.endswith(".py") for name in arguments.models):
        from benchmarks.models import MODELS, REFERENCE

        arguments.models = arguments.models or list(REFERENCE)
        if unknown := [name for name in arguments.models if name not in MODELS and not name.endswith(".py")]:
            parser.error(f"unknown model {unknown[0]}; choose from {', '.join(MODELS)}")
    return arguments


def _build_all(entrants: dict[Case, list[str]], folder: Path, jobs: int, anew: list[str]) -> dict[Case, dict[str, Any]]:
    builds: dict[Case, dict[str, Any]] = {case: {} for case in entrants}

    def build(case: Case, compiler: str) -> None:
        result = builds[case][compiler] = build_package(case, compiler, folder, jobs == 1, reuse=compiler not in anew)
        outcome = f"FAILED\n{result['failed']}" if "failed" in result else f"{result['seconds']:.1f} s"
        log(f"{case.label}: {compiler} {'kept' if result.get('reused') else 'build'}, {outcome}")

    work = [(case, compiler) for case, names in entrants.items() for name in names if (compiler := COMPILERS[name])]
    slowest_first = sorted(dict.fromkeys(work), key=lambda job: not job[1].startswith("aoti"))
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda job: build(*job), slowest_first))
    return builds


def _run(arguments: argparse.Namespace, folder: Path) -> bool:
    """Whether tc ran every case within its error limit."""
    cases = [
        Case(model, batch, arguments.device, arguments.dtype, not arguments.random_weights, arguments.arch)
        for batch in arguments.batch
        for model in arguments.models
    ]
    entrants = {case: [name for name in arguments.contenders if enters(name, case)] for case in cases}
    setup = describe_setup(arguments, arguments.device, arguments.dtype, arguments.arch)
    results: dict[str, Any] = {"version": 1, "setup": setup, "cases": [], "summary": []}
    if arguments.build_only:
        built = _build_all(entrants, folder, arguments.jobs, arguments.rebuild)
        return not any("failed" in build for builds in built.values() for build in builds.values())

    # Nothing builds while a model is timed. One at a time, each result is out before the next build starts.
    ready = _build_all(entrants, folder, arguments.jobs, arguments.rebuild) if arguments.jobs > 1 else {}
    passed = True
    for case, names in entrants.items():
        builds = ready[case] if ready else _build_all({case: names}, folder, 1, arguments.rebuild)[case]
        result = measure_case(case, names, builds, arguments.rounds, arguments.threads)
        gc.collect()  # unloads the case's models
        for name, entry in result["contenders"].items():
            outcome = entry.get("failed") or f"{entry['median_ms']:.4g} ms, error {entry['error']:.1e}"
            log(f"{case.label}: {name} {outcome}")
            passed &= not name.startswith("tc") or entry.get("accurate", False)
        results["cases"].append(result)
        results["summary"] = summarize(results["cases"])
        save(arguments.output / arguments.name, results, markdown(results))
    print(markdown(results))
    return passed


def main() -> int:
    arguments = _arguments()
    if arguments.arch == "avx2" and not AVX2_ENVIRONMENT.items() <= os.environ.items():
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **AVX2_ENVIRONMENT})
    torch.set_grad_enabled(False)
    torch.set_num_threads(arguments.threads)
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32, for the reference and for every contender
    with package_folder(arguments) as folder:
        return 0 if _run(arguments, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
