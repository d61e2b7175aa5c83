"""Tells which launches of two builds run the same code at the same sizes."""

import hashlib

from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError
from toolchain.trace.record.launch import LaunchSummary


def kernel_ids(artifact: Artifact) -> dict[str, str]:
    """Returns a hash of each kernel's code, and of what compiled it, by name. The name itself is left out."""
    manifest = artifact.manifest
    compilers = {tool: version for tool, version in manifest.producer.items() if tool != "torch"}
    ids = {}
    for kernel in manifest.kernels:
        try:
            source = artifact.kernel_source(kernel.name)
        except ArtifactError:  # provenance level 0, and no trace folder
            source = None
        code = source.replace(kernel.name, "") if source else (manifest.build_id, kernel.name)
        ids[kernel.name] = _hash(code, kernel.details, compilers, manifest.arch, manifest.math, manifest.tf32)
    return ids


def code_id(kernel: str, launch: LaunchSummary) -> str:
    """`kernel` is one of `kernel_ids`, or the name of a fallback or a collective."""
    return _hash(
        kernel.rstrip("0123456789") if launch.kind in ("fallback", "collective") else kernel, launch.flops, launch.bytes
    )


def _hash(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
