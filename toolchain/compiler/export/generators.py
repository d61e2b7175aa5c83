"""Records what a model does to PyTorch's random generators, which export leaves out.

`checkpoint` saves a generator and winds it back, so that its recomputation drops the same elements. Each such event is
noted on the next operator that may draw.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import fx
from torch._ops import HigherOrderOperator

from toolchain.compiler.export.patches import noted_operators, replace_in_thread
from toolchain.compiler.pytorch.export_notes import GENERATOR_EVENTS, GeneratorEvent


class _Recorder:
    def __init__(self) -> None:
        self._states: dict[int, torch.Tensor] = {}  # by id; holding them keeps the ids apart
        self._waiting: list[GeneratorEvent] = []
        self._graph: fx.Graph | None = None  # the model's own, and not that of a branch

    def save(self, original: Callable[..., torch.Tensor], device: str, *args: object, **kwargs: object) -> torch.Tensor:
        state = original(*args, **kwargs)
        self._states[id(state)] = state
        self._waiting.append(GeneratorEvent("save", device, id(state)))
        return state

    def restore(self, device_type: str, new_state: torch.Tensor, device: object = None) -> None:
        kind = "restore" if id(new_state) in self._states else "seed"
        self._waiting.append(GeneratorEvent(kind, device_type, id(new_state)))

    def seed(self, original: Callable[..., None], *args: object, **kwargs: object) -> None:
        self._waiting.append(GeneratorEvent("seed"))
        original(*args, **kwargs)

    def note(self, node: fx.Node) -> None:
        self._graph = self._graph or node.graph
        is_seeded = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if self._waiting and node.graph is self._graph and (is_seeded or isinstance(node.target, HigherOrderOperator)):
            node.meta[GENERATOR_EVENTS], self._waiting = tuple(self._waiting), []


@contextlib.contextmanager
def recorded_generators() -> Iterator[None]:
    recorder = _Recorder()
    with contextlib.ExitStack() as stack:
        for device, owners in (("cpu", (torch, torch.random)), ("cuda", (torch.cuda, torch.cuda.random))):
            for owner in owners:
                save = partial(recorder.save, owner.get_rng_state, device)
                stack.enter_context(replace_in_thread(owner, "get_rng_state", save))
                stack.enter_context(replace_in_thread(owner, "set_rng_state", partial(recorder.restore, device)))
        for name in ("manual_seed", "manual_seed_all"):  # `torch.manual_seed` calls the second, on any machine
            stack.enter_context(replace_in_thread(torch.cuda, name, partial(recorder.seed, getattr(torch.cuda, name))))
        stack.enter_context(noted_operators(recorder.note))
        yield
