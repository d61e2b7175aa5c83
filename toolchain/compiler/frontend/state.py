"""What a call leaves behind in its module, when tc does the export.

Export keeps an assignment only if it is to a buffer of the root module. tc keeps one to any buffer, if the type and the
shape stay. Whatever else a call changes in Python is lost. Much of that is a cache or a record that no result depends
on, so the module runs a few times with and without the loss, and is refused only if the results differ.
"""

import contextlib
import inspect
import re
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
import torch.export._trace
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq
from torch.nn.modules.module import register_module_buffer_registration_hook
from torch.utils import _pytree as pytree

from toolchain.compiler.frontend.attributes import Change, Snapshot
from toolchain.compiler.frontend.size_one import same_result
from toolchain.compiler.frontend.stacks import is_pytorchs
from toolchain.errors import UnsupportedError

ASSIGNMENT = "copy__default"  # what export's own assignments are called
_DATA: Any = torch._C.TensorBase.data
_CALLS, _LONGEST_QUEUE = 3, 16  # a value may have to pass through a queue before it shows


class LostState(UnsupportedError):
    """The module's later calls depend on something that its artifact would not keep."""


def _storage(x: torch.Tensor) -> Any:
    return x.untyped_storage()._cdata if x.layout is torch.strided else id(x)


