"""How near the sampled split of a fused launch comes to the true one: `python -m benchmarks.attribution [NAME...]`.

A part's true share is the time that the model saves without it. The two builds take turns. It also measures what the
sampler costs while it runs, and exits with 1 if a share is more than 10 points off or that cost is over 5%.
"""

import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import toolchain
from benchmarks.planted import Planted
from toolchain.runtime.probe.sampler import Sampler
from toolchain.tools.subject import Subject
from toolchain.tools.timing import sample_in_turns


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


def measure(function, features: tuple[int, int], folder: Path) -> bool:
    layer, x = nn.Linear(*features), torch.randn(1024, features[0])
    paths = [toolchain.build((Planted(function, [layer], has), (x,)), folder / f"{has}.tc") for has in (False, True)]
    with ExitStack() as resources:
        subjects = [Subject.open(path, None, None, None, True, resources) for path in paths]
        without, whole = (statistics.median(s.latencies_us) for s in sample_in_turns([one.bench for one in subjects]))
    groups = toolchain.profile(paths[1], by="line").groups
    true, sampled = 1 - without / whole, sum(group.share for group in groups if "PART" in group.line.text)
    cost = sampler_cost(paths[1])
    print(f"| {function.__name__} | {true:.0%} | {sampled:.0%} | {cost:+.1%} |", flush=True)
    return abs(true - sampled) <= 0.1 and cost <= 0.05


def main() -> None:
    print("| Part | True share | Sampled share | The sampler's cost |\n|---|---:|---:|---:|")
    with tempfile.TemporaryDirectory() as folder:
        chosen = (function for function in CASES if function.__name__ in sys.argv[1:] or not sys.argv[1:])
        good = [measure(function, CASES[function], Path(folder)) for function in chosen]
    sys.exit(0 if all(good) else 1)


if __name__ == "__main__":
    main()
