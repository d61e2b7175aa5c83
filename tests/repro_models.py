"""Small programs that have every kind of launch between them, for the tests of `tc repro`.

`python -m tests.repro_models [--device cuda] [NAME...]` writes a repro of every launch of each, and runs it.
"""

import argparse
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from torch import nn
from torch.export import Dim

import toolchain
from tests.support import export
from toolchain.compiler.codegen.build.processors import available_processors


class Cache(nn.Module):
    """A scatter in place into state, with an index that is checked, and a dynamic size."""

    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.randn(6, 8))

    def forward(self, x, at):
        self.rows.index_add_(0, at, x * 3)
        return self.rows.sum(1)


def looped(x):
    return torch.while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, x * 1.5 + i), (torch.tensor(0), x))[1]


def branched(x):
    return torch.cond(x.sum() > 0, lambda x: x.exp(), lambda x: x.repeat(2).sin(), (x,)) + 1


def unrolled(x):
    total = x[0]
    for row in range(1, 7):
        total = (total + x[row] * row).softmax(0).flip(0)
    return total


def selected(x):
    torch._assert_async((x < 100).all(), 'too "large" */ {0} %s')
    return x[x > 0] * 2


def mutating(x):
    return x.mul_(2).cumsum(0)


def programs():
    """Returns each program with its example, its dynamic sizes and its build options, by name."""
    torch.manual_seed(0)
    rand, rows = torch.randn, {0: Dim("rows", max=4096)}
    attention = nn.functional.scaled_dot_product_attention
    return {
        "cache": (Cache(), (rand(3, 8), torch.tensor([4, 1, 4])), [rows, rows], {}),
        "looped": (looped, (rand(8),), None, {}),
        "branched": (branched, (rand(8).abs(),), None, {}),
        "unrolled": (unrolled, (rand(7, 8),), None, {}),
        "selected": (selected, (rand(16),), None, {}),
        "mutating": (mutating, (rand(5, 3),), None, {}),
        "linear": (nn.Sequential(nn.Linear(64, 32), nn.GELU()), (rand(5, 64),), [rows], {}),
        "long_linear": (nn.Linear(8192, 64).bfloat16(), (rand(2, 8192).bfloat16(),), None, {}),
        "large_linear": (nn.Linear(1024, 2048).half(), (rand(2048, 1024).half(),), None, {}),
        "int8": (nn.Linear(64, 64), (rand(4, 64),), None, {"quantize": "int8", "math": "fast"}),
        "inlined": (nn.Linear(16, 16), (rand(4, 16),), None, {"inline_kernels": True}),
        "winograd": (nn.Conv2d(64, 64, 3, padding=1), (rand(1, 64, 12, 12),), None, {}),
        "attention": (lambda q: attention(q, q, q, is_causal=True), (rand(1, 2, 40, 16),), None, {}),
        "sort": (lambda x: x.sort(-1), (rand(4, 300),), None, {}),
        "fourier": (lambda x: torch.fft.rfft(x), (rand(3, 64),), None, {}),
        "factor": (torch.linalg.cholesky, (torch.eye(6).double() + 1,), None, {}),
        "integers": (torch._int_mm, tuple(torch.randint(9, (32, 32), dtype=torch.int8) for _ in "ab"), None, {}),
    }


def build(name, folder, **options):
    model, example, dynamic, own = programs()[name]
    return toolchain.build(export(model, example, dynamic), Path(folder, f"{name}.tc"), **own, **options)


def run(folder, *arguments, **options):
    """Runs a repro. On the CPU, `-S` hides every package, tc and PyTorch among them."""
    isolated = ["-E", "-S"] if Path(folder, "kernel.cpp").exists() else ["-E"]
    command = [sys.executable, *isolated, Path(folder, "run.py"), *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    names = options.names or [name for name, (*_, own) in programs().items() if options.device == "cpu" or not own]
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(available_processors()) as pool:
        runs = []
        for name in names:
            artifact = build(name, scratch, device=options.device)
            for launch in toolchain.inspect(artifact).launches:
                try:
                    folder = toolchain.repro(artifact, launch.key, Path(scratch, f"{name}{launch.handle}")).folder
                    runs.append((name, pool.submit(run, folder, "--runs", "3")))
                except toolchain.ToolchainError as error:
                    if "did not run on these inputs" not in str(error):
                        raise
        for name, done in runs:
            print(name, done.result().stdout, end="", flush=True)
    return any(done.result().returncode for _, done in runs)


if __name__ == "__main__":
    sys.exit(main())
