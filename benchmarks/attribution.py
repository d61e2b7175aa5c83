"""How near the sampled split of a fused launch comes to the true one: `python -m benchmarks.attribution [NAME...]`.

A part's true share is the time that the model saves without it. The two builds take turns. On the CPU it also measures
what the sampler costs while it runs. It exits with 1 if a share is more than 10 points off or that cost is over 5%.
"""

import argparse
import statistics
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import toolchain
from benchmarks.planted import Planted
from toolchain.compiler.codegen.build.processors import available_processors
from toolchain.runtime.probe.sampler import Sampler
from toolchain.tools.subject import Subject
from toolchain.tools.timing import sample_in_turns

_GPU_ROWS = 65536  # so that a launch takes tens of microseconds, and its tensors do not fit an H100's L2 cache


def light_epilogue(x, has_part, layer):
    y = layer(x)
    if has_part:
        y = F.gelu(y)  # PART
    return y


def heavy_epilogue(x, has_part, layer):
    y = layer(x)
    if has_part:
        y = y.sin().atan().exp()  # PART
    return y


def float64_epilogue(x, has_part, layer):
    y = layer(x)
    if has_part:
        y = y.double().erf().float()  # PART
    return y


def cheap_link(x, has_part, layer):
    y = x.sin()
    if has_part:
        y = y * 1.5 + 2  # PART
    return y.atan().cos()


def costly_link(x, has_part, layer):
    y = x.tanh()
    if has_part:
        y = y.abs().pow(1.7)  # PART
    return y.cos()


def before_a_softmax(x, has_part, layer):
    if has_part:
        x = x.sin()  # PART
    return x.softmax(-1)


def in_the_c_library(x, has_part, layer):
    y = layer(x).exp()
    if has_part:
        y = y.lgamma()  # PART
    return y


def transposed_store(x, has_part, layer):
    y = layer(x)
    if has_part:
        y = y.t().contiguous()  # PART
    return y


# Each with the features of its input and of its layer's result.
CASES = {
    light_epilogue: (64, 512),
    heavy_epilogue: (128, 512),
    float64_epilogue: (256, 512),
    cheap_link: (256, 1),
    costly_link: (256, 1),
    before_a_softmax: (256, 1),
    in_the_c_library: (512, 128),
    transposed_store: (32, 2048),
}


def sampler_cost(path: Path) -> float:
    with ExitStack() as resources:
        subject = Subject.open(path, None, None, None, True, resources)
        sampler, ratios = Sampler(subject.model, subject.bench, subject.workers, subject.outlasting), []
        for _ in range(40):
            plain = sum(subject.bench.time() for _ in range(10))
            with sampler.sampling():
                ratios.append(sum(subject.bench.time() for _ in range(10)) / plain)
    return statistics.median(ratios) - 1


def build(function, has_part: bool, device: str, folder: Path) -> Path:
    features, rows = CASES[function], _GPU_ROWS if device == "cuda" else 1024
    torch.manual_seed(0)
    model, x = Planted(function, [nn.Linear(*features)], has_part), torch.randn(rows, features[0])
    return toolchain.build((model, (x,)), folder / f"{function.__name__}-{has_part}.tc", device=device)


def measure(name: str, paths: list[Path], device: str) -> bool:
    with ExitStack() as resources:
        subjects = [Subject.open(path, None, None, None, True, resources) for path in paths]
        samples = sample_in_turns([one.bench for one in subjects])
    if device == "cuda":  # the latency includes the host's launch and wait, which no line is charged for
        without, whole = (statistics.median(sum(run.values()) for run in s.profiles_us) for s in samples)
    else:
        without, whole = (statistics.median(s.latencies_us) for s in samples)
    profile = toolchain.profile(paths[1], by="line")
    true, sampled = 1 - without / whole, sum(group.share for group in profile.groups if "PART" in group.line.text)
    cost = sampler_cost(paths[1]) if device == "cpu" else None
    shown = f"{sampled:.0%}" if profile.attribution == "measured" else "not sampled"
    print(f"| {name} | {true:.0%} | {shown} | {'' if cost is None else f'{cost:+.1%}'} |", flush=True)
    return profile.attribution == "measured" and abs(true - sampled) <= 0.1 and (cost or 0) <= 0.05


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.attribution", description=__doc__)
    parser.add_argument("names", nargs="*", help="the parts; by default all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--jobs", type=int, default=available_processors(), help="builds at a time")
    options = parser.parse_args()
    chosen = [function for function in CASES if function.__name__ in options.names or not options.names]
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(options.jobs, get_context("spawn")) as pool:
            builds = {
                function.__name__: [
                    pool.submit(build, function, has, options.device, Path(folder)) for has in (False, True)
                ]
                for function in chosen
            }
        print("| Part | True share | Sampled share | The sampler's cost |\n|---|---:|---:|---:|")
        good = [measure(name, [one.result() for one in pair], options.device) for name, pair in builds.items()]
    sys.exit(0 if all(good) else 1)


if __name__ == "__main__":
    main()
