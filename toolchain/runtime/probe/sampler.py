"""Samples a running CPU model, and counts the samples in each statement of each launch."""

import ctypes
import os
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import numpy as np

from toolchain.artifact import members
from toolchain.artifact.addresses import RUNTIME, SHARED, AddressTable, decode_addresses
from toolchain.errors import RunError
from toolchain.runtime import abi
from toolchain.runtime.bench import Bench
from toolchain.runtime.model import Model
from toolchain.trace.record.launch import EXTERNAL_KINDS

PERIOD_NS = 397_000  # not round, so that it does not keep step with the model

_CAPACITY, _FRAMES = 1 << 16, 3
_SIGNAL_HANDLER = threading.Lock()  # a process has one

# By handle: the samples at each position among the launch's statements, and at SHARED.
SampleCounts = Mapping[int, Mapping[int, int]]


class _State(ctypes.Structure):
    """`Sampler` of sampler.cpp."""

    _fields_ = (
        ("samples", ctypes.c_void_p),
        ("capacity", ctypes.c_int64),
        ("count", ctypes.c_int64),
        ("code_start", ctypes.c_uint64),
        ("code_end", ctypes.c_uint64),
        ("is_kernel", ctypes.c_char_p),
        ("backtrace", ctypes.c_void_p),
        ("address_of", ctypes.c_void_p),
        ("private", ctypes.c_char * 1024),
    )


def can_sample(model: Model) -> bool:
    return {members.ADDRESSES, members.PROBE} <= model.artifact.members.keys()


def worker_threads() -> set[int]:
    """Returns the ids of the threads of all models in this process."""
    found = set()
    for thread in os.listdir("/proc/self/task"):
        with suppress(OSError):  # it has ended
            if Path("/proc/self/task", thread, "comm").read_bytes() == b"tc-worker\n":
                found.add(int(thread))
    return found


class Sampler:
    """`resources` gets what a signal may still use. Close it after the model, whose threads have then ended."""

    def __init__(self, model: Model, bench: Bench, workers: set[int], resources: ExitStack) -> None:
        self._bench = bench
        self._table = decode_addresses(model.artifact.read(members.ADDRESSES))
        try:
            self._library = abi.load_image(model.artifact.read(members.PROBE))
            unwinder = ctypes.CDLL("libgcc_s.so.1")
        except OSError as error:
            raise RunError(f"the artifact's sampler does not load: {error}") from error
        resources.callback(self._close)
        self._workers = sorted(workers)
        self._samples = np.zeros((_CAPACITY, 1 + _FRAMES), np.int64)
        self._shift = bench.library_address() - self._table.anchor
        self._state = _State(
            samples=self._samples.ctypes.data,
            capacity=_CAPACITY,
            code_start=self._table.starts[0] + self._shift,
            code_end=self._table.starts[-1] + self._shift,
            is_kernel=bytes([0, *(launch.kind not in EXTERNAL_KINDS for launch in model.manifest.launches)]),
            backtrace=ctypes.cast(unwinder._Unwind_Backtrace, ctypes.c_void_p),
            address_of=ctypes.cast(unwinder._Unwind_GetIP, ctypes.c_void_p),
        )

    def _close(self) -> None:
        abi.close_library(self._library)

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Samples the runs that this thread makes in the block."""
        library, state = self._library, ctypes.byref(self._state)
        threads = np.array([threading.get_native_id(), *self._workers], np.int32)
        begin = ctypes.cast(library.tc_model_sampler_launch_begin, abi.LaunchBegin)
        end = ctypes.cast(library.tc_model_sampler_launch_end, abi.LaunchEnd)
        with _SIGNAL_HANDLER, self._bench.native_hooks(begin, end, ctypes.addressof(self._state)):
            try:
                if not library.tc_model_sampler_start(state, threads.ctypes, len(threads), PERIOD_NS):
                    raise RunError("this system gives a thread no timer")
                yield
            finally:
                library.tc_model_sampler_stop(state)

    def run(self, seconds: float) -> SampleCounts:
        """Runs the model for that long, and at least once. Time in which a thread waits for work is left out."""
        deadline = time.perf_counter() + seconds
        with self.sampling():
            self._bench.time()
            while time.perf_counter() < deadline:
                self._bench.time()
        counts: dict[int, Counter[int]] = defaultdict(Counter)
        for handle, *addresses in self._samples[: self._state.count].tolist():
            owner = _owner(self._table, [address - self._shift for address in addresses if address])
            if handle and owner != RUNTIME:
                counts[handle][owner] += 1
        return counts


def _owner(table: AddressTable, stack: list[int]) -> int:
    """Returns the statement that a thread was in, or that called the function that it was in.

    Each address is that of the next instruction: a processor takes an interrupt after the one that it was waiting for.
    """
    owners = [table.owner(address - 1) for address in stack]
    if not owners or owners[0] == RUNTIME:
        return RUNTIME
    return max(next((owner for owner in owners if owner != SHARED), SHARED), SHARED)
