"""`tc trace`: writes the trace folder again, from the artifact alone."""

import shlex
from pathlib import Path

import click

from toolchain.cli.arguments import artifact_argument, find_artifact
from toolchain.tools.trace import write_trace_folder
from toolchain.trace.record.folder import trace_folder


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
    write_trace_folder(path, folder)
    click.echo(f"Wrote {folder}. To view it:")
    click.echo(f"  tlparse {shlex.quote(str(folder / 'trace.log'))} --inductor-provenance")
