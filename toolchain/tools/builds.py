"""Opens a build of any kind for the tools that only read one. No code of the build is loaded."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from msgspec.structs import asdict

from toolchain.artifact.manifest import Manifest
from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError
from toolchain.tools.arguments import whole_number
from toolchain.trace.inductor.summary import ForeignInspection
from toolchain.trace.profile.findings import Finding, findings_of
from toolchain.trace.query.build_view import Build
from toolchain.trace.record.folder import stamped_build, trace_folder
from toolchain.trace.record.json_io import Count
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.record import Provenance


class Inspection(Manifest, frozen=True, kw_only=True):
    """An artifact's manifest, with the module and the source line of each launch."""

    launches: tuple[LaunchSummary, ...]  # in handle order
    artifact: str
    format: Literal["tc"]
    file_bytes: Count
    lacks: list[str]  # what the build cannot tell, in words
    findings: list[Finding]  # costliest first, by estimate


@contextmanager
def open_build(
    path: Path, graph: int | None = None, needs_record: bool = False
) -> Iterator[tuple[Build, Inspection | ForeignInspection]]:
    """Opens an artifact, a trace folder, an AOTInductor package or a TORCH_TRACE log."""
    if graph is not None:
        graph = whole_number("graph", graph, 1)
    try:
        artifact = Artifact(path)
    except ArtifactError:
        from toolchain.trace.inductor.reader import read_foreign  # slow to import, and seldom needed

        if (foreign := read_foreign(path, graph)) is None:
            raise
    else:
        with artifact:
            _warn_of_stale_folder(artifact)
            record = artifact.provenance() if needs_record else optional_record(artifact)
            inspection = inspect_artifact(artifact, record)
            launches = {launch.key: launch for launch in inspection.launches}
            checksums = {name: member.crc32 for name, member in artifact.members.items()}
            yield Build("tc", launches, record, checksums, artifact.kernel_source), inspection
        return
    yield foreign


def optional_record(artifact: Artifact) -> Provenance | None:
    """Returns None for an artifact of provenance level 0 whose trace folder is missing or unusable."""
    try:
        return artifact.provenance()
    except ArtifactError as error:
        if artifact.manifest.provenance:
            raise
        if trace_folder(artifact.path).exists():
            warnings.warn(f"{error}, so launches have no modules or lines", stacklevel=2)
        return None


def inspect_artifact(artifact: Artifact, record: Provenance | None) -> Inspection:
    if record is None:
        lacks = ["nodes, module paths and source lines", "generated code", "pass history"]
    else:
        lacks = ["pass history"] if record.history is None else []
    fields = asdict(artifact.manifest)
    fields["launches"] = summarize_launches(artifact.manifest, record)
    fields["findings"] = _findings(artifact.manifest, record)
    return Inspection(**fields, artifact=str(artifact.path), format="tc", file_bytes=artifact.file_bytes, lacks=lacks)


def _findings(manifest: Manifest, record: Provenance | None) -> list[Finding]:
    """Each finding's share is of its own function's time."""
    found = (
        one for function in manifest.functions for one in findings_of(record and record.narrowed(function.handles))
    )
    return sorted(found, key=lambda finding: -finding.share)


def summarize_launches(
    manifest: Manifest, record: Provenance | None, handles: range | None = None
) -> tuple[LaunchSummary, ...]:
    details = {kernel.name: kernel.details for kernel in manifest.kernels}
    summaries = []
    for launch in manifest.launches if handles is None else (manifest.launches[handle - 1] for handle in handles):
        fields, line = asdict(launch), None
        if record:
            recorded = record.launch(launch.handle)
            line = record.line(recorded)
            if not manifest.provenance:  # the manifest leaves these out, and the record is the trace folder's
                fields.update(modules=tuple(record.modules(recorded)), refusals=recorded.refusals)
        module = fields["modules"][0] if fields["modules"] else None
        summaries.append(LaunchSummary(**fields, module=module, line=line, details=dict(details.get(launch.name, {}))))
    return tuple(summaries)


def artifact_totals(manifest: Manifest, file_bytes: int) -> dict[str, int]:
    """Returns the figures that `diff` compares and `check` puts budgets on."""
    return {
        "launches": len(manifest.launches),
        "kernels": len(manifest.kernels),
        "fallbacks": sum(launch.kind == "fallback" for launch in manifest.launches),
        "flops": sum(launch.flops for launch in manifest.launches),
        "moved_bytes": sum(launch.bytes for launch in manifest.launches),
        "arena_bytes": max(function.arena_bytes for function in manifest.functions),
        "weight_bytes": manifest.weight_bytes,
        "state_bytes": manifest.state_bytes,
        "file_bytes": file_bytes,
    }


def _warn_of_stale_folder(artifact: Artifact) -> None:
    folder = trace_folder(artifact.path)
    if artifact.manifest.provenance and stamped_build(folder) not in (None, artifact.manifest.build_id):
        warnings.warn(f"the trace folder {folder} belongs to another build; `tc trace` writes it again", stacklevel=2)
