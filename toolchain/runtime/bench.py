"""Timing and profiling of the bare C call, on inputs that already lie in the device's memory."""

from __future__ import annotations

import ctypes
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

from toolchain.errors import RunError
from toolchain.runtime import abi
from toolchain.runtime.arrays import Array
from toolchain.runtime.calls import PreparedCall
from toolchain.runtime.instance import Instance

if TYPE_CHECKING:
    import torch


class LaunchTime(NamedTuple):
    """A launch site in one run. Inside a loop it may run several times, and `microseconds` is their sum."""

    count: int  # type: ignore[assignment]
    microseconds: float


class Bench:
    """A context manager. Every run starts from the initial state and the given inputs, and leaving resets the state."""

    def __init__(
        self, instance: Instance, function: int, lock: Callable[[], threading.RLock], inputs: Sequence[Array | None]
    ) -> None:
        self._instance, self._lock, self._open = instance, lock, True
        call = self._call = PreparedCall(instance, function, inputs)
        arrays = [array for array in inputs if array is not None]
        copies = [kind.copy_in(array, layout) for array, kind, layout in zip(arrays, call.kinds, call.layouts)]
        self._host_copies = [copy if kind.on_host else _to_host(copy) for copy, kind in zip(copies, call.kinds)]
        self._block_names = [(id(self), k) for k in range(len(call.layouts))]
        for name, tensor in zip(self._block_names, call.tensors):
            tensor.data = instance.block(name, tensor.bytes)
        self._upload(range(len(arrays)))

    def __enter__(self) -> Bench:
        return self

    def __exit__(self, *error: object) -> None:
        with self._lock():
            self._open = False
            for name in self._block_names:
                self._instance.release(name)
            if not self._instance.closed:
                self._instance.call("tc_model_reset")

    def time(self) -> float:
        """Returns the seconds that one run takes, with the wait for the device."""
        with self._lock():
            self._restore_start()
            start = time.perf_counter()
            self._call.run_in_place()
            return time.perf_counter() - start

    def profile(self) -> dict[str, LaunchTime]:
        """Returns the launches that one run made, by key, in the order of their handles."""
        times: dict[str, LaunchTime] = {}

        def record(user: None, handle: int, key: bytes, count: int, microseconds: float) -> None:
            times[key.decode()] = LaunchTime(count, microseconds)

        with self._lock():
            self._restore_start()
            self._call.options.profiler = abi.Profiler(record)
            try:
                self._call.run_in_place()
            finally:
                self._call.options.profiler = abi.Profiler()
        return times

    @contextmanager
    def native_hooks(self, begin: object, end: object, user: int) -> Iterator[None]:
        """Runs in the block call these C functions around each launch."""
        options = self._call.options
        options.launch_begin, options.launch_end, options.launch_user = begin, end, user
        try:
            yield
        finally:
            options.launch_begin, options.launch_end, options.launch_user = abi.LaunchBegin(), abi.LaunchEnd(), None

    def library_address(self) -> int:
        """Returns the address of `tc_abi_version`, which shows where the model's library lies."""
        return ctypes.cast(self._instance.library.tc_abi_version, ctypes.c_void_p).value or 0

    @property
    def timing_method(self) -> str:
        """How the last profile was timed, in words."""
        with self._lock():
            self._check_open()
            return self._instance.library.tc_model_timing_method(self._instance.handle).decode()

    def _check_open(self) -> None:
        if not self._open or self._instance.closed:
            raise RunError("the bench or its model has been closed")

    def _restore_start(self) -> None:
        self._check_open()
        if self._instance.artifact.manifest.state_bytes:
            self._instance.call("tc_model_reset")
        self._upload(self._call.mutated)

    def _upload(self, positions: Sequence[int]) -> None:
        for k in positions:
            tensor = self._call.tensors[k]
            source = self._call.kinds[k].address(self._host_copies[k])
            self._instance.call("tc_model_upload", tensor.data, source, tensor.bytes)


def _to_host(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a CUDA tensor to the host, with exactly its strides."""
    return tensor.new_empty_strided(tensor.shape, tensor.stride(), device="cpu").copy_(tensor)
