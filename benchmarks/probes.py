"""Measures the machine's own limits with the loops of probes.cpp: its arithmetic peak and its memory bandwidth."""

import ctypes
import functools
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from toolchain.compiler.codegen.build.native import find_compiler
from toolchain.compiler.codegen.cpp.machines import find_machine


@functools.cache
def _library(arch: str) -> ctypes.CDLL:
    flags = ["-std=c++17", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", *find_machine(arch).flags]
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/probes-{arch}.so"
        subprocess.run([*find_compiler(), *flags, Path(__file__).with_suffix(".cpp"), "-o", path], check=True)
        library = ctypes.CDLL(path)
    library.multiply_add.argtypes, library.multiply_add.restype = [ctypes.c_int64], ctypes.c_double
    library.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64]
    return library


def _best_rate(work: Callable[[int], float], threads: int, tries: int) -> float:
    """`work` takes a thread's number, and says how much it did."""
    rates = []
    with ThreadPoolExecutor(threads) as pool:
        for _ in range(tries):
            start = time.perf_counter()
            rates.append(sum(pool.map(work, range(threads))) / (time.perf_counter() - start))
    return max(rates)


def peak_flops(arch: str, threads: int) -> float:
    """Float32 operations a second."""
    library = _library(arch)
    return _best_rate(lambda _: library.multiply_add(20_000_000), threads, 8)


def read_bandwidth(arch: str, threads: int, size: int) -> float:
    """Bytes a second when `size` bytes are read over and over, in the best of several patterns."""
    library, memory = _library(arch), np.ones(size + 4096, np.uint8)  # NumPy asks for huge pages
    start, share = -(-memory.ctypes.data // 4096) * 4096, size // threads // 4096 * 4096

    def read(streams: int, thread: int) -> float:
        library.read_memory(start + thread * share, share, streams)
        return share

    return max(_best_rate(functools.partial(read, streams), threads, 8) for streams in (1, 2, 4, 8))


@contextmanager
def without_avx512() -> Iterator[None]:
    """Code that asks the processor for its features in here is told that it has no AVX-512."""
    if find_machine(None).name != "avx512":
        yield
        return
    hide = _library("avx2").hide_avx512
    hide.argtypes, hide.restype = [ctypes.c_bool], ctypes.c_bool
    if not hide(True):
        raise RuntimeError("this machine cannot trap CPUID, which is the only way to hold ONNX Runtime to AVX2")
    try:
        yield
    finally:
        hide(False)
