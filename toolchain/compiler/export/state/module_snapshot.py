"""What a module holds in Python: its attributes, and the containers and plain objects that they lead to."""

import copy
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_COLLECTIONS = (OrderedDict, dict, list, deque, set)
_OWN_TABLES = ("_buffers", "_parameters", "_modules")  # their entries read as attributes of the module
_LARGEST_ENTERED = 10_000  # a larger collection is a table of data, and its items are not looked into


class Change(NamedTuple):
    owner: torch.nn.Module
    attribute: str  # of the owner; what changed may lie inside it
    path: str  # from the root module
    container: Any
    old: Any
    new: Any
    grew: bool  # the container has more entries than before


class _Held(NamedTuple):
    container: Any  # a collection, an array, or an object with slots
    entries: dict[Any, Any]
    owner: torch.nn.Module
    attribute: str | None  # None for the tables of the owner itself
    path: str


def _slots(x: Any) -> list[str]:
    members = (item for kind in type(x).__mro__ if "__slots__" in vars(kind) for item in vars(kind).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _entries(container: Any) -> dict[Any, Any]:
    if isinstance(container, dict):
        return dict(container.items())
    if isinstance(container, list | deque | tuple):
        return dict(enumerate(container))
    if isinstance(container, set):
        return {item: item for item in container}
    if isinstance(container, np.ndarray):
        return {0: container.tobytes()}
    return {name: getattr(container, name) for name in _slots(container) if hasattr(container, name)}


def _refill(container: Any, entries: dict[Any, Any]) -> None:
    """Through the methods of the base class, since a subclass may forbid or redefine them."""
    base: Any = next((kind for kind in _COLLECTIONS if isinstance(container, kind)), None)
    if isinstance(container, np.ndarray):
        container[...] = np.frombuffer(entries[0], container.dtype).reshape(container.shape)
    elif base is None:
        for name in _entries(container):
            object.__delattr__(container, name)
        for name, item in entries.items():
            object.__setattr__(container, name, item)
    else:
        base.clear(container)
        for key, item in entries.items():
            if isinstance(container, dict):
                base.__setitem__(container, key, item)
            else:
                (base.add if base is set else base.append)(container, item)


def _containers(x: Any) -> list[Any]:
    """Of objects from Python's own library and PyTorch, only collections and modules are looked into."""
    if isinstance(x, np.ndarray):
        return [x] if x.flags.writeable and not x.dtype.hasobject else []
    found = [x] if isinstance(x, (*_COLLECTIONS, tuple)) else []
    package = str(type(x).__module__).partition(".")[0]
    foreign = package != "torch" and (package == "__main__" or package not in sys.stdlib_module_names)
    if foreign or isinstance(x, SimpleNamespace | torch.nn.Module):
        found += [vars(x)] if type(getattr(x, "__dict__", None)) is dict else []
        found += [x] if not isinstance(x, (*_COLLECTIONS, tuple)) and _slots(x) else []
    return found


def _is_same(old: Any, new: Any) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _PLAIN) and old == new)


def storages(tree: object) -> set[StorageWeakRef]:
    """Returns the storages of the dense tensors in a pytree."""
    tensors = (x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor) and x.layout is torch.strided)
    return {StorageWeakRef(x.untyped_storage()) for x in tensors}


class TensorCopier:
    """Copies tensors, also inside tuples. Each is copied once, and the copies share memory as the originals do."""

    def __init__(self, copies_parameters: bool = True) -> None:
        self._copies_parameters = copies_parameters
        self._copies: dict[int, torch.Tensor] = {}
        self._memo: dict[int, object] = {}

    def __call__(self, x: Any) -> Any:
        if isinstance(x, tuple):
            items = list(map(self, x))
            if all(map(operator.is_, items, x)):
                return x
            return type(x)(*items) if pytree.is_namedtuple_instance(x) else type(x)(items)
        is_parameter = isinstance(x, torch.nn.Parameter)
        if not isinstance(x, torch.Tensor) or (is_parameter and not self._copies_parameters):
            return x
        if id(x) not in self._copies:
            plain = copy.deepcopy(x.detach(), self._memo)
            self._copies[id(x)] = torch.nn.Parameter(plain, requires_grad=False) if is_parameter else plain
        return self._copies[id(x)]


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
            elif id(x) not in seen:
                seen.add(id(x))
                owner, attribute = (x, None) if isinstance(x, torch.nn.Module) else (owner, attribute)
                for container in _containers(x):
                    entries = _entries(container)
                    self._held.append(_Held(container, entries, owner, attribute, path))
                    for key, item in entries.items() if len(entries) <= _LARGEST_ENTERED else ():
                        if attribute is None and key in _OWN_TABLES:
                            waiting.append((item, owner, None, path))
                        elif not isinstance(item, _PLAIN):
                            waiting.append((item, owner, attribute or key, path if attribute else f"{path}.{key}"))

    def _altered(self) -> Iterator[tuple[_Held, dict[Any, Any]]]:
        for held in self._held:
            now = _entries(held.container)
            if list(now) != list(held.entries) or not all(map(_is_same, held.entries.values(), now.values())):
                yield held, now

    def changes(self) -> list[Change]:
        absent, found = object(), []
        for (container, before, owner, attribute, path), now in self._altered():
            for key in before | now:
                if not _is_same(old := before.get(key, absent), new := now.get(key, absent)):
                    name, whole = (attribute, path) if attribute else (key, f"{path}.{key}")
                    found.append(Change(owner, name, whole, container, old, new, len(now) > len(before)))
        return found

    def restore(self) -> None:
        """Puts back what each container held. The elements of tensors are not restored."""
        for held, _ in list(self._altered()):
            _refill(held.container, held.entries)

    def copy_tensors(self, copier: TensorCopier) -> None:
        """Until `restore`, the module holds copies of its tensors."""
        for held in self._held:
            if not isinstance(held.container, tuple | set):
                entries = {key: copier(item) for key, item in held.entries.items()}
                if not all(map(operator.is_, entries.values(), held.entries.values())):
                    _refill(held.container, entries)
