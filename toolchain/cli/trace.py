"""`tc trace`: writes the trace folder again, from the artifact alone."""

import shlex
from pathlib import Path

import click

from toolchain.artifact.reader import Artifact
from toolchain.cli.arguments import artifact_argument, find_artifact, required_record
from toolchain.trace.folder import trace_folder, write_trace_folder


@click.command("trace")
@artifact_argument
@click.option(
    "--output",
    "-o",
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder to write.  [default: NAME.trace beside the artifact]",
)
def command(path: Path | None, output: Path | None) -> None:
    """Write the folder that tlparse reads, from the artifact alone."""
    path = find_artifact(path)
    folder = output or trace_folder(path)
    with Artifact(path) as artifact:
        write_trace_folder(folder, required_record(artifact), artifact.wrapper_source() or "")
    click.echo(f"Wrote {folder}. To view it:")
    click.echo(f"  tlparse {shlex.quote(str(folder / 'trace.log'))} --inductor-provenance")
