"""Tells whether a model that was traced with gradients off might take them if they were on.

Only a second trace can show that it does, so this reads the model's code to spare most models that trace.
"""

import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from types import CodeType, MethodType, ModuleType

import torch

from toolchain.trace.record.pytorch_files import is_pytorch_file

_QUESTIONS = frozenset({"is_grad_enabled", "requires_grad", "grad_fn"})
_GRADIENTS = frozenset({"backward", "grad", "grad_and_value", "vjp", "jvp", "jacrev", "jacfwd", "jacobian", "hessian"})
_METHODS = (staticmethod, classmethod, MethodType)
_LACKS_GRADIENTS = re.compile("n.t require grad|requires_grad=False|not have been used in the graph|use forward AD")

Scope = Mapping[str, object]  # a function's globals


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(inner) for inner in code.co_consts if inspect.iscode(inner)))


def _is_library(scope: Scope) -> bool:
    package = str(scope.get("__name__")).partition(".")[0]
    return package in ("torch", "toolchain") or (package != "__main__" and package in sys.stdlib_module_names)


class GradModeUse:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self.traced: Mapping[CodeType, Scope] = {}  # the model's functions that have called an operator
        self.is_needed = False  # autograd has complained that gradients are off

    def note_failure(self, error: Exception) -> None:
        self.is_needed |= bool(_LACKS_GRADIENTS.search(str(error)))

    @property
    def may_matter(self) -> bool:
        """Whether the model asks about gradients, and names a way to take them in any function that it can reach."""
        own = {code: scope for code, scope in self.traced.items() if not is_pytorch_file(code.co_filename)}
        asks = any(not _QUESTIONS.isdisjoint(code.co_names) for code in own)
        return asks and any(not _GRADIENTS.isdisjoint(names) for names in self._reachable(own))

    def _reachable(self, start: Mapping[CodeType, Scope]) -> Iterator[set[str]]:
        """Yields the names in each function. A name leads to a global, and to that attribute of any of the modules."""
        attributes: dict[str, list[object]] = defaultdict(list)
        modules = list(self._module.modules())
        for owner in (*modules, *{kind for module in modules for kind in type(module).__mro__}):
            for name, value in vars(owner).items():
                attributes[name].append(value.__func__ if isinstance(value, _METHODS) else value)
        waiting, seen = list(start.items()), set(start)
        while waiting:
            code, scope = waiting.pop()
            yield (names := _names(code))
            found = [scope[name] for name in names if name in scope]
            holders = [vars(x) for x in found if isinstance(x, ModuleType | type)]
            found += [holder[name] for holder in holders for name in names if name in holder]
            found += [value for name in (*names, "forward") for value in attributes.get(name, ())]
            for function in map(inspect.unwrap, filter(inspect.isfunction, found)):
                if inspect.isfunction(function) and function.__code__ not in seen:
                    seen.add(function.__code__)
                    waiting += [] if _is_library(function.__globals__) else [(function.__code__, function.__globals__)]
