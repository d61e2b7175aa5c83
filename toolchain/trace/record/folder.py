"""The `.trace/` folder: a build's provenance, in tc's own files and in those that PyTorch's tools and tlparse read."""

import hashlib
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import orjson

from toolchain.errors import ArtifactError
from toolchain.trace.record.decoding import decode, read_limited
from toolchain.trace.record.record import LaunchRecord, Provenance

MAPPINGS = "inductor_provenance_tracking_node_mappings"
STACK_TRACES = "inductor_provenance_tracking_kernel_stack_traces"
KERNEL_INFORMATION = "kernel_information.json"
WRAPPER_RECORD = "inductor_aot_wrapper_code"

_RECORD = "provenance.json"
_SOURCES = "sources.json"
_STAMP = "build.json"
_LARGEST_STAMP = 1 << 20
_LARGEST_FILE = 1 << 30


def trace_folder(artifact: Path) -> Path:
    """Where the trace of an artifact goes: `model.tc` has `model.trace/`."""
    return artifact.with_suffix(".trace") if artifact.suffix == ".tc" else artifact.with_name(artifact.name + ".trace")


@dataclass(frozen=True)
class Trace:
    """All that explains one build.

    tlparse finds launches in `wrapper` by text search. It must hold `AOTInductorModel::run_impl(` above the launches,
    and each launch's key on a line of its own just before the call, which spells the kernel's name.
    """

    record: Provenance
    wrapper: str
    kernels: Mapping[str, str]  # the source of each, by name

    @cached_property
    def record_json(self) -> bytes:
        return orjson.dumps(self.record.to_json())

    @cached_property
    def build_id(self) -> str:
        """Builds that differ in nothing but the values of their weights have the same trace, and so the same id."""
        return hashlib.sha256(self.record_json + self._sources_json).hexdigest()[:32]

    def files(self, build_id: str | None) -> dict[str, bytes]:
        """What the folder holds, by name, with the stamp last."""
        files = {**self._tlparse_files(), _RECORD: self.record_json, _SOURCES: self._sources_json}
        stamp = {"build_id": build_id, "crc32": {name: zlib.crc32(data) for name, data in files.items()}}
        return {**files, _STAMP: _json(stamp)}

    @staticmethod
    def read(folder: Path, build_id: str | None) -> "Trace":
        """The trace in a folder, which must be of that build."""
        files = read_trace_files(folder, build_id, _RECORD, _SOURCES)
        try:
            sources = decode(files[_SOURCES], dict)
            return Trace(Provenance.from_json(decode(files[_RECORD], dict)), sources["wrapper"], sources["kernels"])
        except (ValueError, KeyError, TypeError) as error:
            raise ArtifactError(f"the trace folder {folder} is damaged ({type(error).__name__}: {error})") from error

    @cached_property
    def _sources_json(self) -> bytes:
        return orjson.dumps({"wrapper": self.wrapper, "kernels": dict(self.kernels)})

    def _tlparse_files(self) -> dict[str, bytes]:
        record = self.record
        information = {launch.key: launch_information(record, launch) for launch in record.launches}
        mappings = _json(node_mappings(record))
        stack_traces = _json({key: entry["stack_traces"] for key, entry in information.items()})
        log = [
            _log_record(_artifact("before_pre_grad_graph", "string"), record.pre_grad_text.encode()),
            _log_record(_artifact("after_post_grad_graph", "string"), record.post_grad_text.encode()),
            _log_record({"graph_dump": {"name": WRAPPER_RECORD}}, self.wrapper.encode()),
            _log_record(_artifact(MAPPINGS, "json"), mappings),
            _log_record(_artifact(STACK_TRACES, "json"), stack_traces),
        ]
        return {
            f"{MAPPINGS}.json": mappings,
            f"{STACK_TRACES}.json": stack_traces,
            KERNEL_INFORMATION: _json(information),
            "trace.log": b"".join(log),
        }


def read_trace_files(folder: Path, build_id: str | None, *names: str) -> dict[str, bytes]:
    """The named files of a trace folder, or all, once the stamp has shown that they are that build's and whole."""
    if not folder.is_dir():
        raise ArtifactError(f"the trace folder {folder} is missing")
    try:
        stamp = decode(_read(folder / _STAMP, _LARGEST_STAMP), dict)
        if stamp["build_id"] != build_id:
            raise ArtifactError(
                f"the trace folder {folder} belongs to another build ({stamp['build_id']}, not {build_id})"
            )
        files = {name: _read(folder / Path(name).name, _LARGEST_FILE) for name in names or stamp["crc32"]}
        changed = [name for name, data in files.items() if zlib.crc32(data) != stamp["crc32"][name]]
    except OSError as error:
        raise ArtifactError(f"the trace folder {folder} is incomplete: {error.filename}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise ArtifactError(f"the trace folder {folder} is damaged: its {_STAMP} is malformed") from error
    if changed:
        raise ArtifactError(f"the trace folder {folder} has a {changed[0]} that is damaged or of another build")
    return files


def stamped_build(folder: Path) -> str | None:
    """The build that a folder says it belongs to."""
    try:
        build_id = decode(_read(folder / _STAMP, _LARGEST_STAMP), dict)["build_id"]
    except (OSError, ValueError, KeyError, TypeError, ArtifactError):
        return None
    return build_id if isinstance(build_id, str) else None


def _read(file: Path, limit: int) -> bytes:
    return read_limited(file, limit, ArtifactError)


def node_mappings(record: Provenance) -> dict[str, Any]:
    return {
        "preToPost": record.pre_to_post,
        "postToPre": {node.name: list(node.origins) for node in record.post_grad.values() if node.origins},
        "cppCodeToPost": {launch.key: launch.nodes for launch in record.launches},
        "postToCppCode": record.post_to_keys,
        "version": 2.0,
    }


def launch_information(record: Provenance, launch: LaunchRecord) -> dict[str, list[str]]:
    return {
        "stack_traces": record.stack_traces(launch),
        "post_grad_nodes": launch.nodes,
        "pre_grad_nodes": [node.name for node in record.origins(launch)],
    }


def _json(data: object) -> bytes:
    return orjson.dumps(data, option=orjson.OPT_INDENT_2)


def _artifact(name: str, encoding: str) -> dict[str, Any]:
    return {"artifact": {"name": name, "encoding": encoding}}


def _log_record(envelope: dict[str, Any], payload: bytes) -> bytes:
    """One record of PyTorch's structured log. The time stamp is fixed, so equal builds give equal logs."""
    # A carriage return would break the hash, and a leading blank line would shift the page's line numbers.
    payload = payload.replace(b"\r", b"").strip(b"\n") or b"# empty"
    digest = hashlib.md5(payload, usedforsecurity=False).hexdigest()
    header = {**envelope, "frame_id": 0, "frame_compile_id": 0, "attempt": 0, "has_payload": digest}
    return b"V0101 00:00:00.000000 1 tc:1] %b\n\t%b\n" % (orjson.dumps(header), payload.replace(b"\n", b"\n\t"))
