"""sources/recipes.json.gz: all that it takes to compile each kernel again, alone, under any later release of tc."""

import gzip
import re
from collections.abc import Callable, Iterable
from typing import Annotated

import msgspec

from toolchain.artifact import limits
from toolchain.errors import ArtifactError
from toolchain.trace.record.formulas import Size
from toolchain.trace.record.json_io import Count, NewerVersionError, decode_versioned, encode, gunzip_limited

RECIPES_VERSION = 1

_FileName = Annotated[str, msgspec.Meta(pattern=r"\A\w+\.(h|cpp)\Z")]
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)


class Driver(msgspec.Struct, frozen=True):
    """A file of the C++ library that is compiled by itself, and linked with the kernel."""

    file: _FileName
    flags: tuple[str, ...]


class CppRecipe(msgspec.Struct, frozen=True, tag="cpp"):
    flags: tuple[str, ...]
    drivers: tuple[Driver, ...]


class TritonSchedule(msgspec.Struct, frozen=True):
    """A kernel under one schedule."""

    module: str
    signature: dict[str, str]  # Triton's name for the type of each argument
    options: dict[str, int | bool]  # of Triton's compiler
    most_rows: Count | None  # the first schedule whose limit holds the launch's rows is used; the last has none
    workspace_bytes: Count
    uses_library: bool  # cuBLASLt takes its place where that is installed


class TritonRecipe(msgspec.Struct, frozen=True, tag="triton"):
    rows: Size  # a formula of the kernel's size parameters: n0, n1 and so on
    schedules: Annotated[tuple[TritonSchedule, ...], msgspec.Meta(min_length=1)]


Recipe = CppRecipe | TritonRecipe


class Recipes(msgspec.Struct, frozen=True):
    kernels: dict[str, Recipe]  # by name
    library: dict[_FileName, str]  # the text of each file of the C++ library that a kernel needs
    checks: dict[int, tuple[str, ...]]  # by handle, the message of each check that a launch can fail
    version: int = RECIPES_VERSION


def encode_recipes(recipes: Recipes) -> bytes:
    return gzip.compress(encode(recipes), 6, mtime=0)


def decode_recipes(data: bytes) -> Recipes:
    try:
        return decode_versioned(gunzip_limited(data, limits.MEMBER_BYTES), Recipes, "version", RECIPES_VERSION)
    except NewerVersionError as error:
        raise ArtifactError(f"the kernels' recipe file {error}") from None
    except ValueError as error:
        raise ArtifactError(f"the kernels' recipe file is damaged ({error})") from error


def with_includes(sources: Iterable[str], files: Iterable[str], read: Callable[[str], str | None]) -> dict[str, str]:
    """Returns the named files, and all that they or the sources include in quotes, as far as `read` knows them."""
    found: dict[str, str] = {}
    waiting = [*files, *(name for source in sources for name in _INCLUDE.findall(source))]
    while waiting:
        name = waiting.pop()
        if name not in found and (text := read(name)) is not None:
            found[name] = text
            waiting += _INCLUDE.findall(text)
    return dict(sorted(found.items()))
