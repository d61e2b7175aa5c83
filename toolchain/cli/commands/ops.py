"""`tc ops`: the operators that compile, straight from the front end's registry."""

import click

from toolchain.cli.arguments import json_option
from toolchain.cli.render.output import Printer, print_json
from toolchain.tools.ops import find_operators
from toolchain.trace import units

_HEADINGS = {"lowered": "Compiled directly", "decomposed": "Compiled through PyTorch's decomposition into others"}


@click.command("ops")
@click.argument("text", default="", metavar="[TEXT]")
@json_option
def command(text: str, as_json: bool) -> None:
    """List the supported operators, or those whose name holds TEXT."""
    result = find_operators(text)
    if as_json:
        print_json(result)
        return
    found = {operator.name: operator.support for operator in result.operators}
    out = Printer()
    out.paragraph(f"{units.counted(len(found), 'operator')}. With `tc build --allow-fallback`, others run in PyTorch.")
    for support in dict.fromkeys([*_HEADINGS, *found.values()]):
        if names := [name for name in found if found[name] == support]:
            out.heading(_HEADINGS.get(support, support))
            if out.is_piped:
                out.line("\n".join(f"  {name}" for name in names))
            else:
                out.paragraph("  ".join(names), "  ")
