"""A `BlockMask` as an argument of a model: its own fields, and what its mask function captures.

A build fixes the function's code and its plain values. The tensors that it captures are inputs, as the lists are.
"""

import functools
import types
import zlib
from collections.abc import Callable
from typing import Any

from toolchain.errors import InputError

TYPE_NAME = "toolchain.compiler.export.containers:MaskArgument"

Visit = Callable[[str, object], object]


def _is_value(value: object) -> bool:
    return value is None or isinstance(value, int | float | str) or hasattr(type(value), "__dlpack__")


def _fingerprint(code: types.CodeType) -> str:
    literals = [_fingerprint(x) if isinstance(x, types.CodeType) else x for x in code.co_consts]
    ordered = [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in literals]
    return f"{code.co_name}, code {zlib.crc32(code.co_code + repr((ordered, code.co_names)).encode()):08x}"


def _function(function: types.FunctionType, path: str, visit: Visit) -> types.FunctionType:
    code = function.__code__
    visit(path, _fingerprint(code))
    captured = zip(code.co_freevars, function.__closure__ or ())
    cells = tuple(types.CellType(_replaced(cell.cell_contents, f"{path}.{name}", visit)) for name, cell in captured)
    scope = dict(function.__globals__)
    scope.pop("__name__", None)  # with it, Dynamo would look the globals up in the real module
    for name in code.co_names:
        if name in scope and _is_value(scope[name]):
            scope[name] = visit(f"{path}.{name}", scope[name])
    defaults: Any = _replaced(function.__defaults__ or (), f"{path}.defaults", visit)
    rebuilt = types.FunctionType(code, scope, function.__name__, defaults, cells)
    rebuilt.__kwdefaults__ = {k: _replaced(x, f"{path}.{k}", visit) for k, x in (function.__kwdefaults__ or {}).items()}
    return rebuilt


def _replaced(value: Any, path: str, visit: Visit) -> object:
    """Returns `value` with what `visit` gives for each tensor and plain value in it."""
    if _is_value(value):
        return visit(path, value)
    if type(value) in (tuple, list):
        return type(value)(_replaced(item, f"{path}.{k}", visit) for k, item in enumerate(value))
    if type(value) is dict:
        return {key: _replaced(item, f"{path}.{key}", visit) for key, item in value.items()}
    if isinstance(value, types.FunctionType):
        return _function(value, path, visit)
    if isinstance(value, functools.partial):
        parts: Any = _replaced((value.func, value.args, value.keywords), path, visit)
        return functools.partial(parts[0], *parts[1], **parts[2])
    if isinstance(value, types.ModuleType | types.BuiltinFunctionType):
        return value
    raise InputError(
        f"a BlockMask's {path} is a {type(value).__name__}. In an argument, the mask function may capture only "
        "tensors, numbers and functions; or pass the tensors, and make the BlockMask in the model"
    )


def visited_fields(mask: object, visit: Visit) -> dict[str, object]:
    """Returns the mask's attributes, with what `visit` gives for each tensor and plain value in them."""
    return {name: _replaced(value, name, visit) for name, value in vars(mask).items()}


def mask_fields(mask: object) -> dict[str, object]:
    fields: dict[str, object] = {}
    visited_fields(mask, fields.setdefault)
    return fields
