"""Takes tensors by name, from a dict or a safetensors file, and checks them against a model's state or weights."""

import ctypes
import difflib
import mmap
import os
import re
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import numpy as np

from toolchain.artifact import dtypes
from toolchain.artifact.elements import ITEM_BYTES, NARROW_FLOATS
from toolchain.artifact.tensor_files.formats import StoredTensor, safetensors_views
from toolchain.errors import InputError, TensorFileError
from toolchain.runtime import abi
from toolchain.trace import units

TensorSource: TypeAlias = Mapping[str, Any] | str | os.PathLike[str]

_MOST_SUGGESTIONS = 8  # each takes a search through all names


class TensorType(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> tuple[int, ...]: ...


def fitting_tensors(
    source: TensorSource, wanted: Mapping[str, TensorType], noun: str
) -> tuple[dict[str, StoredTensor], list[str]]:
    """Returns the tensors that have a wanted name, and a sentence on each that does not fit."""
    if not isinstance(source, Mapping | str | os.PathLike):
        raise InputError(f"expected a dict of tensors or the path of a .safetensors file, not {type(source).__name__}")
    tensors = {}
    problems: list[str] = []
    # In a .safetensors file, torchao writes `layer._weight_scale` for `layer.weight.scale`.
    saved_as = {re.sub(r"\.(\w+)\.(\w+)$", r"._\1_\2", name): name for name in wanted}
    for key, value in _plain_items(source if isinstance(source, Mapping) else _read_files(Path(source))):
        name = key if key in wanted else saved_as.get(key, key)
        if name not in wanted:
            problems.append(f"{name!r} is no {noun} of the model{_hint(name, wanted, len(problems))}")
            continue
        want = wanted[name]
        if (tensor := _stored(value, want.dtype)) is None:
            problems.append(f"{name!r} is a {_kind(value)}, not a {units.tensor(want.dtype, want.shape)}")
            continue
        tensors[name] = tensor
        if (tensor.dtype, tensor.array.shape) != (want.dtype, want.shape):
            given = units.tensor(tensor.dtype, tensor.array.shape)
            problems.append(f"{name!r} is {given}, but the model has {units.tensor(want.dtype, want.shape)}")
    return tensors, problems


def _plain_items(tensors: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yields the items, with the tensors inside a wrapper subclass in its place, named after their attributes."""
    for name, value in tensors.items():
        if hasattr(value, "__tensor_flatten__"):
            parts = {f"{name}.{part}": getattr(value, part) for part in value.__tensor_flatten__()[0]}
            yield from _plain_items({key: x for key, x in parts.items() if hasattr(x, "dtype")})  # not a mesh
        else:
            yield name, value


def refuse(problems: list[str], what: str) -> None:
    if problems:
        raise InputError("\n  ".join([f"{what}, and nothing has changed:", *problems]))


def _hint(name: object, wanted: Mapping[str, TensorType], earlier_problems: int) -> str:
    if not isinstance(name, str) or earlier_problems >= _MOST_SUGGESTIONS:
        return ""
    if parts := [repr(known) for known in wanted if known.startswith(f"{name}.")]:
        return f", which holds it as {units.listed(parts)}: quantise or wrap it as the model's was"
    near = [known for known in wanted if known.endswith(f".{name}") or name.endswith(f".{known}")]
    near = near or difflib.get_close_matches(name[:200], wanted, 1, 0.8)
    return f"; did you mean {near[0]!r}?" if near else ""


def _kind(value: object) -> str:
    traits = (getattr(value, name, "") for name in ("layout", "dtype", "device"))
    return " ".join([*(str(trait).removeprefix("torch.") for trait in traits if trait), type(value).__name__])


def _stored(value: object, wanted: str) -> StoredTensor | None:
    """Returns the value's bits on the host, or None if it is no dense tensor of a type that tc has."""
    if isinstance(value, StoredTensor):
        return value
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        dtype = str(value.dtype).removeprefix("torch.")
        is_plain = type(value.detach()) is torch.Tensor and value.layout is torch.strided and not value.is_meta
        if dtype not in ITEM_BYTES or not is_plain or value.is_nested:
            return None
        dense = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
        raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy() if dense.numel() else np.empty(0)
        return StoredTensor(dtype, raw.view(dtypes.storage_dtype(dtype)).reshape(value.shape))
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.name not in ITEM_BYTES:
        return None
    array = np.asarray(value, value.dtype.newbyteorder("="))
    if array.dtype.name == "float32" and wanted in NARROW_FLOATS and dtypes.holds_exactly(wanted, array):
        return StoredTensor(wanted, np.asarray(dtypes.narrowed(array, wanted)))  # NumPy's stand-in for that type
    return StoredTensor(array.dtype.name, array.view(dtypes.storage_dtype(array.dtype.name)))


def _read_files(path: Path) -> dict[str, StoredTensor]:
    """Maps a file, or all the shards in a folder."""
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise TensorFileError(f"the folder {path} holds no .safetensors file")
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        found = _read_file(file)
        if twice := found.keys() & tensors.keys():
            raise TensorFileError(f"{min(twice)!r} is in two files of the folder {path}: name the file that you mean")
        tensors |= found
    return tensors


def _read_file(path: Path) -> dict[str, StoredTensor]:
    try:
        if path.exists() and not (path.is_file() and path.stat().st_size):
            raise TensorFileError(f"cannot read {path}: it is empty, or no regular file")
        with open(path, "rb") as file:
            data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except (OSError, ValueError) as error:
        raise TensorFileError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    if data[8:9] != b"{":
        is_pointer = data[:23] == b"version https://git-lfs"
        advice = "run `git lfs pull`" if is_pointer else "save the tensors with `safetensors.torch.save_file`"
        raise TensorFileError(f"{path} is {'a Git LFS pointer' if is_pointer else 'not a .safetensors file'}: {advice}")
    return safetensors_views(data, str(path))


class NamedTensors:
    """Tensors as the C interface takes them. An array that is not row-major and aligned is copied."""

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._arrays = [np.require(tensor.array, requirements=("C", "A")) for tensor in tensors.values()]
        self.table, self.count = (abi.NamedTensor * len(tensors))(), len(tensors)
        for entry, (name, (dtype, _)), array in zip(self.table, tensors.items(), self._arrays):
            entry.name, tensor, step = name.encode(), entry.tensor, 1
            tensor.data, tensor.dtype, tensor.rank = array.ctypes.data, abi.DTYPE_CODES[dtype], array.ndim
            for d in reversed(range(array.ndim)):
                tensor.shape[d], tensor.strides[d] = array.shape[d], step
                step *= array.shape[d]

    @property
    def arguments(self) -> tuple[ctypes.Array[abi.NamedTensor], int]:
        return self.table, self.count
