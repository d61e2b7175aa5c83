"""The `.trace/` folder: a build's provenance, in tc's own files and in those that PyTorch's tools and tlparse read."""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import msgspec

from toolchain.errors import ArtifactError
from toolchain.trace.record.json_io import decode, encode, encode_indented, read_limited
from toolchain.trace.record.record import Provenance
from toolchain.trace.record.stored import decode_record, encode_record
from toolchain.trace.record.tlparse import tlparse_files

_RECORD = "provenance.json"
_SOURCES = "sources.json"
_STAMP = "build.json"
_LARGEST_STAMP = 1 << 20
_LARGEST_FILE = 1 << 30


class _Stamp(msgspec.Struct):
    """Says which build the folder belongs to."""

    build_id: str | None
    crc32: dict[str, int]  # of each other file


class _Sources(msgspec.Struct):
    wrapper: str
    kernels: dict[str, str]


def trace_folder(artifact: Path) -> Path:
    """Returns where the trace of an artifact goes: `model.tc` has `model.trace/`."""
    return artifact.with_suffix(".trace") if artifact.suffix == ".tc" else artifact.with_name(artifact.name + ".trace")


@dataclass(frozen=True)
class Trace:
    """All that explains one build: its provenance record and its generated code."""

    record: Provenance
    wrapper: str
    kernels: Mapping[str, str]  # the source of each, by name

    @cached_property
    def record_json(self) -> bytes:
        return encode_record(self.record)

    @cached_property
    def build_id(self) -> str:
        """Builds that differ in nothing but the values of their weights have the same trace, and so the same id."""
        return hashlib.sha256(self.record_json + self._sources_json).hexdigest()[:32]

    def files(self, build_id: str | None) -> dict[str, bytes]:
        """Returns the files of the folder, by name, with the stamp last."""
        files = {**tlparse_files(self.record, self.wrapper), _RECORD: self.record_json, _SOURCES: self._sources_json}
        stamp = _Stamp(build_id, {name: zlib.crc32(data) for name, data in files.items()})
        return {**files, _STAMP: encode_indented(stamp)}

    @staticmethod
    def read(folder: Path, build_id: str | None) -> "Trace":
        """Reads the trace in a folder, which must be of that build."""
        files = read_trace_files(folder, build_id, _RECORD, _SOURCES)
        try:
            sources = decode(files[_SOURCES], _Sources)
        except ValueError as error:
            raise ArtifactError(f"the trace folder {folder} is damaged ({_SOURCES}: {error})") from error
        return Trace(decode_record(files[_RECORD]), sources.wrapper, sources.kernels)

    @cached_property
    def _sources_json(self) -> bytes:
        return encode(_Sources(self.wrapper, dict(self.kernels)))


def read_trace_files(folder: Path, build_id: str | None, *names: str) -> dict[str, bytes]:
    """Returns the named files of a trace folder, or all. They must be whole, and of that build."""
    if not folder.is_dir():
        raise ArtifactError(f"the trace folder {folder} is missing")
    try:
        stamp = _read_stamp(folder)
        if stamp.build_id != build_id:
            raise ArtifactError(
                f"the trace folder {folder} belongs to another build ({stamp.build_id}, not {build_id})"
            )
        files = {
            name: read_limited(folder / Path(name).name, _LARGEST_FILE, ArtifactError) for name in names or stamp.crc32
        }
    except OSError as error:
        raise ArtifactError(f"the trace folder {folder} is incomplete: {error.filename}: {error.strerror}") from error
    except ValueError as error:
        raise ArtifactError(f"the trace folder {folder} is damaged: its {_STAMP} is malformed ({error})") from error
    for name, data in files.items():
        if zlib.crc32(data) != stamp.crc32.get(name):
            raise ArtifactError(f"the trace folder {folder} has a {name} that is damaged or of another build")
    return files


def stamped_build(folder: Path) -> str | None:
    """Returns the id of the build that a folder says it belongs to, or None if it is no trace folder."""
    try:
        return _read_stamp(folder).build_id
    except (OSError, ValueError, ArtifactError):
        return None


def _read_stamp(folder: Path) -> _Stamp:
    return decode(read_limited(folder / _STAMP, _LARGEST_STAMP, ArtifactError), _Stamp)
