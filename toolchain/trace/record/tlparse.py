"""A build's provenance in AOTInductor's formats, which tlparse and PyTorch's other tools read."""

import hashlib
from collections.abc import Mapping

import orjson

from toolchain.trace.record.record import LaunchRecord, Provenance

MAPPINGS = "inductor_provenance_tracking_node_mappings"
STACK_TRACES = "inductor_provenance_tracking_kernel_stack_traces"
KERNEL_INFORMATION = "kernel_information.json"
WRAPPER_RECORD = "inductor_aot_wrapper_code"


def tlparse_files(record: Provenance, wrapper: str) -> dict[str, bytes]:
    """Returns the files by name.

    tlparse finds launches in `wrapper` by text search. It must hold `AOTInductorModel::run_impl(` above the launches,
    and each launch's key on a line of its own just before the call, which spells the kernel's name.
    """
    information = {launch.key: _launch_information(record, launch) for launch in record.launches}
    mappings = _json(_node_mappings(record))
    stack_traces = _json({key: entry["stack_traces"] for key, entry in information.items()})
    log = [
        _log_record(_artifact("before_pre_grad_graph", "string"), record.pre_grad_text.encode()),
        _log_record(_artifact("after_post_grad_graph", "string"), record.post_grad_text.encode()),
        _log_record({"graph_dump": {"name": WRAPPER_RECORD}}, wrapper.encode()),
        _log_record(_artifact(MAPPINGS, "json"), mappings),
        _log_record(_artifact(STACK_TRACES, "json"), stack_traces),
    ]
    return {
        f"{MAPPINGS}.json": mappings,
        f"{STACK_TRACES}.json": stack_traces,
        KERNEL_INFORMATION: _json(information),
        "trace.log": b"".join(log),
    }


def _node_mappings(record: Provenance) -> dict[str, object]:
    return {
        "preToPost": record.pre_to_post,
        "postToPre": {node.name: list(node.origins) for node in record.post_grad.values() if node.origins},
        "cppCodeToPost": {launch.key: launch.nodes for launch in record.launches},
        "postToCppCode": record.post_to_keys,
        "version": 2.0,
    }


def _launch_information(record: Provenance, launch: LaunchRecord) -> dict[str, list[str]]:
    return {
        "stack_traces": record.stack_traces(launch),
        "post_grad_nodes": launch.nodes,
        "pre_grad_nodes": [node.name for node in record.origins(launch)],
    }


def _json(data: object) -> bytes:
    return orjson.dumps(data, option=orjson.OPT_INDENT_2)


def _artifact(name: str, encoding: str) -> dict[str, object]:
    return {"artifact": {"name": name, "encoding": encoding}}


def _log_record(envelope: Mapping[str, object], payload: bytes) -> bytes:
    """Returns one record of PyTorch's structured log. The time stamp is fixed, so equal builds give equal logs."""
    # A carriage return would break the hash, and a leading blank line would shift the page's line numbers.
    payload = payload.replace(b"\r", b"").strip(b"\n") or b"# empty"
    digest = hashlib.md5(payload, usedforsecurity=False).hexdigest()
    header = {**envelope, "frame_id": 0, "frame_compile_id": 0, "attempt": 0, "has_payload": digest}
    return b"V0101 00:00:00.000000 1 tc:1] %b\n\t%b\n" % (orjson.dumps(header), payload.replace(b"\n", b"\n\t"))
