"""Keeps a model's assignments to its buffers, when tc does the export.

Export keeps an assignment only if it is to a buffer of the root module. tc keeps one to any buffer, if the type and the
shape stay. Whatever else a call changes in Python is lost. Much of that is a cache or a record that no result depends
on, so the module is refused only if `eager_check` finds that a result does.
"""

import contextlib
import inspect
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from toolchain.compiler.export import patches
from toolchain.compiler.export.examples import Arguments
from toolchain.compiler.export.state.eager_check import BufferName, EagerCheck
from toolchain.compiler.export.state.module_snapshot import Change, Snapshot
from toolchain.compiler.pytorch.export_notes import ASSIGNMENT_NAME
from toolchain.compiler.pytorch.fakes import SYMBOLIC, storage_id
from toolchain.errors import UnsupportedError

_CALLS = 3
_LONGEST_QUEUE = 16  # a value may have to pass through a queue before it shows, which takes up to this many more calls


class LostStateError(UnsupportedError):
    """The module's later calls depend on something that its artifact would not keep."""


class StateWatcher:
    """Watches what an export changes in a module. Run the export through `traced`, and then call `check`."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.before = module, Snapshot(module)
        self.changes: list[Change] = []
        self.takes_gradients = False
        self.needs_grad_mode = False  # as in `ExportNotes`
        self.lacked_gradients = False  # autograd has complained that they are off
        self._leaves_gradients = False  # in the `grad` of a parameter

    @property
    def kept(self) -> list[Change]:
        return list(filter(_can_be_kept, self.changes))

    def traced(self, export: Callable[[], ExportedProgram]) -> ExportedProgram:
        """Calls `export`, and adds the assignments to buffers to its graph.

        An assignment becomes a write in place. If the buffer shares its memory with another tensor, the write would
        change that too, so the module is exported again with a copy of the buffer.
        """
        with self._watching():
            exported = export()
        if not self.kept:
            return exported
        holders = Counter(map(storage_id, self.before.tensors))
        buffers = [(change.owner, change.attribute) for change in self.kept]
        shared = [(owner, name) for owner, name in buffers if holders[storage_id(owner.get_buffer(name))] > 1]
        if not shared:
            return exported
        with self._watching():
            for owner, name in shared:
                owner._buffers[name] = owner.get_buffer(name).detach().clone()
            return export()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        """Records the changes that the module's outermost call makes, and undoes them afterwards."""
        modules = set(self.module.modules())
        started: list[Snapshot] = []
        places: dict[BufferName, fx.Node] = {}

        def assigning(owner: torch.nn.Module, name: str, value: torch.Tensor | None) -> None:
            if started and owner in modules and value is not None:
                # This node is never used. Export gives it the line and the module of the assignment.
                places[owner, name] = _node(torch.ops.aten.alias.default(value))

        def finish(*_: object) -> None:
            start = started.pop()
            if not started:
                # A recurrent layer refreshes its `_flat_weights`, a cache of its parameters, in every call.
                self.changes = [change for change in start.changes() if not change.attribute.startswith("_flat_weight")]
                _append_assignments(self.kept, places)
                self._leaves_gradients = any(x.is_leaf and x.grad is not None for x in self.module.parameters())

        with contextlib.ExitStack() as stack:
            stack.callback(self.before.restore)
            for context in (
                patches.reported_buffer_assignments(assigning),
                patches.traced_data_attribute(),
                self.module.register_forward_pre_hook(lambda m, _: started.append(Snapshot(m)), prepend=True),
                self.module.register_forward_hook(finish),
            ):
                stack.enter_context(context)
            yield

    def check(self, example: Arguments) -> None:
        """Raises `LostStateError` if later calls depend on a change that the artifact would not keep."""
        if (
            self._leaves_gradients
            and EagerCheck(self.module, self.before, (), example, _CALLS, self.needs_grad_mode).gradients_add_up()
        ):
            raise LostStateError(
                "tc cannot compile this model: each call adds to the gradients that the last one left in `.grad`, "
                "which an artifact does not keep. Call zero_grad() in each step, or add the gradients up in buffers."
            )
        if not self.changes:
            return
        queue_lengths = [
            len(change.container)
            for change in self.changes
            if isinstance(change.container, list | deque) and not change.grew
        ]
        calls = _CALLS + min(max(queue_lengths, default=0), _LONGEST_QUEUE)
        kept = [(change.owner, change.attribute) for change in self.kept]
        eager = EagerCheck(self.module, self.before, kept, example, calls, self.needs_grad_mode)
        lost = [change for change in self.changes if not _can_be_kept(change)]
        if eager.results_differ() or (lost and eager.data_flows()):
            raise LostStateError(_lost_state_message(lost or self.changes))


