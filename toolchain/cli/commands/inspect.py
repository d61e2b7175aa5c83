"""`tc inspect`: what an artifact takes, gives and launches. It loads no code from the artifact."""

from pathlib import Path

import click

from toolchain.cli.arguments import artifact_argument, find_artifact, graph_option, json_option
from toolchain.cli.render.inspection import print_inspection
from toolchain.cli.render.output import print_json
from toolchain.tools.inspect import inspect


@click.command("inspect")
@artifact_argument
@graph_option
@json_option
def command(path: Path | None, graph: int | None, as_json: bool) -> None:
    """Show an artifact's signature, memory and launches.

    ARTIFACT may also be a trace folder, an AOTInductor .pt2 or a TORCH_TRACE log.
    """
    result = inspect(find_artifact(path), graph=graph)
    if as_json:
        print_json(result)
    else:
        print_inspection(result)
