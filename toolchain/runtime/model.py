"""Loads an artifact and calls it like the original model. Imports neither torch nor triton."""

import numbers
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from numpy import ndarray

from toolchain.artifact.manifest import Port
from toolchain.artifact.reader import Artifact
from toolchain.errors import InputError, RunError
from toolchain.runtime import abi
from toolchain.runtime.arrays import as_array
from toolchain.runtime.call_structure import Arguments, Builder, result_builder
from toolchain.runtime.calls import Call
from toolchain.runtime.hooks import Hook, Hooks
from toolchain.runtime.instance import Instance

if TYPE_CHECKING:
    from toolchain.runtime.bench import Bench

_MOST_PREPARED_CALLS = 1024
_MOST_THREADS = 4096


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    device_index: int | None = None,
    verify: bool = True,
    copy_weights: bool = False,
    cuda_graphs: bool = True,
) -> "Model":
    """Loads an artifact. It holds native code, so load only those that you trust.

    threads: on the CPU; by default every processor that the process may use.
    device_index: which GPU; by default torch's current one if torch is using CUDA, else 0.
    verify: checks the weights against their checksum. The library is always checked.
    copy_weights: on the CPU, reads large weights into private huge pages instead of mapping the file.
    cuda_graphs: replays the launches as a CUDA graph.
    """
    if threads is not None and not (isinstance(threads, numbers.Integral) and 1 <= threads <= _MOST_THREADS):
        raise ValueError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}")
    if device_index is not None and not (isinstance(device_index, numbers.Integral) and 0 <= device_index < 2**31):
        raise ValueError(f"device_index must be a whole number from 0, not {device_index!r}")
    flags = abi.CREATE_COPY_WEIGHTS * bool(copy_weights) | abi.CREATE_NO_CUDA_GRAPHS * (not cuda_graphs)
    flags |= abi.CREATE_NO_CHECKSUM * (not verify)
    artifact = Artifact(path)
    try:
        index = _current_gpu() if device_index is None else int(device_index)
        return Model(Instance(artifact, int(threads or 0), index, flags))
    except BaseException:
        artifact.close()
        raise


def _current_gpu() -> int:
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0


