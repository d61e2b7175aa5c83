"""Runs the thread pool under ThreadSanitizer: `python -m tests.runtime.races [CALLS]`.

One model has a race on purpose, to show that the sanitizer is watching. The others must be clean.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import torch

import toolchain
from tests.runtime.handmade import Handmade
from tests.runtime.test_c_interface import HERE, compile_c

SANITIZER = ("-fsanitize=thread", "-g")


class Layers(torch.nn.Module):
    """A convolution, attention, products and reductions, and then an index that fails in every task."""

    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(16, 64, 3, padding=1)
        self.layer = torch.nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)

    def forward(self, image, ids):
        x = self.layer(self.conv(image).flatten(2).mT)
        return x.sort(1).values, x.flatten()[ids + x.numel()]


def many_small_jobs(path):
    m = Handmade()
    return m.build(path, [m.launch("count_tasks", [m.output("counts", (16,), "int64")], [200, 16])])


def real_kernels(path):
    torch.manual_seed(0)
    example = torch.randn(1, 16, 16, 16), torch.full((1 << 18,), -1)
    return toolchain.build((Layers().eval(), example), path)


def planted_race(path):
    m = Handmade()
    return m.build(path, [m.launch("race", [m.output("total", (), "int64")], [])])


def reports(build, calls):
    """What the sanitizer says about the model, with pools of several sizes."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with zipfile.ZipFile(build(folder / "m.tc")) as archive:
            archive.extractall(folder)
        program = compile_c(HERE / "race_check.c", folder, *SANITIZER, "-pthread")
        runs = [
            subprocess.run([program, folder / "weights.bin", str(threads), str(calls)], capture_output=True, text=True)
            for threads in (2, 3, 8)
        ]
    return "".join(run.stderr or f"exit status {run.returncode}\n" for run in runs if run.returncode)


def main(calls=20):
    os.environ["TC_CXXFLAGS"] = " ".join(SANITIZER)
    if "data race" not in (control := reports(planted_race, 4)):
        sys.exit(f"the sanitizer missed the planted race:\n{control}")
    for build in (many_small_jobs, real_kernels):
        if found := reports(build, calls):
            sys.exit(found)
        print(f"{build.__name__}: no races")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
