"""Records what a module holds in Python, so that a call's changes to it can be listed and undone."""

import copy
import operator
import sys
from collections import OrderedDict, deque
from collections.abc import Hashable, Iterator
from types import MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from toolchain.compiler.export.stand_ins import copy_gradient_hooks

_IMMUTABLE = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_OWN_TABLES = ("_buffers", "_parameters", "_modules")  # their entries read as attributes of the module
_MAX_ENTRIES = 10_000  # a larger collection is a table of data, and its items are not looked into

Entries = dict[Hashable, object]  # what a container holds, by key, position or slot name


class Change(NamedTuple):
    """One entry that a call added, removed or replaced somewhere in a module."""

    owner: torch.nn.Module
    attribute: str  # of the owner; what changed may lie inside it
    path: str  # from the root module
    container: object  # the dict, list or other object that holds what changed
    old: object
    new: object
    grew: bool  # the container has more entries than before


class _Container(NamedTuple):
    container: object  # a collection, an array, or an object with slots
    entries: Entries
    owner: torch.nn.Module
    attribute: str | None  # None for the tables of the owner itself
    path: str


def _slots(x: object) -> list[str]:
    members = (item for kind in type(x).__mro__ if "__slots__" in vars(kind) for item in vars(kind).items())
    return [name for name, member in members if isinstance(member, MemberDescriptorType)]


def _entries(container: object) -> Entries:
    if isinstance(container, dict):
        return dict(container.items())
    if isinstance(container, list | deque | tuple):
        return dict(enumerate(container))
    if isinstance(container, set):
        return {item: item for item in container}
    if isinstance(container, np.ndarray):
        return {0: container.tobytes()}
    return {name: getattr(container, name) for name in _slots(container) if hasattr(container, name)}


def _refill(container: object, entries: Entries) -> None:
    """Makes `entries` the contents of a container. It uses the base class's methods, as a subclass may forbid them."""
    if isinstance(container, np.ndarray):
        container[...] = np.frombuffer(cast(bytes, entries[0]), container.dtype).reshape(container.shape)
    elif isinstance(container, dict):
        base: type[dict] = OrderedDict if isinstance(container, OrderedDict) else dict
        base.clear(container)
        for key, item in entries.items():
            base.__setitem__(container, key, item)
    elif isinstance(container, list):
        list.clear(container)
        list.extend(container, entries.values())
    elif isinstance(container, deque):
        deque.clear(container)
        deque.extend(container, entries.values())
    elif isinstance(container, set):
        set.clear(container)
        set.update(container, entries.values())
    else:
        for name in _entries(container):
            object.__delattr__(container, str(name))
        for name, item in entries.items():
            object.__setattr__(container, str(name), item)


def _containers_in(x: object) -> list[object]:
    """Returns the parts of an object that may change: itself if it is a collection or has slots, and its `__dict__`.

    Of the objects of Python's own library and of PyTorch, only collections, namespaces and modules are looked into.
    """
    if isinstance(x, np.ndarray):
        return [x] if x.flags.writeable and not x.dtype.hasobject else []
    is_collection = isinstance(x, dict | list | deque | set | tuple)
    found: list[object] = [x] if is_collection else []
    package = str(type(x).__module__).partition(".")[0]
    is_users_class = package != "torch" and (package == "__main__" or package not in sys.stdlib_module_names)
    if is_users_class or isinstance(x, SimpleNamespace | torch.nn.Module):
        if type(getattr(x, "__dict__", None)) is dict:
            found.append(vars(x))
        if not is_collection and _slots(x):
            found.append(x)
    return found


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and isinstance(old, _IMMUTABLE) and old == new)


def storages(tree: object) -> set[StorageWeakRef]:
    """Returns the storages of the dense tensors in a pytree."""
    tensors = (x for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor) and x.layout is torch.strided)
    return {StorageWeakRef(torch.func.debug_unwrap(x).untyped_storage()) for x in tensors}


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
            self._copies[id(x)] = torch.nn.Parameter(plain, x.requires_grad) if is_parameter else plain
            copy_gradient_hooks(x, self._copies[id(x)], self._copies[id(x)])
        return self._copies[id(x)]


class Snapshot:
    """The contents of a module's attributes, and of the containers and plain objects that they lead to."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._containers: list[_Container] = []
        self.tensors: list[torch.Tensor] = []  # a tensor is listed once for each place that holds it
        seen: set[int] = set()
        # Each item is an object, its nearest module, that module's attribute which leads to it, and its path.
        waiting: deque[tuple[object, torch.nn.Module, str | None, str]] = deque([(module, module, None, "self")])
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
            for container in _containers_in(x):
                entries = _entries(container)
                self._containers.append(_Container(container, entries, owner, attribute, path))
                if len(entries) > _MAX_ENTRIES:
                    continue
                for key, item in entries.items():
                    if attribute is None and key in _OWN_TABLES:
                        waiting.append((item, owner, None, path))
                    elif isinstance(item, _IMMUTABLE):
                        continue
                    elif attribute is None:
                        waiting.append((item, owner, str(key), f"{path}.{key}"))
                    else:
                        waiting.append((item, owner, attribute, path))

    def _altered(self) -> Iterator[tuple[_Container, Entries]]:
        """Yields each container that has changed, with what it holds now."""
        for saved in self._containers:
            now = _entries(saved.container)
            if list(now) != list(saved.entries) or not all(map(_is_same, saved.entries.values(), now.values())):
                yield saved, now

    def changes(self) -> list[Change]:
        """Returns each entry that has been added, removed or replaced since the snapshot was taken."""
        absent, found = object(), []
        for (container, before, owner, attribute, path), now in self._altered():
            grew = len(now) > len(before)
            for key in before | now:
                old, new = before.get(key, absent), now.get(key, absent)
                if not _is_same(old, new):
                    name, full_path = (attribute, path) if attribute else (str(key), f"{path}.{key}")
                    found.append(Change(owner, name, full_path, container, old, new, grew))
        return found

    def restore(self) -> None:
        """Puts back what each container saved. The elements of tensors are not restored."""
        for saved, _ in list(self._altered()):
            _refill(saved.container, saved.entries)

    def copy_tensors(self, copier: TensorCopier) -> None:
        """Replaces the module's tensors by copies, until `restore` is called."""
        for saved in self._containers:
            if not isinstance(saved.container, tuple | set):
                entries = {key: copier(item) for key, item in saved.entries.items()}
                if not all(map(operator.is_, entries.values(), saved.entries.values())):
                    _refill(saved.container, entries)
