"""Times a quantised Llama on the GPU against tc's own bfloat16: decoding one token, and reading a prompt.

The weights are random, so an error says how much a build rounds, and not how well a trained model would answer. The
builds run side by side, and are then timed in turns. Exits with status 1 if one of the targets is missed.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

import toolchain
from benchmarks import large_models
from benchmarks.command import log, save
from benchmarks.measure import relative_error, time_interleaved
from benchmarks.models import LLAMAS
from benchmarks.tables import Result, table

BASELINE = "bfloat16"
MODES = ("int8", "int4", "w8a8", "fp8")
FUNCTIONS = ("decode", "prefill")
TARGETS = {("int8", "decode"): 1.4, ("int4", "decode"): 1.7, ("fp8", "prefill"): 1.4}  # times the baseline's speed
_TURN_SECONDS = 0.3  # long enough for the power limit to set the clock


def _build(mode: str, options: argparse.Namespace, folder: Path) -> tuple[Result, dict[str, list]]:
    """Returns what is known of the build, and each function's inputs as lists, which outlive the process."""
    changes = {"num_hidden_layers": options.layers} if options.layers else {}
    functions = large_models.llama_functions(options.model, options.tokens, **changes)
    start = time.perf_counter()
    artifact = Path(toolchain.build(functions, folder / f"{mode}.tc", quantize=None if mode == BASELINE else mode))
    result = {"artifact": str(artifact), "bytes": artifact.stat().st_size, "seconds": time.perf_counter() - start}
    log(f"{mode}: built in {result['seconds']:.0f} s")
    return result, {name: [arg.tolist() for arg in args] for name, (_, args) in functions.items()}


def _measure(builds: dict[str, Result], inputs: dict[str, list], rounds: int) -> None:
    """Adds each function's time and error to the builds' results."""
    models = {mode: toolchain.load(build.pop("artifact"), verify=False) for mode, build in builds.items()}
    for function in FUNCTIONS:
        args = [torch.tensor(arg, device="cuda") for arg in inputs[function]]
        calls = {mode: partial(model[function], *args) for mode, model in models.items()}
        reference = calls[BASELINE]()
        time_interleaved(calls, "cuda", 1, _TURN_SECONDS)  # else the first would have a cool GPU
        for mode, times in time_interleaved(calls, "cuda", rounds, _TURN_SECONDS).items():
            error = relative_error(calls[mode](), reference)
            builds[mode][function] = {"median_ms": statistics.median(times), "error": error}


def _speedup(builds: dict[str, Result], mode: str, function: str) -> float:
    return builds[BASELINE][function]["median_ms"] / builds[mode][function]["median_ms"]


def missed_targets(builds: dict[str, Result]) -> list[str]:
    return [
        f"{function} in {mode} is {speedup:.2f} times as fast as in {BASELINE}, and the target is {target}"
        for (mode, function), target in TARGETS.items()
        if mode in builds and (speedup := _speedup(builds, mode, function)) < target
    ]


def markdown(builds: dict[str, Result], gpu: str) -> str:
    rows = []
    for mode, build in builds.items():
        rows.append([mode, f"{build['bytes'] / 1e9:.2f}", f"{build['seconds']:.0f}"])
        for function in FUNCTIONS:
            time_ms, error = build[function]["median_ms"], build[function]["error"]
            rows[-1] += [f"{time_ms:.3g}", f"{_speedup(builds, mode, function):.2f}", f"{error:.2g}"]
    figures = [title for function in FUNCTIONS for title in (f"{function}, ms", "speed-up", "error")]
    return "\n".join([table([gpu, "GB", "build, s", *figures], rows), "", *missed_targets(builds), ""])


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantized_gpu", description=__doc__)
    add = parser.add_argument
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--model", choices=list(LLAMAS), default="llama8b")
    add("--layers", type=int, metavar="N", help="build only N layers")
    add("--tokens", type=int, default=4096, metavar="N", help="of the prompt")
    add("--rounds", type=int, default=5, help="turns that each build gets")
    add("--jobs", type=int, default=1, metavar="N", help="build N at once; each holds the model on the GPU")
    add("--output", type=Path, default=Path("build/benchmark"), metavar="DIR", help="for the results")
    options = parser.parse_args()
    modes, spawn = [BASELINE, *options.modes], multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="tc-benchmark-") as folder:
        with ProcessPoolExecutor(options.jobs, spawn, max_tasks_per_child=1) as pool:
            results, inputs = zip(*pool.map(partial(_build, options=options, folder=Path(folder)), modes))
        builds = dict(zip(modes, results))
        _measure(builds, inputs[0], options.rounds)
    gpu = torch.cuda.get_device_name()
    report = {"version": 1, "gpu": gpu, "model": options.model, "layers": options.layers, "tokens": options.tokens}
    save(options.output / "quantized_gpu", report | {"builds": builds}, markdown(builds, gpu))
    print(markdown(builds, gpu))
    return int(bool(missed_targets(builds)))


if __name__ == "__main__":
    sys.exit(main())
