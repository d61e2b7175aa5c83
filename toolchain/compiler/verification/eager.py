"""Loads the model that an artifact is compared with."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from toolchain.artifact.manifest import Manifest
from toolchain.compiler.sources.load import load_model
from toolchain.errors import BuildError
from toolchain.runtime.call_structure import result_builder


@dataclass(frozen=True)
class Eager:
    module: torch.nn.Module
    device: torch.device
    dtypes: frozenset[str]  # of its weights and its own example inputs
    program: torch.export.ExportedProgram | None  # if the source is one

    def arguments(self, manifest: Manifest, leaves: Sequence[torch.Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The original call, from the artifact's flat inputs."""
        args = tuple(result_builder(tree, True)(leaves) for _, tree in manifest.positional)
        return args, {name: result_builder(tree, True)(leaves) for name, tree in manifest.keywords}

    def copies(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor.to(self.device, copy=True) for tensor in inputs]


@contextmanager
def exact_inference() -> Iterator[None]:
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def load_eager(source: str, manifest: Manifest, example: Mapping[str, np.ndarray], dtype: str | None) -> Eager:
    """The source as the artifact was built from it. What `--input` and `--dtype` said shows in the signature."""
    ports = (port for port in manifest.inputs if port.name in example)
    signature = [f"{port.name}={'x'.join(map(str, example[port.name].shape))}:{port.dtype}" for port in ports]
    inputs = signature if source.startswith("hf:") else []  # such a model is given only the arguments that are named
    try:
        eager = _load(source, inputs, dtype)
    except BuildError as error:
        if inputs:
            raise
        inputs = signature
        try:
            eager = _load(source, inputs, dtype)
        except BuildError:
            raise error from error.__cause__
    floats = {port.dtype for port in manifest.inputs + manifest.outputs if "float" in port.dtype}
    if dtype is None and len(floats) == 1 and not floats & eager.dtypes:
        with suppress(BuildError):  # an exported program cannot be converted, so it was not
            return _load(source, inputs, floats.pop())
    return eager


def _load(source: str, inputs: Sequence[str], dtype: str | None) -> Eager:
    found = load_model(source, inputs, dtype)
    exported = isinstance(found, torch.export.ExportedProgram)
    module, call = (found.module(), found.example_inputs) if exported else (found[0], found[1:])
    own = [] if inputs else pytree.tree_leaves(call)  # inputs made from the artifact say nothing about the source
    tensors = [leaf for leaf in own if isinstance(leaf, torch.Tensor)] + list(module.parameters())
    device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))
    dtypes = frozenset(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
    return Eager(module, device, dtypes, found if exported else None)
