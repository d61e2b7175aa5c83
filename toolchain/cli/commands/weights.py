"""`tc weights`: lists an artifact's weights, or replaces them."""

from pathlib import Path

import click

from toolchain.cli.arguments import FILE, artifact_argument, find_artifact, json_option, verbose_option
from toolchain.cli.render.output import Column, Printer, print_json
from toolchain.tools.weights import Weight, list_weights, replace_weights
from toolchain.trace import units

_MOST_KEYS = 3
_COLUMNS = (
    Column("name", style="green"),
    Column("type"),
    Column("size", right=True),
    Column("read by", style="cyan", wraps=True),
    Column("", style="dim", wraps=True),
)


@click.group("weights")
def command() -> None:
    """List an artifact's weights, or replace them."""


@command.command("list")
@artifact_argument
@json_option
@verbose_option
def list_command(path: Path | None, as_json: bool) -> None:
    """List the weights by their state_dict names, with the launches that read each."""
    result = list_weights(find_artifact(path))
    if as_json:
        print_json(result)
        return
    out = Printer()
    out.table(_COLUMNS, [_row(weight, result.replaceable) for weight in result.weights])
    count, size = units.counted(len(result.weights), "weight"), units.size(sum(one.bytes for one in result.weights))
    out.line(f"{count}, {size}, {'replaceable' if result.replaceable else 'fixed: --replaceable would change that'}.")


def _row(weight: Weight, is_replaceable: bool) -> list[str]:
    keys = ", ".join(weight.keys[:_MOST_KEYS])
    if len(weight.keys) > _MOST_KEYS:
        keys += f" and {len(weight.keys) - _MOST_KEYS} more"
    notes = [f"also named {', '.join(weight.tied)}"] if weight.tied else []
    if weight.needs and is_replaceable:
        notes.append(f"replaced together with {', '.join(weight.needs)}")
    return [weight.name, units.tensor(weight.dtype, weight.shape), units.size(weight.bytes), keys, "; ".join(notes)]


@command.command("replace")
@click.argument("path", metavar="ARTIFACT", type=FILE)
@click.argument("weights", metavar="FILE", type=click.Path(path_type=Path))
@click.option("--output", "-o", type=FILE, required=True, help="The artifact to write. It may be ARTIFACT itself.")
@json_option
@verbose_option
def replace_command(path: Path, weights: Path, output: Path, as_json: bool) -> None:
    """Copy an artifact that was built with --replaceable, with new weights.

    FILE is a .safetensors file, or a folder of them, with some or all of the module's state_dict.
    This needs no PyTorch and no compiler. It runs the artifact's code.
    """
    result = replace_weights(path, weights, output)
    if as_json:
        print_json(result)
    else:
        given = units.counted(len(result.given), "weight")
        Printer().line(f"Wrote {result.artifact}: {given} given, {len(result.changed)} changed.")
