"""Files of data as people have them: .npz, .npy, .safetensors, JSON, and what `torch.save` writes."""

import io
import json
import os
import re
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path

from toolchain.artifact import dtypes
from toolchain.artifact.elements import ITEM_BYTES
from toolchain.artifact.tensor_files import formats
from toolchain.errors import TensorFileError

_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C.to_bytes(10, "little")


def read_value(path: str | os.PathLike[str]) -> object:
    """Returns an array, or dicts, lists and tuples of arrays and plain values.

    The contents tell the format, not the suffix. Reading runs nothing that the file holds.
    """
    try:
        data, origin = bytearray(Path(path).read_bytes()), str(path)
    except OSError as error:
        raise TensorFileError(f"cannot read {path}: {error.strerror}") from error
    if _is_from_torch(data):
        return _decode_torch(data, origin)
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return formats.decode_npz(data, origin)
    if data.startswith(b"\x93NUMPY"):
        return formats.decode_npy(data, origin)
    if data[4:9] == b"\0\0\0\0{":
        return formats.decode_safetensors(data, origin)
    return _decode_json(data, origin)


def _decode_json(data: bytearray, origin: str) -> object:
    """Uses Python's own parser, which takes the NaN and Infinity that Python writes, and every Unicode encoding."""

    def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
        found = {}
        for key, value in pairs:
            if key in found:
                raise TensorFileError(f"{origin} gives {key!r} twice")
            found[key] = value
        return found

    try:
        return json.loads(data, object_pairs_hook=unique)
    except RecursionError:
        raise TensorFileError(f"{origin} is nested too deeply") from None
    except ValueError as error:
        if not data.strip():
            problem = "is empty"
        elif data.startswith(b"\x80"):
            problem = "is a pickle, which could run code: use torch.save or numpy.savez"
        elif origin.lower().endswith(".json") or data.lstrip()[:1] in (b"{", b"["):
            problem = f"is not valid JSON: {error}"
        else:
            problem = "is not an .npz, .npy, .safetensors, JSON or torch.save file, or it is cut off"
        raise TensorFileError(f"{origin} {problem}") from error


def _is_from_torch(data: bytearray) -> bool:
    if data.startswith(b"\x80"):
        return _OLD_TORCH_MAGIC in data[:32]
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            return data.startswith(b"PK") and any(name.endswith("/data.pkl") for name in archive.namelist())
    except formats.DAMAGE_ERRORS:
        return False


def _decode_torch(data: bytearray, origin: str) -> object:
    try:
        import torch
    except ImportError:
        raise TensorFileError(
            f"{origin} was written by torch.save, and reading it needs torch: install that, or use .npz or .safetensors"
        ) from None
    try:
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                # torch.load reads no checksum. They are all zero if torch.save was told to skip them.
                if any(entry.CRC for entry in archive.infolist()) and (bad := archive.testzip()):
                    raise zipfile.BadZipFile(f"{bad} does not match its checksum")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return without_torch(torch.load(io.BytesIO(data), "cpu", weights_only=True), origin)
    except TensorFileError:
        raise
    except Exception as error:  # an unpickler can raise anything
        if refused := re.search(r"GLOBAL ([\w.]+)", str(error)):
            raise TensorFileError(
                f"{origin} holds a {refused[1]}, and loading one could run code: save tensors in a plain dict or tuple"
            ) from error
        reason = str(error).strip().partition("\n")[0].partition(". ")[0] or type(error).__name__
        raise TensorFileError(f"cannot read {origin}: it is damaged, or not a file of tensors ({reason})") from error


def without_torch(value: object, origin: str) -> object:
    """Returns the value with NumPy arrays in place of its tensors."""
    import torch

    if isinstance(value, Mapping):
        return {key: without_torch(item, origin) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(without_torch(item, origin) for item in value)
    if not isinstance(value, torch.Tensor):
        return value
    name = str(value.dtype).removeprefix("torch.")
    if name not in ITEM_BYTES:
        raise TensorFileError(f"{origin} holds a tensor of dtype {name}, which tc does not support")
    if value.layout is not torch.strided or value.is_nested or value.is_meta:
        raise TensorFileError(f"{origin} holds a sparse, nested or meta tensor, but a model takes dense data")
    dense = value.detach().cpu().resolve_conj().resolve_neg().clone(memory_format=torch.contiguous_format)
    return dtypes.from_storage(dense.view(getattr(torch, dtypes.storage_dtype(name).name)).numpy(), name)
