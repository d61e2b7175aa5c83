"""The original call and result structure of a model, to and from the flat lists that its library takes."""

import dataclasses
import importlib
import keyword
import numbers
import operator
import sys
from collections import namedtuple
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from toolchain.artifact.manifest import Manifest, Tree
from toolchain.errors import InputError
from toolchain.runtime import block_masks
from toolchain.runtime.arrays import Array

ResultBuilder = Callable[[Sequence[Array]], object]


class Record(dict):
    """Replaces a result class that cannot be imported. A field is read by name, as an attribute, or by position."""

    def __getattr__(self, name: str) -> Any:
        if name in self:
            return self[name]
        raise AttributeError(name)

    def __missing__(self, key: Hashable) -> Any:
        if isinstance(key, int | slice):
            return tuple(self.values())[key]
        raise KeyError(key)


class Arguments:
    """Finds the model's inputs in a call, and checks the rest of it against what was fixed at export."""

    def __init__(self, manifest: Manifest) -> None:
        self._ports = manifest.inputs
        self._positional = [name for name, _ in manifest.positional]
        self._trees = dict((*manifest.positional, *manifest.keywords))
        plain = list(self._trees.values()) == [{"kind": "tensor", "index": k} for k in range(len(self._ports))]
        # Most models take only tensors, in order, and their calls need no walk of the trees.
        self._plain_names = list(self._trees) if plain else None
        self._omissible = {name for name, tree in self._trees.items() if self._may_be_left_out(tree)}
        self.only_numbers = not any(map(_holds_tensor, self._trees.values()))

    def _may_be_left_out(self, tree: Tree) -> bool:
        if tree["kind"] == "tensor":
            return self._ports[tree["index"]].optional
        return tree == {"kind": "constant", "value": None}

    def flatten(self, args: Sequence[object], kwargs: Mapping[str, object]) -> Sequence[object]:
        """Returns one leaf for each input of the model: None for an optional one that the call leaves out."""
        names = self._plain_names
        if names is not None and len(args) + len(kwargs) == len(names) and len(args) <= len(self._positional):
            if not kwargs:
                return args
            try:
                return [*args, *[kwargs[name] for name in names[len(args) :]]]
            except KeyError:
                pass  # `_bind` raises the error, with a better message
        given = self._bind(args, kwargs)
        leaves: list[object] = [None] * len(self._ports)
        for name, tree in self._trees.items():
            self._collect(given.get(name), tree, name, leaves)
        return leaves

    def _bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        if len(args) > len(self._positional):
            noun = "argument" if len(args) == 1 else "arguments"
            raise self._wrong_call(f"got {len(args)} positional {noun}")
        given = dict(zip(self._positional, args))
        for name, value in kwargs.items():
            if name in given or name not in self._trees:
                raise self._wrong_call(f"got {name!r} twice" if name in given else f"got the unknown argument {name!r}")
            given[name] = value
        if missing := [name for name in self._trees if name not in given and name not in self._omissible]:
            raise self._wrong_call(f"the call lacks {', '.join(map(repr, missing))}")
        return given

    def _wrong_call(self, problem: str) -> InputError:
        keywords = list(self._trees)[len(self._positional) :]
        listed = ", ".join([*self._positional, *(["*", *keywords] if keywords else [])])
        return InputError(f"{problem}, but the model takes ({listed})")

    def _collect(self, value: object, tree: Tree, path: str, leaves: list[object]) -> None:
        kind = tree["kind"]
        if kind == "tensor":
            leaves[tree["index"]] = value
        elif kind == "scalar":
            leaves[tree["index"]] = _scalar(value, self._ports[tree["index"]].dtype, path)
        elif kind == "constant":
            check_constant(value, tree, path)
        else:
            for (step, child), item in zip(_children(value, tree, path), tree["items"]):
                self._collect(child, item, path + step, leaves)


def _holds_tensor(tree: Tree) -> bool:
    return tree["kind"] == "tensor" or any(map(_holds_tensor, tree.get("items", ())))


def _constant(tree: Tree) -> object:
    """JSON has no infinity or NaN, so those are stored under "float", as text."""
    return float(tree["float"]) if "float" in tree else tree["value"]


def dict_key(stored: object) -> Hashable:
    """JSON turns a tuple that is a dict's key into a list."""
    return tuple(map(dict_key, stored)) if isinstance(stored, list) else stored


def check_constant(value: object, tree: Tree, path: str) -> None:
    if not _equals_constant(value, fixed := _constant(tree)):
        raise InputError(f"{path} was fixed to {fixed!r} when the model was built, but the call has {value!r}")


