"""Runs the C++ compiler and the linker, through the build cache.

`CXX` names the compiler, and `CXX_AARCH64` or `CXX_X86_64` the one for another kind of machine. `TC_CXXFLAGS` adds
flags to every compile and link, such as `-fsanitize=address`. A `machine` is as `uname -m` names it; None is this one.
"""

import os
import platform
import re
import shlex
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import NamedTuple

from toolchain.compiler.codegen.build import cache
from toolchain.compiler.codegen.build.processors import available_processors
from toolchain.compiler.options import Progress, no_progress
from toolchain.errors import BuildError, InternalError

RUNTIME_FOLDER = Path(__file__).parents[3] / "runtime" / "native"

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
_C_FLAGS = ("-std=gnu11", "-fPIC", "-pipe", "-fvisibility=hidden")

_COMPILER_VARIABLES = ("CPATH", "CPLUS_INCLUDE_PATH", "COMPILER_PATH", "GCC_EXEC_PREFIX", "CCC_OVERRIDE_OPTIONS")
_LOCAL_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"([^"]+)"', re.MULTILINE)
_MACHINE_TROUBLE = re.compile(
    "No space left|quota exceeded|File too large|File size limit|Input/output error|(Killed|Terminated) signal"
    "|out of memory|Cannot allocate|unrecognized command|bad value"
)
_PROBE = '#include <pthread.h>\n#include <stdlib.h>\nextern "C" void* tc_abi_version() { return malloc(1); }\n'
_INSTALL_COMMANDS = (
    ("debian", "apt install g++"),
    ("fedora", "dnf install gcc-c++"),
    ("rhel", "dnf install gcc-c++"),
    ("suse", "zypper install gcc-c++"),
    ("arch", "pacman -S gcc"),
    ("alpine", "apk add g++"),
)


class Job(NamedTuple):
    """One translation unit. `BASE_FLAGS` come before its flags, and `RUNTIME_FOLDER` after its folders."""

    source: str
    flags: Sequence[str] = ()
    include_dirs: Sequence[Path] = ()
    machine: str | None = None


def find_compiler(machine: str | None = None) -> list[str]:
    """Returns the command that starts the C++ compiler."""
    foreign = machine if machine != os.uname().machine else None
    variable = f"CXX_{foreign.upper()}" if foreign else "CXX"
    if chosen := _words(variable):
        if found := shutil.which(chosen[0]):
            return [found, *chosen[1:]]
        raise BuildError(
            f"{variable} names {chosen[0]!r}, which is not a program on this machine. "
            f"Unset it to use g++ or clang++; to get one, {_how_to_install(foreign)}"
        )
    cross = [[f"{foreign}-linux-gnu-g++"], ["clang++", f"--target={foreign}-linux-gnu"]]
    for name, *flags in cross if foreign else [["g++"], ["c++"], ["clang++"]]:
        if found := shutil.which(name):
            return [found, *flags]
    raise BuildError(
        f"tc needs a C++ compiler{f' for {foreign}' if foreign else ''} to build a model, and found none: "
        f"{_how_to_install(foreign)}, or name one in {variable}"
    )


def _how_to_install(foreign: str | None) -> str:
    if foreign:
        return f"install a cross compiler (on Debian, `apt install g++-{foreign.replace('_', '-')}-linux-gnu`)"
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    families = f"{release.get('ID', '')} {release.get('ID_LIKE', '')}".split()
    command = next((f" (`{command}`)" for family, command in _INSTALL_COMMANDS if family in families), "")
    return f"install g++{command} or clang++"


def check_compiler(machine: str | None = None) -> None:
    """Raises unless the compiler can make a library of three lines. This tells its faults from those of tc's code."""
    compiler = find_compiler(machine)
    with tempfile.TemporaryDirectory(prefix="tc-probe-") as folder:
        library = Path(folder, "probe.so")
        flags = [*BASE_FLAGS, *_words("TC_CXXFLAGS"), "-shared"]
        complaint = _run([*compiler, *flags, "-x", "c++", "-"], library, _PROBE)
    if complaint:
        extra = " with TC_CXXFLAGS" if _words("TC_CXXFLAGS") else ""
        raise BuildError(
            f"the C++ compiler {shlex.join(compiler)} does not work{extra}:\n{complaint}\n"
            f"tc needs one for C++17, with the C library's headers: {_how_to_install(machine)}"
        )


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise BuildError(f"{variable} cannot be split into words: {error}") from error


def _identity(compiler: Sequence[str]) -> str:
    """Returns text that changes when the compiler is upgraded or pointed at other files. It starts no process."""
    variables = [(name, os.environ[name]) for name in _COMPILER_VARIABLES if name in os.environ]
    programs = [os.stat(found) for word in compiler if (found := shutil.which(word))]
    stamps = [(program.st_size, program.st_mtime_ns) for program in programs]
    return repr([os.uname().machine, *compiler, *stamps, *variables])


def _headers(source: str, folders: Sequence[Path], found: dict[Path, str]) -> dict[Path, str]:
    """Returns the text of every header that `source` includes in quotes, directly or not."""
    for name in _LOCAL_INCLUDE.findall(source):
        path = next((folder / name for folder in folders if (folder / name).is_file()), None)
        if path is not None and path not in found:
            found[path] = path.read_text(encoding="utf-8", errors="backslashreplace")
            _headers(found[path], [path.parent, *folders], found)
    return found


