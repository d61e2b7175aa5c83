"""The .npy, .npz and .safetensors formats, read and written with NumPy alone."""

import io
import math
import mmap
import operator
import os
import struct
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import NamedTuple

import numpy as np
import orjson

from toolchain.artifact import dtypes
from toolchain.artifact.atomic import replacing
from toolchain.artifact.elements import ELEMENTS, ITEM_BYTES, NARROW_FLOATS
from toolchain.errors import TensorFileError

SUFFIXES = (".npz", ".safetensors")

_LARGEST_HEADER = 100_000_000  # as in the safetensors library
# The format has no names for these. They appear only in the example inputs inside an artifact.
_PRIVATE = ("complex32", "complex128")
_NAMES = {element.file_code: name for name, element in ELEMENTS.items()}
# What zipfile and NumPy raise for a damaged file. A garbled shape asks for too much memory.
DAMAGE_ERRORS = (
    *(zipfile.BadZipFile, zlib.error, struct.error, TokenError, SyntaxError),
    *(ValueError, TypeError, EOFError, RuntimeError, OSError, OverflowError, MemoryError),
)


class StoredTensor(NamedTuple):
    dtype: str
    array: np.ndarray  # of its `dtypes.storage_dtype`


class RawTensor(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data: memoryview  # row-major bytes


def write_tensors(
    path: str | os.PathLike[str], arrays: Mapping[str, np.ndarray], types: Mapping[str, str] | None = None
) -> None:
    """Writes arrays to an .npz or a .safetensors file, as the suffix says.

    An .npz file has no bfloat16 or float8, so those are widened to float32, which is exact.
    `types` gives the types of arrays by name, for those in which float32 may stand in for a narrower float.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise TensorFileError(f"cannot write {path}: its name must end in {' or '.join(SUFFIXES)}")
    try:
        with replacing(Path(path)) as file:
            if suffix == ".safetensors":
                raw = {name: _raw(name, array, (types or {}).get(name, "")) for name, array in arrays.items()}
                file.writelines(encode_safetensors(raw))
                return
            with zipfile.ZipFile(file, "w") as archive:  # numpy.savez takes some names, such as "file", as its own
                for name, array in arrays.items():
                    with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                        np.lib.format.write_array(member, dtypes.plain(array), allow_pickle=False)
    except OSError as error:
        raise TensorFileError(f"cannot write {path}: {error.strerror}") from error


def encode_safetensors(tensors: Mapping[str, RawTensor]) -> Iterator[bytes | memoryview]:
    """Yields the pieces of a file. The widest types come first in the data, so that every tensor is aligned."""
    order = sorted(tensors, key=lambda name: -ITEM_BYTES[tensors[name].dtype])
    spans, end = {}, 0
    for name in order:
        spans[name] = (end, end + len(tensors[name].data))
        end = spans[name][1]
    header = orjson.dumps(
        {
            name: {"dtype": ELEMENTS[t.dtype].file_code, "shape": t.shape, "data_offsets": spans[name]}
            for name, t in tensors.items()
        }
    )
    header += b" " * (-len(header) % 8)
    yield len(header).to_bytes(8, "little") + header
    yield from (tensors[name].data for name in order)


def decode_safetensors(data: bytearray, origin: str) -> dict[str, np.ndarray]:
    return {name: dtypes.from_storage(array, dtype) for name, (dtype, array) in safetensors_views(data, origin).items()}


def safetensors_views(data: bytearray | mmap.mmap, origin: str) -> dict[str, StoredTensor]:
    """Returns views of a file's tensors, by name."""
    start = 8 + int.from_bytes(data[:8], "little")
    arrays = {}
    try:
        if start > _LARGEST_HEADER:
            raise ValueError
        header = orjson.loads(data[8:start])
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if (dtype := _NAMES.get(entry["dtype"])) is None:
                raise TensorFileError(f"{origin}: {name!r} has the dtype {entry['dtype']}, which tc does not support")
            first, last = entry["data_offsets"]
            count = math.prod(map(operator.index, entry["shape"]))
            if (
                min(first, 0, *entry["shape"]) < 0
                or last - first != count * ITEM_BYTES[dtype]
                or start + last > len(data)
            ):
                raise TensorFileError(f"{origin} is damaged: the data of {name!r} is cut off or does not fit its shape")
            stored = np.frombuffer(data, dtypes.storage_dtype(dtype), count, start + first).reshape(entry["shape"])
            arrays[name] = StoredTensor(dtype, stored)
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
        raise TensorFileError(f"{origin} is damaged: its safetensors header cannot be read") from error
    return arrays


def decode_npy(data: bytearray, origin: str) -> np.ndarray:
    with _reporting_damage(origin):
        return _numeric(np.lib.format.read_array(io.BytesIO(data)), "its array", origin)


def decode_npz(data: bytearray, origin: str) -> dict[str, np.ndarray]:
    arrays = {}
    with _reporting_damage(origin), zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.namelist():
            if not member.endswith(".npy"):
                raise TensorFileError(f"{origin} is a zip but not an .npz file: it holds {member!r}")
            with archive.open(member) as file:
                arrays[member.removesuffix(".npy")] = _numeric(np.lib.format.read_array(file), member, origin)
                if file.read(1):  # reaching the end is also what checks the member's checksum
                    raise ValueError(f"{member} is longer than its shape says")
    return arrays


@contextmanager
def _reporting_damage(origin: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about a garbled header, which NumPy parses as Python
            yield
    except DAMAGE_ERRORS as error:
        reason = "it holds Python objects, not numbers" if "allow_pickle" in str(error) else f"it is damaged ({error})"
        raise TensorFileError(f"cannot read {origin}: {reason}") from error


def _numeric(array: np.ndarray, member: str, origin: str) -> np.ndarray:
    if array.dtype.name not in ITEM_BYTES:
        advice = ""
        if array.dtype.kind == "V":  # what NumPy saves for a type that it does not know
            advice = ". NumPy's files cannot hold bfloat16 or float8: save float32, or use .safetensors"
        raise TensorFileError(f"{origin}: {member} has the dtype {array.dtype}, which tc does not support{advice}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _raw(name: str, array: np.ndarray, dtype: str) -> RawTensor:
    if dtype in NARROW_FLOATS:
        return RawTensor(dtype, array.shape, memoryview(dtypes.narrowed(array, dtype).tobytes()))
    if array.dtype.name not in ELEMENTS or array.dtype.name in _PRIVATE:
        raise TensorFileError(f"a .safetensors file cannot hold {name!r}, which is {array.dtype}: write an .npz file")
    native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return RawTensor(array.dtype.name, array.shape, memoryview(native.tobytes()))
