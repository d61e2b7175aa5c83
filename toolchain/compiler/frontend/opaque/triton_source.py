"""Reads a user's Triton kernel: the text of all that it needs, and the arguments that it may write through."""

import ast
import inspect
import math
import re
import sys
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

import triton.language as tl
from triton.runtime.jit import JITCallable, JITFunction

from toolchain.compiler.frontend.core.values import Refusal

_WRITES = re.compile("store.*|atomic_.*|scatter|inline_asm_elementwise")
_READS = re.compile("load.*|atomic_.*|gather")  # their results are values, never addresses
_MISSING = object()


def _is_installed(module: str) -> bool:
    """Whether the process that compiles the kernel can import that module too."""
    return module.partition(".")[0] in ("triton", *sys.stdlib_module_names)


def _is_users(value: object) -> bool:
    return isinstance(value, JITCallable) and not _is_installed(value.fn.__module__)


def _global(function: Any, node: ast.AST) -> object:
    """Returns what a name in the function means if it is not local, also as in `helpers.name`."""
    if isinstance(node, ast.Name) and node.id not in function.fn.__code__.co_varnames:
        return inspect.getclosurevars(function.fn).nonlocals.get(
            node.id, function.fn.__globals__.get(node.id, _MISSING)
        )
    if isinstance(node, ast.Attribute) and isinstance(owner := _global(function, node.value), ModuleType):
        return getattr(owner, node.attr, _MISSING)
    return _MISSING


def _globals_used(function: Any, node: ast.AST) -> Iterator[tuple[str, object]]:
    """Yields the text and the value of each. Of `tl.load` that is `tl`, and of a user's `helpers.name` the whole."""
    owner = _global(function, node.value) if isinstance(node, ast.Attribute) else None
    is_of_library = isinstance(owner, ModuleType) and _is_installed(owner.__name__)
    if not is_of_library and (value := _global(function, node)) is not _MISSING:
        yield ast.unparse(node), value
    else:
        for child in ast.iter_child_nodes(node):
            yield from _globals_used(function, child)


class KernelModule:
    """The text of one module that defines functions and constants from any of the user's files."""

    def __init__(self) -> None:
        self._values: dict[str, object] = {}
        self._imports = ["import triton as tc_triton", "import triton.language as tc_tl"]
        self._definitions: list[str] = []

    def text(self) -> str:
        return "\n\n\n".join(["\n".join(self._imports), *self._definitions]) + "\n"

    def literal(self, value: Any) -> str:
        """Returns source text for a value that is known when the kernel is compiled."""
        if isinstance(value, tl.constexpr):
            return self.literal(value.value)
        if isinstance(value, tl.dtype):
            return f"tc_tl.{value.codegen_name()}"
        if isinstance(value, JITCallable):
            return self.define(value.fn.__name__, value)
        if isinstance(value, tuple | list):
            return f"({''.join(f'{self.literal(item)}, ' for item in value)})"
        if isinstance(value, float):
            return repr(float(value)) if math.isfinite(value) else f'float("{value}")'
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        raise Refusal(f"its Triton kernel uses a value of type {type(value).__name__}, which tc cannot compile in")

    def define(self, name: str, value: Any, hidden: Collection[str] = ()) -> str:
        """Adds the value under that name, or under another if that is taken or hidden, and returns the name."""
        while self._values.get(name, value) is not value or name in hidden:
            name += "_"
        if name in self._values:
            return name
        self._values[name] = value
        if isinstance(value, ModuleType) and _is_installed(value.__name__):
            self._imports.append(f"import {value.__name__} as {name}")
        elif _is_users(value):
            self._definitions.append(self._function(name, value))
        elif callable(value) and hasattr(value, "__name__") and _is_installed(value.__module__ or ""):
            self._imports.append(f"from {value.__module__} import {value.__name__} as {name}")
        else:
            self._definitions.append(f"{name} = tc_tl.constexpr({self.literal(value)})")
        return name

    def _function(self, name: str, function: Any) -> str:
        source = re.sub(r"def \w+", f"def {name}", function.src, count=1).rstrip()
        used = dict(_globals_used(function, ast.parse(function.src)))
        locals_ = function.fn.__code__.co_varnames
        new = {text: self.define(text.replace(".", "_"), value, locals_) for text, value in used.items()}
        source = _renamed(source, {text: given for text, given in new.items() if given != text})
        if not isinstance(function, JITFunction):
            return f"@tc_triton.constexpr_function\n{source}"
        return f"@tc_triton.jit{'(noinline=True)' if function.noinline else ''}\n{source}"


