"""`python -m tests.shipping.soak [CALLS LOADS]`: serves two models beside PyTorch, and watches the process grow.

Eight threads make CALLS calls in all (100,000), a tenth of them with bad input. Half the threads have instances of
their own, and the others share a pair. All instances of a model share its weights, which the threads keep swapping,
and they make and close further instances. Then the models are loaded and unloaded LOADS times (1,000).
"""

import ctypes
import gc
import json
import os
import random
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import nn

import toolchain
from samples.transformer import Layer

THREADS, WORDS, LONGEST = 8, 50, 12
# Resident memory varies with fragmentation. The heap in use is exact, but for what malloc caches for each thread.
MOST_GROWTH = {"resident_kib": 4096, "heap_kib": 1024, "objects": 500, "files": 0, "threads": 0, "mappings": 8}


class Heap(ctypes.Structure):
    """glibc's mallinfo2."""

    _fields_ = [(name, ctypes.c_size_t) for name in ("a", "b", "c", "d", "mapped", "f", "g", "used", "i", "j")]


def held():
    gc.collect()
    sys._clear_type_cache()
    heap = ctypes.CFUNCTYPE(Heap)(("mallinfo2", ctypes.pythonapi))()
    return {
        "heap_kib": (heap.mapped + heap.used) // 1024,
        "objects": sys.getallocatedblocks(),
        "resident_kib": int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") // 1024,
        "files": len(os.listdir("/proc/self/fd")),
        "threads": sum(name.read_text() == "tc-worker\n" for name in Path("/proc/self/task").glob("*/comm")),
        "mappings": len(Path("/proc/self/maps").read_text().splitlines()),
    }


def growth(work, count):
    """Of all that a process holds, over `count` rounds. A tenth as many come first, to fill pools and caches."""
    work(count // 10)
    before = held()
    work(count)
    return {name: amount - before[name] for name, amount in held().items()}


class Served:
    def __init__(self, path, width):
        versions = [nn.Sequential(nn.Embedding(WORDS, width), Layer(width, 2)) for _ in range(2)]
        self.module = versions[0].eval().requires_grad_(False)
        self.weights = [version.state_dict() for version in versions]
        self.inputs = [torch.randint(WORDS, (2, length)) for length in range(1, LONGEST + 1)]
        self.answers = [[version(ids).detach().numpy() for version in versions] for ids in self.inputs]
        length = ({1: torch.export.Dim("length", max=LONGEST)},)
        self.path = toolchain.build((self.module, (self.inputs[3],)), path, dynamic_shapes=length, replaceable=True)

    def ask(self, model, rng):
        k = rng.randrange(LONGEST)
        ids = self.inputs[k]
        answer = model(rng.choice([ids, ids.numpy(), np.asfortranarray(ids.numpy())]))
        assert min(np.abs(np.asarray(answer) - one).max() for one in self.answers[k]) < 1e-4

    def swap(self, model, rng):
        with model.new_instance() as other:
            other.load_weights(rng.choice(self.weights))
            self.ask(other, rng)

    def ask_wrongly(self, model, rng):
        ids = rng.choice(self.inputs).numpy()
        wrong, kind = rng.choice(
            [
                (ids + WORDS, IndexError),
                (ids - WORDS, IndexError),
                (ids.astype(np.float32), toolchain.InputError),
                (ids[0], toolchain.InputError),
                (np.zeros((2, rng.randrange(LONGEST + 1, 500)), np.int64), toolchain.InputError),
                (None, toolchain.InputError),
            ]
        )
        try:
            model(wrong)
        except kind:
            return
        raise AssertionError(f"the model took {wrong!r}")


def soak(folder, calls, loads):
    torch.manual_seed(0)
    served = [Served(folder / "a.tc", 8), Served(folder / "b.tc", 16)]
    firsts = [toolchain.load(one.path) for one in served]
    pairs = [[first.new_instance(1 + k % 2) for first in firsts] for k in range(THREADS // 2 + 1)]
    rngs = [random.Random(thread) for thread in range(THREADS)]

    together = threading.Barrier(THREADS)

    def serve(thread, count):
        together.wait()
        models, rng = pairs[min(thread, THREADS // 2)], rngs[thread]
        for call in range(count):
            which = rng.randrange(2)
            one = served[which]
            (one.ask if call % 10 else one.ask_wrongly)(models[which], rng)
            if call % 50 == 2:
                one.swap(models[which], rng)
            if call % 100 == 1:  # on one input: PyTorch keeps buffers for each size that it meets
                assert np.abs(served[0].module(served[0].inputs[5]).numpy() - served[0].answers[5][0]).max() < 1e-4

    def reload(count):
        for k in range(count):
            with toolchain.load(served[k % 2].path, 2) as model:
                served[k % 2].ask(model, rngs[0])
                served[k % 2].ask_wrongly(model, rngs[0])
                served[k % 2].swap(model, rngs[0])

    with ThreadPoolExecutor(THREADS) as pool:
        calling = growth(lambda count: list(pool.map(serve, range(THREADS), [count // THREADS] * THREADS)), calls)
    return {"calls": calling, "loads": growth(reload, loads)}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        grown = soak(Path(scratch), *map(int, sys.argv[1:] or (100_000, 1_000)))
    print(json.dumps(grown))
    limits = {"calls": MOST_GROWTH, "loads": MOST_GROWTH | {"heap_kib": 100}}  # one thread loads
    sys.exit(any(grown[part][name] > most for part in limits for name, most in limits[part].items()))
