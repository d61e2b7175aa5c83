"""Finds a model's inputs in a file: by name or by position, flat or nested as in the original call."""

import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from toolchain.artifact.manifest import Manifest, Port, Tree
from toolchain.artifact.tensor_files.values import read_value
from toolchain.errors import InputError
from toolchain.runtime.call_structure import check_constant, dict_key

_LEAVES = ("tensor", "scalar")


def read_inputs(path: str | os.PathLike[str], manifest: Manifest) -> dict[str, np.ndarray]:
    """The arrays by the manifest's input names. Plain numbers get the input's dtype, if they fit it.

    An array keeps the dtype that it was saved with: the model checks that, and the shapes, when it is called.
    """
    try:
        return _Finder(manifest).find(read_value(path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


class _Finder:
    def __init__(self, manifest: Manifest) -> None:
        self._ports = manifest.inputs
        self._arguments = dict((*manifest.positional, *manifest.keywords))
        self._trees = {path: tree for name, root in self._arguments.items() for path, tree in _subtrees(name, root)}
        self._trees |= {port.name: {"kind": "tensor", "index": k} for k, port in enumerate(self._ports)}
        self._found: dict[str, np.ndarray] = {}

    def find(self, value: Any) -> dict[str, np.ndarray]:
        for name, item in self._named(value):
            self._collect(name, item)
        if missing := [port.name for port in self._ports if port.name not in self._found]:
            raise self._mismatch(f"the inputs lack {', '.join(map(repr, missing))}")
        return {port.name: self._found[port.name] for port in self._ports}

    def _named(self, value: Any) -> list[tuple[str, Any]]:
        """The top of the file as named arguments. A list is JSON's; torch.save's sequences arrive as tuples."""
        names = list(self._arguments)
        varying = [name for name, tree in self._arguments.items() if tree["kind"] != "constant"]
        sole = self._arguments[varying[0]] if len(varying) == 1 else None
        if isinstance(value, dict):
            if not value or any(str(key) in self._trees for key in value):
                return [(str(key), item) for key, item in value.items()]
            if list(value) != [f"arr_{k}" for k in range(len(value))]:  # numpy.savez's names for positions
                return [(varying[0], value)] if sole and "keys" in sole else [(str(k), v) for k, v in value.items()]
            if len(value) != len(self._ports):
                raise self._mismatch(f"the file holds {len(value)} unnamed array{'s' * (len(value) != 1)}")
            return [(port.name, item) for port, item in zip(self._ports, value.values())]
        if isinstance(value, tuple):
            is_call = len(value) == 2 and isinstance(value[0], tuple) and isinstance(value[1], dict)
            if is_call and not (len(names) > 1 and "keys" in self._arguments[names[1]] and self._fills(value[1])):
                return [*zip(self._positions(value[0]), value[0]), *((str(k), v) for k, v in value[1].items())]
            if sole is None or sole["kind"] in _LEAVES or (len(value) == 1 and not isinstance(value[0], np.ndarray)):
                return list(zip(self._positions(value), value))
        if sole is not None:
            return [(varying[0], value)]
        if not isinstance(value, list):
            raise self._mismatch("the file holds one value with no name")
        return list(zip(self._positions(value), value))

    def _fills(self, value: dict) -> bool:
        """Whether a dict is the second argument, and not the call's keywords."""
        return bool(value) and not any(str(key) in self._arguments for key in value)

    def _positions(self, values: tuple | list) -> list[str]:
        if len(values) > len(self._arguments):
            raise self._mismatch(f"the file holds {len(values)} unnamed values")
        return list(self._arguments)

    def _collect(self, path: str, value: Any) -> None:
        if (tree := self._trees.get(path)) is None:
            raise self._mismatch(f"the inputs hold the unknown {path!r}")
        if tree["kind"] in _LEAVES:
            port = self._ports[tree["index"]]
            if port.name in self._found:
                raise InputError(f"input {port.name!r} is given twice")
            self._found[port.name] = value if isinstance(value, np.ndarray) else _array(value, port)
        elif tree["kind"] == "constant":
            check_constant(value.item() if getattr(value, "ndim", None) == 0 else value, tree, path)
        elif isinstance(value, dict):
            for key, item in value.items():
                self._collect(f"{path}.{key}", item)
        elif isinstance(value, list | tuple) and tree["kind"] != "dict" and len(value) == len(tree["items"]):
            for step, item in zip(_steps(tree), value):
                self._collect(f"{path}.{step}", item)
        else:
            raise self._mismatch(f"{path!r} must be a {tree['kind']} of {len(tree['items'])} items")

    def _mismatch(self, problem: str) -> InputError:
        return InputError(f"{problem}; the model takes {', '.join(port.name for port in self._ports) or 'none'}")


def _steps(tree: Tree) -> list[Any]:
    return list(map(dict_key, tree["keys"]) if "keys" in tree else range(len(tree.get("items", ()))))


def _subtrees(path: str, tree: Tree) -> Iterator[tuple[str, Tree]]:
    yield path, tree
    for step, item in zip(_steps(tree), tree.get("items", ())):
        yield from _subtrees(f"{path}.{step}", item)


def _array(value: Any, port: Port) -> np.ndarray:
    """Nested lists of numbers as an array. Floats are rounded; any other change of value is refused."""
    shape: list[int] = []
    level = [value]
    while level and isinstance(level[0], list | tuple):
        if len(shape) == len(port.shape):
            raise InputError(f"input {port.name!r} is nested deeper than its shape {list(port.shape)}")
        shape.append(len(level[0]))
        if any(not isinstance(row, list | tuple) or len(row) != shape[-1] for row in level):
            raise InputError(f"input {port.name!r} has rows of different lengths: pad them")
        level = [item for row in level for item in row]
    if not level:  # [] cannot show the sizes that follow
        shape += [extent if isinstance(extent, int) else 0 for extent in port.shape[len(shape) :]]
    dtype = np.dtype({"bfloat16": "float32", "complex32": "complex64"}.get(port.dtype, port.dtype))
    if dtype.kind in "fc":
        lowest, highest = float(np.finfo(dtype).min), float(np.finfo(dtype).max)
    else:
        lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    for k, number in enumerate(level):
        if not isinstance(number, int | float):
            problem = "which is not a number"
        elif dtype.kind in "fc" and (lowest <= number <= highest or _rounds_into(number, dtype)):
            continue
        elif not (lowest <= number <= highest and number == int(number)):
            problem = f"which does not fit {port.dtype}"
        else:
            continue
        place = f" at {[int(i) for i in np.unravel_index(k, shape)]}" if shape else ""
        raise InputError(f"input {port.name!r} has {repr(number)[:40]}{place}, {problem}")
    return np.array(level, dtype).reshape(shape)


def _rounds_into(number: float, dtype: np.dtype) -> bool:
    """Infinities and NaN do, and so does the type's largest value when printed with few digits."""
    with np.errstate(over="ignore"):
        return isinstance(number, float) and bool(np.isfinite(dtype.type(number)) == np.isfinite(number))
