"""Reads and writes typed JSON, so that no size or depth of nesting in a file can hang or crash tc."""

import codecs
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from toolchain.errors import ToolchainError

Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]
Handle = Annotated[int, msgspec.Meta(ge=1, le=2**63 - 1)]
Quantity = Annotated[float, msgspec.Meta(ge=0)]  # a time, a rate or a share
Key = Annotated[str, msgspec.Meta(extra_json_schema={"pattern": "^.+:[0-9]+$"})]  # a launch's `name:handle`

T = TypeVar("T")

_CHUNK_BYTES = 1 << 20
_MISSING_FIELD = "Object missing required field "


class MissingFieldError(ValueError):
    """An object lacks a field that its type requires."""

    def __init__(self, field: str) -> None:
        super().__init__(f"it lacks the field {field}")
        self.field = field


class NewerVersionError(ValueError):
    """A later release of tc wrote the document."""


def read_limited(path: Path, limit: int, error: type[ToolchainError] = ToolchainError) -> bytes:
    """Returns the contents of a file or a pipe, and raises `error` if it holds more than `limit` bytes."""
    chunks: list[bytes] = []
    count = path.stat().st_size
    if count <= limit:  # a pipe or a device states no size, so the bytes are counted as they come
        count = 0
        with path.open("rb") as file:
            while count <= limit and (chunk := file.read(_CHUNK_BYTES)):
                chunks.append(chunk)
                count += len(chunk)
    if count > limit:
        raise error(f"cannot read {path}: it is larger than the limit of {limit >> 20} MiB")
    return b"".join(chunks)


def is_utf16(data: bytes) -> bool:
    return data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))


def decode_text(data: bytes) -> str:
    """Takes UTF-8, with or without a byte order mark, and the UTF-16 that PowerShell's `>` writes."""
    return data.decode("utf-16" if is_utf16(data) else "utf-8-sig")


def gunzip_limited(data: bytes, limit: int) -> bytes:
    """Unpacks gzip data. Raises a ValueError if it is damaged, or holds more than `limit` bytes."""
    import gzip  # loading a model needs none of these
    import io
    import zlib

    chunks: list[bytes] = []
    try:
        with gzip.GzipFile(fileobj=io.BytesIO(data)) as file:
            while chunk := file.read(_CHUNK_BYTES):
                chunks.append(chunk)
                if file.tell() > limit:
                    raise ValueError(f"it unpacks to more than the limit of {limit >> 20} MiB")
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"it cannot be unpacked: {error}") from error
    return b"".join(chunks)


def decode(text: bytes | str, kind: type[T]) -> T:
    """Parses JSON as the given type. Raises a ValueError that says what does not fit, and where.

    Fields that the type does not have are passed over, since later releases add some.
    """
    try:
        return msgspec.json.decode(text, type=kind)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except msgspec.DecodeError as error:
        if str(error).startswith(_MISSING_FIELD):
            raise MissingFieldError(str(error).removeprefix(_MISSING_FIELD)) from error
        raise ValueError(str(error)) from error


def decode_versioned(text: bytes | str, kind: type[T], version_field: str, newest: int) -> T:
    """Like `decode`, but looks at the version first, because a newer document need not fit the type."""
    raw_version = decode(text, dict[str, msgspec.Raw]).get(version_field)
    version = bytes(raw_version or b"")
    if version.isdigit() and int(version) > newest:
        name = version_field.replace("_", " ")
        raise NewerVersionError(f"has {name} {int(version)}, and this tc reads up to {newest}: upgrade tc")
    return decode(text, kind)


def encode(document: object) -> bytes:
    try:
        return msgspec.json.encode(document, enc_hook=_as_builtin)
    except UnicodeEncodeError as error:
        raise ToolchainError(f"JSON cannot hold the name {error.object!a}, which is not UTF-8: rename it") from error


def encode_indented(document: object) -> bytes:
    return msgspec.json.format(encode(document), indent=2)


def _as_builtin(value: object) -> str | int | float:
    """Converts an instance of a subclass, which msgspec refuses. A model's keys and names may be `numpy.str_`."""
    if isinstance(value, str):
        return str.__str__(value)
    if isinstance(value, int):
        return int(value)
    if isinstance(value, float):
        return float(value)
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")
