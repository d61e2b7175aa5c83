"""The only binding of the CUDA driver in Python. It serves the probe, the tuner, `tc verify` and `tc doctor`."""

import ctypes
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from types import MappingProxyType
from typing import NamedTuple

from toolchain.errors import RunError

Grid = int | tuple[int, int, int]

_DEPENDENT_LAUNCH = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


class CudaRelease(NamedTuple):
    major: int
    minor: int

    @property
    def number(self) -> int:
        """The release as cuDriverGetVersion reports it."""
        return 1000 * self.major + 10 * self.minor

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"

    def described(self) -> str:
        """Names the release, with the first release of NVIDIA's driver that supports it if that is known."""
        driver = _DRIVER_RELEASES.get(self)
        return f"CUDA {self} or newer" + (f" (release {driver} or later)" if driver else "")


OLDEST_DRIVER = CudaRelease(12, 3)  # the first with all the calls that the runtime makes
_DRIVER_RELEASES = MappingProxyType({OLDEST_DRIVER: 545, CudaRelease(13, 0): 580})


class DeviceAttribute(IntEnum):
    MULTIPROCESSORS = 16
    CAPABILITY_MAJOR = 75
    CAPABILITY_MINOR = 76
    SHARED_BYTES_PER_MULTIPROCESSOR = 81


class _LaunchConfig(ctypes.Structure):  # CUlaunchConfig
    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class Driver:
    """Opens the same library as a model does: $TC_CUDA_DRIVER, or else libcuda.so.1. Every failure is a RunError."""

    def __init__(self) -> None:
        try:
            self._library = ctypes.CDLL(os.environ.get("TC_CUDA_DRIVER") or "libcuda.so.1")
        except OSError as error:
            raise RunError(f"cannot open the CUDA driver: {error}") from error

    def call(self, name: str, *arguments: object) -> None:
        """Integers are passed as 64-bit words, and anything else as ctypes passes it."""
        words = (ctypes.c_uint64(x) if isinstance(x, int) else x for x in arguments)
        self.check(name, getattr(self._library, name)(*words))

    def address(self, name: str) -> ctypes.c_void_p:
        """Returns the address of one of the driver's functions, for native code to call."""
        return ctypes.cast(getattr(self._library, name), ctypes.c_void_p)

    def check(self, name: str, result: int) -> None:
        """Raises if `result`, which the function of that name returned, is an error."""
        if result:
            text = ctypes.c_char_p()
            self._library.cuGetErrorString(result, ctypes.byref(text))
            raise RunError(f"{name} failed: {(text.value or b'unknown error').decode(errors='replace')}")

    def get(self, name: str, *arguments: object) -> int:
        """Calls a function that returns a number or a handle through its first argument, and returns that."""
        result = ctypes.c_uint64()
        self.call(name, ctypes.byref(result), *arguments)
        return result.value

    def release(self) -> CudaRelease:
        """Returns the newest CUDA release that the driver supports."""
        number = self.get("cuDriverGetVersion")
        return CudaRelease(number // 1000, number % 1000 // 10)

    def name(self, gpu: int) -> str:
        name = ctypes.create_string_buffer(256)
        self.call("cuDeviceGetName", name, len(name), gpu)
        return name.value.decode(errors="replace")

    def attribute(self, gpu: int, which: DeviceAttribute) -> int:
        return self.get("cuDeviceGetAttribute", which, gpu)

    def capability(self, gpu: int) -> int:
        """Returns the compute capability as one number: 90 for sm_90."""
        major = self.attribute(gpu, DeviceAttribute.CAPABILITY_MAJOR)
        return 10 * major + self.attribute(gpu, DeviceAttribute.CAPABILITY_MINOR)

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

    def launch(
        self,
        function: int,
        blocks: Grid,
        threads: int,
        arguments: Sequence[int],
        shared_bytes: int = 0,
        stream: int = 0,
        dependent: bool = False,
    ) -> None:
        """Queues a kernel. `dependent` makes it a programmatic dependent launch, which may start early."""
        values = (ctypes.c_int64 * len(arguments))(*arguments)
        pointers = (ctypes.c_void_p * len(values))(*(ctypes.addressof(values) + 8 * k for k in range(len(values))))
        attribute = (ctypes.c_int64 * 9)(_DEPENDENT_LAUNCH, 1)  # a CUlaunchAttribute: its id, then its value
        config = _LaunchConfig(
            (blocks, 1, 1) if isinstance(blocks, int) else blocks,
            (threads, 1, 1),
            shared_bytes,
            stream,
            ctypes.addressof(attribute),
            int(dependent),
        )
        self.call("cuLaunchKernelEx", ctypes.byref(config), function, pointers, 0)

    def download(self, to: int, source: int, count: int, stream: int) -> None:
        """Copies to the host, after the work that is queued on the stream."""
        self.call("cuMemcpyDtoHAsync_v2", to, source, count, stream)
        self.call("cuStreamSynchronize", stream)
