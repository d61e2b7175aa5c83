"""What a CPU model costs besides its latency: a new process, memory, a call from Python, and a deeper model's build."""

import argparse
import statistics
import subprocess
import sys
import time
import timeit
from pathlib import Path

import numpy as np
import torch

import toolchain
from benchmarks.build import built
from benchmarks.cases import Case
from benchmarks.command import add_common_options, describe_setup, package_folder, save
from benchmarks.contenders import enters, load_contender
from benchmarks.models import REFERENCE
from benchmarks.tables import Result, table
from toolchain.artifact.reader import Artifact

_PARTS = ("start", "call", "depth")
_CONTENDERS = ("aoti", "onnxruntime", "openvino", "tc")
_ONE_KERNEL = "import torch\ndef model():\n    return torch.nn.ReLU(), (torch.randn(1, 8),)\n"
_LAYERS = """import torch
from samples.transformer import Layer
def model():
    return torch.nn.Sequential(*(Layer(256, 4) for _ in range({}))), (torch.randn(1, 32, 256),)
"""


def _written(folder: Path, name: str, source: str) -> Case:
    (folder / f"{name}.py").write_text(source)
    return Case(str(folder / f"{name}.py"), 1, "cpu", "float32", False)


def new_processes(case: Case, arguments: argparse.Namespace, folder: Path) -> dict[str, tuple[float, float]]:
    """For each contender: the milliseconds from a process's start to its first answer, and its peak MiB."""
    inputs = {str(folder / f"input{k}.npy"): arg for k, arg in enumerate(case.load()[1])}
    for path, arg in inputs.items():
        np.save(path, arg.numpy())
    packages = {name: built(case, name, folder)["path"] for name in arguments.contenders if enters(name, case)}
    seen: dict[str, list[tuple[float, float]]] = {name: [] for name in packages}
    for _ in range(1 + arguments.rounds):  # the first round fills the page cache, and any cache of the contender's
        for name, package in packages.items():
            command = [sys.executable, "-m", "benchmarks.first_answer", name, package, str(arguments.threads), *inputs]
            start = time.monotonic()
            answered, peak = map(float, subprocess.check_output(command).split()[-2:])
            seen[name].append(((answered - start) * 1e3, peak / 2**20))
    return {name: (statistics.median(t for t, _ in own[1:]), max(m for _, m in own[1:])) for name, own in seen.items()}


def call_microseconds(arguments: argparse.Namespace, folder: Path) -> dict[str, float]:
    case = _written(folder, "one_kernel", _ONE_KERNEL)
    module, args = case.load()
    packages = {name: built(case, name, folder)["path"] for name in arguments.contenders if enters(name, case)}
    calls = {name: load_contender(name, package, args, arguments.threads) for name, package in packages.items()}
    if "tc" in packages:
        model, array = toolchain.load(packages["tc"]), args[0].numpy()
        calls["tc, NumPy"] = lambda: model(array)
    calls["eager"] = lambda: module(*args)
    rounds = [[timeit.timeit(call, number=2000) / 2e-3 for call in calls.values()] for _ in range(9)]
    return dict(zip(calls, map(statistics.median, zip(*rounds))))


def deeper_builds(folder: Path) -> list[tuple[int, float, int]]:
    """Layers, seconds and distinct kernels."""
    rows = []
    for layers in (10, 100):
        result = built(_written(folder, f"layers{layers}", _LAYERS.format(layers)), "tc", folder)
        with Artifact(result["path"]) as artifact:
            rows.append((layers, round(result["seconds"], 1), len(artifact.manifest.kernels)))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.costs", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--models", nargs="+", metavar="M", default=list(REFERENCE), help="for the part `start`")
    parser.add_argument("--contenders", nargs="+", choices=_CONTENDERS, default=_CONTENDERS)
    parser.add_argument("--rounds", type=int, default=3, help="processes for each contender and model")
    add_common_options(parser)
    arguments = parser.parse_args()
    torch.set_grad_enabled(False)
    results: Result = {"setup": describe_setup(arguments)}
    sections = {}
    with package_folder(arguments) as folder:
        if "start" in arguments.parts:
            cases = [Case(model, 1, "cpu", "float32", not arguments.random_weights) for model in arguments.models]
            found = results["start"] = {case.model: new_processes(case, arguments, folder) for case in cases}
            for k, title in enumerate(("A new process's first answer, ms", "Peak resident memory, MiB")):
                rows = [[model, *(f"{pair[k]:.0f}" for pair in own.values())] for model, own in found.items()]
                sections[title] = table(["model", *found[cases[0].model]], rows)
        if "call" in arguments.parts:
            times = results["call"] = call_microseconds(arguments, folder)
            sections["A call to a one-kernel model, µs"] = table(list(times), [[f"{t:.1f}" for t in times.values()]])
        if "depth" in arguments.parts:
            results["depth"] = deeper_builds(folder)
            sections["tc's build with empty caches"] = table(["layers", "seconds", "kernels"], results["depth"])
    text = "".join(f"### {title}\n\n{body}\n\n" for title, body in sections.items())
    save(arguments.output / "costs", results, text)
    print(text)


if __name__ == "__main__":
    main()
