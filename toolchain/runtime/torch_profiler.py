"""Shows a model's launches to `torch.profiler`. The library knows nothing of it: the events come from its hooks."""

import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from toolchain.runtime.hooks import Hooks, LaunchEvent

RUN_EVENT = "tc::run"


def is_recording() -> bool:
    """Asked on every call, so it reads the flag that PyTorch keeps for that purpose."""
    return getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)


class TorchEvents:
    """An event for a run, and inside it one for each launch."""

    def __init__(self, artifact: str) -> None:
        self._torch = sys.modules["torch"]
        self._artifact = artifact
        # Unlike `record_function`, this takes tensors to describe and costs no operator call.
        self._record = self._torch._C._profiler._RecordFunctionFast
        self._stand_in = functools.lru_cache(4096)(functools.partial(_stand_in, self._torch))
        self._open: list[Any] = []

    @contextmanager
    def run(self) -> Iterator[Hooks]:
        with self._record(RUN_EVENT, (), {"artifact": self._artifact}):
            yield Hooks(self._begin, self._end)

    def _begin(self, launch: LaunchEvent) -> None:
        inputs = [self._stand_in(*operand[:3]) for operand in launch.inputs]
        details: dict[str, int | str] = {"handle": launch.handle}
        details["outputs"] = ", ".join(f"{operand.dtype}{list(operand.shape)}" for operand in launch.outputs)
        if launch.grid:
            details["grid"] = str(list(launch.grid))
        event = self._record(launch.key, inputs, details)
        event.__enter__()
        self._open.append(event)

    def _end(self, launch: LaunchEvent) -> None:
        if self._open:
            self._open.pop().__exit__(None, None, None)


def _stand_in(torch: Any, dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """A tensor with no data, made out of the profiler's sight."""
    if min((*shape, *strides), default=0) < 0:
        return None
    torch.autograd._enable_record_function(False)
    try:
        return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="meta")
    finally:
        torch.autograd._enable_record_function(True)
