"""Reads and writes an instance's state by the names of the module's buffers."""

import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from toolchain.artifact import dtypes
from toolchain.artifact.atomic import replacing
from toolchain.artifact.manifest import StateBuffer
from toolchain.artifact.tensor_files.formats import RawTensor, StoredTensor, encode_safetensors
from toolchain.errors import ArtifactError, TensorFileError
from toolchain.runtime.arrays import Array
from toolchain.runtime.instance import Instance
from toolchain.runtime.named_tensors import NamedTensors, TensorSource, fitting_tensors, refuse


def _buffers(instance: Instance) -> dict[str, StateBuffer]:
    manifest = instance.artifact.manifest
    if manifest.state_bytes and instance.abi_version < 3:
        raise ArtifactError(f"{instance.artifact.path} was built before tc named the state: build it again")
    return {buffer.name: buffer for buffer in manifest.state}


def read_state(instance: Instance) -> dict[str, StoredTensor]:
    buffers = _buffers(instance).values()
    state = {one.name: StoredTensor(one.dtype, np.empty(one.shape, dtypes.storage_dtype(one.dtype))) for one in buffers}
    if state:
        tensors = NamedTensors(state)
        instance.call("tc_model_read_state", *tensors.arguments)
    return state


def write_state(instance: Instance, source: TensorSource) -> None:
    state, problems = fitting_tensors(source, _buffers(instance), "state buffer")
    refuse(problems, "the state does not fit the model")
    if state:
        tensors = NamedTensors(state)
        instance.call("tc_model_write_state", *tensors.arguments)


def as_array(tensor: StoredTensor) -> Array:
    """Returns a tensor of torch's if that is loaded, and otherwise a NumPy array."""
    if (torch := sys.modules.get("torch")) is None:
        return dtypes.from_storage(tensor.array, tensor.dtype)
    return torch.from_numpy(tensor.array).view(getattr(torch, tensor.dtype))


def save_state(state: Mapping[str, StoredTensor], path: Path) -> None:
    raw = {
        name: RawTensor(dtype, array.shape, array.reshape(-1).view(np.uint8).data)
        for name, (dtype, array) in state.items()
    }
    try:
        with replacing(path) as file:
            file.writelines(encode_safetensors(raw))
    except OSError as error:
        raise TensorFileError(f"cannot write {path}: {error.strerror}") from error
