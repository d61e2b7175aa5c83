"""What a module holds in Python: its attributes, and the containers and plain objects that they lead to."""

import sys
from collections import deque
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_OWN_TABLES = ("_buffers", "_parameters", "_modules")  # their entries read as attributes of the module


class Change(NamedTuple):
    owner: torch.nn.Module
    attribute: str  # of the owner; what changed may lie inside it
    path: str  # from the root module
    container: Any
    old: Any
    new: Any


class _Held(NamedTuple):
    container: Any
    entries: dict[Any, Any]
    owner: torch.nn.Module
    attribute: str | None  # None for the tables of the owner itself
    path: str


def _entries(container: Any) -> dict[Any, Any]:
    if isinstance(container, set):
        return {item: item for item in container}
    return dict(container.items()) if isinstance(container, dict) else dict(enumerate(container))


def _is_the_models(x: Any) -> bool:
    """Whether `x` is an instance of a class from outside Python's own library and PyTorch."""
    package = str(type(x).__module__).partition(".")[0]
    foreign = package != "torch" and (package == "__main__" or package not in sys.stdlib_module_names)
    return isinstance(x, SimpleNamespace) or (foreign and type(getattr(x, "__dict__", None)) is dict)


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _PLAIN) and old == new)


class Snapshot:
    def __init__(self, module: torch.nn.Module) -> None:
        self._held: list[_Held] = []
        self.tensors: list[torch.Tensor] = []  # once for each place that holds it
        seen: set[int] = set()
        waiting: deque[tuple[Any, torch.nn.Module, str | None, str]] = deque([(module, module, None, "self")])
        while waiting:
            x, owner, attribute, path = waiting.popleft()
            if isinstance(x, torch.Tensor):
                self.tensors.append(x)
                continue
            if id(x) in seen:
                continue
            seen.add(id(x))
            if isinstance(x, torch.nn.Module):
                owner, attribute = x, None
                x = vars(owner)
            elif not isinstance(x, dict | list | tuple | deque | set):
                if not _is_the_models(x):
                    continue
                x = vars(x)
            entries = _entries(x)
            self._held.append(_Held(x, entries, owner, attribute, path))
            for key, item in entries.items():
                if attribute is None and key in _OWN_TABLES:
                    waiting.append((item, owner, None, path))
                elif not isinstance(item, _PLAIN):
                    waiting.append((item, owner, attribute or key, path if attribute else f"{path}.{key}"))

    def _differences(self) -> Iterator[tuple[_Held, list[tuple[Any, Any, Any]]]]:
        absent = object()
        for held in self._held:
            if held.entries or held.container:
                now = _entries(held.container)
                triples = ((key, held.entries.get(key, absent), now.get(key, absent)) for key in held.entries | now)
                if found := [(key, old, new) for key, old, new in triples if not _is_same(old, new)]:
                    yield held, found

    def changes(self) -> list[Change]:
        return [
            Change(h.owner, h.attribute or key, h.path if h.attribute else f"{h.path}.{key}", h.container, old, new)
            for h, found in self._differences()
            for key, old, new in found
        ]

    def restore(self) -> None:
        """Puts back what each container held. The elements of tensors are not restored."""
        for held, _ in list(self._differences()):
            container = held.container
            container.clear()
            if isinstance(container, dict | set):
                container.update(held.entries)
            else:
                container.extend(held.entries.values())
