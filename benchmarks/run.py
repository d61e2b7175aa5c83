"""Times tc beside eager PyTorch, AOTInductor (freezing on) and, where it is installed, ONNX Runtime.

Exits with status 1 if tc fails on a model or misses its error limit: 1e-4 in float32 on the CPU, 1e-3 on CUDA, and in
a 16-bit type twice eager's own error against float32.
"""

import argparse
import gc
import json
import platform
import re
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from benchmarks.build import build_package
from benchmarks.cases import Case
from benchmarks.contenders import COMPILERS, enters
from benchmarks.measure import measure_case
from benchmarks.tables import markdown, summarize


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", metavar="M", help="names in models.py (default: all), or files like samples/mlp.py")
    add("--contenders", nargs="+", choices=list(COMPILERS), default=list(COMPILERS), help="default: all that apply")
    add("--device", choices=["cpu", "cuda"], default="cpu")
    add("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    add("--batch", nargs="+", type=int, default=[1], metavar="N")
    add("--random-weights", action="store_true", help="download nothing")
    add("--threads", type=int, default=torch.get_num_threads(), help="for every contender")
    add("--rounds", type=int, default=9, help="turns that each contender gets")
    add("--keep", type=Path, metavar="DIR", help="keep packages here, and reuse the peers' with their build times")
    add("--jobs", type=int, default=1, metavar="N", help="build N packages at once; build times then mean little")
    add("--build-only", action="store_true", help="fill the --keep folder, and time no model")
    add("--output", type=Path, default=Path("build/benchmark"), metavar="DIR", help="for results.json and results.md")
    arguments = parser.parse_args()
    if arguments.build_only and not arguments.keep:
        parser.error("--build-only needs --keep")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU and a CUDA build of PyTorch")
    if not arguments.models or not all(name.endswith(".py") for name in arguments.models):
        from benchmarks.models import MODELS

        arguments.models = arguments.models or list(MODELS)
        if unknown := [name for name in arguments.models if name not in MODELS and not name.endswith(".py")]:
            parser.error(f"unknown model {unknown[0]}; choose from {', '.join(MODELS)}")
    return arguments


def _setup(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.device == "cuda":
        hardware = torch.cuda.get_device_name()
    else:
        cpuinfo = Path("/proc/cpuinfo")
        found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
        hardware = found[1] if found else platform.machine()
    return {
        "hardware": hardware,
        "threads": arguments.threads,
        "dtype": arguments.dtype,
        "weights": "random" if arguments.random_weights else "published",
        "torch": torch.__version__,
    }


def _log(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def _build_all(entrants: dict[Case, list[str]], folder: Path, jobs: int) -> dict[Case, dict[str, Any]]:
    builds: dict[Case, dict[str, Any]] = {case: {} for case in entrants}

    def build(case: Case, compiler: str) -> None:
        result = builds[case][compiler] = build_package(case, compiler, folder, alone=jobs == 1)
        outcome = f"FAILED\n{result['failed']}" if "failed" in result else f"{result['seconds']:.1f} s"
        _log(f"{case.label}: {compiler} {'kept' if result.get('reused') else 'build'}, {outcome}")

    work = [(case, compiler) for case, names in entrants.items() for name in names if (compiler := COMPILERS[name])]
    slowest_first = sorted(dict.fromkeys(work), key=lambda job: job[1] != "aoti")
    with ThreadPoolExecutor(jobs) as pool:
        list(pool.map(lambda job: build(*job), slowest_first))
    return builds


def _run(arguments: argparse.Namespace, folder: Path) -> bool:
    """Whether tc ran every case within its error limit."""
    cases = [
        Case(model, batch, arguments.device, arguments.dtype, not arguments.random_weights)
        for batch in arguments.batch
        for model in arguments.models
    ]
    entrants = {case: [name for name in arguments.contenders if enters(name, case)] for case in cases}
    results: dict[str, Any] = {"version": 1, "setup": _setup(arguments), "cases": [], "summary": []}
    if arguments.build_only:
        built = _build_all(entrants, folder, arguments.jobs)
        return not any("failed" in build for builds in built.values() for build in builds.values())

    # Nothing builds while a model is timed. One at a time, each result is out before the next build starts.
    ready = _build_all(entrants, folder, arguments.jobs) if arguments.jobs > 1 else {}
    arguments.output.mkdir(parents=True, exist_ok=True)
    passed = True
    for case, names in entrants.items():
        builds = ready[case] if ready else _build_all({case: names}, folder, 1)[case]
        result = measure_case(case, names, builds, arguments.rounds, arguments.threads)
        gc.collect()  # unloads the case's models
        for name, entry in result["contenders"].items():
            outcome = entry.get("failed") or f"{entry['median_ms']:.4g} ms, error {entry['error']:.1e}"
            _log(f"{case.label}: {name} {outcome}")
            passed &= not name.startswith("tc") or entry.get("accurate", False)
        results["cases"].append(result)
        results["summary"] = summarize(results["cases"])
        (arguments.output / "results.json").write_text(json.dumps(results, indent=2))
        (arguments.output / "results.md").write_text(markdown(results))
    print(markdown(results))
    return passed


def main() -> int:
    arguments = _arguments()
    torch.set_grad_enabled(False)
    torch.set_num_threads(arguments.threads)
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32, for the reference and for every contender
    with tempfile.TemporaryDirectory(prefix="tc-benchmark-") as scratch:
        folder = (arguments.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        return 0 if _run(arguments, folder) else 1


if __name__ == "__main__":
    sys.exit(main())
