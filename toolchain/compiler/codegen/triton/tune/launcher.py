"""Launches compiled kernels on this machine's GPU from Python, and times them as a CUDA graph."""

import ctypes
import tempfile
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.triton.compile.cubins import Cubin
from toolchain.compiler.codegen.triton.emit.dependent_launch import Start
from toolchain.errors import BuildError

Queue = Callable[[], None]  # puts some work on PyTorch's current stream

_DYNAMIC_SHARED, _CARVE_OUT, _OVERLAP = 8, 9, 6  # the driver's numbers for these attributes
_LIBRARY_WORKSPACE_BYTES = 4 << 20
_LIBRARY_SOURCE = """#include "cuda_blas.cpp"
#define EXPORTED extern "C" __attribute__((visibility("default")))
EXPORTED void* tc_model_prepare(const tc::LibraryProduct* product) { return tc::prepare_product(*product); }
EXPORTED int tc_model_multiply(tc::PreparedProduct* p, const uint64_t* buffers, void* workspace, void* stream) {
  return tc::run_product(p, buffers, workspace, stream);
}
EXPORTED void tc_model_release(tc::PreparedProduct* p) { tc::release_product(p); }
"""


class _Config(ctypes.Structure):  # CUlaunchConfig
    _fields_ = (
        ("shape", ctypes.c_uint * 7),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


def _numbers(values: Sequence[int]) -> "ctypes.Array[ctypes.c_int64]":
    return (ctypes.c_int64 * len(values))(*values)


def _stream() -> ctypes.c_void_p:
    return ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)


class Card:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._workspace = torch.zeros(_LIBRARY_WORKSPACE_BYTES, dtype=torch.uint8, device="cuda")  # sets the context
        self._modules: dict[Path, ctypes.c_void_p] = {}
        self._products: dict[tuple[int, ...], ctypes.c_void_p] = {}
        self._side = torch.cuda.Stream()

    def close(self) -> None:
        torch.cuda.synchronize()
        while self._modules:
            self._call("cuModuleUnload", self._modules.popitem()[1])
        while self._products:
            self._library.tc_model_release(self._products.popitem()[1])

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise BuildError(f"timing kernels on the GPU failed: {name} gave CUDA error {status}")

    def kernel(self, cubin: Cubin, entry: str, grid: int, arguments: Sequence[int], start: Start) -> Queue:
        """`arguments` end with the address of the scratch memory."""
        if cubin.path not in self._modules:
            module = ctypes.c_void_p()
            self._call("cuModuleLoadData", ctypes.byref(module), cubin.path.read_bytes())
            self._modules[cubin.path] = module
        function = ctypes.c_void_p()
        self._call("cuModuleGetFunction", ctypes.byref(function), self._modules[cubin.path], entry.encode())
        card = torch.cuda.get_device_properties()
        padded = max(cubin.shared_bytes, card.shared_memory_per_multiprocessor // 2)
        shared = padded if start is Start.EARLY_SPREAD and grid <= card.multi_processor_count else cubin.shared_bytes
        self._call("cuFuncSetAttribute", function, _DYNAMIC_SHARED, padded)
        if start >= Start.EARLY_BESIDE:
            self._call("cuFuncSetAttribute", function, _CARVE_OUT, 100)
        values, attribute = _numbers([*arguments, 0]), _numbers([_OVERLAP, 1, *[0] * 7])

        def queue() -> None:
            pointers = _numbers([ctypes.addressof(values) + 8 * k for k in range(len(values))])
            shape = (grid, 1, 1, cubin.threads, 1, 1, shared)
            config = _Config(shape, _stream(), ctypes.addressof(attribute), start is not Start.AFTER)
            self._call("cuLaunchKernelEx", ctypes.byref(config), function, pointers, None)

        return queue

    @cached_property
    def _library(self) -> ctypes.CDLL:
        """The runtime's own calls of cuBLASLt."""
        with tempfile.NamedTemporaryFile(prefix="tc-blas-", suffix=".so") as file:
            Path(file.name).write_bytes(native.link_library([native.compile_object(_LIBRARY_SOURCE)]))
            library = ctypes.CDLL(file.name)
        library.tc_model_prepare.restype = ctypes.c_void_p
        return library

    def product(self, fields: tuple[int, ...], buffers: Sequence[int]) -> Queue | None:
        """A `LibraryProduct`, or None if cuBLASLt is missing or does not take it."""
        if fields not in self._products:
            self._products[fields] = ctypes.c_void_p(self._library.tc_model_prepare(_numbers(fields)))
        prepared, workspace = self._products[fields], ctypes.c_void_p(self._workspace.data_ptr())

        def queue() -> None:
            if status := self._library.tc_model_multiply(prepared, _numbers(buffers), workspace, _stream()):
                raise BuildError(f"timing kernels on the GPU failed: cuBLASLt gave status {status}")

        return queue if prepared else None

    def record(self, work: Sequence[Queue]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._side):
            graph.capture_begin(capture_error_mode="relaxed")
            for queue in work:
                queue()
            graph.capture_end()
        return graph

    @staticmethod
    def microseconds(graph: torch.cuda.CUDAGraph, replays: int) -> float:
        """The mean time of a replay. One more goes first, so that the GPU never waits for the host."""
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        stop.record()
        stop.synchronize()
        return 1e3 * start.elapsed_time(stop) / replays
