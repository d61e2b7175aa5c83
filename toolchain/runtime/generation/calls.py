"""Calls the functions of generation on small inputs from the host, and leaves their results on the device."""

import ctypes
from collections import Counter
from collections.abc import Callable

import numpy as np

from toolchain.artifact.tensor_files.formats import StoredTensor
from toolchain.runtime import abi
from toolchain.runtime.calls import PreparedCall
from toolchain.runtime.instance import Instance
from toolchain.runtime.named_tensors import NamedTensors

_TOKENS = "generation.tokens"


class LaunchLog:
    """The calls of each function, and the runs and the time of each launch, added up."""

    def __init__(self) -> None:
        self.calls: Counter[str] = Counter()
        self.runs: Counter[str] = Counter()
        self.microseconds: dict[str, float] = {}
        self.callback = abi.Profiler(self._record)

    def _record(self, user: None, handle: int, key: bytes, count: int, microseconds: float) -> None:
        name = key.decode()
        self.runs[name] += count
        self.microseconds[name] = self.microseconds.get(name, 0.0) + microseconds


class Calls:
    """The caller holds the model's lock. On a GPU a call only queues its work."""

    def __init__(self, instance: Instance, log: LaunchLog | None = None) -> None:
        self._instance, self._log = instance, log
        manifest = instance.artifact.manifest
        self.functions = {function.name: function for function in manifest.functions}
        (shape,) = (buffer.shape for buffer in manifest.state if buffer.name == _TOKENS)
        self._tokens = np.empty(shape, np.int32)
        self._token_table = NamedTensors({_TOKENS: StoredTensor("int32", self._tokens)})

    def bound(self, name: str, **inputs: object) -> Callable[[], None]:
        """Puts the inputs on the device, and returns what calls the function on them, until it is bound again."""
        instance, ports = self._instance, self.functions[name].inputs
        arrays = [np.asarray(inputs[port.name], port.dtype, order="C") for port in ports]
        call = PreparedCall(instance, list(self.functions).index(name), arrays)
        for k, tensor in enumerate(call.tensors):
            tensor.data = instance.block((name, k), max(tensor.bytes, 1))
        for tensor, array in zip(call.tensors, arrays):
            instance.call("tc_model_upload", tensor.data, array.ctypes.data, array.nbytes)
        call.options.flags = 0
        if (log := self._log) is None:
            return call.run_in_place
        call.options.profiler = log.callback

        def counted() -> None:
            log.calls[name] += 1
            call.run_in_place()

        return counted

    def logits(self, name: str, shape: tuple[int, int]) -> np.ndarray:
        """Returns the result of the last call of `prefill` or `decode`."""
        logits = np.empty(shape, np.float32)
        address = self._instance.block((name, len(self.functions[name].inputs)), logits.nbytes)
        self._instance.call("tc_model_download", logits.ctypes.data, ctypes.c_void_p(address), logits.nbytes)
        return logits

    def tokens(self) -> np.ndarray:
        """Waits for the device, and returns the token in each row and slot."""
        self._instance.call("tc_model_wait")
        self._instance.call("tc_model_read_state", *self._token_table.arguments)
        return self._tokens
