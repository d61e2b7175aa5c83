"""Recognises a build that is no tc artifact, and presents it as far as it goes."""

import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path

from toolchain.errors import ArtifactError
from toolchain.trace.inductor import text
from toolchain.trace.inductor.launches import launch_sites
from toolchain.trace.inductor.log import HEADER, read_log
from toolchain.trace.inductor.package import compiled_models, read_package
from toolchain.trace.inductor.parts import Parts
from toolchain.trace.inductor.to_record import to_record
from toolchain.trace.query.build_view import Build, Document
from toolchain.trace.record.folder import Trace, stamped_build
from toolchain.trace.record.record import Provenance

_FIGURES = ("FLOPs and bytes moved", "the size of the arena")
_INDUCTOR_LACKS = (
    "module paths",
    *_FIGURES,
    "pass history",
    "reasons why launches were not fused",
    "what became of nodes with no launch",
)
_MALFORMED = (ValueError, TypeError, AttributeError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)


def read_foreign(path: Path, graph: int | None = None) -> Build | None:
    """None if the path is none of these kinds. `graph` picks one of several, counting from 1."""
    if path.is_dir():
        if build_id := stamped_build(path):
            return _of_trace_folder(path, build_id)
        logs = sorted(path.glob("*.log"))
        if len(logs) > 1:
            raise ArtifactError(f"{path} holds several logs. Name one:" + "".join(f"\n  {log}" for log in logs))
        return read_foreign(logs[0], graph) if logs and logs[0].is_file() else None
    if not path.is_file():
        return None
    with path.open("rb") as file:
        start = file.read(1024)
    try:
        if HEADER.match(start):
            checksums = {"log": _checksum(path)}
            return _of_inductor(path, "torch_trace", read_log(path), graph, checksums)
        if (archive := _open_zip(path)) is None:
            return None
        with archive:
            if not (models := compiled_models(archive)):
                return None
            checksums = {f"{model}/{name}": entry.CRC for model in models for name, entry in models[model].items()}
            return _of_inductor(path, "aotinductor", read_package(archive), graph, checksums)
    except _MALFORMED as error:
        raise ArtifactError(f"{path} is damaged, or of a form that tc does not know ({error})") from error


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            checksum = zlib.crc32(chunk, checksum)
    return checksum


def _open_zip(path: Path) -> zipfile.ZipFile | None:
    try:
        return zipfile.ZipFile(path)
    except (*_MALFORMED, OSError, OverflowError):
        return None


def _of_inductor(path: Path, kind: str, found: Sequence[Parts], graph: int | None, checksums: dict[str, int]) -> Build:
    is_damaged = any(parts.maps_damaged for parts in found)
    found = [p for p in found if p.kernel_to_post or p.stack_traces or p.post_to_pre or p.maps_damaged]
    counts = [len(launch_sites(parts)) for parts in found]
    if is_damaged and not any(counts):
        raise ArtifactError(f"{path} is damaged: no record that lists its launches is whole")
    if not found:
        what = "an AOTInductor package" if kind == "aotinductor" else "a TORCH_TRACE log"
        raise ArtifactError(
            f"{path} is {what} with no provenance. Compile the model again with INDUCTOR_PROVENANCE=1, and with "
            "TORCHINDUCTOR_FORCE_DISABLE_CACHES=1 so that nothing comes from Inductor's cache."
        )
    graphs = [f"{parts.label}, {count} launches" for parts, count in zip(found, counts)]
    if (graph or 1) > len(found):
        listed = "".join(f"\n  {number}: {label}" for number, label in enumerate(graphs, 1))
        raise ArtifactError(f"{path} has no graph {graph}. It has:{listed}")
    parts = found[(graph or 1) - 1]
    record = to_record(parts)
    absent = {
        "the pre-grad graph": parts.pre_grad_text,
        "the post-grad graph": parts.post_grad_text,
        "the maps between launches and nodes": not parts.maps_damaged,
        "stack traces": parts.stack_traces,
        "generated code": parts.code.strip(),
    }
    document = _document(path, kind, record, [*_INDUCTOR_LACKS, *(name for name in absent if not absent[name])]) | {
        "producer": {"torch": parts.torch_version} if parts.torch_version else {},
        "device": parts.device,
        "arch": parts.arch,
        "inputs": text.graph_inputs(parts.pre_grad_text) or text.wrapper_inputs(parts.code),
        "weight_bytes": text.weight_bytes(parts.code),
        "graph": graph or 1,
        "graphs": graphs,
    }
    return Build(document, record, _totals(document), checksums, partial(text.kernel_source, parts.code))


def _of_trace_folder(path: Path, build_id: str) -> Build:
    trace = Trace.read(path, build_id)
    record = trace.record
    lacks = ["the signature", *_FIGURES, *["pass history"] * (record.history is None)]
    document: Document = _document(path, "trace_folder", record, lacks) | {"build_id": build_id}
    for launch, entry in zip(record.launches, document["launches"]):
        modules = record.modules(launch)
        entry |= {"modules": modules, "module": next(iter(modules), None), "refusals": launch.refusals}
    return Build(document, record, _totals(document), {"trace": zlib.crc32(build_id.encode())}, trace.kernels.get)


def _document(path: Path, kind: str, record: Provenance, lacks: list[str]) -> Document:
    def is_generated(name: str) -> bool:
        return name.startswith(("cpp_", "triton_"))

    launches = [
        {
            "key": launch.key,
            "name": launch.name,
            "handle": launch.handle,
            "kind": "generated" if is_generated(launch.name) else "library",
            "line": asdict(line) if (line := record.line(launch)) else None,
            **dict.fromkeys(("module", "flops", "bytes")),
            **dict.fromkeys(("modules", "grid", "after", "refusals"), ()),
            "details": {},
        }
        for launch in record.launches
    ]
    names = filter(is_generated, dict.fromkeys(launch.name for launch in record.launches))
    return {
        "artifact": str(path),
        "format": kind,
        "file_bytes": path.stat().st_size if kind == "aotinductor" else None,
        "producer": {},
        **dict.fromkeys(("format_version", "device", "arch", "arena_bytes", "weight_bytes")),
        **dict.fromkeys(("symbols", "inputs", "outputs"), ()),
        "launches": launches,
        "kernels": [{"name": name, "language": "cpp" if name.startswith("cpp_") else "triton"} for name in names],
        "lacks": lacks,
    }


def _totals(document: Document) -> dict[str, int]:
    sizes = {name: document[name] for name in ("weight_bytes", "file_bytes") if document[name] is not None}
    return {"launches": len(document["launches"]), "kernels": len(document["kernels"]), **sizes}
