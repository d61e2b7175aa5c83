"""`tc ops`: the operators that compile, straight from the front end's registry."""

import difflib

import click

from toolchain.cli.arguments import json_option
from toolchain.cli.render import units
from toolchain.cli.render.output import Printer, print_json
from toolchain.errors import UnsupportedError

_HEADINGS = {"lowered": "Compiled directly", "decomposed": "Compiled through PyTorch's decomposition into others"}


@click.command("ops")
@click.argument("text", default="", metavar="[TEXT]")
@json_option
def command(text: str, as_json: bool) -> None:
    """List the supported operators, or those whose name holds TEXT."""
    from toolchain.compiler.frontend.operator_table import supported_operators

    supported = supported_operators()
    # An operator is often pasted from a graph or an error: torch.ops.aten.add.Tensor, or aten::add.
    _, namespace, rest = text.strip().lower().replace("::", ".").rpartition("aten.")
    wanted = rest.partition(".")[0] if namespace else rest.rpartition(".")[2]
    found = {name: support for name, support in supported.items() if wanted in name.partition(".")[2].lower()}
    if not found:
        near = difflib.get_close_matches(f"aten.{wanted}", supported, cutoff=0.8)
        hint = f" Near it: {', '.join(near)}." if near else ""
        raise UnsupportedError(
            f"no supported operator matches {text!r}.{hint} With --allow-fallback, PyTorch runs any."
        )
    if as_json:
        print_json({"operators": [{"name": name, "support": support} for name, support in found.items()]})
        return
    out = Printer()
    out.paragraph(f"{units.counted(len(found), 'operator')}. With `tc build --allow-fallback`, others run in PyTorch.")
    for support in dict.fromkeys([*_HEADINGS, *found.values()]):
        if names := [name for name in found if found[name] == support]:
            out.heading(_HEADINGS.get(support, support))
            if out.is_piped:
                out.line("\n".join(f"  {name}" for name in names))
            else:
                out.paragraph("  ".join(names), "  ")
