"""Loads an artifact and calls it like the original model. Imports neither torch nor triton."""

from __future__ import annotations

import numbers
import os
import sys
import threading
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from numpy import ndarray

from toolchain.artifact.manifest import Port
from toolchain.artifact.reader import Artifact
from toolchain.errors import InputError, RunError
from toolchain.runtime import abi
from toolchain.runtime.arrays import Array, as_array
from toolchain.runtime.call_structure import Arguments, ResultBuilder, result_builder
from toolchain.runtime.calls import PreparedCall
from toolchain.runtime.hooks import Hook, Hooks
from toolchain.runtime.instance import Instance

if TYPE_CHECKING:
    from toolchain.runtime.bench import Bench
    from toolchain.runtime.generation.generator import Generated, Generator, TextListener
    from toolchain.runtime.named_tensors import TensorSource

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
) -> Model:
    """Loads an artifact. It holds native code, so load only those that you trust.

    threads: on the CPU; by default every processor that the process may use.
    device_index: which GPU; by default torch's current one if torch is using CUDA, else 0.
    verify: checks the weights against their checksum. The library is always checked.
    copy_weights: on the CPU, reads large weights into private huge pages instead of mapping the file.
    cuda_graphs: replays the launches as a CUDA graph.
    """
    _check_threads(threads)
    if device_index is not None and not (isinstance(device_index, numbers.Integral) and 0 <= device_index < 2**31):
        raise ValueError(f"device_index must be a whole number from 0, not {device_index!r}")
    flags = 0
    if copy_weights:
        flags |= abi.CREATE_COPY_WEIGHTS
    if not cuda_graphs:
        flags |= abi.CREATE_NO_CUDA_GRAPHS
    if not verify:
        flags |= abi.CREATE_NO_CHECKSUM
    artifact = Artifact(path)
    try:
        index = current_gpu() if device_index is None else int(device_index)
        return Model(Instance(artifact, int(threads or 0), index, flags))
    except BaseException:
        artifact.close()
        raise


def _check_threads(threads: object) -> None:
    if threads is not None and not (isinstance(threads, numbers.Integral) and 1 <= int(threads) <= _MOST_THREADS):
        raise ValueError(f"threads must be a whole number from 1 to {_MOST_THREADS}, not {threads!r}")


def current_gpu() -> int:
    torch = sys.modules.get("torch")
    return torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0


