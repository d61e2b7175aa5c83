"""An artifact's table of contents: where each member lies in the zip, and why a file is no artifact."""

import io
import itertools
import os
import stat
import struct
import zipfile
from pathlib import Path
from typing import NamedTuple

from toolchain.artifact import limits, members
from toolchain.errors import ArtifactError

_LOCAL_HEADER = struct.Struct("<4s22xHH")  # signature, lengths of the name and of the extra field
_LOCAL_SIGNATURE = b"PK\x03\x04"
_ZIP_ERRORS = (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, OverflowError, struct.error)
_OTHER_FILES = (
    (b"version https://git-lfs", "it is a Git LFS pointer to the artifact: run `git lfs pull`"),
    (b"\x7fELF", "it is a library or a program. Give the .tc file, not the model.so from inside it"),
    (b"\x1f\x8b", "it is compressed with gzip: unpack it first"),
    (b"\x28\xb5\x2f\xfd", "it is compressed with zstd: unpack it first"),
    (b"<", "it is not a zip file, but looks like a web page, as a failed download leaves"),
)


class Member(NamedTuple):
    bytes: int
    offset: int  # of its first byte in the artifact
    crc32: int


class ArtifactFile(io.FileIO):
    """A regular file, open for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            super().__init__(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))  # a pipe would wait
        except (OSError, ValueError) as error:
            raise ArtifactError(f"cannot open {path}: {getattr(error, 'strerror', error)}") from error
        status = os.fstat(self.fileno())
        self.bytes = status.st_size
        if not stat.S_ISREG(status.st_mode):
            self.close()
            raise self.foreign("it is not a regular file")

    def read(self, size: int | None = -1, /) -> bytes:
        """Refuses an oversized table of contents. Only `zipfile` calls this, and it takes the table in one read."""
        if size is not None and size > limits.DIRECTORY_BYTES:
            raise self.oversized("table of contents", size, limits.DIRECTORY_BYTES)
        return super().read(size)

    def read_at(self, offset: int, count: int) -> bytes:
        if self.closed:
            raise ArtifactError(f"{self.path} has been closed")
        try:
            data = os.pread(self.fileno(), count, offset)
        except (OSError, OverflowError) as error:
            raise self.damaged(f"it cannot be read at byte {offset} ({error})") from error
        if len(data) != count:
            raise self.damaged("it is cut off")
        return data

    def damaged(self, reason: str) -> ArtifactError:
        return ArtifactError(f"{self.path} is damaged: {reason}. Copy it again, or rebuild it.")

    def foreign(self, reason: str) -> ArtifactError:
        return ArtifactError(f"{self.path} is not a tc artifact: {reason}")

    def oversized(self, part: str, count: int, limit: int) -> ArtifactError:
        return ArtifactError(
            f"cannot read {self.path}: its {part} has {count} bytes, and the limit is {limit >> 20} MiB"
        )


def list_members(file: ArtifactFile) -> dict[str, Member]:
    """Returns the members by name. They do not overlap, and unzipping them writes nothing outside the folder."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
    except _ZIP_ERRORS as error:
        raise _not_a_zip(file) from error
    _check_kind(file, [entry.filename for entry in entries])
    found: dict[str, Member] = {}
    for entry in entries:
        _check_name(file, entry)
        if entry.filename in found:
            raise file.damaged(f"it holds {entry.filename} twice")
        if not entry.is_dir():
            found[entry.filename] = _locate(file, entry)
    for (name, member), (_, following) in itertools.pairwise(sorted(found.items(), key=lambda item: item[1].offset)):
        if member.offset + member.bytes >= following.offset:
            raise file.damaged(f"{name} overlaps another member")
    return found


def is_plain_name(name: str) -> bool:
    """Returns whether the name stays inside a folder that it is joined to, on any system."""
    return name.isprintable() and not {"\\", ":"} & set(name) and not {"", ".", ".."} & set(name.split("/"))


def _check_name(file: ArtifactFile, entry: zipfile.ZipInfo) -> None:
    name = entry.orig_filename  # `filename` ends at a null character
    if not is_plain_name(name.removesuffix("/")):
        raise file.damaged(f"the member name {name!r} is not a plain path, and could escape its folder")
    if stat.S_ISLNK(entry.external_attr >> 16):
        raise file.damaged(f"{name} is a symbolic link, which could escape its folder")


def _check_kind(file: ArtifactFile, names: list[str]) -> None:
    if {members.LIBRARY, members.WEIGHTS} & set(names):
        return
    advice = ""
    if any(name.endswith(f"/{members.CHECKSUMS}") for name in names):
        advice = ". It holds an artifact inside a folder: zip the folder's contents instead, with `zip -0`"
    elif any("/aotinductor/" in name for name in names):
        advice = ". It looks like a package of AOTInductor's, which tc can inspect but not run"
    elif any(name.endswith(("archive_format", "serialized_exported_program.json")) for name in names):
        advice = f". It looks like an exported program: compile it with `tc build {file.path}`"
    elif any(name.endswith("/data.pkl") for name in names):
        advice = ". It looks like a file from torch.save or TorchScript"
    raise file.foreign(f"it is a zip with no {members.LIBRARY}{advice}")


def _not_a_zip(file: ArtifactFile) -> ArtifactError:
    start = file.read_at(0, min(64, file.bytes))
    if start.startswith(_LOCAL_SIGNATURE):
        return file.damaged("it is cut off (truncated), or its table of contents is garbled")
    known = (reason for signature, reason in _OTHER_FILES if start.startswith(signature))
    return file.foreign(next(known, "it is not a zip file" if start else "it is empty"))


def _locate(file: ArtifactFile, entry: zipfile.ZipInfo) -> Member:
    if entry.compress_type != zipfile.ZIP_STORED:
        raise ArtifactError(f"{file.path} has been compressed, but an artifact is a plain zip: pack it with `zip -0`")
    signature, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(file.read_at(entry.header_offset, _LOCAL_HEADER.size))
    name_start = entry.header_offset + _LOCAL_HEADER.size
    member = Member(entry.file_size, name_start + name_bytes + extra_bytes, entry.CRC)
    # A tool that unzips from a stream goes by this second copy of the name.
    name = entry.orig_filename.encode("utf-8" if entry.flag_bits & 0x800 else "cp437")
    if (
        signature != _LOCAL_SIGNATURE
        or member.offset + member.bytes > file.bytes
        or file.read_at(name_start, name_bytes) != name
    ):
        raise file.damaged(f"{entry.filename} is not where the table of contents says")
    return member
