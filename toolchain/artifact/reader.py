"""Reads and checks an artifact. Nothing here runs the code in it."""

import os
import struct
import weakref
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import orjson

from toolchain.artifact import members
from toolchain.artifact.manifest import Manifest
from toolchain.errors import ArtifactError
from toolchain.trace.folder import Trace, trace_folder
from toolchain.trace.record import Provenance

if TYPE_CHECKING:
    import numpy as np

    from toolchain.trace.buffers import BufferTable

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and of the extra field
_LOCAL_SIGNATURE = b"PK\x03\x04"
_SLICE_BYTES = 1 << 20


@dataclass(frozen=True)
class Member:
    bytes: int
    offset: int  # of its first byte in the artifact
    crc32: int


class Artifact:
    """An open artifact. It keeps reading the same contents even if its path is rebuilt or removed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        try:
            self._file = self.path.open("rb", buffering=0)
        except OSError as error:
            raise ArtifactError(f"cannot open {self.path}: {error.strerror}") from error
        self._close = weakref.finalize(self, self._file.close)
        self._provenance: Provenance | None = None
        try:
            self.members = self._list_members()
            self.manifest = self._read_manifest()
            self._compare_checksums()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Artifact":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def fileno(self) -> int:
        if self._file.closed:
            raise ArtifactError(f"{self.path} has been closed")
        return self._file.fileno()

    def read(self, name: str) -> bytes:
        """A member's contents, checked against its checksum."""
        return b"".join(self._slices(name))

    def verify(self, *names: str) -> None:
        """Checks the contents of the named members, or of all."""
        for name in names or self.members:
            for _ in self._slices(name):
                pass

    def provenance(self) -> Provenance:
        """At provenance level 0 it comes from the build's trace folder, like the sources."""
        if members.PROVENANCE not in self.members:
            if isinstance(self._trace, Trace):
                return self._trace.record
            raise ArtifactError(
                f"{self.path} was built at provenance level 0, so it holds only keys, and {self._trace}"
            )
        if self._provenance is None:
            self._provenance = Provenance.from_json(self._json(members.PROVENANCE))
        return self._provenance

    def buffer_table(self) -> "BufferTable | None":
        """None if the artifact is older than the table."""
        from toolchain.trace.buffers import BufferTable

        return BufferTable.from_json(self._json(members.BUFFERS)) if members.BUFFERS in self.members else None

    def wrapper_source(self) -> str | None:
        if members.WRAPPER in self.members:
            return self.read(members.WRAPPER).decode()
        return self._trace.wrapper if isinstance(self._trace, Trace) else None

    def kernel_source(self, name: str) -> str | None:
        """None for a fallback, and at provenance level 0 without the trace folder."""
        kernel = self.manifest.kernel(name)
        if kernel and kernel.source:
            return self.read(kernel.source).decode()
        return self._trace.kernels.get(name) if kernel and isinstance(self._trace, Trace) else None

    @cached_property
    def _trace(self) -> Trace | str:
        """What the trace folder holds, or why it cannot be used."""
        try:
            return Trace.read(trace_folder(self.path), self.manifest.build_id)
        except ArtifactError as error:
            return str(error)

    def example_inputs(self) -> "dict[str, np.ndarray] | None":
        """The inputs that the model was exported with, by name. None if the exported program had none."""
        from toolchain.artifact.tensors import decode_safetensors  # NumPy is slow to import, and only this needs it

        if members.EXAMPLES not in self.members:
            return None
        return decode_safetensors(bytearray(self.read(members.EXAMPLES)), f"the example inputs of {self.path}")

    def _damaged(self, reason: str) -> ArtifactError:
        return ArtifactError(f"{self.path} is damaged: {reason}. Copy it again, or rebuild it.")

    def _read_at(self, offset: int, count: int) -> bytes:
        try:
            data = os.pread(self.fileno(), count, offset)
        except (OSError, OverflowError) as error:
            raise self._damaged(f"it cannot be read at byte {offset} ({error})") from error
        if len(data) != count:
            raise self._damaged("it is cut off")
        return data

    def _slices(self, name: str) -> Iterator[bytes]:
        if (member := self.members.get(name)) is None:
            raise self._damaged(f"it lacks {name}")
        checksum = 0
        for start in range(0, member.bytes, _SLICE_BYTES):
            data = self._read_at(member.offset + start, min(_SLICE_BYTES, member.bytes - start))
            checksum = zlib.crc32(data, checksum)
            yield data
        if checksum != member.crc32:
            raise self._damaged(f"{name} does not match its checksum")

    def _json(self, name: str) -> dict:
        try:
            data = orjson.loads(self.read(name))
        except orjson.JSONDecodeError as error:
            raise self._damaged(f"{name} is not valid JSON") from error
        if not isinstance(data, dict):
            raise self._damaged(f"{name} is not a JSON object")
        return data

    def _list_members(self) -> dict[str, Member]:
        try:
            with zipfile.ZipFile(self._file) as archive:
                entries = [entry for entry in archive.infolist() if not entry.filename.endswith("/")]
        except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, OverflowError, struct.error) as error:
            raise self._not_a_zip() from error
        names = {entry.filename for entry in entries}
        if not names & {members.LIBRARY, members.WEIGHTS}:
            exported = any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names)
            advice = f". It looks like an exported program: compile it with `tc build {self.path}`" if exported else ""
            raise ArtifactError(f"{self.path} is not a tc artifact: it is a zip with no {members.LIBRARY}{advice}")
        return {entry.filename: self._locate(entry) for entry in entries}

    def _not_a_zip(self) -> ArtifactError:
        try:
            start = os.pread(self.fileno(), 64, 0)
        except OSError:
            return ArtifactError(f"{self.path} is not a tc artifact: it is not a regular file")
        if start.startswith(_LOCAL_SIGNATURE):
            return self._damaged("its table of contents is cut off or garbled")
        if start.startswith(b"version https://git-lfs"):
            return ArtifactError(f"{self.path} is a Git LFS pointer, not the artifact itself: run `git lfs pull`")
        return ArtifactError(f"{self.path} is not a tc artifact: it is {'not a zip file' if start else 'empty'}")

    def _locate(self, entry: zipfile.ZipInfo) -> Member:
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ArtifactError(
                f"{self.path} has been compressed, but an artifact is a plain zip: pack it with `zip -0`"
            )
        signature, *lengths = _LOCAL_HEADER.unpack(self._read_at(entry.header_offset, _LOCAL_HEADER.size))
        member = Member(entry.file_size, entry.header_offset + _LOCAL_HEADER.size + sum(lengths), entry.CRC)
        if signature != _LOCAL_SIGNATURE or member.offset + member.bytes > os.fstat(self.fileno()).st_size:
            raise self._damaged(f"{entry.filename} is not where the table of contents says")
        return member

    def _read_manifest(self) -> Manifest:
        text = self.read(members.MANIFEST)
        try:
            return Manifest.from_json(text)
        except ArtifactError as error:
            raise ArtifactError(f"cannot read {self.path}: {error}") from error

    def _compare_checksums(self) -> None:
        """The zip's own checksums follow a member that is swapped; the list made at build time does not."""
        listed = self._json(members.CHECKSUMS)
        for name in dict.fromkeys([members.MANIFEST, members.LIBRARY, members.WEIGHTS, *listed]):
            if (member := self.members.get(name)) is None:
                raise self._damaged(f"it lacks {name}")
            entry = listed.get(name)
            if not isinstance(entry, dict) or (entry.get("bytes"), entry.get("crc32")) != (member.bytes, member.crc32):
                raise self._damaged(f"{name} is not the one that it was built with")
