"""Wrapper subclasses of `torch.Tensor`, such as a quantiser's weights. Each is held as the plain tensors inside it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from toolchain.compiler.pytorch.arguments import OpValue
from toolchain.compiler.pytorch.fakes import is_wrapper


@dataclass(frozen=True, eq=False)
class Wrapped:
    """The interpreter's value for an instance of a subclass: the arguments of its `__tensor_unflatten__`."""

    kind: Any
    parts: Mapping[str, OpValue]  # by attribute: each is a `Ref`, or `Wrapped` again
    others: Mapping[str, object]  # what it lists among its tensors that is none, such as a DTensor's mesh
    context: object
    shape: tuple[OpValue, ...]
    strides: tuple[OpValue, ...]


def taken_apart(x: Any, convert: Callable[[str, torch.Tensor], OpValue], path: str = "") -> OpValue:
    """Converts a plain tensor, or each one inside a subclass. `convert` gets `path` with the attributes on the way."""
    if not is_wrapper(x):
        return convert(path, x)
    names, context = x.__tensor_flatten__()
    others = {name: value for name in names if not isinstance(value := getattr(x, name), torch.Tensor)}
    parts = {name: taken_apart(getattr(x, name), convert, f"{path}.{name}") for name in names if name not in others}
    return Wrapped(type(x), parts, others, context, tuple(x.shape), x.stride())


def put_together(value: Wrapped, convert: Callable[[OpValue], torch.Tensor]) -> torch.Tensor:
    """Reverses `taken_apart`. `convert` gives the tensor for each of the value's own parts."""
    parts = {name: convert(part) for name, part in value.parts.items()}
    return value.kind.__tensor_unflatten__({**parts, **value.others}, value.context, value.shape, value.strides)


def unwrapped(values: Iterable[OpValue]) -> Iterator[OpValue]:
    """Yields the values, with the tensors inside each subclass in its place."""
    for value in values:
        yield from unwrapped(value.parts.values()) if isinstance(value, Wrapped) else [value]
