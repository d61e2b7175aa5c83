"""Checks random quantised products, under the heuristic's schedule or one that `--tune` would try.

python -m tests.cuda.quantized_sweep FIRST LAST [--jobs N] [--arch sm_80]

They run on the GPU if there is one, and else in the interpreter. With `--arch` they are only compiled.
"""

import argparse
import functools
import math
import multiprocessing
import random
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from unittest import mock

import torch

from tests.cuda import graphs, launchers
from tests.cuda.quantized import FLOAT8, KINDS, codes, gated, project, quantized
from tests.cuda.test_products import normed
from toolchain.compiler.codegen.triton.compile.variants import compile_to_fit
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import choose
from toolchain.compiler.codegen.triton.tune.candidates import candidates
from toolchain.compiler.ir import sym
from toolchain.compiler.options import no_progress

FORMS = ("plain", "gated", "normed", "batched", "experts")


def random_product(rng, has_float8):
    """Returns a description, a function that builds the graph, its inputs, and the options of `graphs.check`."""
    kind, form = rng.choice([kind for kind in KINDS if has_float8 or "float8" not in kind]), rng.choice(FORMS)
    both = {"int8": [torch.int8] * 3, "float8": [FLOAT8] * 3}.get(kind, []) if form != "normed" else []
    dtype = rng.choice([torch.bfloat16, torch.bfloat16, torch.float16, torch.float32, *both])
    rows = 1 if form == "normed" else rng.choice((1, 1, 2, 7, 16, 23, 64, 100, 300))
    length = rng.choice((8, 24, 77, 128, 200, 576, 1024, 1536, 2304, 4100))
    columns = rng.choice((1, 9, 16, 50, 128, 328, 1000))
    inputs = [codes(*[3] * (form == "batched"), rows, length, dtype=dtype)]
    if form == "experts":
        inputs.append(torch.tensor(sorted(rng.randint(0, rows) for _ in range(rng.choice((1, 5, 40))))))

    def make(b, x, *ends):
        if form in ("batched", "experts"):
            weights = b.full(0, x.dtype, ((ends or [x])[0].shape[0], length, columns))
            return quantized(
                b, b.grouped_matmul(x, weights, *ends) if ends else b.matmul(x, weights), kind, weights.shape
            )
        return (project if form == "plain" else gated)(b, normed(b, x) if form == "normed" else x, columns, kind)

    options = {"tolerance": 2e-2 if form == "normed" or dtype is FLOAT8 else 3e-4}  # a norm may round another way
    if rng.random() < 0.25:
        size = sym.size("n", 1, rng.choice((rows + 1, 4096, math.inf)))
        shapes = [(*inputs[0].shape[:-2], size, length), *(x.shape for x in inputs[1:])]
        options |= {"input_shapes": shapes, "sizes": {"n": rows}}
    return f"{form} {kind} {dtype} {rows} x {length} x {columns} {options}", make, inputs, options


@functools.cache
def _launcher():
    return launchers.OnGpu() if torch.cuda.is_available() else launchers.Interpreted()


def run(seed, arch=None):
    """Returns what failed, or ""."""
    rng = random.Random(seed)
    gpu = find_gpu(arch) if arch else _launcher().gpu
    gpu = replace(gpu, processors=rng.choice((2, 8, gpu.processors)))  # with few, small products count as large
    description, make, inputs, options = random_product(rng, gpu.has_float8)
    chosen = []

    def any_schedule(kernel, *_):
        choices = choose(kernel, gpu, False)
        if rng.random() < 0.4:
            others = (candidates(kernel, choice, int(min(choice.most_rows, 300)), gpu) for choice in choices)
            choices = [replace(c, schedule=rng.choice(found or [c.schedule])) for c, found in zip(choices, others)]
        chosen.extend(choice.schedule for choice in choices)
        return choices

    try:
        if arch:
            kernels = launchers.plan_for(graphs.graph_of(make, inputs, options.get("input_shapes")), gpu).kernels
            wanted = [(name, kernel, choice) for name, kernel in kernels.items() for choice in any_schedule(kernel)]
            compile_to_fit(wanted, gpu, no_progress)
        else:
            with mock.patch.object(launchers, "choose", any_schedule):
                graphs.check(_launcher(), make, *inputs, **options)
    except Exception:
        return f"seed {seed}: {description}\n{chosen}\n{traceback.format_exc(limit=-2)[-1200:]}"
    return ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--arch")
    options = parser.parse_args()
    seeds, failures = range(options.first, options.last), 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for failure in filter(None, pool.map(functools.partial(run, arch=options.arch), seeds)):
            print(failure, flush=True)
            failures += 1
    print(f"{failures} of {len(seeds)} failed")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
