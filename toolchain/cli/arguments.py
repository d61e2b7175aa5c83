"""Arguments and options that several commands share."""

import os
from pathlib import Path

import click

from toolchain.artifact.reader import Artifact
from toolchain.errors import ArtifactError
from toolchain.trace.record.folder import trace_folder
from toolchain.trace.record.record import Provenance

FILE = click.Path(dir_okay=False, path_type=Path)
FLOAT_DTYPES = click.Choice(["float32", "bfloat16", "float16", "float64"])


def _remember_verbose(ctx: click.Context, param: click.Parameter, value: bool) -> None:
    ctx.meta["verbose"] = value


artifact_argument = click.argument("path", metavar="[ARTIFACT]", required=False, type=click.Path(path_type=Path))
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document and nothing else.")
markdown_option = click.option("--markdown", "as_markdown", is_flag=True, help="Print Markdown, for a pull request.")
threads_option = click.option(
    "--threads", type=click.IntRange(1, 1024), metavar="N", help="CPU threads.  [default: every processor]"
)
source_root_option = click.option(
    "--source-root",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    envvar="TC_SOURCE_ROOT",
    help="Where the model's sources are.  [default: at or above this folder or the artifact's]",
)
verbose_option = click.option(
    "--verbose", "-v", is_flag=True, expose_value=False, callback=_remember_verbose, help="Show an error's traceback."
)


def one_format(as_json: bool, as_markdown: bool) -> None:
    if as_json and as_markdown:
        raise click.UsageError("--json and --markdown exclude each other")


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


def source_roots(artifact: Path, given: Path | None) -> list[Path]:
    """Where relative source paths may start: the given folder, else at or above this folder or the artifact's."""
    starts = (Path.cwd(), artifact.absolute().parent)
    return [given] if given else list(dict.fromkeys(root for start in starts for root in (start, *start.parents)))


def optional_record(artifact: Artifact) -> Provenance | None:
    """None at level 0 without the build's trace folder. Another build's folder draws a warning."""
    try:
        return artifact.provenance()
    except ArtifactError as error:
        if artifact.manifest.provenance:
            raise
        if trace_folder(artifact.path).exists():
            click.echo(f"warning: {error}, so launches have no modules or lines", err=True)
        return None


def required_record(artifact: Artifact) -> Provenance:
    return artifact.provenance()
