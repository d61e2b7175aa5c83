"""Lets a model's arguments and results hold NumPy arrays and dataclasses, which export does not take by itself."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TypeVar

import numpy as np
import torch
from torch.utils import _pytree as pytree

from toolchain.runtime.call_structure import make_dataclass

Tree = TypeVar("Tree")


def exportable(example: Tree) -> Tree:
    """Returns the example with its NumPy arrays as tensors, and registers the dataclasses in it with pytree."""
    _register_dataclasses(example)
    if not any(isinstance(leaf, np.ndarray) for leaf in pytree.tree_leaves(example)):
        return example
    return pytree.tree_map_only(
        np.ndarray, lambda x: torch.from_numpy(x.astype(x.dtype.newbyteorder("="), "C")), example
    )


@contextlib.contextmanager
def dataclass_results(module: torch.nn.Module) -> Iterator[None]:
    """Registers the dataclasses that `module` returns. Their classes are known only once it has run."""
    with module.register_forward_hook(lambda module, args, result: _register_dataclasses(result)):
        yield


def _register_dataclasses(value: object) -> None:
    """The registration lasts for the rest of the process, since an exported program cannot be read without it."""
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
