"""The parts that the commands' JSON documents share. Text output is rendered from the same documents."""

from dataclasses import asdict, replace

from toolchain.artifact.manifest import Launch, Manifest
from toolchain.artifact.reader import Artifact
from toolchain.trace.query.build_view import Document
from toolchain.trace.record.record import Provenance


def describe_launch(manifest: Manifest, launch: Launch, record: Provenance | None) -> Document:
    """`module` and `line` are those of the launch's costliest node."""
    kernel = manifest.kernel(launch.name)
    line = record.line(record.launch(launch.handle)) if record else None
    if record and not manifest.provenance:  # the record is the trace folder's
        traced = record.launch(launch.handle)
        launch = replace(launch, modules=tuple(record.modules(traced)), refusals=traced.refusals)
    return {
        **vars(launch),
        "module": launch.modules[0] if launch.modules else None,
        "line": asdict(line) if line else None,
        "details": dict(kernel.details) if kernel else {},
    }


def describe_artifact(artifact: Artifact, record: Provenance | None) -> Document:
    manifest = artifact.manifest
    return {
        "artifact": str(artifact.path),
        "format": "tc",
        "file_bytes": artifact.path.stat().st_size,
        **vars(manifest),
        **{part: [asdict(one) for one in getattr(manifest, part)] for part in ("symbols", "inputs", "outputs")},
        "kernels": [asdict(kernel) for kernel in manifest.kernels],
        "launches": [describe_launch(manifest, launch, record) for launch in manifest.launches],
        "lacks": _lacks(record),
    }


def _lacks(record: Provenance | None) -> list[str]:
    if record is None:
        return ["nodes, module paths and source lines", "generated code", "pass history"]
    return ["pass history"] if record.history is None else []


def totals(artifact: Artifact) -> dict[str, int]:
    """The figures that `diff` compares and `check` puts budgets on."""
    manifest = artifact.manifest
    return {
        "launches": len(manifest.launches),
        "kernels": len(manifest.kernels),
        "fallbacks": sum(launch.kind == "fallback" for launch in manifest.launches),
        "flops": sum(launch.flops for launch in manifest.launches),
        "moved_bytes": sum(launch.bytes for launch in manifest.launches),
        "arena_bytes": manifest.arena_bytes,
        "weight_bytes": manifest.weight_bytes,
        "state_bytes": manifest.state_bytes,
        "file_bytes": artifact.path.stat().st_size,
    }
