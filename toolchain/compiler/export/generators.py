"""Records what a model does to PyTorch's random generators, which export leaves out.

`checkpoint` saves a generator and winds it back, so that its recomputation drops the same elements. Each such event is
noted on the next operator that may draw.
"""

import contextlib
import itertools
import threading
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes

from toolchain.compiler.export.patches import noted_operators, replace_for_all_threads, replace_in_thread
from toolchain.compiler.pytorch.export_notes import GENERATOR_EVENTS, GeneratorEvent


class _Recorder:
    def __init__(self) -> None:
        self._states: dict[int, torch.Tensor] = {}  # by id; holding them keeps the ids apart
        self._waiting: list[GeneratorEvent] = []
        self._graph: fx.Graph | None = None  # the model's own, and not that of a branch

    def save(self, device: str, original: Callable[..., torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
        state = original(*args, **kwargs)
        self._states[id(state)] = state
        self._waiting.append(GeneratorEvent("save", device, id(state)))
        return state

    def restore(
        self, device: str, original: Callable[..., object], /, new_state: Any, *args: Any, **kwargs: Any
    ) -> None:
        if id(new_state) in self._states or is_fake(new_state):  # the importer refuses one that was never saved
            self._waiting.append(GeneratorEvent("restore", device, id(new_state)))
        if not is_fake(new_state):
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                original(new_state, *args, **kwargs)
                if id(new_state) not in self._states:  # a state from before the call acts as a seed does
                    self._waiting.append(GeneratorEvent("seed", device, zlib.crc32(bytes(new_state.tolist()))))

    def seed(self, device: str, original: Callable[[int], object], /, seed: int) -> object:
        self._waiting.append(GeneratorEvent("seed", device, int(seed)))
        return original(seed)

    def note(self, node: fx.Node) -> None:
        self._graph = self._graph or node.graph
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if self._waiting and node.graph is self._graph and (is_seeded or isinstance(node.target, HigherOrderOperator)):
            node.meta[GENERATOR_EVENTS], self._waiting = tuple(self._waiting), []


class _WatchedGenerator:
    """Stands for the CPU's generator in `torch.random`, whose functions all use it. Other threads go unrecorded."""

    def __init__(self, recorder: _Recorder) -> None:
        self._thread = threading.current_thread()
        self._records: dict[str, Callable[..., object]] = {"get_state": recorder.save, "set_state": recorder.restore}
        self._records["manual_seed"] = recorder.seed

    def __getattr__(self, name: str) -> object:
        original = getattr(torch.default_generator, name)
        is_recorded = name in self._records and threading.current_thread() is self._thread
        return partial(self._records[name], "cpu", original) if is_recorded else original


@contextlib.contextmanager
def recorded_generators() -> Iterator[None]:
    recorder = _Recorder()
    on_gpu: dict[str, Callable[..., object]] = {"get_rng_state": recorder.save, "set_rng_state": recorder.restore}
    on_gpu |= dict.fromkeys(("manual_seed", "manual_seed_all"), recorder.seed)
    with noted_operators(recorder.note), contextlib.ExitStack() as stack:
        stack.enter_context(replace_for_all_threads(torch.random, "default_generator", _WatchedGenerator(recorder)))
        for owner, (name, record) in itertools.product((torch.cuda, torch.cuda.random), on_gpu.items()):
            stack.enter_context(replace_in_thread(owner, name, partial(record, "cuda", getattr(owner, name))))
        yield
