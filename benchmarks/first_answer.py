"""A server's life in short: load a package, answer once, answer again. It imports only what the contender needs.

Arguments: CONTENDER PACKAGE THREADS INPUT.npy...
It prints the system's monotonic clock at the first answer, and its peak resident bytes.
"""

import re
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks.peers import LOADERS, Runner


def _load(contender: str, package: str, threads: int) -> Runner:
    if contender in LOADERS:
        return LOADERS[contender](package, threads)
    if contender == "aoti":
        import torch

        torch.set_num_threads(threads)
        peer = torch._inductor.aoti_load_package(package)
        return lambda arrays: peer(*map(torch.from_numpy, arrays))
    import toolchain

    model = toolchain.load(package, threads=threads)
    return lambda arrays: model(*arrays)


def main(contender: str, package: str, threads: str, *inputs: str) -> None:
    arrays = [np.load(path) for path in inputs]
    run = _load(contender, package, int(threads))
    run(arrays)
    answered = time.monotonic()
    for _ in range(2):
        run(arrays)
    (peak,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    print(answered, int(peak) * 1024)


if __name__ == "__main__":
    main(*sys.argv[1:])
