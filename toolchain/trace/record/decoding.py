"""Reads files that tc did not just write, so that no size or depth of nesting can hang or crash it."""

from pathlib import Path
from typing import TypeVar

import msgspec

from toolchain.errors import ToolchainError

_CHUNK_BYTES = 1 << 20

T = TypeVar("T")


def read_limited(path: Path, limit: int, error: type[ToolchainError] = ToolchainError) -> bytes:
    """The contents of a file or a pipe that holds at most `limit` bytes."""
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


def decode(text: bytes | str, kind: type[T]) -> T:
    """Parses JSON as the given type. Raises a ValueError that says what does not fit, and where."""
    try:
        return msgspec.json.decode(text, type=kind)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except msgspec.DecodeError as error:
        raise ValueError(str(error)) from error
