"""Refuses, before any work, a file to write that would destroy another."""

import os
import zipfile
from collections.abc import Mapping
from pathlib import Path

import click


def check_destinations(written: Mapping[str, Path | None], read: Mapping[str, Path | None]) -> None:
    """`written` is keyed by option, and `read` by what each file is."""
    taken = {what: path for what, path in read.items() if path}
    for option, path in written.items():
        if path is None:
            continue
        for what, other in taken.items():
            linked = path.exists() and other.exists() and path.samefile(other)
            if linked or os.path.realpath(path) == os.path.realpath(other):
                raise click.BadParameter(f"{path} is {what}, which would be lost", param_hint=option)
        is_model = path.suffix == ".py" or (path.suffix != ".npz" and path.is_file() and zipfile.is_zipfile(path))
        if is_model and path.exists():
            raise click.BadParameter(f"{path} is a model or an artifact, which would be lost", param_hint=option)
        taken[f"also the file of {option}"] = path
