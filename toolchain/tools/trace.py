"""Writes an artifact's trace folder again, from the artifact alone."""

from pathlib import Path

from toolchain.artifact.atomic import Drafts
from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError


def write_trace_folder(path: Path, folder: Path) -> None:
    with Artifact(path) as artifact:
        manifest = artifact.manifest
        if not manifest.provenance or (trace := artifact.trace()) is None:
            raise ArtifactError(f"{path} was built at provenance level 0, so only its build could write the folder")
    with Drafts() as drafts:
        for name, data in trace.files(manifest.build_id).items():
            drafts.open(folder / name).write(data)
