"""Writes a repro folder. It replaces an earlier one only if that holds nothing of the user's, such as an edit."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from toolchain.artifact.atomic import Drafts
from toolchain.errors import OptionError, ToolchainError
from toolchain.trace.record.json_io import decode, encode_indented, read_limited

_STAMP = ".tc-repro.json"  # the digest of each file, as it was written
_LARGEST_STAMP = 16 << 20
_CACHES = ("build", "__pycache__")  # run.py makes these. They are never touched


def replaceable_files(folder: Path) -> list[Path]:
    """Returns the files of an earlier repro in the folder. Raises an OptionError if it holds anything else."""
    if not folder.is_dir():
        if folder.exists() or folder.is_symlink():
            raise OptionError(f"cannot write to {folder}: it is not a folder")
        return []
    stamp = _read_stamp(folder)
    files = []
    for entry in sorted(folder.iterdir()):
        if stamp and (entry.name == _STAMP or entry.name in _CACHES):
            continue
        for path in _files(entry) if stamp else [entry]:
            name = path.relative_to(folder).as_posix()
            if name not in stamp or path.is_symlink() or not path.is_file():
                problem = f"it holds {name}, which tc did not write"
            elif _digest(path.read_bytes()) != stamp[name]:
                problem = f"{name} has been edited, and would be lost"
            else:
                files.append(path)
                continue
            raise OptionError(f"cannot write to {folder}: {problem}. Name a new or an empty folder")
    return files


def write_folder(folder: Path, files: Mapping[str, bytes | bytearray]) -> None:
    earlier = replaceable_files(folder)
    with Drafts() as drafts:
        for name, data in files.items():
            drafts.open(folder / name).write(data)
        drafts.open(folder / _STAMP).write(encode_indented({name: _digest(data) for name, data in files.items()}))
    for path in earlier:
        if path.relative_to(folder).as_posix() not in files:
            path.unlink()
            with suppress(OSError):  # each folder above it goes if it is now empty
                for parent in path.relative_to(folder).parents[:-1]:
                    (folder / parent).rmdir()


def _files(entry: Path) -> Iterator[Path]:
    """Yields all below an entry that is no folder. A link is not followed."""
    if entry.is_dir() and not entry.is_symlink():
        for inner in sorted(entry.iterdir()):
            yield from _files(inner)
    else:
        yield entry


def _read_stamp(folder: Path) -> dict[str, str]:
    stamp = folder / _STAMP
    if stamp.is_file() and not stamp.is_symlink():
        with suppress(ValueError, ToolchainError):
            return decode(read_limited(stamp, _LARGEST_STAMP), dict[str, str])
    return {}


def _digest(data: bytes | bytearray) -> str:
    return hashlib.sha256(data).hexdigest()
