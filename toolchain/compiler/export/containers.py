"""Lets an example and a result hold what people put there, where export takes only what it has been told about."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from toolchain.runtime.call_structure import make_dataclass


def exportable(example: Any) -> Any:
    """NumPy arrays become tensors, and dataclasses are looked into."""
    _register_dataclasses(example)
    if not any(isinstance(leaf, np.ndarray) for leaf in pytree.tree_leaves(example)):
        return example
    return pytree.tree_map_only(
        np.ndarray, lambda x: torch.from_numpy(x.astype(x.dtype.newbyteorder("="), "C")), example
    )


@contextlib.contextmanager
def dataclass_results(module: torch.nn.Module) -> Iterator[None]:
    """Export meets a result's classes only once the model has run."""
    with module.register_forward_hook(lambda module, args, result: _register_dataclasses(result)):
        yield


def _register_dataclasses(value: Any) -> None:
    """For the rest of the process, since an exported program cannot be read without its containers."""
    for leaf in pytree.tree_leaves(value):
        if dataclasses.is_dataclass(type(leaf)) and type(leaf) not in pytree.SUPPORTED_NODES:
            _register(type(leaf))
            _register_dataclasses(leaf)


def _register(kind: type) -> None:
    names = [field.name for field in dataclasses.fields(kind)]
    pytree.register_pytree_node(
        kind,
        lambda value: ([getattr(value, name) for name in names], names),
        lambda items, _: make_dataclass(kind, dict(zip(names, items))),
        flatten_with_keys_fn=lambda value: ([(pytree.GetAttrKey(name), getattr(value, name)) for name in names], names),
    )
