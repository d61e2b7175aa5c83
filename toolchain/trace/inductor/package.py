"""Reads a `.pt2` that `aoti_compile_and_package` wrote."""

import re
import zipfile

import orjson

from toolchain.errors import ArtifactError
from toolchain.trace.inductor.parts import Parts, name_lists
from toolchain.trace.record.folder import KERNEL_INFORMATION

_MODEL_FILE = re.compile(r"(?:[^/]+/)?data/aotinductor/([^/]+)/([^/]+)")
_LARGEST_MEMBER = 256 << 20


def compiled_models(archive: zipfile.ZipFile) -> dict[str, dict[str, zipfile.ZipInfo]]:
    """The files of each compiled model. Any other zip has none."""
    models: dict[str, dict[str, zipfile.ZipInfo]] = {}
    for entry in archive.infolist():
        if found := _MODEL_FILE.fullmatch(entry.filename):
            models.setdefault(found[1], {})[found[2]] = entry
    return models


def read_package(archive: zipfile.ZipFile) -> list[Parts]:
    """One for each model that was compiled with provenance."""
    models = compiled_models(archive)
    return [_parts(archive, name, files) for name, files in models.items() if KERNEL_INFORMATION in files]


def _parts(archive: zipfile.ZipFile, model: str, files: dict[str, zipfile.ZipInfo]) -> Parts:
    def read(ending: str) -> list[str]:
        entries = [entry for name, entry in files.items() if name.endswith(ending)]
        if sum(entry.file_size for entry in entries) > _LARGEST_MEMBER:
            raise ArtifactError(
                f"{archive.filename} has over {_LARGEST_MEMBER >> 20} MiB of *{ending}: too much to read"
            )
        return [archive.read(entry).decode(errors="replace") for entry in entries]

    information = orjson.loads(read(KERNEL_INFORMATION)[0])
    post, stacks, pre = (
        name_lists({key: entry.get(field, []) for key, entry in information.items()})
        for field in ("post_grad_nodes", "stack_traces", "pre_grad_nodes")
    )
    metadata = {key: str(value) for text in read("metadata.json") for key, value in orjson.loads(text).items()}
    device, capability = metadata.get("AOTI_DEVICE_KEY"), metadata.get("AOTI_COMPUTE_CAPABILITY")
    arch = f"sm_{capability}" if device == "cuda" and capability else metadata.get("AOTI_CPU_ISA")
    return Parts(model, post, stacks, kernel_to_pre=pre, code="\n".join(read(".cpp")), device=device, arch=arch)
