"""What the front end hands on: the tensor graph, how to call it, and where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from toolchain.compiler.ir.graph import Data, Graph
from toolchain.compiler.ir.sym import Shape
from toolchain.trace.record.origins import Fate, PreGradNode

# The structure of a call or a result, as JSON. A tree is one of:
#   {"kind": "tensor", "index": i}                  input or output i
#   {"kind": "scalar", "index": i}                  a Python int, float or bool that travels as a 0-d tensor
#   {"kind": "constant", "value": v}                None, a bool, a number or a string, fixed at export
#   {"kind": "tuple" or "list", "items": [tree]}
#   {"kind": "dict", "keys": [key], "items": [tree]}
#   {"kind": "namedtuple" or "object", "type": "module:QualifiedName", "keys": [field], "items": [tree]}
Tree = dict[str, Any]


@dataclass(frozen=True)
class Port:
    """An input or output as the caller sees it. In the graph, a complex one is real with a last dimension of 2."""

    name: str
    dtype: str  # PyTorch's name: "float32", "complex64"
    shape: Shape
    strides: Shape
    mutated: bool = False
    optional: bool = False  # a call may leave it out; such inputs and outputs come last
    default: int = 0  # the value of every element of an optional input that is left out


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Port, ...]  # one per graph input
    outputs: tuple[Port, ...]  # one per graph output
    positional: tuple[tuple[str, Tree], ...]  # the arguments exported by position, with their parameter names
    keywords: tuple[tuple[str, Tree], ...]
    result: Tree


@dataclass(frozen=True)
class ModelTensor:
    """A parameter, a buffer or a tensor attribute. In the graph, a complex one is real with a last dimension of 2."""

    names: tuple[str, ...]  # tied weights have several
    dtype: str  # PyTorch's name
    shape: tuple[int, ...]
    data: Data
    is_saved: bool  # it is in the module's `state_dict`
    is_state: bool = False  # a call writes it
    is_table: bool = False  # a buffer that is not saved: by convention the module computes it, and does not learn it


@dataclass(frozen=True)
class Program:
    """One function of an artifact."""

    graph: Graph
    signature: Signature
    pre_grad: tuple[PreGradNode, ...]  # in program order
    fates: Mapping[str, Fate]  # pre-grad nodes that are no graph node's origin, or were merged into an equal node
    examples: tuple[torch.Tensor, ...] | None  # one per input, on the CPU
    device: str  # where the exported program's tensors live: "cpu" or "cuda"
    name: str = "forward"
    node_prefix: str = ""  # of its nodes' names, which are so unique among an artifact's functions
    tensors: tuple[ModelTensor, ...] = ()  # of its module
    needs_grad_mode: bool = False  # to run the module in eager
