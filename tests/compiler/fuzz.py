"""Random programs of views, pointwise operators, reductions, products and writes, compared with eager.

    python -m tests.compiler.fuzz FIRST LAST

Values are small integers held in floats, so that every order of summation gives the same result and ties are common.
"""

import random
import sys
import traceback

import torch
import torch.nn.functional as F
from torch.export import Dim

from tests.support import assert_same, compiled

EXTENTS = (1, 2, 3, 4, 6, 8, 12, 17, 32)
LARGEST = 40_000


def bounded(x):
    return x.clamp(-9, 9)


def _view(rng, x):
    rank = x.dim()
    d, order, step = rng.randrange(rank), rng.sample(range(rank), rank), rng.randint(1, 2)
    before, after, factor = rng.randint(0, 2), rng.choice([0, 1, 8]), rng.choice([2, 3, 4])
    return rng.choice(
        [
            lambda x: x.permute(order),
            lambda x: x.permute(order).contiguous(),
            lambda x: x.flatten(max(d - 1, 0), d),
            lambda x: x.unflatten(d, (-1, factor)),
            lambda x: x.unflatten(d, (factor, -1)),
            lambda x: x.reshape(factor, -1),
            lambda x: x.transpose(0, d)[step - 1 :: step],
            lambda x: x.unsqueeze(d).expand(*x.shape[:d], factor, *x.shape[d:]),
            lambda x: x.flip(d),
            lambda x: x.roll(1, d),
            lambda x: x.select(d, 0),
            lambda x: F.pad(x, (before, after), value=float(step - 1)),
            lambda x: x.repeat_interleave(factor, d),
        ]
    )


def _unary(rng, x):
    d = rng.randrange(x.dim())
    dims, keep = rng.sample(range(x.dim()), rng.randint(1, x.dim())), rng.random() < 0.6
    dtype = rng.choice([torch.int8, torch.int64, torch.bfloat16, torch.float16, torch.float64, torch.bool])
    weight = torch.randint(-1, 2, (rng.choice(EXTENTS), x.shape[-1])).float()
    kernel = torch.randint(-1, 2, (rng.choice(EXTENTS), x.shape[min(1, x.dim() - 1)], 3)).float()
    return rng.choice(
        [
            lambda x: x.relu() - 1,
            lambda x: (x * 0.5).floor(),
            lambda x: (x.exp() > 2).float(),
            lambda x: x.to(dtype).float(),
            lambda x: bounded(x.sum(dims, keepdim=keep)),
            lambda x: x - x.amax(dims, keepdim=True),
            lambda x: bounded(x.argmin(d, keepdim=keep).float()),
            lambda x: (x > 0).any(d, keepdim=keep).float(),
            lambda x: bounded(x.cumsum(d)),
            lambda x: x.sort(d).values,
            lambda x: bounded(F.linear(x, weight.to(x.device))),
            lambda x: bounded(F.conv1d(x, kernel.to(x.device), padding=1)),
            lambda x: x.gather(d, x.argsort(dim=d, stable=True).flip(d)),
        ]
    )


def _written(write):
    def apply(x, y):
        x = x.clone()
        write(x, y)
        return bounded(x)

    return apply


def _binary(rng, x):
    d, parts = rng.randrange(x.dim()), rng.choice([1, 3])
    return rng.choice(
        [
            lambda x, y: bounded(x + y),
            lambda x, y: bounded(x * y),
            lambda x, y: bounded(x + y.reshape(x.shape)),
            lambda x, y: torch.where(x > y, x, -y),
            lambda x, y: torch.cat([x, y] * parts, d),
            lambda x, y: bounded(x @ y.transpose(-1, -2)),
            _written(lambda x, y: x.transpose(0, d)[::2].add_(y.transpose(0, d)[::2])),
            _written(lambda x, y: x.scatter_add_(d, (y > 0).long() * (x.shape[d] - 1), y)),
        ]
    )


def random_program(seed):
    """A function, its example inputs, other inputs, and its dynamic shapes."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice(EXTENTS) for _ in range(rng.randint(2, 3))]
    dynamic = seed % 3 == 0
    sizes = (5, 7, 2) if dynamic else (shape[0],) * 2
    runs = [[torch.randint(-4, 5, (n, *shape[1:])).float() for _ in range(2)] for n in sizes]
    values, steps = [list(run) for run in runs], []
    while len(steps) < 14:
        picks = [max(rng.randrange(len(values[0])) for _ in range(3)), rng.randrange(len(values[0]))]
        make = rng.choice([_view, _view, _unary, _unary, _binary, _binary, _binary])
        step, picks = make(rng, values[0][picks[0]]), picks[: 1 + (make is _binary)]
        try:
            results = [step(*(run[k] for k in picks)) for run in values]
        except (RuntimeError, IndexError):
            continue
        if all(0 < r.numel() <= LARGEST and 0 < r.dim() <= 5 for r in results):
            steps.append((step, picks))
            for run, result in zip(values, results):
                run.append(result)
    unused = set(range(2, len(values[0]))) - {k for _, picks in steps for k in picks}
    returned = sorted(unused | {rng.randrange(len(values[0]))})

    def program(*inputs):
        held = list(inputs)
        for step, picks in steps:
            held.append(step(*(held[k] for k in picks)))
        return [held[k] for k in returned]

    return program, runs, [{0: Dim.AUTO}] * 2 if dynamic else None


def run_seed(seed, device="cpu"):
    program, runs, dynamic = random_program(seed)
    runs = [[x.to(device) for x in run] for run in runs]
    model = compiled(program, *runs[0], dynamic=dynamic)
    for number, run in enumerate(runs):
        try:
            got = model(*run)
        except ValueError:
            if dynamic and number:  # export narrowed the sizes, and the artifact says so
                continue
            raise
        assert_same(got, program(*run), tolerance=0)


def main(first, last, device="cpu"):
    failed = []
    for seed in range(int(first), int(last)):
        try:
            run_seed(seed, device)
        except Exception:
            failed.append(seed)
            print(f"seed {seed}: {traceback.format_exc(limit=-3)}", flush=True)
    print(f"{len(failed)} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