def _renamed(source: str, names: dict[str, str]) -> str:
    """A function in which a name changes loses its comments."""

    class Renaming(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> Any:
            if isinstance(node, ast.Name | ast.Attribute) and ast.unparse(node) in names:
                return ast.Name(names[ast.unparse(node)])
            return self.generic_visit(node)

    return ast.unparse(Renaming().visit(ast.parse(source))) if names else source


def written_parameters(function: Any, callers: tuple[object, ...] = ()) -> set[str]:
    """Returns the parameters from which the address of a store may derive. It errs towards too many."""
    if function in callers:
        return set(function.arg_names)
    nodes = list(ast.walk(ast.parse(function.src)))
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    written = {name for call in calls for x in _addresses(function, call, callers) for name in _sources(function, x)}
    flows = [flow for node in nodes for flow in _assignments(function, node)]
    while more := {name for targets, sources in flows if targets & written for name in sources} - written:
        written |= more
    return written.intersection(function.arg_names)


def _callee_name(function: Any, call: ast.Call) -> str:
    return getattr(_global(function, call.func), "__name__", None) or ast.unparse(call.func).rpartition(".")[2]


def _addresses(function: Any, call: ast.Call, callers: tuple[object, ...]) -> list[ast.expr]:
    """Returns the operands through which a call may write."""
    callee: Any = _global(function, call.func)
    name, everything = _callee_name(function, call), [*call.args, *(keyword.value for keyword in call.keywords)]
    if isinstance(callee, JITFunction) and _is_users(callee):
        if any(isinstance(argument, ast.Starred) for argument in call.args):
            return everything
        given = dict(zip(callee.arg_names, call.args)) | {str(word.arg): word.value for word in call.keywords}
        return [given[one] for one in written_parameters(callee, (*callers, function)) if one in given]
    if isinstance(call.func, ast.Name) and call.func.id in function.fn.__code__.co_varnames:
        return everything  # a function that was passed in
    if not _WRITES.fullmatch(name):
        return []
    if isinstance(call.func, ast.Attribute) and callee is _MISSING:
        return [call.func.value]  # a method of a pointer or of a descriptor
    return call.args[:1] if call.args and name != "inline_asm_elementwise" else everything


def _sources(function: Any, node: ast.AST) -> set[str]:
    """Returns the names whose addresses an expression may hold."""
    if isinstance(node, ast.Name):
        return {node.id}
    if isinstance(node, ast.Attribute) and node.attr in ("dtype", "type", "shape"):
        return set()
    is_builtin = isinstance(node, ast.Call) and not _is_users(_global(function, node.func))
    if is_builtin and isinstance(node, ast.Call) and _READS.fullmatch(_callee_name(function, node)):
        return set()
    return {name for child in ast.iter_child_nodes(node) for name in _sources(function, child)}


def _assignments(function: Any, node: ast.AST) -> Iterator[tuple[set[str], set[str]]]:
    """Yields the names that a statement assigns, with those that it takes them from."""
    if isinstance(node, ast.Assign):
        yield from ((_sources(function, target), _sources(function, node.value)) for target in node.targets)
    elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
        yield _sources(function, node.target), _sources(function, node.value)
    elif isinstance(node, ast.For | ast.comprehension):
        yield _sources(function, node.target), _sources(function, node.iter)
