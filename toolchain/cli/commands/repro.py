"""`tc repro`: one launch as a small program, with its real inputs."""

from pathlib import Path

import click

from toolchain.cli.arguments import FILE, artifact_argument, find_artifact, json_option
from toolchain.cli.render.output import print_json
from toolchain.cli.render.repro import print_repro


@click.command("repro")
@click.argument("key")
@artifact_argument
@click.option("--output", "-o", type=click.Path(path_type=Path), required=True, metavar="DIR", help="A new folder.")
@click.option("--inputs", type=FILE, help="Capture from a run on this file of inputs.  [default: the example]")
@click.option(
    "--call",
    type=click.IntRange(1),
    metavar="N",
    help="Which call of a launch in a loop.  [default: the one that fails a check, else the first]",
)
@json_option
def command(key: str, path: Path | None, output: Path, inputs: Path | None, call: int | None, as_json: bool) -> None:
    """Write one launch as a small program that runs, checks and times it alone.

    KEY is a launch's key or handle, or any query of `tc provenance` that matches one launch. The folder holds the
    kernel's source and its real inputs, weights included. `python DIR/run.py` needs neither tc nor the artifact.
    """
    from toolchain.tools.repro.repro import repro  # it imports NumPy

    if key.endswith(".tc") and Path(key).exists():
        raise click.UsageError(f"the key comes first: tc repro {path or 'KEY'} {key} -o DIR")
    result = repro(find_artifact(path), key, output, inputs=inputs, call=call)
    if as_json:
        print_json(result)
    else:
        print_repro(result)
