"""A `BlockMask` as an argument of a model: its own fields, and what its mask function captures.

A build fixes the function's code and its plain values. The tensors that it captures are inputs, as the lists are.
"""

import dis
import functools
import sys
import types
import zlib
from collections.abc import Callable
from typing import Any

from toolchain.errors import InputError

TYPE_NAME = "toolchain.compiler.export.containers:MaskArgument"

Visit = Callable[[str, object], object]
_DEEPEST = 32


def _is_value(value: object) -> bool:
    return value is None or isinstance(value, int | float | str) or hasattr(type(value), "__dlpack__")


def _fingerprint(code: types.CodeType) -> str:
    literals = [_fingerprint(x) if isinstance(x, types.CodeType) else x for x in code.co_consts]
    ordered = [sorted(map(repr, x)) if isinstance(x, frozenset) else x for x in literals]
    return f"{code.co_name}, code {zlib.crc32(code.co_code + repr((ordered, code.co_names)).encode()):08x}"


@functools.lru_cache
def _names(code: types.CodeType, load: str) -> tuple[str, ...]:
    """Returns the names that the code, or a function inside it, reads with that instruction."""
    own = [step.argval for step in dis.get_instructions(code) if step.opname.startswith(load)]
    inner = [name for x in code.co_consts if isinstance(x, types.CodeType) for name in _names(x, load)]
    return tuple(dict.fromkeys(name for name in own + inner if name in code.co_names or name in inner))


def _is_of_library(value: object) -> bool:
    """Whether it is code or a constant of PyTorch's, NumPy's or Python's own, which holds no data of the user's."""
    if isinstance(value, types.ModuleType):
        home = value.__name__
    elif isinstance(value, types.FunctionType | type):
        home = "" if "<locals>" in value.__qualname__ else value.__module__
    else:
        return isinstance(value, types.BuiltinFunctionType) or type(value).__name__ in ("dtype", "device")
    return home.partition(".")[0] in ("torch", "numpy", *sys.stdlib_module_names)


def _function(function: types.FunctionType, path: str, visit: Visit) -> types.FunctionType:
    code = function.__code__
    visit(path, _fingerprint(code))

    def followed(value: object, where: str) -> object:
        if not isinstance(value, types.ModuleType) or _is_of_library(value) or where.count(".") > _DEEPEST:
            return _replaced(value, where, visit)
        read = [name for name in _names(code, "LOAD_") if name in vars(value)]
        return types.SimpleNamespace(**{name: followed(vars(value)[name], f"{where}.{name}") for name in read})

    captured = zip(code.co_freevars, function.__closure__ or ())
    cells = tuple(types.CellType(followed(cell.cell_contents, f"{path}.{name}")) for name, cell in captured)
    scope = dict(function.__globals__)
    scope.pop("__name__", None)  # with it, Dynamo would look the globals up in the real module
    for name in _names(code, "LOAD_GLOBAL"):
        if name in scope:
            scope[name] = followed(scope[name], f"{path}.{name}")
    defaults: Any = _replaced(function.__defaults__ or (), f"{path}.defaults", visit)
    rebuilt = types.FunctionType(code, scope, function.__name__, defaults, cells)
    rebuilt.__kwdefaults__ = {k: _replaced(x, f"{path}.{k}", visit) for k, x in (function.__kwdefaults__ or {}).items()}
    return rebuilt


def _replaced(value: Any, path: str, visit: Visit) -> object:
    """Returns `value` with what `visit` gives for each tensor and plain value in it."""
    if _is_value(value):
        return visit(path, value)
    if _is_of_library(value):
        return value
    if path.count(".") > _DEEPEST:
        raise InputError(f"a BlockMask's mask function refers to itself, or nests too deeply, at {path[:80]}")
    if type(value) in (tuple, list):
        return type(value)(_replaced(item, f"{path}.{k}", visit) for k, item in enumerate(value))
    if type(value) is dict:
        return {key: _replaced(item, f"{path}.{key}", visit) for key, item in value.items()}
    if isinstance(value, types.FunctionType):
        return _function(value, path, visit)
    if isinstance(value, functools.partial):
        parts: Any = _replaced((value.func, value.args, value.keywords), path, visit)
        return functools.partial(parts[0], *parts[1], **parts[2])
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
