"""The `.trace/` folder: the provenance record in the files that PyTorch's tools and tlparse read."""

import hashlib
from pathlib import Path
from typing import Any

import orjson

from toolchain.trace.record import LaunchRecord, Provenance

_MAPPINGS = "inductor_provenance_tracking_node_mappings"
_STACK_TRACES = "inductor_provenance_tracking_kernel_stack_traces"


def trace_folder(artifact: Path) -> Path:
    """Where the trace of an artifact goes: `model.tc` has `model.trace/`."""
    return artifact.with_suffix(".trace") if artifact.suffix == ".tc" else artifact.with_name(artifact.name + ".trace")


def write_trace_folder(folder: Path, record: Provenance, wrapper: str) -> None:
    """Write the four trace files. Other files in the folder are left alone.

    tlparse finds launches in `wrapper` by text search. It must hold `AOTInductorModel::run_impl(` above the launches,
    and each launch's key on a line of its own just before the call, which spells the kernel's name.
    """
    information = {launch.key: launch_information(record, launch) for launch in record.launches}
    mappings = _json(node_mappings(record))
    stack_traces = _json({key: entry["stack_traces"] for key, entry in information.items()})
    log = [
        _log_record(_artifact("before_pre_grad_graph", "string"), record.pre_grad_text),
        _log_record(_artifact("after_post_grad_graph", "string"), record.post_grad_text),
        _log_record({"graph_dump": {"name": "inductor_aot_wrapper_code"}}, wrapper),
        _log_record(_artifact(_MAPPINGS, "json"), mappings),
        _log_record(_artifact(_STACK_TRACES, "json"), stack_traces),
    ]
    files = {
        f"{_MAPPINGS}.json": mappings,
        f"{_STACK_TRACES}.json": stack_traces,
        "kernel_information.json": _json(information),
        "trace.log": "".join(log),
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / name).write_bytes(text.encode())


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


def _json(data: object) -> str:
    return orjson.dumps(data, option=orjson.OPT_INDENT_2).decode()


def _artifact(name: str, encoding: str) -> dict[str, Any]:
    return {"artifact": {"name": name, "encoding": encoding}}


def _log_record(envelope: dict[str, Any], payload: str) -> str:
    """One record of PyTorch's structured log. The time stamp is fixed, so equal builds give equal logs."""
    # A carriage return would break the hash, and a leading blank line would shift the page's line numbers.
    payload = payload.replace("\r", "").strip("\n") or "# empty"
    digest = hashlib.md5(payload.encode(), usedforsecurity=False).hexdigest()
    header = {**envelope, "frame_id": 0, "frame_compile_id": 0, "attempt": 0, "has_payload": digest}
    body = "".join(f"\t{line}\n" for line in payload.split("\n"))
    return f"V0101 00:00:00.000000 1 tc:1] {orjson.dumps(header).decode()}\n{body}"
