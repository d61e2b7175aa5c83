"""Finds a model's inputs in a file: by name or by position, flat or nested as in the original call."""

import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from toolchain.artifact import dtypes
from toolchain.artifact.manifest import Function, Manifest, Port, Tree
from toolchain.artifact.tensor_files.values import read_value
from toolchain.errors import InputError
from toolchain.runtime.call_structure import check_constant, dict_key
from toolchain.trace.record.formulas import evaluate, solve

_LEAVES = ("tensor", "scalar")


def read_inputs(path: str | os.PathLike[str], manifest: Manifest) -> dict[str, np.ndarray]:
    """Returns the arrays by the manifest's input names. Numbers get the input's dtype, if they fit it.

    An optional input that the file lacks gets its default. The model checks the shapes when it is called.
    """
    try:
        finder = InputFinder(manifest)
        return finder.with_defaults(finder.given(read_value(path)))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


class InputFinder:
    def __init__(self, manifest: Manifest | Function) -> None:
        self._ports = manifest.inputs
        self._arguments = dict((*manifest.positional, *manifest.keywords))
        self._trees = {path: tree for name, root in self._arguments.items() for path, tree in _subtrees(name, root)}
        self._trees |= {port.name: {"kind": "tensor", "index": k} for k, port in enumerate(self._ports)}
        varying = [name for name, tree in self._arguments.items() if tree["kind"] != "constant"]
        self._sole = varying[0] if len(varying) == 1 else None  # a file may hold that argument's value with no name
        self._example_sizes = {symbol.name: symbol.example for symbol in manifest.symbols}
        self._found: dict[str, np.ndarray] = {}

    def given(self, value: object) -> dict[str, np.ndarray]:
        """Returns the inputs that the value holds, which must include all that are not optional."""
        self._found = {}
        for name, item in self._named(value):
            self._collect(name, item)
        if missing := [port.name for port in self._ports if port.name not in self._found and not port.optional]:
            raise self._mismatch(f"the inputs lack {', '.join(map(repr, missing))}")
        return self._found

    def with_defaults(self, given: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns every input, in the model's order."""
        return {
            port.name: given[port.name] if port.name in given else self._default(port, given) for port in self._ports
        }

    def _default(self, port: Port, given: Mapping[str, np.ndarray]) -> np.ndarray:
        others = (other for other in self._ports if other.name in given)
        dimensions = [pair for other in others for pair in zip(other.shape, given[other.name].shape)]
        sizes = solve(dimensions, self._example_sizes)
        return np.full([max(evaluate(size, sizes), 0) for size in port.shape], port.default, port.dtype)

    def _named(self, value: object) -> list[tuple[str, object]]:
        """Returns the top of the file as named arguments. A list is JSON's; torch.save's sequences arrive as tuples."""
        if isinstance(value, dict):
            return self._named_from_dict(value)
        if isinstance(value, tuple) and self._is_args_and_kwargs(value):
            args, kwargs = value
            return [*zip(self._positions(args), args), *((str(key), item) for key, item in kwargs.items())]
        if self._sole is not None and not (isinstance(value, tuple) and self._lists_arguments(value, self._sole)):
            return [(self._sole, value)]
        if not isinstance(value, list | tuple):
            raise self._mismatch("the file holds one value with no name")
        return list(zip(self._positions(value), value))

    def _named_from_dict(self, value: dict[object, object]) -> list[tuple[str, object]]:
        by_key = [(str(key), item) for key, item in value.items()]
        if not value or any(key in self._trees for key, _ in by_key):
            return by_key
        if list(value) != [f"arr_{k}" for k in range(len(value))]:  # numpy.savez's names for positions
            if self._sole is not None and "keys" in self._arguments[self._sole]:
                return [(self._sole, value)]
            return by_key
        if not sum(not port.optional for port in self._ports) <= len(value) <= len(self._ports):
            noun = "array" if len(value) == 1 else "arrays"
            raise self._mismatch(f"the file holds {len(value)} unnamed {noun}")
        return [(port.name, item) for port, item in zip(self._ports, value.values())]

    def _is_args_and_kwargs(self, value: tuple[object, ...]) -> bool:
        """Returns whether a tuple is `(args, kwargs)`, and not two arguments of which the second is a dict."""
        if len(value) != 2 or not isinstance(value[0], tuple) or not isinstance(value[1], dict):
            return False
        trees = list(self._arguments.values())
        second_takes_dict = len(trees) > 1 and "keys" in trees[1]
        has_only_unknown_keys = bool(value[1]) and not any(str(key) in self._arguments for key in value[1])
        return not (second_takes_dict and has_only_unknown_keys)

    def _lists_arguments(self, value: tuple[object, ...], sole: str) -> bool:
        """Returns whether a tuple lists the call's arguments, and is not the value of the model's only one."""
        wraps_container = len(value) == 1 and not isinstance(value[0], np.ndarray)
        return self._arguments[sole]["kind"] in _LEAVES or wraps_container

    def _positions(self, values: Sequence[object]) -> list[str]:
        if len(values) > len(self._arguments):
            raise self._mismatch(f"the file holds {len(values)} unnamed values")
        return list(self._arguments)

    def _collect(self, path: str, value: Any) -> None:
        if (tree := self._trees.get(path)) is None:
            raise self._mismatch(f"the inputs hold the unknown {path!r}")
        if tree["kind"] in _LEAVES:
            port = self._ports[tree["index"]]
            if value is None and port.optional:
                return
            if port.name in self._found:
                raise InputError(f"input {port.name!r} is given twice")
            self._found[port.name] = _converted(value, port) if isinstance(value, np.ndarray) else _array(value, port)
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


def _steps(tree: Tree) -> list[Hashable]:
    """Returns the keys or the positions that lead from a container to its items."""
    return list(map(dict_key, tree["keys"]) if "keys" in tree else range(len(tree.get("items", ()))))


def _subtrees(path: str, tree: Tree) -> Iterator[tuple[str, Tree]]:
    yield path, tree
    for step, item in zip(_steps(tree), tree.get("items", ())):
        yield from _subtrees(f"{path}.{step}", item)


def _array(value: object, port: Port) -> np.ndarray:
    """Turns nested lists of numbers into an array. Floats are rounded; any other change of value is refused."""
    shape: list[int] = []
    level: list[Any] = [value]
    while level and isinstance(level[0], list | tuple):
        if len(shape) == len(port.shape):
            raise InputError(f"input {port.name!r} is nested deeper than its shape {list(port.shape)}")
        shape.append(len(level[0]))
        if any(not isinstance(row, list | tuple) or len(row) != shape[-1] for row in level):
            raise InputError(f"input {port.name!r} has rows of different lengths: pad them")
        level = [item for row in level for item in row]
    if not level:  # [] cannot show the sizes that follow
        shape += [extent if isinstance(extent, int) else 0 for extent in port.shape[len(shape) :]]
    dtype = dtypes.numpy_dtype(port.dtype)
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
        raise _bad_element(port, number, k, shape, problem)
    return np.array(level, dtype).reshape(shape)


def _converted(array: np.ndarray, port: Port) -> np.ndarray:
    """Gives an array the input's dtype. Floats are rounded; any other change of value is refused."""
    dtype = dtypes.numpy_dtype(port.dtype)
    if array.dtype.name in (port.dtype, dtype.name):
        return array
    if array.dtype.kind in "OSUMm":
        raise InputError(f"input {port.name!r} holds {array.dtype.name}, not numbers")
    values = dtypes.plain(array)
    fits = np.ones(array.shape, bool)
    if values.dtype.kind == "c" and dtype.kind != "c":
        fits, values = values.imag == 0, values.real
    with np.errstate(over="ignore", invalid="ignore"):
        converted = values.astype(dtype)
        if dtype.kind in "fc":
            fits &= np.isfinite(converted) == np.isfinite(values)
        else:
            fits &= _is_whole_in_range(values, dtype)
    if not fits.all():
        position = int(np.argmin(fits))
        raise _bad_element(port, array.item(position), position, array.shape, f"which does not fit {port.dtype}")
    return converted


def _is_whole_in_range(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    lowest, highest = (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))
    if values.dtype.kind == "b":
        return np.ones(values.shape, bool)
    if values.dtype.kind == "f":
        wide = values.astype(np.float64)  # it holds `highest + 1`, a power of two, though not always `highest`
        return (wide == np.floor(wide)) & (wide >= float(lowest)) & (wide < float(highest + 1))
    own = np.iinfo(values.dtype)
    return (values >= values.dtype.type(max(lowest, own.min))) & (values <= values.dtype.type(min(highest, own.max)))


def _bad_element(port: Port, value: object, position: int, shape: Sequence[int], problem: str) -> InputError:
    """`position` counts the elements in row-major order."""
    place = f" at {[int(i) for i in np.unravel_index(position, shape)]}" if shape else ""
    return InputError(f"input {port.name!r} has {repr(value)[:40]}{place}, {problem}")


def _rounds_into(number: float, dtype: np.dtype) -> bool:
    """Returns whether a float outside the type's range still fits it.

    Infinities and NaN do, and so does the type's largest value when printed with few digits.
    """
    with np.errstate(over="ignore"):
        return isinstance(number, float) and bool(np.isfinite(dtype.type(number)) == np.isfinite(number))
