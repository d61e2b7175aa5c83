"""Reads a TORCH_TRACE log: records that are a header line with JSON, then a payload whose lines start with a tab."""

import hashlib
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from toolchain.errors import ArtifactError
from toolchain.trace.inductor.compiled_graph import LARGEST_TEXT, CompiledGraph, NameLists
from toolchain.trace.record.json_io import decode
from toolchain.trace.record.tlparse import MAPPINGS, STACK_TRACES, WRAPPER_RECORD

HEADER = re.compile(rb"[VIWEC][0-9]{4} [0-9:.]+ +[0-9]+ [^\]\n]+\] (?=\{)")

_PRE, _POST, _WRAPPER, _KERNELS, _VERSION = "pre", "post", "wrapper", "kernels", "torch_version"
_ROLES = {
    "before_pre_grad_graph": _PRE,
    "inductor_pre_grad_graph": _PRE,
    "after_post_grad_graph": _POST,
    "inductor_post_grad_graph": _POST,
    "inductor_output_code": _WRAPPER,
    WRAPPER_RECORD: _WRAPPER,
    "inductor_aot_kernel_code": _KERNELS,
    MAPPINGS: MAPPINGS,
    STACK_TRACES: STACK_TRACES,
    _VERSION: _VERSION,
}


class _Named(msgspec.Struct):
    name: str = ""


class _Envelope(msgspec.Struct):
    """The JSON of a header line. A record's kind is one of its keys, or the name of its artifact or graph dump."""

    artifact: _Named | None = None
    graph_dump: _Named | None = None
    frame_id: int | None = None
    frame_compile_id: int | None = 0
    has_payload: str | None = None  # the payload's MD5


class _Record(msgspec.Struct):
    role: str
    envelope: _Envelope
    line_number: int
    payload: bytearray


class _Maps(msgspec.Struct):
    kernel_to_post: NameLists = msgspec.field(name="cppCodeToPost", default_factory=dict)
    post_to_pre: NameLists = msgspec.field(name="postToPre", default_factory=dict)


class _Version(msgspec.Struct):
    pytorch_version: str | None = None


def read_log(path: Path) -> list[CompiledGraph]:
    """Returns one entry for each graph that has provenance. A damaged record is left out, with a warning."""
    version = None
    graphs: list[tuple[str, dict[str, str]]] = []
    latest: dict[str, dict[str, str]] = {}
    with path.open("rb") as file:
        for record in _records(file):
            role, envelope, payload = record.role, record.envelope, _checked_payload(record, path)
            if role == _VERSION:
                version = decode(payload or "{}", _Version).pytorch_version
                continue
            frame = "" if envelope.frame_id is None else f"{envelope.frame_id}/{envelope.frame_compile_id}"
            earlier = latest.get(frame)
            if earlier is None or role in earlier:  # another AOT build, or the backward graph of the same frame
                latest[frame] = {_PRE: earlier[_PRE]} if earlier and _PRE in earlier else {}
                graphs.append((frame, latest[frame]))
            latest[frame][role] = payload
    return [_compiled_graph(frame, texts, version) for frame, texts in graphs if MAPPINGS in texts]


def _compiled_graph(frame: str, texts: dict[str, str], version: str | None) -> CompiledGraph:
    maps = decode(texts[MAPPINGS] or "{}", _Maps)
    device = re.search(r'\](cpu|cuda|xpu|mps)[:"]', texts.get(_POST, ""))
    return CompiledGraph(
        f"compile id {frame}" if frame else "ahead of time",
        maps.kernel_to_post,
        decode(texts.get(STACK_TRACES) or "{}", NameLists),
        post_to_pre=maps.post_to_pre,
        pre_grad_text=texts.get(_PRE, ""),
        post_grad_text=texts.get(_POST, ""),
        code=f"{texts.get(_KERNELS, '')}\n{texts.get(_WRAPPER, '')}",
        device=device[1] if device else None,
        torch_version=version,
        compile_id=frame or None,
        maps_damaged=not texts[MAPPINGS],
    )


def _checked_payload(record: _Record, path: Path) -> str:
    """Returns the record's text, or "" if it does not match its checksum."""
    as_written = record.payload.removesuffix(b"\n")
    text = as_written.replace(b"\r", b"")  # a copy may have gained Windows line ends
    for data in (as_written, text):
        if hashlib.md5(data, usedforsecurity=False).hexdigest() == record.envelope.has_payload:
            return text.decode(errors="replace")
    message = f"{path}: the record on line {record.line_number} is damaged (cut off or changed), and was left out"
    warnings.warn(message, stacklevel=2)
    return ""


def _records(file: BinaryIO) -> Iterator[_Record]:
    """Yields the records that have a role. Other records and the lines of other loggers are passed over."""
    record = None
    for number, line in enumerate(iter(lambda: file.readline(LARGEST_TEXT + 1), b""), 1):
        if len(line) + (len(record.payload) if record else 0) > LARGEST_TEXT:
            raise ArtifactError(
                f"cannot read {file.name}: the record at line {number} is over the limit of {LARGEST_TEXT >> 20} MiB"
            )
        if not line.startswith(b"\t"):
            if record:
                yield record
            record = _start_record(line, number)
        elif record:
            record.payload += line[1:]
    if record:
        yield record


def _start_record(line: bytes, number: int) -> _Record | None:
    """Returns the record that a line starts, with no payload yet, or None unless it has a role."""
    header = HEADER.match(line)
    if header is None:
        return None
    try:
        keys = decode(line[header.end() :], dict[str, msgspec.Raw])
        envelope = decode(line[header.end() :], _Envelope)
    except ValueError:
        return None  # a process that is killed leaves half a line
    named = envelope.artifact or envelope.graph_dump or _Named()
    role = next((_ROLES[name] for name in (*keys, named.name) if name in _ROLES), None)
    return _Record(role, envelope, number, bytearray()) if role else None
