"""Helpers for the arguments and the results of operators, which nest in lists, tuples and dicts."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from torch._ops import OpOverload

# An argument or a result of an arbitrary operator. Only the operator's schema says what type it has.
OpValue: TypeAlias = Any


def mapped(function: Callable[[OpValue], object], tree: object) -> OpValue:
    """Returns `tree` with `function` applied to each leaf. Tuples become lists."""
    if isinstance(tree, list | tuple):
        return [mapped(function, item) for item in tree]
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: object) -> Iterator[OpValue]:
    """Yields the leaves of `tree`, in the order in which `mapped` visits them."""
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def by_name(op: OpOverload, args: Sequence[object], kwargs: dict[str, OpValue]) -> dict[str, OpValue]:
    """Returns the arguments of a call by their names in the operator's schema. Defaults are not filled in."""
    names = [parameter.name for parameter in op._schema.arguments]
    return dict(zip(names, args)) | kwargs


def written_parameters(op: OpOverload) -> list[str]:
    """Returns the names of the parameters that the operator writes to."""
    parameters = op._schema.arguments
    return [parameter.name for parameter in parameters if parameter.alias_info and parameter.alias_info.is_write]


def per_dim(values: OpValue, count: int) -> tuple[OpValue, ...]:
    """Expands an argument such as `stride`, which may give one number for all dimensions, to `count` numbers."""
    items = tuple(values) if isinstance(values, list | tuple) else (values,)
    return items * count if len(items) == 1 else items
