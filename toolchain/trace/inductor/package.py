"""Reads a `.pt2` that `aoti_compile_and_package` wrote."""

import re
import zipfile

import msgspec

from toolchain.errors import ArtifactError
from toolchain.trace.inductor.compiled_graph import LARGEST_TEXT, CompiledGraph
from toolchain.trace.record.json_io import decode
from toolchain.trace.record.tlparse import KERNEL_INFORMATION

_MODEL_FILE = re.compile(r"(?:[^/]+/)?data/aotinductor/([^/]+)/([^/]+)")


class _KernelInformation(msgspec.Struct):
    stack_traces: list[str] = msgspec.field(default_factory=list)
    post_grad_nodes: list[str] = msgspec.field(default_factory=list)
    pre_grad_nodes: list[str] = msgspec.field(default_factory=list)


def compiled_models(archive: zipfile.ZipFile) -> dict[str, dict[str, zipfile.ZipInfo]]:
    """Returns the files of each compiled model. Any other zip has none."""
    models: dict[str, dict[str, zipfile.ZipInfo]] = {}
    for entry in archive.infolist():
        if found := _MODEL_FILE.fullmatch(entry.filename):
            models.setdefault(found[1], {})[found[2]] = entry
    return models


def read_package(archive: zipfile.ZipFile) -> list[CompiledGraph]:
    """Returns one entry for each model that was compiled with provenance."""
    models = compiled_models(archive)
    return [_compiled_graph(archive, name, files) for name, files in models.items() if KERNEL_INFORMATION in files]


def _compiled_graph(archive: zipfile.ZipFile, model: str, files: dict[str, zipfile.ZipInfo]) -> CompiledGraph:
    def read(ending: str) -> list[str]:
        entries = [entry for name, entry in files.items() if name.endswith(ending)]
        if sum(entry.file_size for entry in entries) > LARGEST_TEXT:
            raise ArtifactError(f"{archive.filename} has over {LARGEST_TEXT >> 20} MiB of *{ending}: too much to read")
        return [archive.read(entry).decode(errors="replace") for entry in entries]

    information = decode(read(KERNEL_INFORMATION)[0], dict[str, _KernelInformation])
    post = {key: entry.post_grad_nodes for key, entry in information.items()}
    pre = {key: entry.pre_grad_nodes for key, entry in information.items()}
    stacks = {key: entry.stack_traces for key, entry in information.items()}
    metadata = {
        key: str(value) for text in read("metadata.json") for key, value in decode(text, dict[str, object]).items()
    }
    device, capability = metadata.get("AOTI_DEVICE_KEY"), metadata.get("AOTI_COMPUTE_CAPABILITY")
    arch = f"sm_{capability}" if device == "cuda" and capability else metadata.get("AOTI_CPU_ISA")
    return CompiledGraph(model, post, stacks, kernel_to_pre=pre, code="\n".join(read(".cpp")), device=device, arch=arch)
