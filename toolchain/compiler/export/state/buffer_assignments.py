"""What a call leaves behind in its module, when tc does the export.

Export keeps an assignment only if it is to a buffer of the root module. tc keeps one to any buffer, if the type and the
shape stay. Whatever else a call changes in Python is lost. Much of that is a cache or a record that no result depends
on, so the module is refused only if `trials` find that one does.
"""

import contextlib
import inspect
import re
from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from toolchain.compiler.export import patches
from toolchain.compiler.export.state.eager_check import BufferName, Trials
from toolchain.compiler.export.state.module_snapshot import Change, Snapshot
from toolchain.compiler.pytorch.export_notes import ASSIGNMENT_NAME
from toolchain.compiler.pytorch.fakes import SYMBOLIC
from toolchain.errors import UnsupportedError

_CALLS, _LONGEST_QUEUE = 3, 16  # a value may have to pass through a queue before it shows


class LostState(UnsupportedError):
    """The module's later calls depend on something that its artifact would not keep."""


def _storage(x: torch.Tensor) -> Any:
    return x.untyped_storage()._cdata if x.layout is torch.strided and not torch.nn.parameter.is_lazy(x) else id(x)


class Effects:
    """Made before the export. `traced` goes around it, and `check` follows."""

    def __init__(self, module: torch.nn.Module) -> None:
        self.module, self.before = module, Snapshot(module)
        self.changes: list[Change] = []

    @property
    def kept(self) -> list[Change]:
        return list(filter(_can_be_kept, self.changes))

    def traced(self, export: Callable[[], ExportedProgram]) -> ExportedProgram:
        """An assignment is kept as a write, so a buffer that shares its memory needs a trace with a copy of its own."""
        with self._watching():
            exported = export()
        if not self.kept:
            return exported
        holders = Counter(map(_storage, self.before.tensors))
        shared = [c for c in self.kept if holders[_storage(c.container[c.attribute])] > 1]
        if not shared:
            return exported
        with self._watching():
            for c in shared:
                c.container[c.attribute] = c.container[c.attribute].detach().clone()
            return export()

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        modules = set(self.module.modules())
        started: list[Snapshot] = []
        places: dict[BufferName, fx.Node] = {}

        def assigning(owner: torch.nn.Module, name: str, value: Any) -> None:
            if started and owner in modules and value is not None:  # an unused node learns the line and the module
                places[owner, name] = _node(torch.ops.aten.alias.default(value))

        def finish(*_: Any) -> None:
            start = started.pop()
            if not started:
                self.changes = [c for c in start.changes() if not str(c.attribute).startswith("_flat_weight")]
                _append_assignments(self.kept, places)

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

    def check(self, example: Any) -> None:
        if not self.changes:
            return
        queues = [len(c.container) for c in self.changes if isinstance(c.container, list | deque) and not c.grew]
        calls = _CALLS + min(max(queues, default=0), _LONGEST_QUEUE)
        trials = Trials(self.module, self.before, [(c.owner, c.attribute) for c in self.kept], example, calls)
        lost = [c for c in self.changes if not _can_be_kept(c)]
        if trials.results_differ() or (lost and trials.data_flows()):
            raise LostState(_explained(lost or self.changes))


def _can_be_kept(c: Change) -> bool:
    """A dynamic size that is right in the example is checked in every run."""
    if c.container is not c.owner._buffers or not all(isinstance(x, torch.Tensor) for x in (c.old, c.new)):
        return False
    sizes = [[n.node.hint if isinstance(n, SYMBOLIC) else n for n in x.shape] for x in (c.old, c.new)]
    return (c.old.dtype, c.old.device, sizes[0]) == (c.new.dtype, c.new.device, sizes[1])


def _node(x: torch.Tensor) -> fx.Node:
    mode: Any = get_proxy_mode()
    return get_proxy_slot(x, mode.tracer).proxy.node


def _append_assignments(changes: Sequence[Change], places: Mapping[BufferName, fx.Node]) -> None:
    """The nodes are made by hand, since a traced copy would redirect the outputs that are old values."""
    values = [_node(torch.ops.aten.clone.default(c.new)) for c in changes]
    for c, value in zip(changes, values):
        graph, place = value.graph, places.get((c.owner, c.attribute), value).meta
        names = [node for node in graph.find_nodes(op="placeholder") if _is_alias(node.meta.get("val"), c.old)]
        target = max(names, key=lambda node: len(node.users))  # a module may be registered under several names
        value.meta |= {key: place[key] for key in ("stack_trace", "nn_module_stack") if key in place}
        node = graph.create_node("call_function", torch.ops.aten.copy_.default, (target, value), name=ASSIGNMENT_NAME)
        node.meta = dict(value.meta)


def _is_alias(x: Any, other: torch.Tensor) -> bool:
    return isinstance(x, torch.Tensor) and _storage(x) == _storage(other)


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