class Model:
    """A loaded model, with a state of its own. Calls from several threads take turns.

    Calling it runs its first function. `model[name]` is the same instance, and calling that runs the named function.
    """

    def __init__(self, instance: Instance, function: str | None = None, first: Model | None = None) -> None:
        self.artifact = instance.artifact.for_function(function)
        self.manifest = self.artifact.manifest
        self.functions = [one.name for one in self.manifest.functions]
        self.threads: int = first.threads if first else instance.library.tc_model_threads(instance.handle)
        self._instance, self._function = instance, self.artifact.function_number
        self._locks: dict[int, threading.RLock] = first._locks if first else {os.getpid(): threading.RLock()}
        self._process = os.getpid()  # in which `_calls` were prepared
        self._others: dict[str, Model] = {}  # by function
        self._has_optional = any(port.optional for port in self.manifest.inputs)
        self._arguments = Arguments(self.manifest)
        self._has_structure = self.manifest.result["kind"] not in ("tensor", "scalar")
        self._all_calls: dict[int, dict[Hashable, PreparedCall]] = first._all_calls if first else {}  # by function
        self._calls = self._all_calls.setdefault(self._function, {})  # by `_cache_key`
        self._builders: dict[bool, ResultBuilder] = {}  # by whether the outputs are torch's
        self._generator: Generator | None = None

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        """Takes and returns the original structure. Outputs are torch's if inputs are, and otherwise NumPy's."""
        leaves = self._arguments.flatten(args, kwargs)
        with self._lock():
            call, arrays = self._prepare(leaves)
            build = self._builders.get(call.returns_torch) or self._builder(call.returns_torch)
            if not (call.stays_on_gpu and self._has_structure):
                return build(call.run(arrays))
            # A result class can take tens of microseconds to build, so that is done while the GPU works.
            result = build(call.enqueue(arrays))
            self._instance.call("tc_model_wait")
            return result

    def __getitem__(self, function: str) -> Model:
        if function == self.artifact.function.name:
            return self
        if function not in self._others:
            self._others.setdefault(function, Model(self._instance, str(function), self))
        return self._others[function]

    def __iter__(self) -> Iterator[str]:
        return iter(self.functions)

    def enqueue(self, /, *args: object, **kwargs: object) -> Any:
        """Like a call, but CUDA work is only queued on torch's current stream. `wait` reports its failed checks."""
        leaves = self._arguments.flatten(args, kwargs)
        with self._lock():
            call, arrays = self._prepare(leaves)
            outputs = call.enqueue(arrays)
        return self._builder(call.returns_torch)(outputs)

    def wait(self) -> None:
        """Waits for what `enqueue` has queued, and raises the first failure since the last wait."""
        with self._lock():
            self._instance.call("tc_model_wait")

    def run(self, inputs: Mapping[str, object]) -> dict[str, Any]:
        """Calls the model with flat inputs and outputs, keyed by the names in the manifest."""
        leaves = self._by_name(inputs)
        with self._lock():
            self._check_open()
            if self._arguments.only_numbers:  # here they are arrays, which decide the outputs' kind as in no other call
                outputs = PreparedCall(self._instance, self._function, leaves).run(_given(leaves))
            else:
                call, arrays = self._prepare(leaves)
                outputs = call.run(arrays)
        return {port.name: output for port, output in zip(self.manifest.outputs, outputs)}

    def generate(
        self,
        prompts: object = None,
        max_new_tokens: int = 20,
        temperature: float = 0,
        ignore_eos: bool = False,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        chat: bool = False,
        audio: object = None,
        on_text: TextListener | None = None,
    ) -> Generated:
        """Generates from one prompt or a list of them. The artifact must have been built with `task="generate"`.

        prompts: each is a string, token ids, or a list of messages such as `{"role": "user", "content": "Hello"}`.
        temperature: 0 takes the likeliest token. Above 0 a token is drawn, within `top_k` and `top_p`.
        ignore_eos: goes on past the stop tokens.
        seed: calls `seed` first.
        chat: makes a string a user's message, in the model's chat template.
        audio: for a model of speech, a WAV file's path or samples, or a list of those.
        on_text: is called with `(number of the prompt, piece of text)` as the text grows.
        """
        from toolchain.runtime.generation.generator import checked_sampling

        sampling = checked_sampling(max_new_tokens, temperature, top_k, top_p, ignore_eos)
        with self.generator() as generator:
            read = generator.prompts.read(prompts, chat, audio)
            if seed is not None:
                self.seed(seed)
            return generator.run(read, sampling, on_text)

    @contextmanager
    def generator(self) -> Iterator[Generator]:
        """Gives tc's own tools the parts of `generate`. No other call runs during the block."""
        from toolchain.runtime.generation.generator import Generator

        with self._lock():
            self._check_open()
            self._generator = self._generator or Generator(self._instance)
            with self._generator.held():
                yield self._generator

    def bench(self, inputs: Mapping[str, object]) -> Bench:
        """Times and profiles runs on flat inputs: `with model.bench(inputs) as bench: bench.time()`."""
        from toolchain.runtime.bench import Bench

        leaves = self._by_name(inputs)
        with self._lock():
            self._check_open()
            return Bench(self._instance, self._function, self._lock, leaves)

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

    def seed(self, seed: int) -> None:
        """Starts this instance's random numbers afresh. Equal seeds give equal results, at any number of threads."""
        if isinstance(seed, bool) or not (isinstance(seed, numbers.Integral) and -(2**63) <= seed < 2**64):
            raise ValueError(f"a seed is a whole number of at most 64 bits, not {seed!r}")
        with self._lock():
            if self.manifest.draws_random_numbers:
                self._instance.call("tc_model_seed", int(seed) % 2**64)

    def new_instance(self, threads: int | None = None) -> Model:
        """Returns a model that shares this one's weights, with its own arena and threads, and the initial state."""
        _check_threads(threads)
        own = self._instance
        with own.in_use():
            artifact = own.artifact.reopened()
            try:
                instance = Instance(artifact, int(threads or self.threads), own.device_index, own.flags, own)
            except BaseException:
                artifact.close()
                raise
        return Model(instance, self.artifact.function.name)

    def state(self) -> dict[str, Any]:
        """Returns a copy of each buffer that calls write, on the host. They are torch's if torch is loaded."""
        from toolchain.runtime import state

        with self._lock():
            return {name: state.as_array(tensor) for name, tensor in state.read_state(self._instance).items()}

    def save_state(self, path: str | os.PathLike[str]) -> None:
        """Writes the state to a .safetensors file."""
        from toolchain.runtime import state

        with self._lock():
            tensors = state.read_state(self._instance)
        state.save_state(tensors, Path(path))

    def load_state(self, source: TensorSource) -> None:
        """Sets some or all of the state, from tensors by name or from a .safetensors file."""
        from toolchain.runtime import state

        with self._lock():
            state.write_state(self._instance, source)

    def load_weights(self, source: TensorSource) -> None:
        """Replaces some or all of the weights, in every instance that shares them. Calls may go on meanwhile.

        source: tensors by their names in the module's `state_dict`, or a .safetensors file, or a folder of those.
        """
        from toolchain.runtime.named_tensors import NamedTensors
        from toolchain.runtime.weights import checked_weights, replaceable_table

        with self._instance.in_use():
            table = replaceable_table(self.artifact)
            tensors = NamedTensors(
                {table.weights[k].names[0]: new for k, new in checked_weights(table, source).items()}
            )
            self._instance.call_beside_runs("tc_model_load_weights", *tensors.arguments)

    def close(self) -> None:
        """Stops the threads, frees the memory and unloads the library. Earlier outputs stay valid."""
        if self._lock()._is_owned():  # type: ignore[attr-defined]
            raise RunError("a model cannot be closed during its own call, as by a hook or a signal handler")
        with self._lock():
            for calls in self._all_calls.values():
                calls.clear()
            self._instance.close()
            self.artifact.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a loaded model cannot be copied or pickled: load {self.artifact.path} again instead")

    def __repr__(self) -> str:
        inputs = ", ".join(f"{p.name}: {p.dtype}[{', '.join(map(str, p.shape))}]" for p in self.manifest.inputs)
        state = ", closed" if self._instance.closed else ""
        return f"<Model {self.artifact.path.name}({inputs}) on {self.manifest.device}{state}>"

    def _lock(self) -> threading.RLock:
        """Each process has a lock of its own. In a forked child, the thread that held the parent's no longer exists."""
        process = os.getpid()
        if process != self._process:
            self._locks.setdefault(process, threading.RLock())
            self._calls.clear()  # that thread may have left one half changed
            self._process = process
        return self._locks[process]

    def _prepare(self, leaves: Sequence[Any]) -> tuple[PreparedCall, Sequence[Array]]:
        """Returns the prepared call for leaves like these, and the arrays to run it on. A leaf may be any value."""
        try:
            return self._calls[_cache_key(leaves)], _given(leaves) if self._has_optional else leaves
        except (KeyError, AttributeError, TypeError, RuntimeError):
            pass  # they are new to this model, or not plain arrays
        self._check_open()
        inputs = [_as_input(leaf, port) for leaf, port in zip(leaves, self.manifest.inputs)]
        key = _cache_key(inputs)
        if key not in self._calls:
            if len(self._calls) >= _MOST_PREPARED_CALLS:
                oldest = next(iter(self._calls))
                del self._calls[oldest]
            self._calls[key] = PreparedCall(self._instance, self._function, inputs, self._arguments.only_numbers)
        return self._calls[key], _given(inputs)

    def _builder(self, for_torch: bool) -> ResultBuilder:
        if for_torch not in self._builders:
            self._builders[for_torch] = result_builder(self.manifest.result, may_import=for_torch)
        return self._builders[for_torch]

    def _by_name(self, inputs: Mapping[str, object]) -> list[Array | None]:
        names = [port.name for port in self.manifest.inputs]
        problems = []
        if missing := [port.name for port in self.manifest.inputs if port.name not in inputs and not port.optional]:
            problems.append(f"lack {', '.join(map(repr, missing))}")
        if unknown := [key for key in inputs if key not in names]:
            problems.append(f"hold the unknown {', '.join(map(repr, unknown))}")
        if problems:
            raise InputError(f"the inputs {' and '.join(problems)}; the model takes {', '.join(names) or 'none'}")
        return [_as_input(inputs.get(port.name), port) for port in self.manifest.inputs]

    def _check_open(self) -> None:
        if self._instance.closed:
            raise RunError("the model has been closed")


def _as_input(value: object, port: Port) -> Array | None:
    """Returns an array, or None for an optional input that is left out."""
    return None if value is None and port.optional else as_array(value, port.name)


def _given(inputs: Sequence[Array | None]) -> list[Array]:
    return [array for array in inputs if array is not None]


def _cache_key(leaves: Sequence[Any]) -> Hashable:
    """Returns all that a prepared call depends on, from the attributes that are quickest to read.

    This raises for most values that are neither arrays nor None, which saves testing for them on every call.
    """
    key: list[Hashable] = []
    for x in leaves:
        if type(x) is ndarray:
            key += (x.dtype, x.shape, x.strides, x.flags.writeable)
        elif x is None:
            key.append(None)
        else:
            key += (x.dtype, x.shape, x.stride(), x.device, x.is_conj(), x.is_neg())
    return tuple(key)
