"""Makes, identifies and evaluates the data behind constants."""

import hashlib
import math
from collections.abc import Callable, Iterable
from typing import cast
from weakref import WeakKeyDictionary

import numpy as np
import torch

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.evaluation import data_value
from toolchain.compiler.ir.graph import Data, Node, recipe_nodes

_COMPARED_BY_VALUE = 1 << 16  # elements; larger tensors are equal only if they are the same memory
_LARGE = 1 << 18  # elements


def leaves(node: Node) -> list[Data]:
    """Returns the data of the constants under a node, each once."""
    return list(dict.fromkeys(one.op.data for one in recipe_nodes(node) if isinstance(one.op, g.Constant)))


def prepared(recipe: Node, name: str = "") -> Data:
    """Returns the data that a node of constants gives."""
    used = leaves(recipe)
    return Data(recipe, name, any(one.is_replaceable for one in used), parameters_of(used))


def parameters_of(used: Iterable[Data]) -> frozenset[str]:
    return frozenset[str]().union(*(one.parameters for one in used))


def is_replaceable(node: Node) -> bool:
    return any(one.is_replaceable for one in leaves(node))


def is_left_unread(data: Data) -> bool:
    """Whether passes may not look at the value: it can be replaced, or it is one of the model's large tensors."""
    return data.is_replaceable or (bool(data.parameters) and elements(data) >= _LARGE)


def elements(data: Data) -> int:
    return math.prod(cast(tuple[int, ...], data.source.shape))


def byte_count(data: Data) -> int:
    source = data.source
    return elements(data) * (source.dtype.size if isinstance(source, Node) else source.element_size())


def stored_bytes(data: Data) -> memoryview:
    """Returns the value's bytes in row-major order."""
    return tensor_bytes(data_value(data))


def is_all_zero_bits(data: Data) -> bool:
    return not np.frombuffer(stored_bytes(data), np.uint8).max(initial=0)


def tensor_bytes(tensor: torch.Tensor) -> memoryview:
    """Returns a tensor's bytes in row-major order. A contiguous tensor on the CPU is not copied."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data if dense.numel() else memoryview(b"")


def reshaped_data(node: Node) -> Data | None:
    """Returns the data whose bytes are the node's too, if it is a chain of views that moves no element."""
    index = shapes.axes(node.shape)
    position, count = shapes.flatten(index, shapes.dense_strides(node.shape)), sym.product(node.shape)
    while isinstance(node.op, g.View) and len(node.args) == 1 and node.op.mask == 1:
        index, node = tuple(sym.substitute(formula, shapes.bind(index)) for formula in node.op.index), node.args[0]
    if not isinstance(node.op, g.Constant) or count != sym.product(node.shape):
        return None
    return node.op.data if shapes.flatten(index, shapes.dense_strides(node.shape)) == position else None


class Identities:
    """Gives the same key to data that has the same bytes, now and after any replacement of weights."""

    def __init__(self) -> None:
        self._keys: WeakKeyDictionary[Data, bytes] = WeakKeyDictionary()

    def key(self, data: Data) -> bytes:
        if data not in self._keys:
            self._keys[data] = self._find(data)
        return self._keys[data]

    def _find(self, data: Data) -> bytes:
        source = data.source
        if isinstance(source, Node):
            return self.key(same) if (same := reshaped_data(source)) else _digest(recipe_text(source, self.key))
        if data.name or source.numel() > _COMPARED_BY_VALUE:
            layout = source.numel() if source.is_contiguous() else (source.shape, source.stride())
            return _digest(repr((source.device, source.data_ptr(), source.dtype, layout, data.is_replaceable)))
        return _digest(repr(source.dtype), tensor_bytes(source))


def recipe_text(recipe: Node, name_of: Callable[[Data], object]) -> str:
    """Returns text that is the same for recipes that do the same to data with the same names."""
    positions: dict[Node, int] = {}
    lines = []
    for node in recipe_nodes(recipe):
        op = name_of(node.op.data) if isinstance(node.op, g.Constant) else node.op
        lines.append(repr((op, [positions[arg] for arg in node.args], node.type)))
        positions[node] = len(positions)
    return "\n".join(lines)


def _digest(text: str, data: memoryview | bytes = b"") -> bytes:
    digest = hashlib.sha256(text.encode())
    digest.update(data)
    return digest.digest()
