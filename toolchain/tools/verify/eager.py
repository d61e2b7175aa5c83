"""Loads the model that an artifact is compared with."""

import copy
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch.utils import _pytree as pytree

from toolchain.artifact.manifest import Manifest
from toolchain.compiler.export.examples import split_call
from toolchain.compiler.sources.load import load_model
from toolchain.errors import BuildError, OptionError
from toolchain.runtime.call_structure import result_builder
from toolchain.tools.build import Source


@dataclass(frozen=True)
class Eager:
    module: torch.nn.Module
    device: torch.device
    dtypes: frozenset[str]  # of its weights and its own example inputs
    program: torch.export.ExportedProgram | None  # if the source is one

    def arguments(
        self, manifest: Manifest, leaves: Sequence[torch.Tensor]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """Rebuilds the original call from the artifact's flat inputs."""
        args = tuple(result_builder(tree, True)(leaves) for _, tree in manifest.positional)
        return args, {name: result_builder(tree, True)(leaves) for name, tree in manifest.keywords}

    def copies(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor.to(self.device, copy=True) for tensor in inputs]


@contextmanager
def exact_inference() -> Iterator[None]:
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def load_eager(source: Source, manifest: Manifest, example: Mapping[str, np.ndarray], dtype: str | None) -> Eager:
    """Returns the model as the artifact was built from it."""
    if isinstance(source, str | os.PathLike):
        return _from_source(os.fspath(source), manifest, example, dtype)
    if dtype is not None:
        raise OptionError("dtype goes with a SOURCE such as 'model.py'. Convert a module yourself, as for its build")
    model = source if isinstance(source, torch.export.ExportedProgram) else split_call(source)
    eager = _describe(model, has_own_inputs=True)
    if manifest.state_bytes:  # calls advance the state, and the caller's module must keep its own
        return replace(eager, module=copy.deepcopy(eager.module))
    return eager


def _from_source(source: str, manifest: Manifest, example: Mapping[str, np.ndarray], dtype: str | None) -> Eager:
    """Loads a SOURCE. The build's `--input` and `--dtype` are not recorded, so the signature stands in for them."""

    def load(inputs: Sequence[str], as_dtype: str | None) -> Eager:
        return _describe(load_model(source, inputs, as_dtype), has_own_inputs=not inputs)

    ports = (port for port in manifest.inputs if port.name in example)
    signature = [f"{port.name}={'x'.join(map(str, example[port.name].shape))}:{port.dtype}" for port in ports]
    inputs = signature if source.startswith("hf:") else []  # such a model is given only the arguments that are named
    try:
        eager = load(inputs, dtype)
    except BuildError as error:
        if inputs:
            raise
        inputs = signature  # a source that has no example of its own needs them
        try:
            eager = load(inputs, dtype)
        except BuildError:
            raise error from error.__cause__
    floats = {port.dtype for port in manifest.inputs + manifest.outputs if "float" in port.dtype}
    if dtype is None and len(floats) == 1 and not floats & eager.dtypes:
        with suppress(BuildError):  # an exported program cannot be converted, so the build did not convert it
            return load(inputs, floats.pop())
    return eager


def _describe(
    model: torch.export.ExportedProgram | tuple[torch.nn.Module, object, object], has_own_inputs: bool
) -> Eager:
    """Finds a model's device and dtypes. Inputs made from the artifact's signature are no evidence of those."""
    module: torch.nn.Module
    if isinstance(model, torch.export.ExportedProgram):
        program, module, call = model, model.module(), model.example_inputs
    else:
        program, module, call = None, model[0], model[1:]
    leaves = pytree.tree_leaves(call) if has_own_inputs else []
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)] + list(module.parameters())
    device = next((tensor.device for tensor in tensors if tensor.device.type != "cpu"), torch.device("cpu"))
    dtypes = frozenset(str(tensor.dtype).removeprefix("torch.") for tensor in tensors)
    return Eager(module, device, dtypes, program)