def _equals_constant(value: object, fixed: object) -> bool:
    if fixed is None or not isinstance(value, numbers.Number | str | np.bool_):
        return value is fixed
    both_nan = value != value and fixed != fixed
    return bool(value == fixed or both_nan)


def _scalar(value: Any, dtype: str, path: str) -> np.ndarray:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    wanted: Any = bool if dtype == "bool" else numbers.Integral if "int" in dtype else numbers.Real
    try:
        if isinstance(value, wanted):
            return np.array(value, dtype)
    except OverflowError:
        pass
    raise InputError(f"{path} must be a number that fits {dtype}, but the call has {value!r}")


def _children(value: object, tree: Tree, path: str) -> list[tuple[str, object]]:
    """Returns the parts of a container in the tree's order, each with the step that leads to it."""
    kind, count = tree["kind"], len(tree["items"])
    if kind in ("tuple", "list") or (kind == "namedtuple" and not isinstance(value, Mapping)):
        if not isinstance(value, tuple | list) or len(value) != count:
            found = f"{len(value)} items" if isinstance(value, tuple | list) else type(value).__name__
            raise InputError(f"{path} must be a {kind} of {count} items, but the call has {found}")
        return [(f"[{k}]", item) for k, item in enumerate(value)]
    keys: list[Any] = [dict_key(key) for key in tree["keys"]]
    if tree.get("type") == block_masks.TYPE_NAME and hasattr(value, "mask_mod"):
        value = block_masks.mask_fields(value)
    if isinstance(value, Mapping):
        if set(value) != set(keys):
            raise InputError(f"{path} must have the keys {keys}, but the call has {list(value)}")
        return [(f"[{key!r}]", value[key]) for key in keys]
    if kind == "dict" or not all(hasattr(value, key) for key in keys):
        raise InputError(f"{path} must have the fields {keys}, but the call has {type(value).__name__}")
    return [(f".{key}", getattr(value, key)) for key in keys]


def result_builder(tree: Tree, may_import: bool) -> ResultBuilder:
    """Returns a function from the flat outputs to the model's result.

    A result class is imported only if `may_import`: its module usually brings torch with it.
    """
    kind = tree["kind"]
    if kind == "tensor":
        return operator.itemgetter(tree["index"])
    if kind == "scalar":
        return lambda outputs: outputs[tree["index"]].item()
    if kind == "constant":
        value = _constant(tree)
        return lambda outputs: value
    parts = [result_builder(item, may_import) for item in tree["items"]]
    assemble = _assembler(tree, may_import)
    return lambda outputs: assemble([part(outputs) for part in parts])


def _assembler(tree: Tree, may_import: bool) -> Callable[[list[object]], object]:
    kind = tree["kind"]
    if kind in ("tuple", "list"):
        return tuple if kind == "tuple" else list
    keys: list[Any] = [dict_key(key) for key in tree["keys"]]
    if kind == "dict":
        return lambda items: dict(zip(keys, items))
    found = _find_class(tree["type"], may_import)
    if kind == "namedtuple":
        name = tree["type"].replace(":", ".").rpartition(".")[2]
        name = name if name.isidentifier() and not keyword.iskeyword(name) else "Result"
        cls: Any = found if found and issubclass(found, tuple) else namedtuple(name, keys, rename=True)
        return getattr(cls, "_make", cls)  # PyTorch's own result tuples have no _make, and take one sequence
    plain = found and dataclasses.is_dataclass(found) and not issubclass(found, Mapping)
    if found and plain and set(keys) == {field.name for field in dataclasses.fields(found)}:
        return lambda items: make_dataclass(found, dict(zip(keys, items)))

    def construct(items: list[object]) -> object:
        fields = dict(zip(keys, items))
        try:
            return found(**fields) if found else Record(fields)
        except TypeError:  # the class has changed since the build, or is not made from its fields
            return Record(fields)

    return construct


def make_dataclass(kind: type, fields: Mapping[str, object]) -> Any:
    """Makes an instance without calling `__post_init__`, because the fields hold its work already."""
    value: Any = object.__new__(kind)
    for name, item in fields.items():
        object.__setattr__(value, name, item)
    return value


def _find_class(name: str, may_import: bool) -> type | None:
    module, _, qualified = name.partition(":")
    try:
        found: Any = importlib.import_module(module) if may_import and module != "__main__" else sys.modules[module]
        for part in qualified.split("."):
            found = getattr(found, part)
    except (ImportError, KeyError, AttributeError, ValueError, TypeError):  # the last two: an empty or relative name
        return None
    return found if isinstance(found, type) else None
