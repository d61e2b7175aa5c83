"""Recognises and reads a build that is no tc artifact: an AOTInductor package, a TORCH_TRACE log or a trace folder."""

import zipfile
import zlib
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from toolchain.errors import ArtifactError
from toolchain.trace.inductor import text
from toolchain.trace.inductor.compiled_graph import CompiledGraph
from toolchain.trace.inductor.launches import launch_sites
from toolchain.trace.inductor.log import HEADER, read_log
from toolchain.trace.inductor.package import compiled_models, read_package
from toolchain.trace.inductor.summary import ForeignInspection, ForeignKernel
from toolchain.trace.inductor.to_record import to_record
from toolchain.trace.query.build_view import Build
from toolchain.trace.record.folder import Trace, stamped_build
from toolchain.trace.record.launch import LaunchSummary
from toolchain.trace.record.record import LaunchRecord, Provenance

_FIGURES = ("FLOPs and bytes moved", "the size of the arena")
_INDUCTOR_LACKS = (
    "module paths",
    *_FIGURES,
    "pass history",
    "reasons why launches were not fused",
    "what became of nodes with no launch",
)
_MALFORMED = (ValueError, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)

ForeignBuild = tuple[Build, ForeignInspection]


def read_foreign(path: Path, graph: int | None = None) -> ForeignBuild | None:
    """Returns None if the path is of none of these kinds. `graph` picks one of several, counting from 1."""
    if path.is_dir():
        if build_id := stamped_build(path):
            return _from_trace_folder(path, build_id)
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
            return _from_inductor(path, "torch_trace", read_log(path), graph or 1, {"log": _checksum(path)})
        if (archive := _open_zip(path)) is None:
            return None
        with archive:
            if not (models := compiled_models(archive)):
                return None
            checksums = {f"{model}/{name}": entry.CRC for model in models for name, entry in models[model].items()}
            return _from_inductor(path, "aotinductor", read_package(archive), graph or 1, checksums)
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


def _from_inductor(
    path: Path,
    kind: Literal["aotinductor", "torch_trace"],
    graphs: Sequence[CompiledGraph],
    number: int,
    checksums: dict[str, int],
) -> ForeignBuild:
    graphs = [one for one in graphs if one.kernel_to_post or one.stack_traces or one.post_to_pre or one.maps_damaged]
    if not graphs:
        what = "an AOTInductor package" if kind == "aotinductor" else "a TORCH_TRACE log"
        raise ArtifactError(
            f"{path} is {what} with no provenance. Compile the model again with INDUCTOR_PROVENANCE=1, and with "
            "TORCHINDUCTOR_FORCE_DISABLE_CACHES=1 so that nothing comes from Inductor's cache."
        )
    sites = [launch_sites(one) for one in graphs]
    counts = list(map(len, sites))
    if not any(counts) and any(one.maps_damaged for one in graphs):
        raise ArtifactError(f"{path} is damaged: no record that lists its launches is whole")
    labels = [f"{one.label}, {count} launches" for one, count in zip(graphs, counts)]
    if number > len(graphs):
        listed = "".join(f"\n  {position}: {label}" for position, label in enumerate(labels, 1))
        raise ArtifactError(f"{path} has no graph {number}. It has:{listed}")

    compiled = graphs[number - 1]
    record = to_record(compiled)
    has = {
        "the pre-grad graph": bool(compiled.pre_grad_text),
        "the post-grad graph": bool(compiled.post_grad_text),
        "the maps between launches and nodes": not compiled.maps_damaged,
        "stack traces": bool(compiled.stack_traces),
        "generated code": bool(compiled.code.strip()),
    }
    lacks = [*_INDUCTOR_LACKS, *(name for name, is_there in has.items() if not is_there)]
    launches = {launch.key: _summary(record, launch, ()) for launch in record.launches}
    inspection = replace(
        _inspection(path, kind, tuple(launches.values()), lacks),
        producer={"torch": compiled.torch_version} if compiled.torch_version else {},
        device=compiled.device,
        arch=compiled.arch,
        inputs=text.graph_inputs(compiled.pre_grad_text) or text.wrapper_inputs(compiled.code),
        weight_bytes=text.weight_bytes(compiled.code),
        graph=number,
        graphs=labels,
    )
    regions = {f"{site.name}:{site.handle}": site.region for site in sites[number - 1] if site.region}
    source = partial(text.kernel_source, compiled.code)
    return Build(kind, launches, record, checksums, source, compiled.device, compiled.compile_id, regions), inspection


def _from_trace_folder(path: Path, build_id: str) -> ForeignBuild:
    trace = Trace.read(path, build_id)
    record = trace.record
    lacks = ["the signature", *_FIGURES]
    if record.history is None:
        lacks.append("pass history")
    launches = {launch.key: _summary(record, launch, tuple(record.modules(launch))) for launch in record.launches}
    inspection = replace(_inspection(path, "trace_folder", tuple(launches.values()), lacks), build_id=build_id)
    checksums = {"trace": zlib.crc32(build_id.encode())}
    return Build("trace_folder", launches, record, checksums, trace.kernels.get), inspection


def _summary(record: Provenance, launch: LaunchRecord, modules: tuple[str, ...]) -> LaunchSummary:
    return LaunchSummary(
        key=launch.key,
        name=launch.name,
        handle=launch.handle,
        kind="generated" if launch.name.startswith(("cpp_", "triton_")) else "library",
        modules=modules,
        flops=None,
        bytes=None,
        grid=(),
        after=(),
        refusals=launch.refusals,
        precision=launch.precision,
        module=modules[0] if modules else None,
        line=record.line(launch),
        details={},
    )


def _inspection(
    path: Path,
    kind: Literal["trace_folder", "aotinductor", "torch_trace"],
    launches: tuple[LaunchSummary, ...],
    lacks: list[str],
) -> ForeignInspection:
    """Returns what follows from the launches alone."""
    names = dict.fromkeys(launch.name for launch in launches if launch.kind == "generated")
    return ForeignInspection(
        artifact=str(path),
        format=kind,
        file_bytes=path.stat().st_size if kind == "aotinductor" else None,
        producer={},
        format_version=None,
        device=None,
        arch=None,
        arena_bytes=None,
        weight_bytes=None,
        symbols=(),
        inputs=(),
        outputs=(),
        launches=launches,
        kernels=tuple(ForeignKernel(name, "cpp" if name.startswith("cpp_") else "triton") for name in names),
        lacks=lacks,
    )
