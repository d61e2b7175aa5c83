"""Tells whether a model that was traced with gradients off might take them if they were on.

Only a second trace can show that it does, so this reads the model's code to spare most models that trace.
"""

import contextlib
import functools
import inspect
import itertools
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_QUESTIONS = frozenset({"is_grad_enabled", "requires_grad", "grad_fn"})
_GRADIENTS = frozenset({"backward", "grad", "grad_and_value", "vjp", "jacrev", "jacobian", "hessian"})
_LACKS_GRADIENTS = re.compile("n.t require grad|requires_grad=False|not have been used in the graph|use forward AD")
_MOST_ITEMS = 1000  # of a collection; a larger one is a table of data


def lacks_gradients(error: Exception) -> bool:
    return bool(_LACKS_GRADIENTS.search(str(error)))


def may_take_gradients(module: torch.nn.Module) -> bool:
    """Whether the code that a call can reach asks about gradients, and names a way to take them."""
    names = _Reach(module).names
    return not (_QUESTIONS.isdisjoint(names) or _GRADIENTS.isdisjoint(names))


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if inspect.iscode(inner)))


def _is_library(module_name: object) -> bool:
    package = str(module_name).partition(".")[0]
    return package in ("torch", "numpy", "toolchain") or (package != "__main__" and package in sys.stdlib_module_names)


class _Reach:
    """Gathers the names in a model's functions. A name leads to that attribute of every object that has been met."""

    def __init__(self, root: torch.nn.Module) -> None:
        self.names = {"forward", "__call__"}
        self._unnamed: dict[str, list[object]] = defaultdict(list)  # attributes that no function has read yet
        waiting: list[object] = list(root.modules())
        seen: dict[int, object] = {}
        while waiting:
            if id(x := waiting.pop()) not in seen:
                seen[id(x)] = x
                waiting += self._parts(x)

    def _parts(self, x: Any) -> Iterator[object]:
        """It calls no method of `x`, which may be a lazy table or a proxy."""
        kind = type(x)
        if kind in (FunctionType, BuiltinFunctionType):
            yield from self._in_function(x)
        elif kind in (staticmethod, classmethod, MethodType, functools.partial, property):
            yield from (getattr(x, name, None) for name in ("__func__", "__self__", "func", "args", "keywords", "fget"))
        elif issubclass(kind, dict):
            yield from itertools.islice(dict.values(x), _MOST_ITEMS)
        elif issubclass(kind, list | tuple):
            yield from itertools.islice((list if issubclass(kind, list) else tuple).__iter__(x), _MOST_ITEMS)
        elif issubclass(kind, torch.nn.Module):
            yield from (vars(x).get(name) for name in ("_forward_hooks", "_forward_pre_hooks"))
            yield from (*self._attributes(vars(x)), kind)
        elif issubclass(kind, type):
            yield from () if _is_library(x.__module__) else (*self._attributes(vars(x)), *x.__bases__)
        elif not _is_library(x.__name__ if kind is ModuleType else kind.__module__):
            yield kind
            with contextlib.suppress(AttributeError):  # it has only slots
                yield from self._attributes(object.__getattribute__(x, "__dict__"))

    def _attributes(self, table: Mapping[str, object]) -> Iterator[object]:
        for name, value in list(table.items()):
            if name in self.names:
                yield value
            else:
                self._unnamed[name].append(value)

    def _in_function(self, function: FunctionType) -> Iterator[object]:
        """A library's function counts only by its own name, which an alias would hide, and by what it wraps."""
        is_own = not _is_library(function.__module__) and inspect.isfunction(function)
        names = _names(function.__code__) if is_own else {function.__name__}
        self.names |= names
        for name in names:
            yield from self._unnamed.pop(name, ())
            yield function.__globals__.get(name) if is_own else None
        for cell in getattr(function, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # the variable has no value yet
                yield cell.cell_contents
        yield from getattr(function, "__defaults__", None) or ()
