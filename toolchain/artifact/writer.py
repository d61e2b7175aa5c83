"""Writes an artifact: a plain, uncompressed zip. Equal contents give equal bytes."""

import struct
import zipfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType

from toolchain.artifact import members
from toolchain.artifact.atomic import Drafts
from toolchain.trace.record.json_io import encode_indented

PAGE = 4096

_LOCAL_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20
_ALIGNMENT_FIELD = struct.Struct("<HHH")  # id, length, alignment: the extra field that Android's tools use for padding
_ALIGNMENT_FIELD_ID = 0xD935
_SLICE_BYTES = 4 << 20  # small enough to be still in the cache when it is written, after its checksum


class ArtifactWriter:
    """A context manager. The artifact, and the files beside it, appear when the block ends without an error."""

    def __init__(self, path: Path) -> None:
        with ExitStack() as stack:
            self._drafts = stack.enter_context(Drafts())
            self._file = self._drafts.open(path)
            self._zip = stack.enter_context(zipfile.ZipFile(self._file, "w"))
            self._stack = stack.pop_all()

    def __enter__(self) -> "ArtifactWriter":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is not None:
            self._stack.__exit__(kind, error, traceback)
            return
        with self._stack:
            sums = {info.filename: members.Checksum(info.file_size, info.CRC) for info in self._zip.infolist()}
            self.add(members.CHECKSUMS, encode_indented(sums))

    def add_beside(self, path: Path, data: bytes) -> None:
        """Writes a file outside the artifact that belongs to this build."""
        self._drafts.open(path).write(data)

    def add(self, name: str, data: bytes, executable: bool = False) -> None:
        self._zip.writestr(_entry(name, 0o755 if executable else 0o644), data)

    def add_aligned(self, name: str, chunks: Iterable[bytes | memoryview]) -> int:
        """Streams a member of any size, starting at a page boundary so that it can be mapped. Returns its CRC-32."""
        entry = _entry(name, 0o644)
        header = _LOCAL_HEADER_BYTES + len(name.encode()) + _ALIGNMENT_FIELD.size + _ZIP64_FIELD_BYTES
        padding = -(self._file.tell() + header) % PAGE
        entry.extra = _ALIGNMENT_FIELD.pack(_ALIGNMENT_FIELD_ID, 2 + padding, PAGE) + bytes(padding)
        with self._zip.open(entry, "w", force_zip64=True) as member:
            for chunk in chunks:
                for start in range(0, len(chunk), _SLICE_BYTES):
                    member.write(memoryview(chunk)[start : start + _SLICE_BYTES])
        entry.extra = b""  # the central directory needs no padding
        return entry.CRC


def _entry(name: str, mode: int) -> zipfile.ZipInfo:
    entry = zipfile.ZipInfo(name)
    entry.external_attr = (0o100000 | mode) << 16
    return entry
