"""A call of the C interface, prepared once for inputs of given types, shapes and strides, and then made many times."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Sequence

import numpy as np

from toolchain.artifact.elements import ITEM_BYTES
from toolchain.errors import InputError, RunError
from toolchain.runtime import abi
from toolchain.runtime.arrays import AnyArrayKind, Array, Layout, NumpyArrays, TorchArrays, share_memory
from toolchain.runtime.instance import Instance
from toolchain.runtime.torch_profiler import is_recording

_WORDS_PER_TENSOR = ctypes.sizeof(abi.Tensor) // 8
_CUDA_ALIGNMENT = 16

# How a run finds a tensor's address. These are plain tuples, which unpack faster than named ones.
_InputPlan = tuple[int, Callable[[Array], int], int]  # the word to store it in, how to read it, and its alignment
_OutputPlan = tuple[int, Callable[[Array], int], Callable[[], Array]]  # the last one allocates the output


def _layout(tensor: abi.Tensor) -> Layout:
    rank = tensor.rank
    return Layout(abi.DTYPE_NAMES[tensor.dtype], tuple(tensor.shape[:rank]), tuple(tensor.strides[:rank]))


class PreparedCall:
    """Has the model check the inputs' dtypes and shapes once, on construction. It is not thread-safe.

    `tensors`, `layouts` and the positions in `mutated` count the given inputs and then the outputs. Only the addresses
    in `tensors` change from run to run.
    """

    def __init__(
        self, instance: Instance, function: int, inputs: Sequence[Array | None], only_numbers: bool = False
    ) -> None:
        """An optional input that is left out is None in `inputs`. Runs then take only the others.

        `only_numbers` says that the caller passed no array, so the inputs do not decide the kind of the outputs.
        """
        manifest = instance.artifact.manifest
        signature, (lay_out, run) = manifest.functions[function], instance.function_calls(function)
        self._instance = instance
        self._on_gpu = manifest.device != "cpu"
        self._hooks, self._has_fallbacks = instance.hooks, manifest.needs_pytorch
        given = {slot: array for slot, array in enumerate(inputs) if array is not None}
        arrays = list(given.values())
        self._ports = [signature.inputs[slot] for slot in given]
        self.kinds = [self._kind(array, port.name) for array, port in zip(arrays, self._ports, strict=True)]
        self._output_kind = self._choose_output_kind(only_numbers)
        self.returns_torch = isinstance(self._output_kind, TorchArrays)

        # The C interface takes a tensor for every port, and one that is all zeros is left out.
        input_count, output_count = len(signature.inputs), len(signature.outputs)
        table = (abi.Tensor * (input_count + output_count + 1))()  # one spare, so that there is a first output
        slots = [*given, *range(input_count, input_count + output_count)]
        self.tensors = [table[slot] for slot in slots]
        self._describe(arrays)
        first_input, first_output = ctypes.byref(table), ctypes.byref(table[input_count])
        error = ctypes.byref(instance.error)
        if lay_out(first_input, input_count, first_input, first_output, output_count, error):
            raise instance.failure()
        self.layouts = [_layout(tensor) for tensor in self.tensors]
        self.mutated = [k for k, port in enumerate(self._ports) if port.mutated]
        for k in self.mutated:
            self._check_writable(k, arrays[k])

        self.options = abi.RunOptions(
            size=ctypes.sizeof(abi.RunOptions), flags=abi.RUN_WAIT, should_stop=instance.interrupts.should_stop
        )
        tensors = (first_input, input_count, first_output, output_count)
        self._run: Callable[[], int] = functools.partial(run, *tensors, ctypes.byref(self.options), error)
        # A tensor's address is its first word. A store through this view is much quicker than one to a ctypes field.
        self._words = memoryview(table).cast("B").cast("Q")
        self._plan_addresses(arrays, [slot * _WORDS_PER_TENSOR for slot in slots])

    def _plan_addresses(self, arrays: Sequence[Array], words: Sequence[int]) -> None:
        """Decides where each tensor's address will come from, and what is left to do after a run."""
        kind, outputs = self._output_kind, range(len(arrays), len(self.tensors))
        self._inputs: list[_InputPlan] = [
            (words[k], own.address, self._alignment(k)) for k, own in enumerate(self.kinds)
        ]
        self._outputs: list[_OutputPlan] = [(words[k], kind.address, self._allocator(k)) for k in outputs]
        self._current_stream = kind.stream_getter() if isinstance(kind, TorchArrays) and not kind.on_host else None

        self._usable = [self._usable_in_place(k, array) for k, array in enumerate(arrays)]
        # Host memory of a GPU model is staged: it is copied to or from a block of the GPU's.
        self._staged = [self._on_gpu and own.on_host for own in (*self.kinds, *(kind for _ in outputs))]
        self._needs_copies = any(self._staged) or not all(self._usable)
        self.stays_on_gpu = self._on_gpu and not any(self._staged)  # then a run need not wait

        self._flat = [k for k in outputs if self._is_allocated_flat(k)]
        converters = (kind.converter(self.layouts[k].dtype) for k in outputs)
        self._converters = [(position, convert) for position, convert in enumerate(converters) if convert]
        self._needs_finishing = bool(self.mutated or self._flat or self._converters)

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        """Runs the model, and returns fresh outputs. This is the hot path."""
        if self._needs_copies:
            return self._run_with_copies(arrays)
        words = self._words
        for array, (word, address_of, alignment) in zip(arrays, self._inputs):
            address = words[word] = address_of(array)
            if address % alignment:
                return self._run_with_copies(arrays)
        results = []
        for word, address_of, allocate in self._outputs:
            result = allocate()
            words[word] = address_of(result)
            results.append(result)
        if self._current_stream:
            self.options.stream = self._current_stream()
        self.run_in_place()
        return self._finish(arrays, results) if self._needs_finishing else results

    def enqueue(self, arrays: Sequence[Array]) -> list[Array]:
        """Runs the model without waiting for the device, unless results go to the host."""
        self.options.flags = 0 if self.stays_on_gpu else abi.RUN_WAIT
        try:
            return self.run(arrays)
        finally:
            self.options.flags = abi.RUN_WAIT

    def run_in_place(self) -> None:
        """Runs the model on the addresses that are in `tensors`."""
        if self._hooks or is_recording():
            with self._instance.observed(self.options):
                if self._run():
                    raise self._instance.failure()
        elif self._has_fallbacks:
            with self._instance.interrupts.deferred():
                if self._run():
                    raise self._instance.failure()
        elif self._run():
            raise self._instance.failure()

    def _run_with_copies(self, arrays: Sequence[Array]) -> list[Array]:
        """Runs the model on inputs that are strided, misaligned or otherwise unfit, or a GPU model on host data."""
        instance = self._instance
        self._check_overlap(arrays)
        fitted = [self._fitted(k, array) for k, array in enumerate(arrays)]
        results = [allocate() for _, _, allocate in self._outputs]
        addresses = [kind.address(array) for kind, array in zip(self.kinds, fitted)]
        addresses += map(self._output_kind.address, results)
        for k, (tensor, address, staged) in enumerate(zip(self.tensors, addresses, self._staged)):
            tensor.data = instance.block(k, tensor.bytes) if staged else address
            if staged and k < len(arrays):
                instance.call("tc_model_upload", tensor.data, address, tensor.bytes)
        if self._current_stream:
            self.options.stream = self._current_stream()
        self.run_in_place()
        for k in (*self.mutated, *range(len(arrays), len(addresses))):
            if self._staged[k]:
                instance.call("tc_model_download", addresses[k], self.tensors[k].data, _layout(self.tensors[k]).span)
        for k in self.mutated:
            if fitted[k] is not arrays[k]:
                self.kinds[k].copy_back(arrays[k], fitted[k], self.layouts[k].dtype)
        return self._finish(arrays, results)

    def _fitted(self, k: int, array: Array) -> Array:
        """Returns the input itself if the model can read it where it lies, and otherwise a copy."""
        _, address_of, alignment = self._inputs[k]
        if self._usable[k] and address_of(array) % alignment == 0:
            return array
        return self.kinds[k].copy_in(array, self.layouts[k])

    def _finish(self, arrays: Sequence[Array], results: list[Array]) -> list[Array]:
        for k in self.mutated:
            self.kinds[k].mark_written(arrays[k])
        for k in self._flat:
            position = k - len(arrays)
            results[position] = self._output_kind.restride(results[position], _layout(self.tensors[k]))
        for position, convert in self._converters:
            results[position] = convert(results[position])
        return results

    def _kind(self, array: Array, name: str) -> AnyArrayKind:
        if isinstance(array, np.ndarray):
            return NumpyArrays()
        own = f"cuda:{self._instance.device_index}" if self._on_gpu else "cpu"
        if str(array.device) not in ("cpu", own):
            advice = f": load it with device_index={array.device.index}" if self._on_gpu and array.is_cuda else ""
            raise InputError(f"input {name!r} is on {array.device}, but the model runs on {own}{advice}")
        return TorchArrays(array.device)

    def _choose_output_kind(self, only_numbers: bool) -> AnyArrayKind:
        """Outputs follow the inputs: torch before NumPy, and the GPU before the host.

        If the caller passed no array, they are torch's provided that torch is loaded.
        """
        kinds = [kind for kind in self.kinds if isinstance(kind, TorchArrays)]
        if kinds:
            return next((kind for kind in kinds if not kind.on_host), kinds[0])
        if not only_numbers or (torch := sys.modules.get("torch")) is None:
            return NumpyArrays()
        if self._on_gpu and torch.cuda.is_available():
            return TorchArrays(f"cuda:{self._instance.device_index}")
        return TorchArrays("cpu")

    def _describe(self, arrays: Sequence[Array]) -> None:
        """Writes the inputs' dtypes and shapes into `tensors`."""
        for tensor, array, kind, port in zip(self.tensors, arrays, self.kinds, self._ports):
            dtype = kind.dtype(array, port.dtype)
            if dtype != port.dtype:
                raise InputError(
                    f"input {port.name!r} has dtype {dtype}, but the model takes {port.dtype}: "
                    f"convert it with {kind.conversion(port.dtype)}"
                )
            tensor.dtype, tensor.rank = abi.DTYPE_CODES[dtype], array.ndim
            for d, extent in enumerate(array.shape[: abi.MAX_RANK]):
                tensor.shape[d] = extent

    def _usable_in_place(self, k: int, array: Array) -> bool:
        layout, kind = self.layouts[k], self.kinds[k]
        pairs = zip(layout.shape, kind.byte_strides(array), layout.strides)
        fits = all(extent == 1 or given == wanted * ITEM_BYTES[layout.dtype] for extent, given, wanted in pairs)
        return kind.holds_plain(array, layout.dtype) and (fits or 0 in layout.shape)

    def _alignment(self, k: int) -> int:
        return ITEM_BYTES[self.layouts[k].dtype] if self.kinds[k].on_host else _CUDA_ALIGNMENT

    def _is_allocated_flat(self, k: int) -> bool:
        """An output whose size depends on the data gets room for its upper bound, and its shape after the run."""
        layout = self.layouts[k]
        return abi.DYNAMIC in layout.shape + layout.strides or layout.span < self.tensors[k].bytes

    def _allocator(self, k: int) -> Callable[[], Array]:
        layout = self.layouts[k]
        if self.tensors[k].bytes < 0:
            raise RunError("the model's outputs are too large at these sizes")
        if self._is_allocated_flat(k):
            item_bytes = ITEM_BYTES[layout.dtype]
            elements = (self.tensors[k].bytes + item_bytes - 1) // item_bytes
            layout = Layout(layout.dtype, (elements,), (1,))
        return self._output_kind.allocator(layout)

    def _check_writable(self, k: int, array: Array) -> None:
        name, kind = self._ports[k].name, self.kinds[k]
        if not kind.is_writable(array):
            raise InputError(f"the model writes to input {name!r}, which is read-only")
        if 0 not in array.shape and any(n > 1 and step == 0 for n, step in zip(array.shape, kind.byte_strides(array))):
            raise InputError(f"the model writes to input {name!r}, whose elements share memory: pass a copy")

    def _check_overlap(self, arrays: Sequence[Array]) -> None:
        """The library checks this too, but it would see only the copies."""
        for k in self.mutated:
            for j, other in enumerate(arrays):
                if j != k and share_memory(arrays[k], self.kinds[k], other, self.kinds[j]):
                    written, shared = self._ports[k].name, self._ports[j].name
                    raise InputError(
                        f"the model writes to input {written!r}, which shares memory with input {shared!r}"
                    )