def _example_type(x: torch.Tensor) -> tuple[torch.dtype, torch.device, list[int]]:
    return x.dtype, x.device, [n.node.hint if isinstance(n, SYMBOLIC) else n for n in x.shape]


def _can_be_kept(change: Change) -> bool:
    """Whether a change assigns to a buffer, and keeps its type and its shape in the example.

    If a size is dynamic, every run checks it again.
    """
    old, new = change.old, change.new
    if change.container is not change.owner._buffers:
        return False
    return isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor) and _example_type(old) == _example_type(new)


def _node(x: torch.Tensor) -> fx.Node:
    """Returns the node that stands for a tensor in the graph that is being traced."""
    mode = get_proxy_mode()
    assert mode is not None
    return get_proxy_slot(x, mode.tracer).proxy.node


def _append_assignments(changes: Sequence[Change], places: Mapping[BufferName, fx.Node]) -> None:
    """Appends a `copy_` into each assigned buffer to the graph that is being traced.

    The nodes are made by hand. A traced `copy_` would redirect any output that is a buffer's old value.
    """
    values = [_node(torch.ops.aten.clone.default(change.new)) for change in changes]
    for change, value in zip(changes, values):
        graph, place = value.graph, places.get((change.owner, change.attribute), value).meta
        old = cast(torch.Tensor, change.old)
        placeholders = [node for node in graph.find_nodes(op="placeholder") if _is_alias(node.meta.get("val"), old)]
        target = max(placeholders, key=lambda node: len(node.users))  # a module may be registered under several names
        value.meta |= {key: place[key] for key in ("stack_trace", "nn_module_stack") if key in place}
        node = graph.create_node("call_function", torch.ops.aten.copy_.default, (target, value), name=ASSIGNMENT_NAME)
        node.meta = dict(value.meta)


def _is_alias(x: object, other: torch.Tensor) -> bool:
    return isinstance(x, torch.Tensor) and storage_id(x) == storage_id(other)


def _source_line(change: Change) -> str:
    """Returns " at FILE:LINE (TEXT)" for the first line of the owner's class that seems to make the change, or ""."""
    name = re.escape(change.attribute)
    writes = re.compile(rf"self\.{name}\b([^=]*(?<![=!<>])=[^=]|\.(append|extend|insert|update))")
    methods = [change.owner.forward, *(f for name, f in vars(type(change.owner)).items() if name != "__init__")]
    for method in filter(inspect.isroutine, methods):
        with contextlib.suppress(OSError, TypeError):
            lines, first = inspect.getsourcelines(method)
            for number, line in enumerate(lines, first):
                if writes.search(line):
                    return f" at {inspect.getsourcefile(inspect.unwrap(method))}:{number} ({line.strip()})"
    return ""


def _lost_state_message(changes: Sequence[Change]) -> str:
    places = dict.fromkeys(f"  {change.path}{_source_line(change)}" for change in changes)
    return "\n".join(
        [
            "tc cannot compile this model: its later calls depend on changes that an artifact cannot keep:",
            *list(places)[:5],
            "Keep such state in buffers of a fixed type and shape (register_buffer), none sharing another's memory.",
        ]
    )
