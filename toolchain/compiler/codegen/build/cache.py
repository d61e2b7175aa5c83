"""The build cache: files named by a hash of everything that went into them. Deleting it is always safe.

An entry is `KIND/KE/KEY.SUFFIX`. Beside it lies its checksum, and an entry that does not match it is made again.
Writers take no lock: each renames a finished file into place, so the worst that a race can cause is a second compile.
"""

import fcntl
import hashlib
import os
import re
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from toolchain.artifact.atomic import locked, replacing
from toolchain.errors import BuildError

_CHECKSUM = ".sum"
# TC_CACHE_DIR may name a folder that holds other things too, so only files with such names count as the cache's.
_OWN_FILE = re.compile(r"(draft-|\.tc-)?[0-9a-f]{32}(\.\w+)+")


class Entry(NamedTuple):
    """The files of one key. A draft that a killed build left behind is an entry too."""

    kind: str
    files: tuple[Path, ...]
    bytes: int
    used: float  # when a build last wanted it, in seconds since the epoch


def cache_folder() -> Path:
    if chosen := os.environ.get("TC_CACHE_DIR"):
        return Path(os.path.expanduser(chosen)).absolute()
    shared = os.environ.get("XDG_CACHE_HOME", "")
    home = Path(shared if os.path.isabs(shared) else os.path.expanduser("~/.cache"))
    if not home.is_absolute():
        raise BuildError("this user has no home folder for the build cache: set TC_CACHE_DIR")
    return home / "tc"


def content_key(*parts: str | bytes) -> str:
    """Returns a hash of the parts, which also depends on where each one ends."""
    digest = hashlib.sha256()
    for part in parts:
        data = os.fsencode(part)
        digest.update(len(data).to_bytes(8, "little"))
        digest.update(data)
    return digest.hexdigest()[:32]


def entry_path(kind: str, key: str, suffix: str) -> Path:
    """Returns the path of an entry, which may not have been made yet."""
    return cache_folder() / kind / key[:2] / f"{key}{suffix}"


def is_made(path: Path) -> bool:
    """Returns whether the entry is there and undamaged. If so, it counts as used now."""
    try:
        if _checksum_path(path).read_bytes() != _checksum(path.name, path.read_bytes()):
            return False
    except OSError:
        return False
    with suppress(OSError):  # a cache that is only readable still serves
        os.utime(path)
    return True


def get_or_make(kind: str, key: str, suffix: str, make: Callable[[Path], object]) -> Path:
    """Returns the cached file for `key`. If there is none, `make` writes it to the path that it is given."""
    path = entry_path(kind, key, suffix)
    if is_made(path):
        return path
    draft = path.with_name(f"draft-{uuid.uuid4().hex}{suffix}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.touch()
        make(draft)
        checksum = _checksum(path.name, draft.read_bytes())
        draft.replace(path)
        with replacing(_checksum_path(path)) as file:
            file.write(checksum)
    except OSError as error:
        raise BuildError(
            f"cannot write to the build cache {cache_folder()}: {error.strerror}. Set TC_CACHE_DIR to another folder."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
    return path


def _checksum(name: str, data: bytes) -> bytes:
    return content_key(name, data).encode()


def _checksum_path(path: Path) -> Path:
    return path.with_name(path.name + _CHECKSUM)


@contextmanager
def in_use() -> Iterator[None]:
    """A build holds this, so that `clear` does not take away the objects that it is about to link."""
    with suppress(OSError):  # the first entry that cannot be written says why
        cache_folder().mkdir(parents=True, exist_ok=True)
    with locked(cache_folder(), fcntl.LOCK_SH):
        yield


def entries() -> list[Entry]:
    found: dict[tuple[str, str], dict[Path, os.stat_result]] = {}
    for path in sorted(cache_folder().glob("*/[0-9a-f][0-9a-f]/*")):
        if _OWN_FILE.fullmatch(path.name):
            with suppress(FileNotFoundError):  # a draft that has just been renamed
                inside = path.iterdir() if path.is_dir() and not path.is_symlink() else ()  # an artifact's trace
                files = {file: file.lstat() for file in (*inside, path)}
                found.setdefault((path.parts[-3], path.name.lstrip(".").partition(".")[0]), {}).update(files)
    return [
        Entry(kind, tuple(files), sum(s.st_size for s in files.values()), max(s.st_mtime for s in files.values()))
        for (kind, _), files in found.items()
    ]


def clear(used_before: float, announce_wait: Callable[[], object]) -> list[Entry]:
    """Removes the entries that were last used before that time, once no build is running, and returns them."""
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(cache_folder(), fcntl.LOCK_EX | fcntl.LOCK_NB))
        except BlockingIOError:
            announce_wait()
            stack.enter_context(locked(cache_folder(), fcntl.LOCK_EX))
        removed = [entry for entry in entries() if entry.used < used_before]
        for entry in removed:
            for path in entry.files:
                try:
                    path.unlink(missing_ok=True)
                except IsADirectoryError:
                    path.rmdir()
            with suppress(OSError):  # unless they are empty now
                entry.files[-1].parent.rmdir()
                entry.files[-1].parent.parent.rmdir()
        return removed
