"""Reads a TORCH_TRACE log: records that are a header line with JSON, then a payload whose lines start with a tab."""

import hashlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson

from toolchain.errors import ArtifactError
from toolchain.trace.inductor.parts import Parts, name_lists
from toolchain.trace.record.folder import MAPPINGS, STACK_TRACES, WRAPPER_RECORD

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


def read_log(path: Path) -> list[Parts]:
    """One for each graph that was compiled with provenance."""
    version = None
    graphs: list[tuple[str, dict[str, str]]] = []
    latest: dict[str, dict[str, str]] = {}
    for role, envelope, payload in _records(path):
        if role == _VERSION:
            version = str(orjson.loads(payload).get("pytorch_version"))
            continue
        frame = f"{envelope['frame_id']}/{envelope.get('frame_compile_id', 0)}" if "frame_id" in envelope else ""
        earlier = latest.get(frame)
        if earlier is None or role in earlier:  # another AOT build, or the backward graph of the same frame
            latest[frame] = {_PRE: earlier[_PRE]} if earlier and _PRE in earlier else {}
            graphs.append((f"compile id {frame}" if frame else "ahead of time", latest[frame]))
        latest[frame][role] = payload
    return [_parts(label, texts, version) for label, texts in graphs if MAPPINGS in texts]


def _parts(label: str, texts: dict[str, str], version: str | None) -> Parts:
    maps = orjson.loads(texts[MAPPINGS])
    device = re.search(r'\](cpu|cuda|xpu|mps)[:"]', texts.get(_POST, ""))
    return Parts(
        label,
        name_lists(maps.get("cppCodeToPost", {})),
        name_lists(orjson.loads(texts.get(STACK_TRACES, "{}"))),
        post_to_pre=name_lists(maps.get("postToPre", {})),
        pre_grad_text=texts.get(_PRE, ""),
        post_grad_text=texts.get(_POST, ""),
        code=f"{texts.get(_KERNELS, '')}\n{texts.get(_WRAPPER, '')}",
        device=device[1] if device else None,
        torch_version=version,
    )


def _records(path: Path) -> Iterator[tuple[str, dict[str, Any], str]]:
    """The records that have a role. Lines of other loggers, and the payloads of other records, are passed over."""
    wanted: tuple[str, dict[str, Any], int] | None = None
    payload: list[bytes] = []

    def finish(role: str, envelope: dict[str, Any], number: int) -> tuple[str, dict[str, Any], str]:
        data = b"\n".join(payload)
        digests = [hashlib.md5(one, usedforsecurity=False).hexdigest() for one in (data, data.replace(b"\r", b""))]
        if envelope.get("has_payload") not in digests:
            raise ArtifactError(f"{path} is damaged: the record on line {number} is cut off or has been changed")
        return role, envelope, data.replace(b"\r", b"").decode(errors="replace")

    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if line.startswith(b"\t"):
                if wanted:
                    payload.append(line[1:].removesuffix(b"\n"))
                continue
            if wanted:
                yield finish(*wanted)
            wanted, payload = _wanted(line, number), []
    if wanted:
        yield finish(*wanted)


def _wanted(line: bytes, number: int) -> tuple[str, dict[str, Any], int] | None:
    header = HEADER.match(line)
    try:
        envelope = orjson.loads(line[header.end() :]) if header else {}
    except orjson.JSONDecodeError:
        return None  # a process that is killed leaves half a line
    names = [*envelope, (envelope.get("artifact") or envelope.get("graph_dump") or {}).get("name")]
    return next(((_ROLES[name], envelope, number) for name in names if name in _ROLES), None)