class Model:
    """A loaded model, with a state of its own. Calls from several threads take turns."""

    def __init__(self, instance: Instance) -> None:
        self.artifact = instance.artifact
        self.manifest = instance.artifact.manifest
        self.threads: int = instance.library.tc_model_threads(instance.handle)
        self._instance = instance
        self._locks = {os.getpid(): threading.RLock()}
        self._has_optional = any(port.optional for port in self.manifest.inputs)
        self._arguments = Arguments(self.manifest)
        self._has_structure = self.manifest.result["kind"] not in ("tensor", "scalar")
        self._calls: dict[tuple, Call] = {}
        self._builders: dict[bool, Builder] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """The original call and result structure: torch in, torch out; NumPy in, NumPy out."""
        leaves = self._arguments.flatten(args, kwargs)
        with self._lock():
            call, leaves = self._prepared(leaves)
            build = self._builders.get(call.from_torch) or self._builder(call.from_torch)
            if not (call.on_device and self._has_structure):
                return build(call(leaves))
            result = build(call.enqueue(leaves))  # while the GPU works: a result class can take tens of microseconds
            self._instance.call("tc_model_wait")
            return result

    def enqueue(self, /, *args: Any, **kwargs: Any) -> Any:
        """Like a call, but CUDA work is only queued on torch's current stream. `wait` reports its failed checks."""
        leaves = self._arguments.flatten(args, kwargs)
        with self._lock():
            call, leaves = self._prepared(leaves)
            outputs = call.enqueue(leaves)
        return self._builder(call.from_torch)(outputs)

    def wait(self) -> None:
        """Waits for what `enqueue` has queued, and raises the first failure since the last wait."""
        with self._lock():
            self._instance.call("tc_model_wait")

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """A call with flat inputs and outputs, keyed by the names in the manifest."""
        leaves = self._by_name(inputs)
        with self._lock():
            self._check_open()
            call, leaves = (
                (Call(self._instance, leaves), leaves) if self._arguments.only_numbers else self._prepared(leaves)
            )
            outputs = call(leaves)
        return {port.name: output for port, output in zip(self.manifest.outputs, outputs)}

    def bench(self, inputs: Mapping[str, Any]) -> "Bench":
        """Times and profiles runs on flat inputs: `with model.bench(inputs) as bench: bench.time()`."""
        from toolchain.runtime.bench import Bench

        leaves = self._by_name(inputs)
        with self._lock():
            self._check_open()
            return Bench(self._instance, self._lock, leaves)

    @contextmanager
    def hooks(self, begin: Hook | None = None, end: Hook | None = None) -> Iterator[None]:
        """Inside the block, calls `begin` and `end` with a `LaunchEvent` around each launch of this model."""
        if self._instance.abi_version < 2:
            raise RunError(f"{self.artifact.path} was built before tc had launch hooks: rebuild it")
        pair = Hooks(begin, end)
        with self._lock():
            self._instance.hooks.append(pair)
        try:
            yield
        finally:
            with self._lock():
                self._instance.hooks.remove(pair)

    def reset(self) -> None:
        """Gives the model's mutated buffers their exported values again."""
        with self._lock():
            self._instance.call("tc_model_reset")

    def close(self) -> None:
        """Stops the threads, frees the memory and unloads the library. Earlier outputs stay valid."""
        if self._lock()._is_owned():  # type: ignore[attr-defined]
            raise RunError("a model cannot be closed during its own call, as by a hook or a signal handler")
        with self._lock():
            self._calls.clear()
            self._instance.close()
            self.artifact.close()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError(f"a loaded model cannot be copied or pickled: load {self.artifact.path} again instead")

    def __repr__(self) -> str:
        inputs = ", ".join(f"{p.name}: {p.dtype}[{', '.join(map(str, p.shape))}]" for p in self.manifest.inputs)
        return (
            f"<Model {self.artifact.path.name}({inputs}) on {self.manifest.device}{', closed' * self._instance.closed}>"
        )

    def _lock(self) -> threading.RLock:
        """Each process has a lock of its own. In a forked child, the thread that held the parent's no longer exists."""
        process = os.getpid()
        if process not in self._locks:
            self._calls = {}  # that thread may have left one half changed
            self._locks.setdefault(process, threading.RLock())
        return self._locks[process]

    def _prepared(self, leaves: Sequence[Any]) -> tuple[Call, Sequence[Any]]:
        """The call for leaves like these, and the arrays to give it."""
        try:
            return self._calls[_signature(leaves)], self._given(leaves) if self._has_optional else leaves
        except (KeyError, AttributeError, TypeError, RuntimeError):
            pass  # new to this model, or not plain arrays
        self._check_open()
        leaves = [_as_input(leaf, port) for leaf, port in zip(leaves, self.manifest.inputs)]
        signature = _signature(leaves)
        if signature not in self._calls:
            if len(self._calls) >= _MOST_PREPARED_CALLS:
                del self._calls[next(iter(self._calls))]
            self._calls[signature] = Call(self._instance, leaves, self._arguments.only_numbers)
        return self._calls[signature], self._given(leaves)

    @staticmethod
    def _given(leaves: Sequence[Any]) -> list[Any]:
        return [leaf for leaf in leaves if leaf is not None]

    def _builder(self, from_torch: bool) -> Builder:
        if from_torch not in self._builders:
            self._builders[from_torch] = result_builder(self.manifest.result, may_import=from_torch)
        return self._builders[from_torch]

    def _by_name(self, inputs: Mapping[str, Any]) -> list[Any]:
        names = [port.name for port in self.manifest.inputs]
        missing = [port.name for port in self.manifest.inputs if port.name not in inputs and not port.optional]
        unknown = [key for key in inputs if key not in names]
        if missing or unknown:
            problems = [
                f"{what} {', '.join(map(repr, which))}"
                for what, which in (("lack", missing), ("hold the unknown", unknown))
                if which
            ]
            raise InputError(f"the inputs {' and '.join(problems)}; the model takes {', '.join(names) or 'none'}")
        return [_as_input(inputs.get(port.name), port) for port in self.manifest.inputs]

    def _check_open(self) -> None:
        if self._instance.closed:
            raise RunError("the model has been closed")


def _as_input(value: Any, port: Port) -> Any:
    """An array, or None for an optional input that is left out."""
    return None if value is None and port.optional else as_array(value, port.name)


def _signature(leaves: Sequence[Any]) -> tuple:
    """All that a prepared call depends on, in the attributes that are quickest to read."""
    return tuple(
        [
            (x.dtype, x.shape, x.strides, x.flags.writeable)
            if type(x) is ndarray
            else None
            if x is None
            else (x.dtype, x.shape, x.stride(), x.device, x.is_conj(), x.is_neg())
            for x in leaves
        ]
    )