def _run(command: Sequence[str], output: Path, source: str = "") -> str | None:
    """Runs the compiler, and returns its complaint if it does not write `output`."""
    try:
        done = subprocess.run(
            [*command, "-o", output],
            input=source,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},  # its messages are matched below
        )
    except OSError as error:
        raise BuildError(f"cannot start the C++ compiler {command[0]}: {error.strerror}") from error
    if done.returncode < 0:
        raise BuildError(f"the C++ compiler {command[0]} was stopped: {signal.strsignal(-done.returncode)}")
    if done.returncode == 0:
        return None if output.exists() and output.stat().st_size else "it reported success, but wrote nothing"
    complaint = "\n".join(done.stderr.splitlines()[:40]) or f"exit status {done.returncode}"
    if _MACHINE_TROUBLE.search(done.stderr):
        raise BuildError(f"the C++ compiler {command[0]} failed:\n{complaint}")
    return complaint


def compile_object(
    source: str,
    flags: Sequence[str] = (),
    include_dirs: Sequence[Path] = (),
    machine: str | None = None,
    language: str = "c++",
) -> Path:
    """Returns the object file for `source`, cached by the source, its headers, the flags and the compiler."""
    compiler = find_compiler(machine)
    folders = [*map(Path, include_dirs), RUNTIME_FOLDER]
    options = [*(BASE_FLAGS if language == "c++" else _C_FLAGS), *flags, *_words("TC_CXXFLAGS")]
    key = cache.content_key(_identity(compiler), repr(options), source, *_headers(source, folders, {}).values())

    def make(path: Path) -> None:
        includes = [f"-I{folder}" for folder in folders]
        if complaint := _run([*compiler, *options, *includes, "-x", language, "-c", "-"], path, source):
            check_compiler(machine)
            kept = cache.entry_path("objects", key, ".cpp")
            kept.write_text(source, encoding="utf-8")
            raise InternalError(f"generated C++ does not compile; it is kept in {kept}\n{complaint}")

    return cache.get_or_make("objects", key, ".o", make)


def compile_objects(jobs: Sequence[Job], progress: Progress = no_progress, stage: str = "Compiling") -> list[Path]:
    """Returns one object file per job. Jobs start in order, so list the slowest first. Equal jobs compile once."""
    keys = [job._replace(flags=tuple(job.flags), include_dirs=tuple(job.include_dirs)) for job in jobs]
    pool = ThreadPoolExecutor(available_processors())
    try:
        futures = {key: pool.submit(compile_object, *key) for key in dict.fromkeys(keys)}
        progress(stage, 0, len(futures))
        for done, future in enumerate(as_completed(futures.values()), 1):
            future.result()
            progress(stage, done, len(futures))
    finally:
        pool.shutdown(cancel_futures=True)
    return [futures[key].result() for key in keys]


def _includes(folder: str) -> list[str]:
    return [f'#include "{folder}/{path.name}"\n' for path in sorted((RUNTIME_FOLDER / folder).glob("*.cpp"))]


def common_runtime_job(machine: str | None = None) -> Job:
    """These files are small, so they share one start of the compiler."""
    return Job("".join(_includes("common")), ("-O1",), machine=machine)


def runtime_jobs(device: str, machine: str | None = None) -> list[Job]:
    """Returns the runtime's translation units. They depend on no model, so a build may start them before its plan."""
    return [common_runtime_job(machine), *(Job(source, ("-O1",), machine=machine) for source in _includes(device))]


def replacement_jobs(device: str, machine: str | None = None) -> list[Job]:
    """Returns the part of the runtime that only a replaceable model has. It runs CPU kernels, whatever the device."""
    files = ["replace/preparer.cpp", "replace/swap.cpp", *(["cpu/pool.cpp"] if device != "cpu" else [])]
    return [Job("".join(f'#include "{file}"\n' for file in files), ("-O2",), machine=machine)]


def link_library(objects: Sequence[Path], machine: str | None = None, flags: Sequence[str] = ()) -> bytes:
    """Links a shared library that exports only names of the C interface's form, and needs only the C library."""
    with tempfile.TemporaryDirectory(prefix="tc-link-") as folder:
        exports, library = Path(folder, "exports.map"), Path(folder, "model.so")
        exports.write_text("{ global: tc_abi_version; tc_model_*; local: *; };\n")
        command = [
            *find_compiler(machine),
            "-shared",
            "-static-libgcc",
            f"-Wl,--version-script={exports},--as-needed,-z,defs,-z,noexecstack,-Bsymbolic",
            *(() if any(flag.startswith("-g") for flag in _words("TC_CXXFLAGS")) else ("-Wl,--strip-debug",)),
            *_words("TC_CXXFLAGS"),
            *map(str, dict.fromkeys(objects)),
            *flags,
            *("-pthread", "-ldl", "-lm"),
        ]
        if complaint := _run(command, library):
            check_compiler(machine)
            raise InternalError(f"the model's library does not link:\n{complaint}")
        return library.read_bytes()
