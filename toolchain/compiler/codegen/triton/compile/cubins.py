"""Cubins from Triton sources, in parallel and through the build cache. No GPU is needed."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from toolchain.compiler.codegen.build import cache
from toolchain.compiler.codegen.build.processors import available_processors
from toolchain.compiler.codegen.triton.compile.versions import triton_version
from toolchain.compiler.options import Progress
from toolchain.errors import InternalError

_WORKER = Path(__file__).with_name("worker.py")
_TOOL_PATHS = ("TRITON_PTXAS_PATH", "TRITON_PTXAS_BLACKWELL_PATH", "TRITON_CUOBJDUMP_PATH", "TRITON_LIBDEVICE_PATH")
_HARMLESS = re.compile(r"PATH|HOME|TMPDIR|LANG|VIRTUAL_ENV|(LC_|LD_|NIX_|CONDA_|PYTHON)\w*|[A-Z]+SAN_OPTIONS")


@dataclass(frozen=True)
class Request:
    module: str
    entry: str
    signature: tuple[tuple[str, str], ...]
    warps: int
    stages: int
    capability: int
    has_room: bool = False  # so few threads run at once that they may take every register

    @property
    def options(self) -> dict[str, int | bool]:
        # Eager rounds after every operation and keeps subnormals, so nothing may be fused or flushed unasked.
        exact = {"enable_fp_fusion": False, "enable_reflect_ftz": False, "sanitize_overflow": False}
        # Left to itself, ptxas saves registers for more programs by holding loads back, which costs round trips.
        registers = {"maxnreg": 255} if self.has_room else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **registers, **exact}

    def settings(self) -> str:
        return json.dumps(
            {"entry": self.entry, "signature": self.signature, "capability": self.capability, "options": self.options}
        )


@dataclass(frozen=True)
class Cubin:
    path: Path
    threads: int
    shared_bytes: int
    registers: int
    spilled_bytes: int
    scratch_bytes: int  # of device memory for each program, in which it writes TMA descriptors
    ptxas: str  # the release that compiled it, such as "13.4"

    def figures(self) -> dict[str, int]:
        """For the manifest."""
        memory = {"shared_bytes": self.shared_bytes, "spilled_bytes": self.spilled_bytes}
        return {"block": self.threads, "registers": self.registers, **memory}


def compile_cubins(requests: Sequence[Request], progress: Progress, lenient: bool = False) -> list[Cubin | None]:
    """Returns a cubin for each request. They start in order, so list the slowest first.

    One that does not compile is an `InternalError`, or None if `lenient`.
    """
    tools = _tools_key()
    keys = [cache.content_key(tools, request.module, request.settings()) for request in requests]
    missing = {
        key: request
        for key, request in zip(keys, requests)
        if not all(cache.is_made(cache.entry_path("cubins", key, suffix)) for suffix in (".cubin", ".json"))
    }
    failed: set[str] = set()
    if missing:
        progress("Compiling kernels", 0, len(missing))
        with tempfile.TemporaryDirectory(prefix="tc-triton-") as folder, closing(_run(Path(folder), missing)) as jobs:
            for done, key in enumerate(jobs, 1):
                if error := _cache_result(Path(folder), key):
                    failed.add(key)
                    if not lenient:
                        raise _rejection(key, missing[key], error)
                progress("Compiling kernels", done, len(missing))
    return [None if key in failed else _cached(key) for key in keys]


def _cached(key: str) -> Cubin:
    figures = json.loads(cache.entry_path("cubins", key, ".json").read_text())
    return Cubin(cache.entry_path("cubins", key, ".cubin"), **figures)


def _tools_key() -> str:
    """Returns the part of a cache key that identifies Triton, the worker, and any tools that replace Triton's."""
    replaced = {name: os.environ[name] for name in _TOOL_PATHS if name in os.environ}
    files = [os.stat(found) for path in replaced.values() if (found := shutil.which(path, os.F_OK))]
    stamps = [(file.st_size, file.st_mtime_ns) for file in files]
    return repr(
        [triton_version(), replaced, stamps, _WORKER.read_text(), _WORKER.with_name("ptx_lines.py").read_text()]
    )


def _environment(folder: Path) -> dict[str, str]:
    """Returns the worker's environment, with only the variables that Python and the tools need to start.

    Triton, MLIR, LLVM and ptxas read dozens of switches, such as DISABLE_PTXAS_OPT, that would change a cubin and leave
    its key the same.
    """
    kept = {name: value for name, value in os.environ.items() if name in _TOOL_PATHS or _HARMLESS.fullmatch(name)}
    return kept | {"TRITON_CACHE_DIR": str(folder), "TRITON_STORE_BINARY_ONLY": "0"}


def _run(folder: Path, requests: Mapping[str, Request]) -> Generator[str, None, None]:
    """Compiles the requests in a worker process, and yields the key of each as it finishes."""
    for key, request in requests.items():
        (folder / f"{key}.py").write_text(request.module)
        (folder / f"{key}.json").write_text(request.settings())
    processes = min(available_processors(), len(requests))
    command = [sys.executable, "-P", str(_WORKER), str(folder), str(processes), *requests]
    waiting = dict(requests)
    with (
        open(folder / "log", "w+") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=_environment(folder), process_group=0
        ) as worker,
    ):
        try:
            for key in map(str.strip, worker.stdout or ()):
                if waiting.pop(key, None):
                    yield key
        except BaseException:
            os.killpg(worker.pid, signal.SIGKILL)
            raise
        if waiting:
            log.seek(0)
            entries = ", ".join(sorted({request.entry for request in waiting.values()})[:5])
            raise InternalError(f"Triton's compiler died before it had finished {entries}:\n{log.read()[-2000:]}")


def _write(data: bytes, path: Path) -> None:
    path.write_bytes(data)


def _cache_result(folder: Path, key: str) -> str | None:
    """Copies a job's results into the cache and returns None, or returns Triton's error if the job failed."""
    result = (folder / f"{key}.out").read_bytes()
    if error := json.loads(result).get("error"):
        return str(error)
    cache.get_or_make("cubins", key, ".cubin", partial(_write, (folder / f"{key}.cubin").read_bytes()))
    cache.get_or_make("cubins", key, ".json", partial(_write, result))
    return None


def _rejection(key: str, request: Request, error: str) -> InternalError:
    kept = cache.get_or_make("cubins", key, ".py", partial(_write, request.module.encode()))
    return InternalError(f"generated Triton does not compile; it is kept in {kept}\n{error[-3000:]}")
