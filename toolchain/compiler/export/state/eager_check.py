"""Runs a module several times in eager, to learn whether its results depend on what an artifact would forget."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from toolchain.compiler.export.examples import same_result
from toolchain.compiler.export.state.module_snapshot import Snapshot, TensorCopier, storages
from toolchain.compiler.pytorch.internals import private

BufferName = tuple[torch.nn.Module, str]


class _Flow(TorchDispatchMode):
    """Follows the data of this call's inputs, and of earlier calls', through every operator."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        private(TorchDispatchMode, "supports_higher_order_operators")
        self.current: set[StorageWeakRef] = set()
        self.earlier: set[StorageWeakRef] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), func.__name__.partition(".")[0]
        if not (name.startswith("new_") or name.endswith("_like")):
            read, written = storages([args, kwargs]), storages(result)
            for marked in (self.current, self.earlier):
                if name in ("zero_", "fill_", "copy_") and marked.isdisjoint(storages(args[1:])):
                    marked -= written
                elif not marked.isdisjoint(read):
                    marked |= written
        return result


def _varied(call: int, x: torch.Tensor) -> torch.Tensor:
    """A zero would hide a factor that changes."""
    if not call or x.dtype is torch.bool:
        return x.clone()
    return x + call / 8 if x.is_floating_point() or x.is_complex() else x.where(x != 0, 1)


def _unvaried(call: int, x: torch.Tensor) -> torch.Tensor:
    return x.clone()


class Trials:
    """`kept` are the buffers whose assignments the artifact keeps. The module is left as `before` found it."""

    def __init__(
        self, module: torch.nn.Module, before: Snapshot, kept: Collection[BufferName], example: Any, calls: int
    ) -> None:
        self.module, self.before, self.kept, self.example, self.calls = module, before, kept, example, calls

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        """A trial ends where eager does not take its data."""
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]), contextlib.suppress(Exception):
                self.before.copy_tensors(TensorCopier())
                yield
        finally:
            self.before.restore()

    def _inputs(self, vary: Callable[[int, torch.Tensor], torch.Tensor]) -> Iterator[Any]:
        return (pytree.tree_map_only(torch.Tensor, partial(vary, k), self.example) for k in range(self.calls))

    def _results(self, vary: Callable[[int, torch.Tensor], torch.Tensor], forgetful: bool) -> list[list[Any]]:
        found = []
        with self._attempt():
            start = Snapshot(self.module)
            for args, kwargs in self._inputs(vary):
                if forgetful:
                    values = [owner.get_buffer(name).clone() for owner, name in self.kept]
                    start.restore()
                    for (owner, name), value in zip(self.kept, values):
                        owner._buffers[name] = value
                leaves = pytree.tree_leaves([self.module(*args, **kwargs), args, kwargs])
                found.append([x.clone() if isinstance(x, torch.Tensor) else x for x in leaves])
        return found

    def results_differ(self) -> bool:
        vary = _varied
        if len(expected := self._results(vary, False)) < self.calls:
            vary = _unvaried
            expected = self._results(vary, False)
        pairs = zip(self._results(vary, True), expected)
        return any(len(ours) != len(theirs) or not all(map(same_result, ours, theirs)) for ours, theirs in pairs)

    def data_flows(self) -> bool:
        """Whether an input reaches a later call's results by way of something that is not kept."""
        flow, reached = _Flow(), False
        with self._attempt():
            lasting = storages(Snapshot(self.module).tensors)  # writes to these are kept
            for args, kwargs in self._inputs(_unvaried):
                flow.current = storages([args, kwargs])
                with flow:
                    results = self.module(*args, **kwargs)
                state = [owner._buffers[name] for owner, name in self.kept]
                reached |= not flow.earlier.isdisjoint(storages([results, args, kwargs, state]))
                flow.earlier = (flow.earlier | flow.current) - lasting - storages(state)
        return reached
