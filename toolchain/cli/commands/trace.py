"""`tc trace`: writes the trace folder again, from the artifact alone."""

import shlex
from pathlib import Path

import click

from toolchain.artifact.atomic import Drafts
from toolchain.artifact.reader import Artifact
from toolchain.cli.arguments import artifact_argument, find_artifact
from toolchain.errors import ArtifactError
from toolchain.trace.record.folder import Trace, trace_folder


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
        manifest = artifact.manifest
        if not manifest.provenance:
            raise ArtifactError(f"{path} was built at provenance level 0, so only its build could write the folder")
        kernels = {kernel.name: artifact.kernel_source(kernel.name) or "" for kernel in manifest.kernels}
        trace = Trace(artifact.provenance(), artifact.wrapper_source() or "", kernels)
    with Drafts() as drafts:
        for name, data in trace.files(manifest.build_id).items():
            drafts.open(folder / name).write(data)
    click.echo(f"Wrote {folder}. To view it:")
    click.echo(f"  tlparse {shlex.quote(str(folder / 'trace.log'))} --inductor-provenance")
