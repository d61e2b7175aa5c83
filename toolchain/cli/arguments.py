"""Arguments and options that several commands share."""

import os
from pathlib import Path

import click

from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError
from toolchain.trace.folder import trace_folder
from toolchain.trace.record import Provenance

FILE = click.Path(dir_okay=False, path_type=Path)
FLOAT_DTYPES = click.Choice(["float32", "bfloat16", "float16", "float64"])


def _remember_verbose(ctx: click.Context, param: click.Parameter, value: bool) -> None:
    ctx.meta["verbose"] = value


artifact_argument = click.argument("path", metavar="[ARTIFACT]", required=False, type=click.Path(path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
threads_option = click.option(
    "--threads", type=click.IntRange(1, 1024), metavar="N", help="CPU threads.  [default: every processor]"
)
verbose_option = click.option(
    "--verbose", "-v", is_flag=True, expose_value=False, callback=_remember_verbose, help="Show an error's traceback."
)


def find_artifact(path: Path | None) -> Path:
    if path is not None:
        return path
    if named := os.environ.get("TC_ARTIFACT"):
        if not Path(named).exists():
            raise ArtifactError(f"TC_ARTIFACT names {named}, which does not exist")
        return Path(named)
    candidates = sorted(file for file in Path().glob("*.tc") if file.is_file())
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise click.UsageError("this folder has no *.tc file. Name an artifact, set TC_ARTIFACT, or run `tc build`.")
    listed = "".join(f"\n  {file}" for file in candidates)
    raise click.UsageError(f"this folder has several artifacts. Name one, or set TC_ARTIFACT:{listed}")


def optional_record(artifact: Artifact) -> Provenance | None:
    return artifact.provenance() if artifact.manifest.provenance else None


def required_record(artifact: Artifact) -> Provenance:
    if not artifact.manifest.provenance:
        information = trace_folder(artifact.path) / "kernel_information.json"
        raise ArtifactError(
            f"{artifact.path} was built with --provenance 0, so it holds no nodes, modules or source lines. "
            f"Build it again without that option, or look the key up in {information}, which that build wrote."
        )
    return artifact.provenance()
