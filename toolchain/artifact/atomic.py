"""Files that appear whole or not at all. A process that has the old file open keeps reading that."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


class _Draft:
    """A file being written. Where the file system allows, it has no name yet, so even SIGKILL leaves nothing behind."""

    def __init__(self, path: Path) -> None:
        self.path, self._name = path, path.with_name(f".tc-{os.urandom(16).hex()}.part")
        self._nameless = _open_nameless(path.parent)
        self.file = self._name.open("wb") if self._nameless is None else os.fdopen(self._nameless, "wb")

    def finish(self) -> None:
        """Gives the file a temporary name. This is the last step that can fail for lack of space."""
        self.file.flush()
        if self._nameless is not None:  # src_dir_fd only makes Python call linkat, which follows the link in /proc
            os.link(f"/proc/self/fd/{self._nameless}", self._name, src_dir_fd=self._nameless)
        self.file.close()
        with suppress(OSError):
            shutil.copymode(self.path, self._name)

    def publish(self) -> None:
        if self._name.exists():
            self._name.replace(self.path)

    def discard(self) -> None:
        with suppress(OSError):
            self.file.close()
        self._name.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> int | None:
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666) if os.path.isdir("/proc/self/fd") else None
    except OSError:
        return None


class Drafts:
    """A context manager for files that belong together. None takes its place until the block has written them all."""

    def __init__(self) -> None:
        self._drafts: list[_Draft] = []
        self._cleanup = ExitStack()

    def open(self, path: Path) -> BinaryIO:
        """Returns a new file for `path`. Missing folders are made, and removed again if they stay empty."""
        path = Path(os.path.realpath(path))
        if path.exists() and not path.is_file():
            raise FileExistsError(0, "it is a folder" if path.is_dir() else "it is not a regular file", str(path))
        for folder in reversed(path.parents):
            if folder.is_file():
                raise NotADirectoryError(0, f"{folder} is a file, not a folder", str(path))
            if not folder.is_dir():
                folder.mkdir(exist_ok=True)
                self._cleanup.callback(_remove_if_empty, folder)
        draft = _Draft(path)
        self._cleanup.callback(draft.discard)
        self._drafts.append(draft)
        return draft.file

    def abandon(self) -> None:
        self._drafts.clear()

    def __enter__(self) -> "Drafts":
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        with self._cleanup:
            if failure is None:
                self._publish()

    def _publish(self) -> None:
        if len(self._drafts) > 1:  # two writers of the same files take turns, or the result could mix their files
            self._cleanup.enter_context(locked(self._drafts[-1].path.parent, fcntl.LOCK_EX))
        # The first file is the largest. It goes last, because deleting the file that it replaces takes a while.
        drafts = self._drafts[::-1]
        for draft in drafts:
            draft.finish()
        try:
            for draft in drafts:
                draft.publish()
        except KeyboardInterrupt:  # too late to go back
            for draft in drafts:
                draft.publish()
            raise


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yields a new file that takes the place of `path` if the block succeeds."""
    with Drafts() as drafts:
        yield drafts.open(path)


@contextmanager
def locked(folder: Path, operation: int) -> Iterator[None]:
    """Holds a `flock` on a folder. Where there is no such folder, or its file system has no locks, it goes without."""
    with ExitStack() as stack:
        try:
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, operation)
            stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked child would hold it otherwise
        except BlockingIOError:
            raise
        except OSError:
            pass
        yield
