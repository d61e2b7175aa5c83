"""Opens whatever `inspect`, `provenance` and `diff` are given."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from toolchain.artifact.reader import Artifact
from toolchain.cli.arguments import optional_record
from toolchain.cli.documents import describe_artifact, totals
from toolchain.cli.render.output import Printer
from toolchain.errors import ArtifactError
from toolchain.trace.query.build_view import Build
from toolchain.trace.record.folder import stamped_build, trace_folder

graph_option = click.option(
    "--graph", type=click.IntRange(1), metavar="N", help="Which graph of a log or package that has several."
)


@contextmanager
def open_build(path: Path, graph: int | None = None, needs_record: bool = False) -> Iterator[Build]:
    try:
        artifact = Artifact(path)
    except ArtifactError:
        from toolchain.trace.inductor.reader import read_foreign

        if (foreign := read_foreign(path, graph)) is None:
            raise
    else:
        with artifact:
            if artifact.manifest.provenance:
                _warn_of_stale_folder(artifact)
            yield as_build(artifact, needs_record)
        return
    yield foreign


def as_build(artifact: Artifact, needs_record: bool = False) -> Build:
    record = artifact.provenance() if needs_record else optional_record(artifact)
    checksums = {name: member.crc32 for name, member in artifact.members.items()}
    return Build(describe_artifact(artifact, record), record, totals(artifact), checksums, artifact.kernel_source)


def _warn_of_stale_folder(artifact: Artifact) -> None:
    folder = trace_folder(artifact.path)
    if stamped_build(folder) not in (None, artifact.manifest.build_id):
        advice = "`tc trace` writes it again"
        click.echo(f"warning: the trace folder {folder} belongs to another build; {advice}", err=True)


def print_limits(out: Printer, build: Build) -> None:
    """What a build that is no tc artifact cannot tell."""
    document = build.document
    if document["format"] == "tc":
        return
    out.line()
    out.paragraph(f"{document['artifact']} lacks: {'; '.join(document['lacks'])}.", style="dim")
    if len(document.get("graphs", ())) > 1:
        out.paragraph(f"This is graph {document['graph']}. --graph N picks another:", style="dim")
        for number, label in enumerate(document["graphs"], 1):
            out.line((f"  {number}: {label}", "dim"))
