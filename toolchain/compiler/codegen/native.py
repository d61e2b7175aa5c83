"""Runs the C++ compiler and the linker, through the build cache.

`CXX` names the compiler. `TC_CXXFLAGS` adds flags to every compile and link, such as `-fsanitize=address`.
"""

import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from toolchain.compiler.codegen import cache
from toolchain.compiler.options import Progress, no_progress
from toolchain.errors import BuildError, InternalError

RUNTIME_FOLDER = Path(__file__).parents[2] / "runtime" / "native"

# Hidden symbols, and nothing that needs libstdc++.
BASE_FLAGS = (
    "-std=c++17",
    "-fPIC",
    "-pipe",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-rtti",
    "-fno-threadsafe-statics",
)

_LOCAL_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)
_MACHINE_TROUBLE = re.compile(
    "No space left|Killed signal|out of memory|Cannot allocate|unrecognized command|bad value"
)


class Job(NamedTuple):
    """One translation unit. `BASE_FLAGS` come before its flags, and `RUNTIME_FOLDER` after its folders."""

    source: str
    flags: Sequence[str] = ()
    include_dirs: Sequence[Path] = ()


def find_compiler() -> list[str]:
    """The command that starts the C++ compiler."""
    if chosen := shlex.split(os.environ.get("CXX", "")):
        if found := shutil.which(chosen[0]):
            return [found, *chosen[1:]]
        raise BuildError(f"CXX names {chosen[0]!r}, which is not a program on this machine")
    for name in ("g++", "c++", "clang++"):
        if found := shutil.which(name):
            return [found]
    raise BuildError("tc needs a C++ compiler to build a model: install g++ or clang++, or set CXX")


def worker_count() -> int:
    """How many compilers to run at once."""
    return len(os.sched_getaffinity(0))


def _extra_flags() -> list[str]:
    return shlex.split(os.environ.get("TC_CXXFLAGS", ""))


def _identity(compiler: Sequence[str]) -> str:
    """Changes when the compiler is upgraded, and costs no process."""
    programs = [os.stat(found) for word in compiler if (found := shutil.which(word))]
    return repr([os.uname().machine, *compiler, *((program.st_size, program.st_mtime_ns) for program in programs)])


def _headers(source: str, folders: Sequence[Path], found: dict[Path, str]) -> dict[Path, str]:
    """The text of every header that `source` includes in quotes, directly or not."""
    for name in _LOCAL_INCLUDE.findall(source):
        path = next((folder / name for folder in folders if (folder / name).is_file()), None)
        if path is not None and path not in found:
            found[path] = path.read_text(encoding="utf-8")
            _headers(found[path], [path.parent, *folders], found)
    return found


def _run(command: Sequence[str], source: str | None = None) -> str | None:
    """Runs the compiler, and returns its complaint if it fails."""
    try:
        done = subprocess.run(command, input=source or "", capture_output=True, encoding="utf-8", errors="replace")
    except OSError as error:
        raise BuildError(f"cannot start the C++ compiler {command[0]}: {error.strerror}") from error
    if done.returncode == 0:
        return None
    complaint = "\n".join(done.stderr.splitlines()[:40]) or f"exit status {done.returncode}"
    if done.returncode < 0 or _MACHINE_TROUBLE.search(done.stderr):
        raise BuildError(f"the C++ compiler {command[0]} failed:\n{complaint}")
    return complaint


def compile_object(source: str, flags: Sequence[str] = (), include_dirs: Sequence[Path] = ()) -> Path:
    """The object file for `source`, cached by the source, its headers, the flags and the compiler."""
    compiler = find_compiler()
    folders = [*map(Path, include_dirs), RUNTIME_FOLDER]
    options = [*BASE_FLAGS, *flags, *_extra_flags()]
    key = cache.content_key(_identity(compiler), repr(options), source, *_headers(source, folders, {}).values())

    def make(path: Path) -> None:
        includes = [f"-I{folder}" for folder in folders]
        if complaint := _run([*compiler, *options, *includes, "-x", "c++", "-c", "-", "-o", str(path)], source):
            kept = cache.entry_path("objects", key, ".cpp")
            kept.write_text(source, encoding="utf-8")
            raise InternalError(f"generated C++ does not compile; it is kept in {kept}\n{complaint}")

    return cache.get_or_make("objects", key, ".o", make)


def compile_objects(
    jobs: Sequence[Job | tuple[str, Sequence[str], Sequence[Path]]],
    progress: Progress = no_progress,
    stage: str = "Compiling",
) -> list[Path]:
    """One object file per job. Jobs start in order, so list the slowest first. Equal jobs compile once."""
    keys = [(source, tuple(flags), tuple(folders)) for source, flags, folders in jobs]
    pool = ThreadPoolExecutor(worker_count())
    try:
        futures = {key: pool.submit(compile_object, *key) for key in dict.fromkeys(keys)}
        progress(stage, 0, len(futures))
        for done, future in enumerate(as_completed(futures.values()), 1):
            future.result()
            progress(stage, done, len(futures))
    finally:
        pool.shutdown(cancel_futures=True)
    return [futures[key].result() for key in keys]


def link_library(objects: Sequence[Path]) -> bytes:
    """A shared library that exports the C interface alone, and needs only the C library."""
    with tempfile.TemporaryDirectory(prefix="tc-link-") as folder:
        exports, library = Path(folder, "exports.map"), Path(folder, "model.so")
        exports.write_text("{ global: tc_abi_version; tc_model_*; local: *; };\n")
        command = [
            *find_compiler(),
            "-shared",
            "-static-libgcc",
            f"-Wl,--version-script={exports},--as-needed,-z,defs,-z,noexecstack,-Bsymbolic",
            *_extra_flags(),
            *map(str, dict.fromkeys(objects)),
            *("-pthread", "-ldl", "-lm"),
            *("-o", str(library)),
        ]
        if complaint := _run(command):
            raise InternalError(
                f"the model's library does not link. If the build cache is damaged, delete {cache.cache_folder()}\n"
                + complaint
            )
        return library.read_bytes()
