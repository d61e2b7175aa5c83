"""The build cache: files named by a hash of everything that went into them. Deleting it is always safe."""

import hashlib
import os
import uuid
from collections.abc import Callable
from pathlib import Path

from toolchain.errors import BuildError


def cache_folder() -> Path:
    if chosen := os.environ.get("TC_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / "tc"


def content_key(*parts: str | bytes) -> str:
    """A hash of the parts in which their boundaries count."""
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode() if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:32]


def entry_path(kind: str, key: str, suffix: str) -> Path:
    """Where an entry lies, if it has been made."""
    return cache_folder() / kind / key[:2] / f"{key}{suffix}"


def is_made(path: Path) -> bool:
    """An empty file is what a crash of the machine leaves behind, so it does not count."""
    try:
        return path.stat().st_size > 0
    except OSError:
        return False


def get_or_make(kind: str, key: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """The cached file for `key`. If there is none, `make` writes it to the path that it is given.

    An entry appears whole or not at all, so threads and processes may race for it.
    """
    path = entry_path(kind, key, suffix)
    if is_made(path):
        return path
    draft = path.with_name(f"draft-{uuid.uuid4().hex}{suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
    except OSError as error:
        raise BuildError(
            f"cannot write to the build cache {cache_folder()}: {error.strerror}. Set TC_CACHE_DIR to another folder."
        ) from error
    try:
        make(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    return path
