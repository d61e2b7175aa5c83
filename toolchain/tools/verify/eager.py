"""Loads the model that an artifact is compared with."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import _pytree as pytree

from toolchain.artifact.manifest import Manifest
from toolchain.compiler.export.containers import MaskArgument
from toolchain.compiler.export.examples import split_call
from toolchain.compiler.export.functions import by_function
from toolchain.compiler.export.state.module_snapshot import Snapshot, TensorCopier
from toolchain.compiler.sources.load import load_models
from toolchain.errors import BuildError, OptionError
from toolchain.runtime.call_structure import Record, result_builder
from toolchain.tools.build import Source


class Call(NamedTuple):
    """One function of the artifact, with the inputs to start from."""

    manifest: Manifest
    example: Mapping[str, np.ndarray]


@dataclass(frozen=True)
class Eager:
    module: torch.nn.Module
    device: torch.device
    dtypes: frozenset[str]  # of its weights and its own example inputs
    program: torch.export.ExportedProgram | None  # if the source is one
    masks: tuple[MaskArgument, ...] = ()  # among its own example inputs; an artifact does not hold their code

    def arguments(
        self, manifest: Manifest, leaves: Sequence[torch.Tensor]
    ) -> tuple[tuple[object, ...], dict[str, object]]:
        """Rebuilds the original call from the artifact's flat inputs."""
        args = tuple(result_builder(tree, True)(leaves) for _, tree in manifest.positional)
        kwargs = {name: result_builder(tree, True)(leaves) for name, tree in manifest.keywords}
        return pytree.tree_map_only(Record, self._as_mask, (args, kwargs)) if self.masks else (args, kwargs)

    def _as_mask(self, fields: Record) -> object:
        """Returns the block mask that has these fields, or the record itself if it stands for something else."""
        for mask in self.masks:
            texts = {name: leaf for name, leaf in zip(mask.names, mask.leaves) if isinstance(leaf, str)}
            if list(fields) == mask.names and all(fields[name] == text for name, text in texts.items()):
                return MaskArgument(fields.values(), mask.names)
        return fields

    def copies(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [tensor.to(self.device, copy=True) for tensor in inputs]

    @contextmanager
    def state_kept(self) -> Iterator[None]:
        """Undoes what calls inside the block do to the module's buffers."""
        snapshot = Snapshot(self.module)
        try:
            snapshot.copy_tensors(TensorCopier(copies_parameters=False))
            yield
        finally:
            snapshot.restore()


@contextmanager
def exact_inference(grad_mode: bool = False) -> Iterator[None]:
    with torch.set_grad_enabled(grad_mode), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@contextmanager
def loaded_eager(source: Source, calls: Mapping[str, Call], dtype: str | None) -> Iterator[dict[str, Eager]]:
    """Gives the functions that `calls` names, as the artifact was built from them."""
    if isinstance(source, str | os.PathLike):
        yield _from_source(os.fspath(source), calls, dtype)
        return
    if dtype is not None:
        raise OptionError("dtype goes with a SOURCE such as 'model.py'. Convert a module yourself, as for its build")
    eagers = {
        name: _describe(one if isinstance(one, torch.export.ExportedProgram) else split_call(one), has_own_inputs=True)
        for name, one in _chosen(by_function(source), calls).items()
    }
    snapshot = Snapshot(torch.nn.ModuleList(eager.module for eager in eagers.values()))
    try:
        if any(call.manifest.state_bytes for call in calls.values()):  # the caller's module must keep its own state
            snapshot.copy_tensors(TensorCopier())
        yield eagers
    finally:
        snapshot.restore()


def _chosen(programs: Mapping[str, Any], calls: Mapping[str, Call]) -> dict[str, Any]:
    if len(programs) == len(calls) == 1:
        return dict(zip(calls, programs.values()))
    if missing := [name for name in calls if name not in programs]:
        raise OptionError(
            f"the source has no function {missing[0]!r}, only {', '.join(programs)}: "
            "give the source of the build, or pick one of the artifact's functions with --function"
        )
    return {name: programs[name] for name in calls}


def _from_source(source: str, calls: Mapping[str, Call], dtype: str | None) -> dict[str, Eager]:
    """Loads a SOURCE. The build's `--input` and `--dtype` are not recorded, so the signature stands in for them."""

    def load(inputs: Sequence[str], as_dtype: str | None) -> dict[str, Eager]:
        models = _chosen(load_models(source, inputs, as_dtype), calls)
        return {name: _describe(model, has_own_inputs=not inputs) for name, model in models.items()}

    signature = [text for name, call in calls.items() for text in _input_options(name, call)]
    inputs = signature if source.startswith("hf:") else []  # such a model is given only the arguments that are named
    try:
        eagers = load(inputs, dtype)
    except BuildError as error:
        if inputs:
            raise
        inputs = signature  # a source that has no example of its own needs them
        try:
            eagers = load(inputs, dtype)
        except BuildError:
            raise error from error.__cause__
    ports = [port for call in calls.values() for port in call.manifest.inputs + call.manifest.outputs]
    floats = {port.dtype for port in ports if "float" in port.dtype}
    if dtype is None and len(floats) == 1 and not any(floats & eager.dtypes for eager in eagers.values()):
        with suppress(BuildError):  # an exported program cannot be converted, so the build did not convert it
            return load(inputs, floats.pop())
    return eagers


def _input_options(function: str, call: Call) -> Iterator[str]:
    prefix = f"{function}." if len(call.manifest.functions) > 1 else ""
    for port in call.manifest.inputs:
        if port.name in call.example:
            yield f"{prefix}{port.name}={'x'.join(map(str, call.example[port.name].shape))}:{port.dtype}"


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
    parts = pytree.tree_leaves(call, is_leaf=lambda part: isinstance(part, MaskArgument))
    return Eager(module, device, dtypes, program, tuple(part for part in parts if isinstance(part, MaskArgument)))
