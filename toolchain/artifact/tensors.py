"""Files of named tensors, .npz and .safetensors, read and written with NumPy alone."""

import io
import math
import os
import zipfile
import zlib
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
import orjson

from toolchain.artifact import dtypes
from toolchain.artifact.atomic import replacing
from toolchain.errors import TensorFileError

SUFFIXES = (".npz", ".safetensors")

_CODES = {
    "bool": "BOOL",
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    "bfloat16": "BF16",
    "complex64": "C64",
}
# The format has no names for these. They appear only in the example inputs inside an artifact.
_PRIVATE_CODES = {"complex32": "C32", "complex128": "C128"}
_NAMES = {code: name for name, code in (_CODES | _PRIVATE_CODES).items()}
# What zipfile and NumPy raise for a damaged file. A garbled shape asks for too much memory.
_NPZ_ERRORS = (zipfile.BadZipFile, zlib.error, TokenError, ValueError, EOFError, RuntimeError, OSError, MemoryError)


class RawTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview  # row-major bytes


def read_tensors(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """The arrays of a file, by name. Its contents tell which format it has, whatever its suffix."""
    try:
        data = bytearray(Path(path).read_bytes())
    except OSError as error:
        raise TensorFileError(f"cannot read {path}: {error.strerror}") from error
    if data.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return _decode_npz(data, str(path))
    if data[8:9] == b"{":
        return decode_safetensors(data, str(path))
    if data.startswith(b"\x93NUMPY"):
        raise TensorFileError(f"{path} holds one array with no name: save it with numpy.savez(file, NAME=array)")
    raise TensorFileError(f"{path} is {'neither an .npz nor a .safetensors file' if data else 'empty'}")


def write_tensors(
    path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray], bfloat16: Container[str] = ()
) -> None:
    """The suffix picks the format. An .npz file has no bfloat16, so that is widened to float32, which is exact.

    `bfloat16` names the arrays that are of that type even if float32 stands in for it.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise TensorFileError(f"cannot write {path}: its name must end in {' or '.join(SUFFIXES)}")
    try:
        with replacing(Path(path)) as file:
            if suffix == ".safetensors":
                raw = {name: _raw(name, array, name in bfloat16) for name, array in arrays.items()}
                file.writelines(encode_safetensors(raw))
                return
            with zipfile.ZipFile(file, "w") as archive:  # numpy.savez takes some names, such as "file", as its own
                for name, array in arrays.items():
                    plain = dtypes.widen_bfloat16(array) if array.dtype.name == "bfloat16" else array
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, plain, allow_pickle=False)
    except OSError as error:
        raise TensorFileError(f"cannot write {path}: {error.strerror}") from error


def encode_safetensors(tensors: Mapping[str, RawTensor]) -> Iterator[bytes | memoryview]:
    """The pieces of a file. The widest types come first in the data, so that every tensor is aligned."""
    order = sorted(tensors, key=lambda name: -dtypes.ITEM_BYTES[tensors[name].dtype])
    spans, end = {}, 0
    for name in order:
        spans[name] = (end, end + len(tensors[name].data))
        end = spans[name][1]
    codes = _CODES | _PRIVATE_CODES
    header = orjson.dumps(
        {name: {"dtype": codes[t.dtype], "shape": t.shape, "data_offsets": spans[name]} for name, t in tensors.items()}
    )
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    yield from (tensors[name].data for name in order)


def decode_safetensors(data: bytearray, origin: str) -> dict[str, np.ndarray]:
    start = 8 + int.from_bytes(data[:8], "little")
    arrays = {}
    try:
        header = orjson.loads(data[8:start])
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if (dtype := _NAMES.get(entry["dtype"])) is None:
                raise TensorFileError(f"{origin}: {name!r} has the dtype {entry['dtype']}, which tc does not support")
            first, last = entry["data_offsets"]
            count = math.prod(entry["shape"])
            if first < 0 or last - first != count * dtypes.ITEM_BYTES[dtype] or start + last > len(data):
                raise TensorFileError(f"{origin} is damaged: the data of {name!r} is cut off or does not fit its shape")
            stored = np.frombuffer(data, dtypes.storage_dtype(dtype), count, start + first).reshape(entry["shape"])
            arrays[name] = dtypes.from_storage(stored, dtype)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise TensorFileError(f"{origin} is damaged: its safetensors header cannot be read") from error
    return arrays


def _decode_npz(data: bytearray, origin: str) -> dict[str, np.ndarray]:
    arrays = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if any(name.endswith("data.pkl") for name in archive.namelist()):
                raise TensorFileError(f"{origin} was written by torch.save: use numpy.savez or safetensors instead")
            for member in archive.namelist():
                if not member.endswith(".npy"):
                    raise TensorFileError(f"{origin} is a zip but not an .npz file: it holds {member}")
                with archive.open(member) as file:
                    arrays[member.removesuffix(".npy")] = _numeric(np.lib.format.read_array(file), member, origin)
    except _NPZ_ERRORS as error:
        reason = "it holds Python objects, not numbers" if "allow_pickle" in str(error) else f"it is damaged ({error})"
        raise TensorFileError(f"cannot read {origin}: {reason}") from error
    return arrays


def _numeric(array: np.ndarray, member: str, origin: str) -> np.ndarray:
    if array.dtype.name not in dtypes.ITEM_BYTES:
        advice = ". An .npz file cannot hold bfloat16: save float32, or use .safetensors" * (array.dtype.kind == "V")
        raise TensorFileError(f"{origin}: {member} has the dtype {array.dtype}, which tc does not support{advice}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _raw(name: str, array: np.ndarray, bfloat16: bool) -> RawTensor:
    if bfloat16:
        return RawTensor("bfloat16", array.shape, memoryview(dtypes.round_to_bfloat16(array).tobytes()))
    if array.dtype.name not in _CODES:
        raise TensorFileError(f"a .safetensors file cannot hold {name!r}, which is {array.dtype}: write an .npz file")
    native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return RawTensor(array.dtype.name, array.shape, memoryview(native.tobytes()))
