"""Source paths: stored relative to a root, and found again by whoever reads the record."""

import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from toolchain.trace.record.record import Provenance

_INSTALLED = re.compile(r"(?:.*/|^)(?:site|dist)-packages/(.+)")
_LARGEST_SOURCE = 16 << 20


def relative_path(file: str, root: Path) -> str:
    """Returns a file's path relative to `root`.

    An installed package's file becomes `site-packages/...`. Any other file outside the root keeps its path.
    """
    if file.startswith("<"):
        return file
    installed = _INSTALLED.fullmatch(file)
    if installed and not _INSTALLED.fullmatch(os.path.abspath(root)):
        return f"site-packages/{installed[1]}"
    for resolve in (os.path.abspath, os.path.realpath):
        if (path := Path(resolve(file))).is_relative_to(resolve(root)):
            return path.relative_to(resolve(root)).as_posix()
    return f"site-packages/{installed[1]}" if installed else file


def read_source(record: Provenance, file: str, roots: Sequence[Path] = ()) -> list[str] | None:
    """Returns the lines of a recorded file, or None if no file here has the lines that the record quotes from it."""
    quoted = {frame.line: frame.text for frame in record.frames if frame.file == file and frame.text}
    if not quoted:
        return None
    for path in _candidates(file, roots):
        lines = _read_lines(path)
        if all(0 < number <= len(lines) and lines[number - 1].strip() == text for number, text in quoted.items()):
            return lines
    return None


def _candidates(file: str, roots: Sequence[Path]) -> Iterator[Path]:
    """Yields the places where a file may be. Under each root, its leading folders are left out one by one."""
    path = Path(file)
    if path.is_absolute():
        yield path
    if installed := _INSTALLED.fullmatch(file):
        yield from (Path(folder, installed[1]) for folder in sys.path)
    for start in range(1 if path.is_absolute() else 0, len(path.parts)):
        yield from (root.joinpath(*path.parts[start:]) for root in roots)


def _read_lines(path: Path) -> list[str]:
    import tokenize  # it decodes a file as Python does

    try:
        if not path.is_file() or path.stat().st_size > _LARGEST_SOURCE:
            return []
        with tokenize.open(path) as source:
            return [line.removesuffix("\n") for line in source]
    except (OSError, SyntaxError, ValueError):
        return []