class Effects:
    """Made before the export. `watching` goes around each trace, and `check` follows."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.before = module, Snapshot(module)
        holders = Counter(map(_storage, self.before.tensors))
        self.lone_buffers = {
            (owner, name)
            for owner in module.modules()
            for name, buffer in owner._buffers.items()
            if buffer is not None and holders[_storage(buffer)] == 1
        }
        self.changes: list[Change] = []

    def _is_kept(self, c: Change) -> bool:
        if c.container is not c.owner._buffers or (c.owner, c.attribute) not in self.lone_buffers:
            return False
        alike = isinstance(c.new, torch.Tensor) and (c.new.dtype, c.new.device) == (c.old.dtype, c.old.device)
        return alike and statically_known_true(sym_eq(tuple(c.new.shape), tuple(c.old.shape)))

    @contextlib.contextmanager
    def watching(self, model_frames: Callable[[], traceback.StackSummary]) -> Iterator[None]:
        started: list[Snapshot] = []
        stacks: dict[tuple[torch.nn.Module, str], str] = {}
        exports_own: list[dict[str, str]] = []
        register = torch.export._trace.register_buffer_assignment_hook

        def registering(root: torch.nn.Module, assigned: dict[str, str]) -> Any:
            exports_own.append(assigned)
            return stack.enter_context(register(root, assigned))

        def assigning(owner: torch.nn.Module, name: str, _: Any) -> None:
            stacks[owner, name] = "".join(model_frames().format())

        def finish(*_: Any) -> None:
            start = started.pop()
            if started:
                return
            self.changes = [c for c in start.changes() if not str(c.attribute).startswith("_flat_weight")]
            for assigned in exports_own:
                assigned.clear()
            kept = filter(self._is_kept, self.changes)
            _append_assignments([(c.old, c.new, stacks.get((c.owner, c.attribute), "")) for c in kept])

        with contextlib.ExitStack() as stack:
            stack.callback(self.before.restore)
            for context in (
                mock.patch.object(torch.export._trace, "register_buffer_assignment_hook", registering),
                mock.patch.object(torch.Tensor, "data", property(_get_data, _set_data)),
                register_module_buffer_registration_hook(assigning),
                self.module.register_forward_pre_hook(lambda m, _: started.append(Snapshot(m)), prepend=True),
                self.module.register_forward_hook(finish),
            ):
                stack.enter_context(context)
            yield

    def _results(self, example: Any, calls: int, as_compiled: bool) -> list[list[Any]]:
        """Of calls in a row, each on other data, as far as eager takes them. They leave no trace."""
        tensors = [(x, x.detach().clone()) for x in self.before.tensors if not isinstance(x, torch.nn.Parameter)]
        found = []
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            try:
                for k in range(calls):
                    args, kwargs = pytree.tree_map_only(torch.Tensor, partial(_varied, k), example)
                    leaves = pytree.tree_leaves([self.module(*args, **kwargs), args, kwargs])
                    found.append([x.clone() if isinstance(x, torch.Tensor) else x for x in leaves])
                    if as_compiled:
                        for old, new in [(c.old, c.new.clone()) for c in self.before.changes() if self._is_kept(c)]:
                            old.copy_(new)
                        self.before.restore()
            except Exception:
                pass
            finally:
                self.before.restore()
                for tensor, saved in tensors:
                    if not tensor.is_meta and tensor.layout is torch.strided and not tensor.equal(saved):
                        tensor.copy_(saved)
        return found

    def check(self, example: Any) -> None:
        if not self.changes:
            return
        queues = [len(c.container) for c in self.changes if not isinstance(c.container, dict)]
        calls = _CALLS + min(max(queues, default=0), _LONGEST_QUEUE)
        for pair in zip(self._results(example, calls, True), self._results(example, calls, False)):
            if len(pair[0]) != len(pair[1]) or not all(map(same_result, *pair)):
                raise LostState(_explained([c for c in self.changes if not self._is_kept(c)] or self.changes))


def _append_assignments(assignments: Sequence[tuple[torch.Tensor, torch.Tensor, str]]) -> None:
    """Each is a buffer, its next value and a stack. Traced copies would redirect the outputs that are old values."""
    mode: Any = get_proxy_mode()
    values = [get_proxy_slot(torch.ops.aten.clone.default(new), mode.tracer).proxy.node for _, new, _ in assignments]
    for (buffer, _, stack), value in zip(assignments, values):
        graph = value.graph
        target = next(node for node in graph.find_nodes(op="placeholder") if _is_alias(node.meta.get("val"), buffer))
        value.meta["stack_trace"] = stack
        node = graph.create_node("call_function", torch.ops.aten.copy_.default, (target, value), name=ASSIGNMENT)
        node.meta = dict(value.meta)


def _is_alias(x: Any, other: torch.Tensor) -> bool:
    return isinstance(x, torch.Tensor) and _storage(x) == _storage(other)


def _varied(call: int, x: torch.Tensor) -> torch.Tensor:
    return x + call / 8 if call and x.is_floating_point() else x.clone()


def _get_data(x: torch.Tensor) -> Any:
    """Export loses track of `x.data`."""
    return _DATA.__get__(x) if is_pytorchs(sys._getframe(1).f_code.co_filename) else x.detach()


def _set_data(x: torch.Tensor, value: torch.Tensor) -> None:
    layouts = [repr((t.dtype, t.shape, t.stride(), t.storage_offset(), _storage(t))) for t in (x, value)]
    if is_pytorchs(sys._getframe(1).f_code.co_filename):
        _DATA.__set__(x, value)
    elif layouts[0] != layouts[1]:
        raise RuntimeError("export does not record an assignment to .data; write in place, with copy_")


def _place(change: Change) -> str:
    """The first line of the owner's class that seems to make the change."""
    name = re.escape(str(change.attribute))
    writes = re.compile(rf"self\.{name}\b([^=]*(?<![=!<>])=[^=]|\.(append|extend|insert|update))")
    methods = [change.owner.forward, *(f for name, f in vars(type(change.owner)).items() if name != "__init__")]
    for method in filter(inspect.isroutine, methods):
        with contextlib.suppress(OSError, TypeError):
            lines, first = inspect.getsourcelines(method)
            for number, line in enumerate(lines, first):
                if writes.search(line):
                    return f" at {inspect.getsourcefile(inspect.unwrap(method))}:{number} ({line.strip()})"
    return ""


def _explained(changes: Sequence[Change]) -> str:
    places = dict.fromkeys(f"  {change.path}{_place(change)}" for change in changes)
    return "\n".join(
        [
            "tc cannot compile this model: its later calls depend on changes that an artifact cannot keep:",
            *list(places)[:5],
            "Keep such state in buffers of a fixed type and shape (register_buffer), none sharing another's memory.",
        ]
    )
