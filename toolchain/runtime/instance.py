"""One instance of a model's library: its life, its errors as exceptions, and its device memory."""

import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from toolchain.artifact import members
from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError, IndexRangeError, InputError, RunError
from toolchain.runtime import abi, hooks, torch_profiler
from toolchain.runtime.interrupts import Interrupts

if TYPE_CHECKING:
    from toolchain.runtime.fallback import FallbackRunner

_EXCEPTIONS: dict[int, type[RunError]] = {abi.Status.INPUT: InputError, abi.Status.INDEX: IndexRangeError}


class _Block(NamedTuple):
    address: int  # in the device's memory
    bytes: int


class Instance:
    """It has one error record, so it is not thread-safe: `Model` holds a lock around every use."""

    def __init__(
        self, artifact: Artifact, threads: int, device_index: int, flags: int, sibling: "Instance | None" = None
    ) -> None:
        """With a `sibling`, it shares that one's library and weights. The first release's libraries cannot."""
        sibling = sibling if sibling and sibling.abi_version >= 3 else None
        self.artifact, self.flags = artifact, flags
        self.device_index = device_index
        self.error = abi.Error()
        self.handle = ctypes.c_void_p()
        self._in_use = {os.getpid(): threading.RLock()}
        self.hooks: list[hooks.Hooks] = []
        self.interrupts = Interrupts()
        self._runner = self._fallback_runner() if artifact.manifest.needs_pytorch else None
        self._callback = abi.Fallback(self._runner) if self._runner else abi.Fallback()
        self.library: ctypes.CDLL = abi.reopen_library(sibling.library) if sibling else self._open_library()
        self.abi_version: int = self.library.tc_abi_version()
        self._blocks: dict[Hashable, _Block] = {}
        self._destroy = weakref.finalize(self, _destroy, self.library, self.handle, self._blocks)
        self._destroy.atexit = False  # another thread may still be inside a run, and the process is ending anyway
        try:
            self._create(threads, flags, sibling)
        except BaseException:
            self.close()
            raise

    def _create(self, threads: int, flags: int, sibling: "Instance | None") -> None:
        artifact = self.artifact
        if not sibling and not flags & abi.CREATE_NO_CHECKSUM and not self._checks_weights():
            artifact.verify(members.WEIGHTS)
            flags |= abi.CREATE_NO_CHECKSUM
        options = abi.CreateOptions(
            size=ctypes.sizeof(abi.CreateOptions),
            weights_path=f"/proc/self/fd/{artifact.fileno()}".encode(),  # the file that was checked, even if replaced
            weights_offset=artifact.members[members.WEIGHTS].offset,
            threads=threads,
            device_index=self.device_index,
            flags=flags,
            fallback=self._callback,
        )
        create = (
            partial(self.library.tc_model_create_instance, sibling.handle) if sibling else self.library.tc_model_create
        )
        if create(ctypes.byref(options), ctypes.byref(self.handle), ctypes.byref(self.error)):
            message = self.error.message.decode(errors="replace")
            if self.error.status == abi.Status.WEIGHTS and not flags & abi.CREATE_NO_CHECKSUM:
                artifact.verify(members.WEIGHTS)  # raises the same error as for any other damaged member
            raise ArtifactError(f"cannot load {artifact.path}: {message}")

    def _checks_weights(self) -> bool:
        """Returns whether the library would check the weights against the artifact's checksum, as it does faster."""
        info = self.library.tc_model_describe().contents
        return self.abi_version >= 2 and info.weights_crc32 == self.artifact.members[members.WEIGHTS].crc32

    @property
    def closed(self) -> bool:
        return not self._destroy.alive

    def close(self) -> None:
        with self._lifetime_lock():
            self._destroy()

    def _lifetime_lock(self) -> threading.RLock:
        return self._in_use.setdefault(os.getpid(), threading.RLock())  # a forked child needs its own

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Keeps the instance open during the block, which need not hold `Model`'s lock and so delays no run."""
        with self._lifetime_lock():
            if self.closed:
                raise RunError("the model has been closed")
            yield

    def call_beside_runs(self, function: str, *arguments: object) -> None:
        """Like `call`, inside `in_use`, with an error record of its own."""
        error = abi.Error()
        if getattr(self.library, function)(self.handle, *arguments, ctypes.byref(error)):
            raise _EXCEPTIONS.get(error.status, RunError)(error.message.decode(errors="replace"))

    def call(self, function: str, *arguments: object) -> None:
        """Calls a function of the C interface that takes the instance first and an error last."""
        if self.closed:
            raise RunError("the model has been closed")
        if getattr(self.library, function)(self.handle, *arguments, ctypes.byref(self.error)):
            raise self.failure()

    def function_calls(self, number: int) -> tuple[Callable[..., int], Callable[..., int]]:
        """Returns `tc_model_layout` and `tc_model_run` for a function. The second has the instance already."""
        library = self.library
        if number == 0:
            return library.tc_model_layout, partial(library.tc_model_run, self.handle)
        return partial(library.tc_model_layout_function, number), partial(
            library.tc_model_run_function, self.handle, number
        )

    @contextmanager
    def observed(self, options: abi.RunOptions) -> Iterator[None]:
        """Runs in the block are shown to `hooks`, and to `torch.profiler` if it is recording."""
        with self.interrupts.deferred(), ExitStack() as stack:
            pairs = list(self.hooks)
            if torch_profiler.is_recording():
                pairs.append(stack.enter_context(self._torch_events.run()))
            stack.enter_context(hooks.installed(pairs, options))
            yield

    @cached_property
    def _torch_events(self) -> torch_profiler.TorchEvents:
        return torch_profiler.TorchEvents(self.artifact.path.name)

    def block(self, name: Hashable, count: int) -> int:
        """Returns the address of at least `count` bytes of device memory, kept under `name` until it is released."""
        if name not in self._blocks or self._blocks[name].bytes < count:
            self.release(name)
            address = ctypes.c_void_p()
            self.call("tc_model_allocate", count, ctypes.byref(address))
            self._blocks[name] = _Block(address.value or 0, count)
        return self._blocks[name].address

    def release(self, name: Hashable) -> None:
        if name in self._blocks:
            self.library.tc_model_free(self.handle, self._blocks.pop(name).address)

    def failure(self) -> BaseException:
        """Returns the exception for the call that has just failed, with the model's source line if that is known."""
        error = self.error
        cause = None
        if self._runner:
            cause, self._runner.caught = self._runner.caught, None
        if (interrupt := self.interrupts.take()) is not None:
            return interrupt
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

    def _fallback_runner(self) -> "FallbackRunner":
        from toolchain.runtime.fallback import FallbackRunner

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
            debug_file = self.artifact.read(members.DEBUG_FILE) if members.DEBUG_FILE in self.artifact.members else b""
            return abi.open_library(self.artifact.read(members.LIBRARY), debug_file)
        except (OSError, AttributeError) as error:
            advice = ". Rebuild it on a system as old as this one" if "GLIBC" in str(error) else ""
            raise ArtifactError(f"cannot load the library of {path}: {error}{advice}") from error


def _destroy(library: ctypes.CDLL, handle: ctypes.c_void_p, blocks: dict[Hashable, _Block]) -> None:
    while blocks:
        _, block = blocks.popitem()
        library.tc_model_free(handle, block.address)
    library.tc_model_destroy(handle)
    handle.value = None
    abi.close_library(library)
