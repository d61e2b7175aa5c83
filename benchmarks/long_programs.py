"""How a build's cost grows with the length of a program: `python -m benchmarks.long_programs [NAME...]`.

Each program is built at two lengths, in a new process. The cache holds the runtime and the shared drivers, and none of
the program's kernels. The time is that of all processors, the C++ compiler's and the export's included.
"""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn

from toolchain.artifact.reader import Artifact

SHORT, LONG = 100, 1000
MOST_GROWTH, MOST_KERNELS = 12, 20


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def deep(n):
    def forward(x, *layers):
        for layer in layers:
            x = x + 0.1 * layer(x)
        return x

    layers = (nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16), nn.GELU()) for _ in range(4 * n))
    return Function(forward, *layers).eval(), (torch.randn(4, 16),)


def unrolled(n):
    def forward(x, read, keep):
        states = [x.new_zeros(2, 16)]
        for step in x:
            states.append(torch.tanh(read(step) + keep(states[-1])))
        return torch.stack(states)

    return Function(forward, nn.Linear(16, 16), nn.Linear(16, 16)).eval(), (torch.randn(n, 2, 16),)


def filled(n):
    def forward(x):
        out, state = torch.zeros_like(x), x[0]
        for t in range(n):
            out[t] = state = state * 0.9 + x[t]
        return out

    return Function(forward), (torch.randn(n, 16),)


def joined(n):
    return Function(lambda x: torch.cat([x * (k + 2) for k in range(n)], 1)), (torch.randn(4, 5),)


PROGRAMS = {program.__name__: program for program in (deep, unrolled, filled, joined)}


def build(program, cache):
    """The processor seconds and the number of distinct kernels of a build of the Python expression `program`."""
    output = cache / "m.tc"
    script = f"import toolchain; from benchmarks.long_programs import *; toolchain.build({program}, {str(output)!r})"
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"TC_CACHE_DIR": str(cache)}, check=True)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    with Artifact(output) as artifact:
        kernels = len(artifact.manifest.kernels)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, kernels


def main(*names):
    met = True
    print(f"| Program | Seconds at {SHORT} | at {LONG} | Growth | Kernels at {LONG} |\n|---|---:|---:|---:|---:|")
    with tempfile.TemporaryDirectory(prefix="tc-long-") as folder:
        warm = Path(folder, "warm")
        warm.mkdir()
        build("(nn.Linear(3, 5), (torch.ones(2, 3),))", warm)
        for name in names or PROGRAMS:
            (short, _), (long, kernels) = (
                build(f"{name}({n})", shutil.copytree(warm, Path(folder, f"{name}{n}"))) for n in (SHORT, LONG)
            )
            print(f"| {name} | {short:.1f} | {long:.1f} | {long / short:.1f} | {kernels} |", flush=True)
            met = met and long <= MOST_GROWTH * short and kernels <= MOST_KERNELS
    return int(not met)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
