"""Launches compiled kernels on this machine's GPU from Python, and times them as a CUDA graph."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int, c_int64, c_void_p
from pathlib import Path

import torch

from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.triton.compile.cubins import Cubin
from toolchain.compiler.codegen.triton.emit.dependent_launch import Start
from toolchain.errors import BuildError, RunError
from toolchain.runtime.abi import load_image
from toolchain.runtime.cuda_driver import DeviceAttribute, Driver, Grid

Queue = Callable[[], None]  # puts some work on PyTorch's current stream

_RUNTIME_CALLS = Path(__file__).with_name("runtime_calls.cpp")


def load_runtime_calls() -> ctypes.CDLL:
    """Compiles and loads runtime_calls.cpp, and declares its functions."""
    compiled = native.compile_object(_RUNTIME_CALLS.read_text(encoding="utf-8"))
    library = load_image(native.link_library([compiled]))
    signatures = {
        "tc_model_shared_bytes": (c_int, [c_void_p, c_int, c_int, c_int64]),
        "tc_model_configure": (c_int, [c_void_p, c_void_p, c_void_p, c_int, c_int]),
        "tc_model_workspace_bytes": (c_int64, []),
        "tc_model_prepare": (c_void_p, [c_void_p]),
        "tc_model_multiply": (c_int, [c_void_p] * 4),
        "tc_model_release": (None, [c_void_p]),
    }
    for name, (result, arguments) in signatures.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _int64_array(values: Sequence[int]) -> "ctypes.Array[c_int64]":
    return (c_int64 * len(values))(*values)


def _current_stream() -> int:
    return torch.cuda.current_stream().cuda_stream


@contextmanager
def _as_build_errors() -> Iterator[None]:
    try:
        yield
    except RunError as error:
        raise BuildError(f"timing kernels on the GPU failed: {error}") from error


class Launcher:
    """Holds the cubins and the cuBLASLt products that it has loaded on PyTorch's current GPU, until it is closed."""

    def __init__(self) -> None:
        self._runtime = load_runtime_calls()
        # This first allocation also makes the GPU's context current.
        self._workspace = torch.zeros(self._runtime.tc_model_workspace_bytes(), dtype=torch.uint8, device="cuda")
        self._capture_stream = torch.cuda.Stream()
        self._modules: dict[Path, int] = {}
        self._products: dict[tuple[int, ...], int | None] = {}
        with _as_build_errors():
            self._driver = Driver()
            gpu = self._driver.get("cuDeviceGet", torch.cuda.current_device())
            self._multiprocessors = (c_int * 2)(  # a tc::Multiprocessors
                self._driver.attribute(gpu, DeviceAttribute.MULTIPROCESSORS),
                self._driver.attribute(gpu, DeviceAttribute.SHARED_BYTES_PER_MULTIPROCESSOR),
            )

    @_as_build_errors()
    def close(self) -> None:
        torch.cuda.synchronize()
        while self._modules:
            self._driver.call("cuModuleUnload", self._modules.popitem()[1])
        while self._products:
            self._runtime.tc_model_release(self._products.popitem()[1])

    @_as_build_errors()
    def kernel(self, cubin: Cubin, entry: str, grid: Grid, arguments: Sequence[int], start: Start) -> Queue:
        """Returns a launch of the cubin, as the runtime would make it. The last argument is the scratch memory."""
        driver, runtime, gpu = self._driver, self._runtime, self._multiprocessors
        if cubin.path not in self._modules:
            self._modules[cubin.path] = driver.get("cuModuleLoadData", cubin.path.read_bytes())
        function = driver.get("cuModuleGetFunction", self._modules[cubin.path], entry.encode())
        set_attribute = driver.address("cuFuncSetAttribute")
        status = runtime.tc_model_configure(set_attribute, function, gpu, start, cubin.shared_bytes)
        driver.check("cuFuncSetAttribute", status)
        shared_bytes = runtime.tc_model_shared_bytes(
            gpu, start, cubin.shared_bytes, grid if isinstance(grid, int) else grid[0]
        )
        values = [*arguments, 0]  # Triton's last argument is memory for its profiler, which is never used

        @_as_build_errors()
        def queue() -> None:
            driver.launch(function, grid, cubin.threads, values, shared_bytes, _current_stream(), start != Start.AFTER)

        return queue

    def product(self, fields: tuple[int, ...], buffers: Sequence[int]) -> Queue | None:
        """Returns a call of cuBLASLt for that `LibraryProduct`, or None if cuBLASLt is missing or declines."""
        if fields not in self._products:
            self._products[fields] = self._runtime.tc_model_prepare(_int64_array(fields))
        prepared, workspace = self._products[fields], self._workspace.data_ptr()

        def queue() -> None:
            if status := self._runtime.tc_model_multiply(prepared, _int64_array(buffers), workspace, _current_stream()):
                raise BuildError(f"timing kernels on the GPU failed: cuBLASLt gave status {status}")

        return queue if prepared else None

    def record(self, work: Sequence[Queue]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._capture_stream):
            graph.capture_begin(capture_error_mode="relaxed")
            for queue in work:
                queue()
            graph.capture_end()
        return graph

    @staticmethod
    def microseconds(graph: torch.cuda.CUDAGraph, replays: int) -> float:
        """Returns the mean time of a replay. An untimed one goes first, so that the GPU never waits for the host."""
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()
        start.record()
        for _ in range(replays):
            graph.replay()
        stop.record()
        stop.synchronize()
        return 1e3 * start.elapsed_time(stop) / replays
