"""Reads and checks an artifact. Nothing here runs the code in it."""

from __future__ import annotations

import copy
import os
import weakref
import zlib
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from toolchain.artifact import limits, members
from toolchain.artifact.manifest import Function, Manifest, decode_manifest
from toolchain.artifact.validation import validate
from toolchain.artifact.zip_index import ArtifactFile, Member, list_members
from toolchain.errors import ArtifactError, UnknownFunctionError
from toolchain.trace.record.json_io import decode

if TYPE_CHECKING:  # a load needs none of these, and they are slow to import
    import numpy as np

    from toolchain.artifact.weight_table import WeightTable
    from toolchain.trace.record.buffers import BufferTable
    from toolchain.trace.record.folder import Trace
    from toolchain.trace.record.record import Provenance

_CHUNK_BYTES = 1 << 18  # small enough to be still in the cache when its checksum is taken
_LIMITS = {members.MANIFEST: limits.MANIFEST_BYTES, members.CHECKSUMS: limits.MANIFEST_BYTES}


class Artifact:
    """An open artifact. It keeps reading the same contents even if its path is rebuilt or removed."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._file = ArtifactFile(self.path)
        self.file_bytes = self._file.bytes
        self._close = weakref.finalize(self, self._file.close)
        self._provenance: Provenance | None = None
        self._original: Artifact | None = None
        self.function_number = 0  # of the function whose signature and example this gives
        try:
            self.members: dict[str, Member] = list_members(self._file)
            self.manifest = self._read_manifest()
            self._compare_checksums()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Artifact:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._close()

    def reopened(self) -> Artifact:
        """Opens the same contents again, to be closed on their own."""
        other = Artifact(f"/proc/self/fd/{self.fileno()}")
        other.path = other._file.path = self.path
        return other

    @property
    def function(self) -> Function:
        return self.manifest.functions[self.function_number]

    def for_function(self, name: str | None) -> Artifact:
        """Returns a view of the open file whose manifest has that function's signature. None leaves it as it is."""
        if name is None:
            return self
        names = [function.name for function in self.manifest.functions]
        if name not in names:
            raise UnknownFunctionError(f"{self.path} has no function {name!r}: it has {', '.join(names)}")
        view = copy.copy(self)
        view._original, view.function_number = self, names.index(name)  # the file is closed with the original
        view.manifest = replace(self.manifest, **view.function.signature())
        return view

    def fileno(self) -> int:
        if self._file.closed:
            raise ArtifactError(f"{self.path} has been closed")
        return self._file.fileno()

    def read(self, name: str) -> bytes:
        """Returns a member's contents, checked against its checksum."""
        member, limit = self._member(name), _LIMITS.get(name, limits.MEMBER_BYTES)
        if name != members.WEIGHTS and not members.is_examples(name) and member.bytes > limit:
            raise self._file.oversized(name, member.bytes, limit)
        data = b"".join(self.read_part(name, 0, member.bytes))
        self._expect(name, zlib.crc32(data))
        return data

    def verify(self, *names: str) -> None:
        """Checks the contents of the named members, or of all."""
        from zlib_ng.zlib_ng import crc32  # several times as fast as zlib's, which matters only for the weights

        for name in names or self.members:
            checksum = 0
            for chunk in self.read_part(name, 0, self._member(name).bytes):
                checksum = crc32(chunk, checksum)
            self._expect(name, checksum)

    def provenance(self) -> Provenance:
        """Returns the provenance record. At provenance level 0 it comes from the build's trace folder."""
        from toolchain.trace.record.stored import decode_record

        if self._provenance is None:
            if members.PROVENANCE in self.members:
                record = decode_record(self.read(members.PROVENANCE))
            elif isinstance(self._trace, ArtifactError):
                raise ArtifactError(
                    f"{self.path} was built at provenance level 0, so it holds only keys, and {self._trace}"
                )
            else:
                record = self._trace.record
            if [launch.key for launch in record.launches] != [launch.key for launch in self.manifest.launches]:
                raise self._file.damaged("its provenance record and its manifest list different launches")
            self._provenance = record
        return self._provenance

    def buffer_table(self) -> BufferTable | None:
        """Returns None if the artifact is older than the table."""
        from toolchain.trace.record.buffers import decode_table

        if members.BUFFERS not in self.members:
            return None
        return decode_table(self.read(members.BUFFERS), len(self.manifest.launches))

    def weight_table(self) -> WeightTable | None:
        """Returns None if the artifact is older than the table, or has fixed weights at provenance level 0."""
        from toolchain.artifact.weight_table import decode_weight_table

        if members.WEIGHT_TABLE not in self.members:
            return None
        sizes = (self.members[name].bytes for name in (members.WEIGHTS, members.LIBRARY))
        return decode_weight_table(self.read(members.WEIGHT_TABLE), *sizes)

    def read_part(self, name: str, start: int, end: int) -> Iterator[bytes]:
        """Yields some of a member's bytes, which no checksum covers. `verify` checks the whole."""
        member = self._member(name)
        for offset in range(start, min(end, member.bytes), _CHUNK_BYTES):
            yield self._file.read_at(member.offset + offset, min(_CHUNK_BYTES, min(end, member.bytes) - offset))

    def wrapper_source(self) -> str | None:
        if members.WRAPPER in self.members:
            return self._text(members.WRAPPER)
        return None if isinstance(self._trace, ArtifactError) else self._trace.wrapper

    def kernel_source(self, name: str) -> str | None:
        """Returns None for a fallback, and at provenance level 0 without the trace folder."""
        kernel = self.manifest.kernel(name)
        if kernel and kernel.source:
            return self._text(kernel.source)
        return self._trace.kernels.get(name) if kernel and not isinstance(self._trace, ArtifactError) else None

    def trace(self) -> Trace | None:
        """Returns what a trace folder is made from, or None at provenance level 0 without that folder."""
        from toolchain.trace.record.folder import Trace

        if not self.manifest.provenance:
            return None if isinstance(self._trace, ArtifactError) else self._trace
        kernels = {kernel.name: self.kernel_source(kernel.name) or "" for kernel in self.manifest.kernels}
        return Trace(self.provenance(), self.wrapper_source() or "", kernels)

    @cached_property
    def _trace(self) -> Trace | ArtifactError:
        """What the trace folder holds, or why it cannot be used."""
        from toolchain.trace.record.folder import Trace, trace_folder

        try:
            return Trace.read(trace_folder(self.path), self.manifest.build_id)
        except ArtifactError as error:
            return error

    def example_inputs(self) -> dict[str, np.ndarray] | None:
        """Returns the inputs that the model was exported with, by name, or None if the exported program had none."""
        from toolchain.artifact.tensor_files.formats import decode_safetensors

        if (name := members.examples_of(self.function_number)) not in self.members:
            return None
        return decode_safetensors(bytearray(self.read(name)), f"the example inputs of {self.path}")

    def _member(self, name: str) -> Member:
        if name not in self.members:
            raise self._file.damaged(f"it lacks {name}")
        return self.members[name]

    def _expect(self, name: str, checksum: int) -> None:
        if checksum != self.members[name].crc32:
            raise self._file.damaged(f"{name} does not match its checksum")

    def _text(self, name: str) -> str:
        return self.read(name).decode(errors="replace")

    def _read_manifest(self) -> Manifest:
        text = self.read(members.MANIFEST)
        try:
            manifest = decode_manifest(text)
            validate(manifest)
        except ArtifactError as error:
            raise ArtifactError(f"cannot read {self.path}: {error}") from error
        return manifest

    def _compare_checksums(self) -> None:
        """Finds a member that was swapped. A zip tool updates the zip's own checksums, but not tc's list of them."""
        try:
            listed = decode(self.read(members.CHECKSUMS), dict[str, members.Checksum])
        except ValueError as error:
            raise self._file.damaged(f"{members.CHECKSUMS} is malformed ({error})") from error
        for name in dict.fromkeys([members.MANIFEST, members.LIBRARY, members.WEIGHTS, *listed]):
            member = self._member(name)
            if listed.get(name) != members.Checksum(member.bytes, member.crc32):
                raise self._file.damaged(f"{name} is not the one that it was built with")
