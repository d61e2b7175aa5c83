"""A call of the C interface, prepared once for inputs of given types, shapes and strides, and then made many times."""

import ctypes
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from toolchain.artifact.elements import ITEM_BYTES
from toolchain.errors import InputError, RunError
from toolchain.runtime import abi
from toolchain.runtime.arrays import Arrays, Layout, NumpyArrays, TorchArrays, share_memory
from toolchain.runtime.instance import Instance
from toolchain.runtime.torch_profiler import is_recording

_WORDS_PER_TENSOR = ctypes.sizeof(abi.Tensor) // 8
_CUDA_ALIGNMENT = 16


def _layout(tensor: abi.Tensor) -> Layout:
    rank = tensor.rank
    return Layout(abi.DTYPE_NAMES[tensor.dtype], tuple(tensor.shape[:rank]), tuple(tensor.strides[:rank]))


class Call:
    """Has the model check the inputs' dtypes and shapes when it is made. Not thread-safe.

    `tensors` holds the given inputs and then the outputs, with all but their addresses filled in.
    """

    def __init__(self, instance: Instance, leaves: Sequence[Any], only_numbers: bool = False) -> None:
        """A leaf is None for an optional input that is left out. Calls then take only the other leaves.

        `only_numbers`: the caller passed no array, so the leaves say nothing about the kind of results.
        """
        manifest = instance.artifact.manifest
        self._instance = instance
        given = [k for k, leaf in enumerate(leaves) if leaf is not None]
        leaves = [leaves[k] for k in given]
        self._ports = [manifest.inputs[k] for k in given]
        self._on_gpu = manifest.device != "cpu"
        self.kinds = [self._kind(leaf, port.name) for leaf, port in zip(leaves, self._ports, strict=True)]
        self._results = self._kind_of_results(only_numbers)
        self.from_torch = isinstance(self._results, TorchArrays)

        count, total = len(leaves), len(leaves) + len(manifest.outputs)
        input_count, output_count = len(manifest.inputs), len(manifest.outputs)
        table = (abi.Tensor * (input_count + output_count + 1))()  # one spare, so that there is a first output
        slots = [*given, *range(input_count, input_count + output_count)]
        self.tensors = [table[slot] for slot in slots]
        self.options = abi.RunOptions(
            size=ctypes.sizeof(abi.RunOptions), flags=abi.RUN_WAIT, should_stop=instance.interrupts.should_stop
        )
        inputs, outputs, error = ctypes.byref(table), ctypes.byref(table[input_count]), ctypes.byref(instance.error)
        self._describe(leaves)
        if instance.library.tc_model_layout(inputs, input_count, inputs, outputs, output_count, error):
            raise instance.failure()
        self.layouts = [_layout(tensor) for tensor in self.tensors]
        self.mutated = [k for k, port in enumerate(self._ports) if port.mutated]
        for k in self.mutated:
            self._check_writable(k, leaves[k])

        self._run, self._hooks = instance.library.tc_model_run, instance.hooks
        self._has_fallbacks = manifest.needs_pytorch
        self._arguments = (
            instance.handle,
            inputs,
            input_count,
            outputs,
            output_count,
            ctypes.byref(self.options),
            error,
        )
        self._words = memoryview(table).cast("B").cast("Q")  # much quicker to store to than a ctypes field
        self._stream = (
            self._results.stream_getter()
            if isinstance(self._results, TorchArrays) and not self._results.on_host
            else None
        )
        self._usable = [self._usable_in_place(k, leaf) for k, leaf in enumerate(leaves)]
        self._inputs = [
            (slots[k] * _WORDS_PER_TENSOR, kind.address, self._alignment(k)) for k, kind in enumerate(self.kinds)
        ]
        self._staged = [self._on_gpu and kind.on_host for kind in (*self.kinds, *[self._results] * (total - count))]
        self._direct = all(self._usable) and not any(self._staged)
        self.on_device = self._on_gpu and not any(self._staged)  # so a call need not wait
        self._outputs = [(slots[k] * _WORDS_PER_TENSOR, self._allocator(k)) for k in range(count, total)]
        self._flat = [k for k in range(count, total) if self._is_allocated_flat(k)]
        converters = (self._results.converter(port.dtype) for port in manifest.outputs)
        self._converters = [(k, convert) for k, convert in enumerate(converters) if convert]
        self._needs_finishing = bool(self.mutated or self._flat or self._converters)

    def __call__(self, leaves: Sequence[Any]) -> list[Any]:
        """Runs the model, and returns fresh outputs. This is the hot path."""
        if not self._direct:
            return self._run_with_copies(leaves)
        words = self._words
        for leaf, (word, address, alignment) in zip(leaves, self._inputs):
            pointer = words[word] = address(leaf)
            if pointer % alignment:
                return self._run_with_copies(leaves)
        results = []
        address = self._results.address
        for word, allocate in self._outputs:
            result = allocate()
            words[word] = address(result)
            results.append(result)
        if self._stream:
            self.options.stream = self._stream()
        self.run_in_place()
        return self._finish(leaves, results) if self._needs_finishing else results

    def enqueue(self, leaves: Sequence[Any]) -> list[Any]:
        """Does not wait for the device, unless results go to the host."""
        self.options.flags = 0 if self.on_device else abi.RUN_WAIT
        try:
            return self(leaves)
        finally:
            self.options.flags = abi.RUN_WAIT

    def run_in_place(self) -> None:
        """Runs the model on the addresses that are in `tensors`."""
        if self._hooks or is_recording():
            with self._instance.observed(self.options):
                if self._run(*self._arguments):
                    raise self._instance.failure()
        elif self._has_fallbacks:
            with self._instance.interrupts.deferred():
                if self._run(*self._arguments):
                    raise self._instance.failure()
        elif self._run(*self._arguments):
            raise self._instance.failure()

    def _run_with_copies(self, leaves: Sequence[Any]) -> list[Any]:
        """For inputs that are strided, misaligned or otherwise unfit, and for host data of a GPU model."""
        instance = self._instance
        self._check_overlap(leaves)
        arrays = [
            leaf if usable and address(leaf) % alignment == 0 else kind.copy_in(leaf, layout)
            for leaf, kind, layout, usable, (_, address, alignment) in zip(
                leaves, self.kinds, self.layouts, self._usable, self._inputs
            )
        ]
        results = [allocate() for _, allocate in self._outputs]
        own = [kind.address(array) for kind, array in zip(self.kinds, arrays)] + list(
            map(self._results.address, results)
        )
        for k, (address, staged) in enumerate(zip(own, self._staged)):
            tensor = self.tensors[k]
            tensor.data = instance.block(k, tensor.bytes) if staged else address
            if staged and k < len(leaves):
                instance.call("tc_model_upload", tensor.data, address, tensor.bytes)
        if self._stream:
            self.options.stream = self._stream()
        self.run_in_place()
        for k in (*self.mutated, *range(len(leaves), len(own))):
            if self._staged[k]:
                instance.call("tc_model_download", own[k], self.tensors[k].data, _layout(self.tensors[k]).span)
        for k in self.mutated:
            if arrays[k] is not leaves[k]:
                self.kinds[k].copy_back(leaves[k], arrays[k], self.layouts[k].dtype)
        return self._finish(leaves, results)

    def _finish(self, leaves: Sequence[Any], results: list[Any]) -> list[Any]:
        for k in self.mutated:
            self.kinds[k].mark_written(leaves[k])
        for k in self._flat:
            results[k - len(leaves)] = self._results.restride(results[k - len(leaves)], _layout(self.tensors[k]))
        for k, convert in self._converters:
            results[k] = convert(results[k])
        return results

    def _kind(self, leaf: Any, name: str) -> Arrays:
        if isinstance(leaf, np.ndarray):
            return NumpyArrays()
        own = f"cuda:{self._instance.device_index}" if self._on_gpu else "cpu"
        if str(leaf.device) not in ("cpu", own):
            advice = f": load it with device_index={leaf.device.index}" if self._on_gpu and leaf.is_cuda else ""
            raise InputError(f"input {name!r} is on {leaf.device}, but the model runs on {own}{advice}")
        return TorchArrays(leaf.device)

    def _kind_of_results(self, only_numbers: bool) -> Arrays:
        """Like the inputs: torch before NumPy, and the GPU before the host. With no array to go by, torch if loaded."""
        kinds = [kind for kind in self.kinds if isinstance(kind, TorchArrays)]
        if kinds:
            return min(kinds, key=lambda kind: kind.on_host)
        if not only_numbers or (torch := sys.modules.get("torch")) is None:
            return NumpyArrays()
        return TorchArrays(
            f"cuda:{self._instance.device_index}" if self._on_gpu and torch.cuda.is_available() else "cpu"
        )

    def _describe(self, leaves: Sequence[Any]) -> None:
        for tensor, leaf, kind, port in zip(self.tensors, leaves, self.kinds, self._ports):
            dtype = kind.dtype(leaf, port.dtype)
            if dtype != port.dtype:
                raise InputError(
                    f"input {port.name!r} has dtype {dtype}, but the model takes {port.dtype}: "
                    f"convert it with {kind.conversion(port.dtype)}"
                )
            tensor.dtype, tensor.rank = abi.DTYPE_CODES[dtype], leaf.ndim
            for d, extent in enumerate(leaf.shape[: abi.MAX_RANK]):
                tensor.shape[d] = extent

    def _usable_in_place(self, k: int, leaf: Any) -> bool:
        layout, kind = self.layouts[k], self.kinds[k]
        pairs = zip(layout.shape, kind.byte_strides(leaf), layout.strides)
        fits = all(extent == 1 or given == wanted * ITEM_BYTES[layout.dtype] for extent, given, wanted in pairs)
        return kind.holds_plain(leaf, layout.dtype) and (fits or 0 in layout.shape)

    def _alignment(self, k: int) -> int:
        return ITEM_BYTES[self.layouts[k].dtype] if self.kinds[k].on_host else _CUDA_ALIGNMENT

    def _is_allocated_flat(self, k: int) -> bool:
        layout = self.layouts[k]
        return abi.DYNAMIC in layout.shape + layout.strides or layout.span < self.tensors[k].bytes

    def _allocator(self, k: int) -> Callable[[], Any]:
        layout = self.layouts[k]
        if self.tensors[k].bytes < 0:
            raise RunError("the model's outputs are too large at these sizes")
        if self._is_allocated_flat(k):
            layout = Layout(layout.dtype, (-(-self.tensors[k].bytes // ITEM_BYTES[layout.dtype]),), (1,))
        return self._results.allocator(layout)

    def _check_writable(self, k: int, leaf: Any) -> None:
        name, kind = self._ports[k].name, self.kinds[k]
        if not kind.is_writable(leaf):
            raise InputError(f"the model writes to input {name!r}, which is read-only")
        if 0 not in leaf.shape and any(n > 1 and step == 0 for n, step in zip(leaf.shape, kind.byte_strides(leaf))):
            raise InputError(f"the model writes to input {name!r}, whose elements share memory: pass a copy")

    def _check_overlap(self, leaves: Sequence[Any]) -> None:
        """The library checks this too, but it would see only the copies."""
        for k in self.mutated:
            for j, other in enumerate(leaves):
                if j != k and share_memory(leaves[k], self.kinds[k], other, self.kinds[j]):
                    written, shared = self._ports[k].name, self._ports[j].name
                    raise InputError(
                        f"the model writes to input {written!r}, which shares memory with input {shared!r}"
                    )
