"""Runs an artifact's probe.so on as many threads as the model uses."""

import ctypes
import os
import re
import time
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

from toolchain.errors import RunError
from toolchain.runtime import abi
from toolchain.trace.profile.roofline import Ceilings, Peak, bandwidth_curve, working_sets

_BITS = {"float64": 64, "bfloat16": 16}
_WINDOW_NS, _WARM_UP_NS = 1_000_000, 3_000_000
_COMPUTE_WINDOWS, _MEMORY_WINDOWS = 40, 4
_SMALLEST_BYTES, _LARGEST_BYTES = 16 << 10, 512 << 20  # for each thread, and in all


def measure_cpu(image: bytes, threads: int, arithmetic: Collection[str], footprint: int) -> Ceilings:
    """Each figure is that of the best window, since whatever else runs on the machine can only lower it."""
    try:
        library = abi.load_image(image)
    except OSError as error:
        raise RunError(f"the artifact's probe does not load: {error}") from error
    threads = min(threads, len(os.sched_getaffinity(0)))
    try:
        with ThreadPoolExecutor(threads) as pool:
            probe = _Probe(library, pool, threads)
            compute = {kind: probe.peak(kind) for kind in arithmetic}
            sizes = working_sets(_SMALLEST_BYTES * threads, footprint, _LARGEST_BYTES)
            memory = np.ones(sizes[-1] + 64, np.uint8)
            start = memory.ctypes.data + -memory.ctypes.data % 64
            bandwidth = bandwidth_curve({size: probe.bandwidth(start, size) for size in sizes})
    finally:
        abi.close_library(library)
    if not bandwidth[-1].bytes_per_s or not all(peak.flops_per_s for peak in compute.values()):
        raise RunError("the machine is too busy")
    return Ceilings(processor_name(), compute, bandwidth)


class _Probe:
    def __init__(self, library: ctypes.CDLL, pool: ThreadPoolExecutor, threads: int) -> None:
        self._library, self._pool, self._threads = library, pool, threads
        self._processors = sorted(os.sched_getaffinity(0))

    def peak(self, arithmetic: str) -> Peak:
        """Types that the processor cannot multiply are widened to float32.

        The best instructions for int8, VNNI and Arm's dot products, do four products where an FMA does one.
        """
        if arithmetic == "int8":
            fma = self.peak("float32")
            return Peak(4 * fma.flops_per_s, f"four times {fma.instructions}")
        function, bits = self._library.tc_model_probe_compute, _BITS.get(arithmetic, 32)
        peaks = [Peak(*self._best(function, _COMPUTE_WINDOWS, lambda _: [bits]))]
        return max([*peaks, self.peak("float32")] if bits == 16 else peaks, key=lambda peak: peak.flops_per_s)

    def bandwidth(self, start: int, size: int) -> float:
        function, each = self._library.tc_model_probe_memory, size // self._threads
        reading, _ = self._best(function, _MEMORY_WINDOWS, lambda k: [start + k * each, each, False])
        copying, _ = self._best(function, _MEMORY_WINDOWS, lambda k: [start + k * each, each, True])
        return max(reading, copying)

    def _best(
        self, function: "ctypes._NamedFuncPointer", windows: int, arguments: Callable[[int], Sequence[int]]
    ) -> tuple[float, str]:
        """Returns the best rate of all threads together, and the instructions that they used."""
        function.restype = ctypes.c_char_p
        best = 0.0
        for scale in (1, 2, 4):
            done = np.zeros((self._threads, windows * scale))
            first_window = time.clock_gettime_ns(time.CLOCK_MONOTONIC) + _WARM_UP_NS * scale
            calls = [[first_window, _WINDOW_NS, len(row), row.ctypes.data, *arguments(k)] for k, row in enumerate(done)]
            instructions, *_ = self._pool.map(self._run, [function] * self._threads, range(self._threads), calls)
            best = max(best, float(done.sum(axis=0).max()))
            # On a busy machine there may have been no window in which all threads ran.
            if instructions is None or (done.any(axis=1).all() and best > 0.9 * done.max(axis=1).sum()):
                break
        return best * 1e9 / _WINDOW_NS, (instructions or b"").decode()

    def _run(self, function: "ctypes._NamedFuncPointer", thread: int, arguments: Sequence[int]) -> bytes | None:
        if self._threads == len(self._processors):  # the scheduler takes longer than a window to spread threads out
            with suppress(OSError):
                os.sched_setaffinity(0, [self._processors[thread]])
        return function(*map(ctypes.c_int64, arguments))


def processor_name() -> str:
    with suppress(OSError):
        if found := re.search(r"^model name\s*: (.+)", Path("/proc/cpuinfo").read_text(errors="replace"), re.MULTILINE):
            return found[1]
    return os.uname().machine
