"""The CUDA driver from Python, for the tools that look at a GPU beside a model: the probe and `tc verify`."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from toolchain.errors import RunError


class Driver:
    """The same library that a model opens. Integers are passed as 64-bit words."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(os.environ.get("TC_CUDA_DRIVER") or "libcuda.so.1")
        except OSError as error:
            raise RunError(f"cannot open the CUDA driver: {error}") from error

    def call(self, name: str, *arguments: Any) -> None:
        words = (ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments)
        if result := getattr(self._library, name)(*words):
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(result, ctypes.byref(text))
            raise RunError(f"{name} failed: {(text.value or b'unknown error').decode(errors='replace')}")

    def get(self, name: str, *arguments: Any) -> int:
        """For a function that returns a number or a handle through its first argument."""
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    @contextmanager
    def primary_context(self, index: int) -> Iterator[int]:
        """Makes the context of GPU number `index` current, and gives that GPU."""
        self.call("cuInit", 0)
        gpu = self.get("cuDeviceGet", index)
        context = self.get("cuDevicePrimaryCtxRetain", gpu)
        try:
            self.call("cuCtxPushCurrent_v2", context)
            try:
                yield gpu
            finally:
                self.get("cuCtxPopCurrent_v2")
        finally:
            self.call("cuDevicePrimaryCtxRelease_v2", gpu)

    def download(self, to: int, source: int, count: int, stream: int) -> None:
        """Copies to the host, after the work that is queued on the stream."""
        self.call("cuMemcpyDtoHAsync_v2", to, source, count, stream)
        self.call("cuStreamSynchronize", stream)
