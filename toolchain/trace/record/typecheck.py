"""Holds a record that was read from JSON to its annotations, so that no later code need doubt its types."""

import dataclasses
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any

_PLAIN = (int, float, str, bool, type(None))

Check = Callable[[Any], str | None]  # the path to the part of a value that does not fit, or None


def misfit(record: Any) -> str | None:
    """The first place in a dataclass whose value has the wrong type, such as `launches[3].name`."""
    place = _check_for(type(record))(record)
    return place and place.lstrip(".")


def _check_for(annotation: Any) -> Check:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation in _PLAIN:
        allowed = (int, float) if annotation is float else (annotation,)
        return lambda value: None if type(value) in allowed else ""
    if dataclasses.is_dataclass(annotation):
        return _record_check({name: _check_for(kind) for name, kind in typing.get_type_hints(annotation).items()})
    checks = [_check_for(argument) for argument in arguments if argument is not ...]
    if origin in (types.UnionType, typing.Union):
        if set(arguments) <= {int, str, type(None)}:
            return lambda value: None if type(value) in arguments else ""
        return lambda value: None if any(check(value) is None for check in checks) else ""
    if origin in (tuple, list):
        return _items_check(checks, any_length=origin is list or ... in arguments)
    if origin in (dict, Mapping):
        return _values_check(checks[1])
    return lambda value: None


def _record_check(fields: Mapping[str, Check]) -> Check:
    def check_record(record: Any) -> str | None:
        for name, check in fields.items():
            if (place := check(getattr(record, name))) is not None:
                return f".{name}{place}"
        return None

    return check_record


def _items_check(checks: list[Check], any_length: bool) -> Check:
    passed: set[int] = set()  # thousands of nodes may share one stack

    def check_items(items: Any) -> str | None:
        if type(items) not in (tuple, list) or not (any_length or len(items) == len(checks)):
            return ""
        for k, item in enumerate(() if id(items) in passed else items):
            if (place := checks[k % len(checks)](item)) is not None:
                return f"[{k}]{place}"
        passed.add(id(items))
        return None

    return check_items


def _values_check(check: Check) -> Check:
    def check_values(mapping: Any) -> str | None:
        if type(mapping) is not dict:
            return ""
        for key, value in mapping.items():
            if (place := check(value)) is not None:
                return f"[{key!r}]{place}"
        return None

    return check_values
