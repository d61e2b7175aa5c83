"""Times tc against eager PyTorch on pieces of real models.

All builds end before any timing starts. The two then take turns, and each one's figure is the median wall time of a
call from Python, until its results are ready. On a GPU a call of tc waits for them itself, and eager's is followed by a
synchronise.
"""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from torch.utils import _pytree as pytree

import toolchain
from benchmarks.pieces import PIECES

SCALES = {"cpu": 1, "cuda": 16}
LEAST_RATIO, LEAST_MEAN = 1 / 1.1, 1.5  # eager's time over tc's: for each piece, and in geometric mean
ERROR_LIMITS = {torch.bfloat16: 1e-2, torch.float32: 1e-3, torch.float64: 1e-10}
TURN_SECONDS = {"cpu": 0.1, "cuda": 0.02}
SETTLE_SECONDS = {"cpu": 0.25, "cuda": 0}  # idle threads spin for a while, and would slow the other contender


def load_piece(name, device):
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False  # float32 means float32, for both contenders
    module, args = PIECES[name](SCALES[device])
    return module.eval().to(device), tuple(x.to(device) for x in args)


def build(name, device, path):
    """The build's seconds, or why it failed."""
    piece, start = load_piece(name, device), time.perf_counter()
    try:
        toolchain.build(piece, path)
    except toolchain.ToolchainError as error:
        return str(error)
    return time.perf_counter() - start


def is_right(got, want):
    """By the relative L2 error. Integers must be equal."""
    pairs = zip(pytree.tree_leaves(got), pytree.tree_leaves(want), strict=True)
    return all(
        a.shape == b.shape and (a.double() - b.double()).norm() <= ERROR_LIMITS.get(b.dtype, 0) * b.double().norm()
        for a, b in pairs
    )


def median_milliseconds(eager, compiled, device, rounds, settle=True):
    def eager_and_wait():
        eager()
        torch.cuda.synchronize()

    calls, times = (eager_and_wait if device == "cuda" else eager, compiled), ([], [])
    for _ in range(rounds):
        for call, seen in zip(calls, times):
            time.sleep(SETTLE_SECONDS[device] if settle else 0)
            call()
            deadline = time.perf_counter() + TURN_SECONDS[device]
            while (start := time.perf_counter()) < deadline:
                call()
                seen.append((time.perf_counter() - start) * 1e3)
    return [statistics.median(seen) for seen in times]


@torch.no_grad()
def measure(name, device, path, rounds):
    """Eager's milliseconds, tc's, and whether tc is right."""
    module, args = load_piece(name, device)
    with toolchain.load(path) as model:
        right = is_right(model(*args), module(*args))
        return *median_milliseconds(lambda: module(*args), lambda: model(*args), device, rounds), right


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cliffs", description=__doc__)
    parser.add_argument("names", nargs="*", help="the pieces; by default all")
    parser.add_argument("--device", default="cpu", choices=SCALES)
    parser.add_argument("--jobs", type=int, default=1, help="builds at a time")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder for the artifacts, to profile them")
    options = parser.parse_args()
    names, ratios, faults = options.names or list(PIECES), {}, []
    with tempfile.TemporaryDirectory(prefix="tc-cliffs-") as folder:
        paths = [Path(options.keep or folder, f"{name}.tc") for name in names]
        paths[0].parent.mkdir(parents=True, exist_ok=True)
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            builds = list(pool.map(build, names, [options.device] * len(names), paths))
        print("| Piece | Eager, ms | tc, ms | Eager / tc | Build, s |\n|---|---:|---:|---:|---:|")
        for name, path, built in zip(names, paths, builds):
            if isinstance(built, str):
                faults.append(f"{name} does not build: {built}")
                continue
            eager, ours, right = measure(name, options.device, path, options.rounds)
            ratios[name] = eager / ours
            faults += [] if right else [f"{name} is WRONG"]
            print(f"| {name} | {eager:.3g} | {ours:.3g} | {ratios[name]:.2f} | {built:.0f} |", flush=True)
    slow = [name for name, ratio in ratios.items() if ratio < LEAST_RATIO]
    mean = statistics.geometric_mean(ratios.values())
    print(
        f"\nGeometric mean {mean:.2f}. More than 10% slower than eager: {', '.join(slow) or 'none'}.", *faults, sep="\n"
    )
    return int(bool(slow or faults or mean < LEAST_MEAN))


if __name__ == "__main__":
    sys.exit(main())
