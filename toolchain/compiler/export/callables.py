"""Makes a module of a bound method or a plain function, since export takes only modules."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch
from torch.export import ExportedProgram

from toolchain.compiler.pytorch.export_notes import ExportNotes, notes_of
from toolchain.trace.record.pytorch_files import is_pytorch_file

_ONLY_MODULE = "model"
_DEEPEST = 4  # helper functions and containers through which a function's modules are looked for


class Function(torch.nn.Module):
    """Calls a function, and holds the modules that it uses, so that their weights and buffers keep their names.

    One module gives its own names. Several give theirs after the names of the variables that hold them.
    """

    def __init__(self, function: Callable[..., object], modules: Mapping[str, torch.nn.Module] | None = None) -> None:
        """By default it finds the modules itself."""
        super().__init__()
        modules = modules or _outermost(dict(_modules_in(function, "", _DEEPEST, set())))
        self.has_one_module = len(modules) == 1
        for name, module in ({_ONLY_MODULE: next(iter(modules.values()))} if self.has_one_module else modules).items():
            self._modules[name] = module  # a variable may have a name that `add_module` refuses

        def forward(*args: object, **kwargs: object) -> object:
            return function(*args, **kwargs)

        with contextlib.suppress(ValueError):  # Export takes the inputs' names from here. A function of C has none.
            forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
        self.forward = forward


def _modules_in(value: object, name: str, depth: int, seen: set[int]) -> Iterator[tuple[str, torch.nn.Module]]:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.nn.Module):
        yield name or _ONLY_MODULE, value
    elif depth:
        for own_name, part in _parts(value, name):
            yield from _modules_in(part, own_name, depth - 1, seen)


def _parts(value: object, name: str) -> Iterator[tuple[str, object]]:
    """Yields what a function or a container refers to, each with a name."""
    if inspect.ismethod(value):
        yield name, value.__self__
        if not isinstance(value.__self__, torch.nn.Module):
            yield from vars(value.__self__).items() if hasattr(value.__self__, "__dict__") else ()
    elif isinstance(value, functools.partial):
        yield name, value.func
        yield from ((f"{name or 'argument'}_{k}", item) for k, item in enumerate(value.args))
        yield from value.keywords.items()
    elif inspect.isfunction(value):
        if not is_pytorch_file(value.__code__.co_filename) or hasattr(value, "__wrapped__"):
            yield from _variables(value)
    elif isinstance(value, list | tuple | Mapping):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        yield from ((f"{name}_{key}".replace(".", "_"), item) for key, item in items if callable(item))
    elif callable(value) and not isinstance(value, type) and hasattr(value, "__dict__"):
        yield from vars(value).items()


def _variables(function: Callable[..., object]) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        try:
            yield name, cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue
    codes = [code, *(constant for constant in code.co_consts if inspect.iscode(constant))]
    yield from (
        (name, function.__globals__[name]) for one in codes for name in one.co_names if name in function.__globals__
    )
    defaults = function.__defaults__ or ()
    yield from zip(code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount], defaults)
    yield from (function.__kwdefaults__ or {}).items()


def _outermost(modules: Mapping[str, torch.nn.Module]) -> dict[str, torch.nn.Module]:
    inner = {id(child) for module in modules.values() for child in module.modules() if child is not module}
    return {name: module for name, module in modules.items() if id(module) not in inner}


def drop_wrapper_from_names(exported: ExportedProgram) -> None:
    """Makes module paths and the names of tensors the model's own, without a wrapper's attribute `model`."""
    prefix = f"{_ONLY_MODULE}."
    replace(notes_of(exported) or ExportNotes(), wrapper_prefix=prefix).attach_to(exported)
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if stack := node.meta.get("nn_module_stack"):
                node.meta["nn_module_stack"] = {
                    key: ("" if path == _ONLY_MODULE else path.removeprefix(prefix), kind)
                    for key, (path, kind) in stack.items()
                }
