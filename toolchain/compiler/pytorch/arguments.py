"""Helpers for the arguments and the results of operators, which nest in lists, tuples and dicts."""

from collections.abc import Callable, Iterator
from typing import Any


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """`function` over the leaves of an operator's arguments or results."""
    if isinstance(tree, list | tuple):
        return [mapped(function, item) for item in tree]
    if isinstance(tree, dict):
        return {key: mapped(function, item) for key, item in tree.items()}
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def per_dim(values: Any, count: int) -> tuple[Any, ...]:
    """An argument such as `stride`, which may give one number for all dimensions."""
    values = tuple(values) if isinstance(values, list | tuple) else (values,)
    return values * count if len(values) == 1 else values
