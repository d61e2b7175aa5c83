"""Shows a model's launches to `torch.profiler`. The library knows nothing of it: the events come from its hooks."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING

from toolchain.runtime.hooks import Hooks, LaunchEvent

if TYPE_CHECKING:
    import torch

RUN_EVENT = "tc::run"  # trace/profile/torch_runs.py looks for it


def is_recording() -> bool:
    """This is asked on every call, so it reads the flag that PyTorch keeps for that purpose."""
    return getattr(sys.modules.get("torch.autograd.profiler"), "_is_profiler_enabled", False)


class TorchEvents:
    """Records an event for a run, and inside it one for each launch."""

    def __init__(self, artifact: str) -> None:
        import torch

        self._artifact = artifact
        # Unlike `record_function`, this takes tensors to describe and costs no operator call.
        self._record = torch._C._profiler._RecordFunctionFast
        self._meta_tensor = functools.lru_cache(4096)(_meta_tensor)
        self._open: list[AbstractContextManager[object]] = []

    @contextmanager
    def run(self) -> Iterator[Hooks]:
        with self._record(RUN_EVENT, (), {"artifact": self._artifact}):
            yield Hooks(self._begin, self._end)

    def _begin(self, launch: LaunchEvent) -> None:
        inputs = [self._meta_tensor(operand.dtype, operand.shape, operand.strides) for operand in launch.inputs]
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


def _meta_tensor(dtype: str, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor | None:
    """Returns a tensor with no data, without the profiler recording its creation. A size not yet known gives None."""
    import torch

    if min((*shape, *strides), default=0) < 0:
        return None
    torch.autograd._enable_record_function(False)
    try:
        return torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="meta")
    finally:
        torch.autograd._enable_record_function(True)
