"""Builds random programs, index maps or layers, many to a build, and compares each with eager on the CPU."""

import argparse
import multiprocessing
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch.export import Dim

import toolchain
from tests.compiler.random_layers import random_layer, special_kernels
from tests.compiler.random_programs import random_index_map, random_program
from tests.support import assert_same, export

GENERATORS = {"programs": random_program, "maps": random_index_map, "layers": random_layer}
SEEDS_IN_A_BUILD = {"programs": 5, "maps": 50, "layers": 6}


@dataclass
class Outcome:
    failures: dict = field(default_factory=dict)  # by seed, what went wrong
    resized: int = 0  # runs of a dynamic program at a size other than the example's


def _export_allows(module, arguments):
    try:
        module(*(x for inputs in arguments for x in inputs))
    except (AssertionError, RuntimeError):
        return False
    return True


def _allowed_inputs(module, samples, number):
    """Each sample's inputs for a run, or its example where export itself has narrowed the sizes."""
    wanted = [sample.runs[number] for sample in samples]
    if not any(sample.dynamic for sample in samples) or _export_allows(module, wanted):
        return wanted
    allowed = [sample.runs[0] for sample in samples]
    for k in range(len(samples)):
        if _export_allows(module, [*allowed[:k], wanted[k], *allowed[k + 1 :]]):
            allowed[k] = wanted[k]
    return allowed


def _compare(sample, inputs, got):
    want = sample.function(*inputs)
    exact = len(want) - sample.inexact
    assert_same(got[:exact], want[:exact], tolerance=0)
    assert_same(got[exact:], want[exact:])


def run_together(generator, seeds, **options):
    """One build for all the seeds. tc must accept every size that export does."""
    samples = [generator(seed) for seed in seeds]

    def together(*flat):
        inputs = iter(flat)
        return [sample.function(*(next(inputs) for _ in sample.runs[0])) for sample in samples]

    dynamic = [{0: Dim.AUTO} if sample.dynamic else None for sample in samples for _ in sample.runs[0]]
    exported = export(together, tuple(x for s in samples for x in s.runs[0]), dynamic if any(dynamic) else None)
    with tempfile.TemporaryDirectory() as folder, special_kernels() if generator is random_layer else nullcontext():
        model = toolchain.load(toolchain.build(exported, Path(folder, "m.tc"), **options))
    outcome, module = Outcome(), exported.module()
    with model:
        for number in range(len(samples[0].runs)):
            arguments = _allowed_inputs(module, samples, number)
            results = model(*(x for inputs in arguments for x in inputs))
            for seed, sample, inputs, got in zip(seeds, samples, arguments, results, strict=True):
                outcome.resized += inputs[0].shape != sample.runs[0][0].shape
                try:
                    _compare(sample, inputs, got)
                except AssertionError as error:
                    outcome.failures[seed] = str(error)
    return outcome


def _run_build(kind, device, seeds):
    """If the build or a call raises, each seed is tried alone, to find whose fault that is."""
    try:
        return run_together(GENERATORS[kind], seeds, device=device)
    except Exception:
        error = traceback.format_exc(limit=-3)
    alone = [_run_build(kind, device, [seed]) for seed in seeds] if len(seeds) > 1 else []
    failures = {seed: text for outcome in alone for seed, text in outcome.failures.items()}
    return Outcome(failures or {seeds[0]: f"in a build of {len(seeds)}: {error}"}, sum(o.resized for o in alone))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.compiler.fuzz", description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("device", nargs="?", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--kind", default="programs", choices=GENERATORS)
    parser.add_argument("--jobs", type=int, default=1, help="builds at a time")
    options = parser.parse_args()
    seeds, step = range(options.first, options.last), SEEDS_IN_A_BUILD[options.kind]
    builds = [seeds[start : start + step] for start in range(0, len(seeds), step)]
    failed, resized = [], 0
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for outcome in pool.map(partial(_run_build, options.kind, options.device), builds):
            failed += outcome.failures
            resized += outcome.resized
            for seed, text in outcome.failures.items():
                print(f"seed {seed}: {text}", flush=True)
    print(f"{len(seeds)} {options.kind}, {resized} runs at other sizes, {len(failed)} failed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
