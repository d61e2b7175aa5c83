"""`tc cache`: shows the build cache, or clears it."""

import click

from toolchain.cli.arguments import json_option
from toolchain.cli.render.output import Column, Printer, print_json
from toolchain.tools.cache import Amount, cache_contents, clear_cache
from toolchain.trace import units


@click.command("cache")
@click.argument("action", type=click.Choice(["show", "clear"]), default="show", metavar="[show|clear]")
@click.option("--clear", is_flag=True, help="The same as `tc cache clear`.")
@click.option(
    "--older-than",
    type=click.IntRange(0, 100_000),
    metavar="DAYS",
    help="Clear only what no build has used for so long.",
)
@json_option
def command(action: str, clear: bool, older_than: int | None, as_json: bool) -> None:
    """Show the build cache, or clear it.

    The cache is $TC_CACHE_DIR, else tc/ in the XDG cache folder. Artifacts never depend on it.
    """
    clear = clear or action == "clear"
    if older_than is not None and not clear:
        raise click.UsageError("--older-than goes with `tc cache clear`")
    contents = clear_cache(older_than, _say_waiting) if clear else cache_contents()
    if as_json:
        print_json(contents)
        return
    out = Printer()
    if clear:
        out.line(f"Removed {_describe(contents.removed)}.")
    out.line(f"{contents.folder} holds {_describe(contents)}." if contents.entries else f"{contents.folder} is empty.")
    out.table(
        [Column("kind"), Column("entries", right=True), Column("size", right=True)],
        [(kind.name, str(kind.entries), units.size(kind.bytes)) for kind in contents.kinds],
        "  ",
    )


def _say_waiting() -> None:
    click.echo("Waiting for the builds that use the cache to end...", err=True)


def _describe(amount: Amount) -> str:
    noun = "entry" if amount.entries == 1 else "entries"
    return f"{amount.entries} {noun}, {units.size(amount.bytes)}"
