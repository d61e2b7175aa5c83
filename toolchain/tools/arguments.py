"""Checks of the arguments that several tools take."""

import math
import numbers
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from toolchain.errors import OptionError, ToolchainError

PathArgument = str | os.PathLike[str]


def as_path(name: str, value: object) -> Path:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text or "\0" in text:
        raise OptionError(f"{name} is a path, not {value!r}")
    return Path(text)


def optional_path(name: str, value: object) -> Path | None:
    return None if value is None else as_path(name, value)


def whole_number(name: str, value: object, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        upper = "" if most == math.inf else f" to {most}"
        raise OptionError(f"{name} is a whole number from {least}{upper}, not {value!r}")
    return int(value)


def thread_count(threads: object) -> int | None:
    return None if threads is None else whole_number("threads", threads, 1, 1024)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    """Accepts None too, which stands for the default."""
    if value is not None and value not in tuple(choices):
        raise OptionError(f"{name} is {' or '.join(map(repr, choices))}, not {value!r}")


def search_roots(artifact: Path, source_root: PathArgument | None = None) -> list[Path]:
    """Returns where a project's files may be: in `source_root`, or else at or above this folder or the artifact's."""
    if source_root is not None:
        root = as_path("source_root", source_root)
        if not root.is_dir():
            raise OptionError(f"the source root {root} is not a folder")
        return [root]
    starts = (Path.cwd(), artifact.absolute().parent)
    return list(dict.fromkeys(root for start in starts for root in (start, *start.parents)))


def describe_os_error(error: OSError) -> str:
    return f"{error.filename}: {error.strerror}" if error.filename and error.strerror else str(error)


@contextmanager
def reporting_os_errors() -> Iterator[None]:
    """Decorates a tool, so that a file which cannot be read or written raises one of tc's errors."""
    try:
        yield
    except BrokenPipeError:  # whoever reads the output has stopped, which is no fault
        raise
    except OSError as error:
        raise ToolchainError(describe_os_error(error)) from error
