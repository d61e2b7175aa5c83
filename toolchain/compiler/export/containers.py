"""Lets a model's arguments and results hold NumPy arrays, dataclasses and block masks, which export does not take."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import TypeVar

import numpy as np
import torch
from torch.nn.attention.flex_attention import BlockMask
from torch.utils import _pytree as pytree

from toolchain.runtime.block_masks import mask_fields, visited_fields
from toolchain.runtime.call_structure import make_dataclass

Tree = TypeVar("Tree")


class _FieldNames(list[str]):
    """The pytree context of a mask, with the mask that its copies are made from."""

    def __init__(self, mask: BlockMask) -> None:
        super().__init__(mask_fields(mask))
        self.mask = mask

    def __deepcopy__(self, memo: object) -> "_FieldNames":
        return self


class MaskArgument(BlockMask):
    """A `BlockMask` that pytree takes apart. PyTorch's own class stays a leaf for the rest of the process."""

    __slots__ = ("leaves", "names")  # which keeps them out of `vars`, where the fields are

    def __init__(self, leaves: Iterable[object], names: _FieldNames) -> None:
        self.leaves, self.names = list(leaves), names
        fields = dict(zip(names, self.leaves))
        vars(self).update(visited_fields(names.mask, lambda name, _: fields[name]))


def _as_argument(mask: BlockMask) -> MaskArgument:
    if MaskArgument not in pytree.SUPPORTED_NODES:
        pytree.register_pytree_node(
            MaskArgument,
            lambda value: (value.leaves, value.names),
            MaskArgument,
            flatten_with_keys_fn=lambda value: (
                list(zip(map(pytree.MappingKey, value.names), value.leaves)),
                value.names,
            ),
        )
    return MaskArgument(mask_fields(mask).values(), _FieldNames(mask))


def exportable(example: Tree) -> Tree:
    """Returns the example with its NumPy arrays as tensors, and registers the dataclasses in it with pytree."""
    _register_dataclasses(example)
    if any(isinstance(leaf, BlockMask) for leaf in pytree.tree_leaves(example)):
        example = pytree.tree_map_only(BlockMask, _as_argument, example)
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
