"""One instance of a model's library: its life, its errors as exceptions, and its device memory."""

import ctypes
import os
import weakref
from collections.abc import Hashable
from typing import Any

from toolchain.artifact import members
from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError, IndexRangeError, InputError, RunError
from toolchain.runtime import abi
from toolchain.runtime.fallback import FallbackRunner

_EXCEPTIONS: dict[int, type[RunError]] = {abi.Status.INPUT: InputError, abi.Status.INDEX: IndexRangeError}


class Instance:
    """Not thread-safe: it has one error record. Its users take turns."""

    def __init__(self, artifact: Artifact, threads: int, device_index: int, flags: int) -> None:
        self.artifact = artifact
        self.device_index = device_index
        self.error = abi.Error()
        self.handle = ctypes.c_void_p()
        self._runner = self._fallback_runner() if artifact.manifest.needs_pytorch else None
        self._callback = abi.Fallback(self._runner) if self._runner else abi.Fallback()
        self.library = self._open_library()
        self._blocks: dict[Hashable, tuple[int, int]] = {}
        self._destroy = weakref.finalize(self, _destroy, self.library, self.handle, self._blocks)
        self._destroy.atexit = False  # another thread may still be inside a run, and the process is ending anyway
        options = abi.CreateOptions(
            size=ctypes.sizeof(abi.CreateOptions),
            weights_path=f"/proc/self/fd/{artifact.fileno()}".encode(),  # the file that was checked, even if replaced
            weights_offset=artifact.members[members.WEIGHTS].offset,
            threads=threads,
            device_index=device_index,
            flags=flags,
            fallback=self._callback,
        )
        if self.library.tc_model_create(ctypes.byref(options), ctypes.byref(self.handle), ctypes.byref(self.error)):
            self.close()
            raise ArtifactError(f"cannot load {artifact.path}: {self.error.message.decode(errors='replace')}")

    @property
    def closed(self) -> bool:
        return not self._destroy.alive

    def close(self) -> None:
        self._destroy()

    def call(self, function: str, *arguments: Any) -> None:
        """Calls a function of the C interface that takes the instance first and an error last."""
        if self.closed:
            raise RunError("the model has been closed")
        if getattr(self.library, function)(self.handle, *arguments, ctypes.byref(self.error)):
            raise self.failure()

    def block(self, name: Hashable, count: int) -> int:
        """The address of at least `count` bytes of device memory, which stay under `name` until they are released."""
        if name not in self._blocks or self._blocks[name][1] < count:
            self.release(name)
            address = ctypes.c_void_p()
            self.call("tc_model_allocate", count, ctypes.byref(address))
            self._blocks[name] = (address.value or 0, count)
        return self._blocks[name][0]

    def release(self, name: Hashable) -> None:
        if name in self._blocks:
            self.library.tc_model_free(self.handle, self._blocks.pop(name)[0])

    def failure(self) -> BaseException:
        """The exception for the call that has just failed, with the model's source line if the artifact has it."""
        error = self.error
        cause = None
        if self._runner:
            cause, self._runner.caught = self._runner.caught, None
        if cause is not None and not isinstance(cause, Exception):
            return cause  # an interrupt
        message = error.message.decode(errors="replace")
        if error.key:
            message += f"\n  in launch {error.key.decode()}"
        kind = IndexRangeError if isinstance(cause, IndexError) else _EXCEPTIONS.get(error.status, RunError)
        exception = kind(message + self._source_line((error.node or b"").decode(), error.handle))
        exception.__cause__ = cause
        return exception

    def _source_line(self, node: str, handle: int) -> str:
        if not node and not handle:
            return ""
        try:
            record = self.artifact.provenance()
        except ArtifactError:
            return ""  # the failure itself matters more than a missing or damaged record
        frame = record.node_line(node) if node in record.post_grad else None
        if frame is None and handle:
            frame = record.line(record.launch(handle))
        return f"\n  at {frame.file}:{frame.line}, in {frame.function}\n    {frame.text}".rstrip() if frame else ""

    def _fallback_runner(self) -> FallbackRunner:
        manifest = self.artifact.manifest
        try:
            return FallbackRunner(manifest.device, self.device_index)
        except ImportError as error:
            raise ArtifactError(
                f"{self.artifact.path} needs PyTorch to run {', '.join(manifest.fallback_ops)}: install torch"
            ) from error

    def _open_library(self) -> ctypes.CDLL:
        path, manifest = self.artifact.path, self.artifact.manifest
        if manifest.machine != os.uname().machine:
            raise ArtifactError(
                f"{path} was built for {manifest.machine}, but this machine is {os.uname().machine}: rebuild it here"
            )
        try:
            return abi.open_library(self.artifact.read(members.LIBRARY))
        except (OSError, AttributeError) as error:
            advice = ". Rebuild it on a system as old as this one" if "GLIBC" in str(error) else ""
            raise ArtifactError(f"cannot load the library of {path}: {error}{advice}") from error


def _destroy(library: ctypes.CDLL, handle: ctypes.c_void_p, blocks: dict[Hashable, tuple[int, int]]) -> None:
    while blocks:
        library.tc_model_free(handle, blocks.popitem()[1][0])
    library.tc_model_destroy(handle)
    handle.value = None
    abi.close_library(library)
