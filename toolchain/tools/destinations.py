"""Refuses, before any work is done, to write a file that would destroy another."""

import os
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path

from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError, OptionError, ToolchainError


def check_destinations(written: Mapping[str, Path | None], read: Mapping[str, Path | None]) -> None:
    """Raises an OptionError on a clash. Both maps are keyed by what each file is, such as "the artifact"."""
    taken = {role: path for role, path in read.items() if path}
    for role, path in written.items():
        if path is None:
            continue
        for other_role, other in taken.items():
            if _is_same_file(path, other):
                raise OptionError(f"cannot write {role} to {path}: that is {other_role}, which would be lost")
        if _holds_a_model(path):
            raise OptionError(f"cannot write {role} to {path}: that is a model or an artifact, which would be lost")
        taken[f"also the file for {role}"] = path


def check_artifact_destination(
    output: Path, sources: Iterable[str | os.PathLike[str]], kind: type[ToolchainError]
) -> None:
    """Refuses an output such as `model.pt2`, which would destroy a file. Any `.tc` file may be replaced."""
    if not output.is_file():
        return
    if any(os.path.exists(file) and output.samefile(file) for file in sources):
        raise kind(f"the output {output} is the source, which would be lost")
    if output.suffix != ".tc" and output.stat().st_size:
        try:
            Artifact(output).close()
        except ArtifactError:
            raise kind(f"the output {output} exists and is not an artifact, so it would be lost") from None


def _is_same_file(path: Path, other: Path) -> bool:
    if path.exists() and other.exists():
        return path.samefile(other)
    return os.path.realpath(path) == os.path.realpath(other)


def _holds_a_model(path: Path) -> bool:
    if path.suffix == ".py":
        return path.exists()
    return path.suffix != ".npz" and path.is_file() and zipfile.is_zipfile(path)
