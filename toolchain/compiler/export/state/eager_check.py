"""Runs a module several times in eager, to learn whether its results depend on what an artifact would forget."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import partial

import torch
from torch._ops import OpOverload
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from toolchain.compiler.export.examples import Arguments, same_result
from toolchain.compiler.export.state.module_snapshot import Snapshot, TensorCopier, storages
from toolchain.compiler.pytorch.arguments import OpValue
from toolchain.compiler.pytorch.internals import private

BufferName = tuple[torch.nn.Module, str]


class _TaintTracker(TorchDispatchMode):
    """Tracks which storages hold data derived from this call's inputs, and which from earlier calls' inputs."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        private(TorchDispatchMode, "supports_higher_order_operators")
        self.current: set[StorageWeakRef] = set()
        self.earlier: set[StorageWeakRef] = set()

    def __torch_dispatch__(
        self, func: OpOverload, types: object, args: Sequence[OpValue] = (), kwargs: dict[str, OpValue] | None = None
    ) -> object:
        result = func(*args, **(kwargs or {}))
        name = func.__name__.partition(".")[0]
        if name.startswith("new_") or name.endswith("_like"):  # these read only their argument's shape and type
            return result
        read, written = storages([args, kwargs]), storages(result)
        overwrites = name in ("zero_", "fill_", "copy_")
        for tainted in (self.current, self.earlier):
            if overwrites and tainted.isdisjoint(storages(args[1:])):
                tainted -= written
            elif not tainted.isdisjoint(read):
                tainted |= written
        return result


def _varied(call: int, x: torch.Tensor) -> torch.Tensor:
    """Returns an input that differs from call to call and avoids zeros, which would hide a factor that changes."""
    if not call or x.dtype is torch.bool:
        return x.clone()
    return x + call / 8 if x.is_floating_point() or x.is_complex() else x.where(x != 0, 1)


def _unvaried(call: int, x: torch.Tensor) -> torch.Tensor:
    return x.clone()


class EagerCheck:
    """Calls a module `calls` times on its example, and leaves it as `before` found it.

    `kept` names the buffers whose assignments the artifact keeps. Any other change to the module is lost state.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        before: Snapshot,
        kept: Collection[BufferName],
        example: Arguments,
        calls: int,
        grad_mode: bool,
    ) -> None:
        self.module, self.before, self.kept, self.example, self.calls = module, before, kept, example, calls
        self.grad_mode = grad_mode

    @contextlib.contextmanager
    def _on_copies(self) -> Iterator[None]:
        """Gives the module copies of its tensors for the time. If the model raises, the block ends quietly."""
        try:
            with (
                torch.set_grad_enabled(self.grad_mode),
                torch.random.fork_rng(devices=[]),
                contextlib.suppress(Exception),
            ):
                self.before.copy_tensors(TensorCopier())
                yield
        finally:
            self.before.restore()

    def _inputs(self, vary: Callable[[int, torch.Tensor], torch.Tensor]) -> Iterator[Arguments]:
        return (pytree.tree_map_only(torch.Tensor, partial(vary, k), self.example) for k in range(self.calls))

    def _results(self, vary: Callable[[int, torch.Tensor], torch.Tensor], forget_state: bool) -> list[list[object]]:
        """Returns the results and the inputs that each call leaves, up to the first call that raises."""
        found = []
        with self._on_copies():
            start = Snapshot(self.module)
            for args, kwargs in self._inputs(vary):
                if forget_state:
                    values = [owner.get_buffer(name).clone() for owner, name in self.kept]
                    start.restore()
                    for (owner, name), value in zip(self.kept, values):
                        owner._buffers[name] = value
                leaves = pytree.tree_leaves([self.module(*args, **kwargs), args, kwargs])
                found.append([x.clone() if isinstance(x, torch.Tensor) else x for x in leaves])
        return found

    def results_differ(self) -> bool:
        """Whether a sequence of calls gives other results if the module forgets its lost state before each."""
        vary = _varied
        expected = self._results(vary, forget_state=False)
        if len(expected) < self.calls:  # the model rejected the varied inputs
            vary = _unvaried
            expected = self._results(vary, forget_state=False)
        pairs = zip(self._results(vary, forget_state=True), expected)
        return any(len(ours) != len(theirs) or not all(map(same_result, ours, theirs)) for ours, theirs in pairs)

    def gradients_add_up(self) -> bool:
        """Whether the results or the module's tensors depend on gradients that earlier calls left behind."""

        def after_calls(forgets: bool) -> list[object]:
            found: list[object] = []
            with self._on_copies():
                for args, kwargs in self._inputs(_unvaried):
                    if forgets:
                        self.module.zero_grad()
                    found = pytree.tree_leaves([self.module(*args, **kwargs), list(self.module.state_dict().values())])
            return found

        return not all(map(same_result, after_calls(False), after_calls(True)))

    def data_flows(self) -> bool:
        """Whether an input reaches a later call's results by way of something that is not kept."""
        flow, reached = _TaintTracker(), False
        with self._on_copies():
            lasting = storages(Snapshot(self.module).tensors)  # writes to these are kept
            for args, kwargs in self._inputs(_unvaried):
                flow.current = storages([args, kwargs])
                with flow:
                    results = self.module(*args, **kwargs)
                state = [owner._buffers[name] for owner, name in self.kept]
                reached |= not flow.earlier.isdisjoint(storages([results, args, kwargs, state]))
                flow.earlier = (flow.earlier | flow.current) - lasting - storages(state)
        return reached
