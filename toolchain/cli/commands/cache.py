"""`tc cache`: shows the build cache, or clears it."""

import math
import time
from collections.abc import Sequence

import click

from toolchain.cli.arguments import json_option
from toolchain.cli.render import units
from toolchain.cli.render.output import Column, Printer, print_json
from toolchain.compiler.codegen.build import cache

_DAY_SECONDS = 24 * 60 * 60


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
    removed = []
    if clear:
        limit = math.inf if older_than is None else time.time() - older_than * _DAY_SECONDS
        removed = cache.clear(
            limit, lambda: click.echo("Waiting for the builds that use the cache to end...", err=True)
        )
    kept = cache.entries()
    kinds = {kind: _totals([e for e in kept if e.kind == kind]) for kind in sorted({entry.kind for entry in kept})}
    if as_json:
        listed = [{"name": kind, **totals} for kind, totals in kinds.items()]
        print_json({"folder": str(cache.cache_folder()), **_totals(kept), "kinds": listed, "removed": _totals(removed)})
        return
    out = Printer()
    if clear:
        out.line(f"Removed {_amount(removed)}.")
    out.line(f"{cache.cache_folder()} " + (f"holds {_amount(kept)}." if kept else "is empty."))
    out.table(
        [Column("kind"), Column("entries", right=True), Column("size", right=True)],
        [(kind, str(totals["entries"]), units.size(totals["bytes"])) for kind, totals in kinds.items()],
        "  ",
    )


def _totals(entries: Sequence[cache.Entry]) -> dict[str, int]:
    return {"entries": len(entries), "bytes": sum(entry.bytes for entry in entries)}


def _amount(entries: Sequence[cache.Entry]) -> str:
    return f"{len(entries)} {'entry' if len(entries) == 1 else 'entries'}, {units.size(_totals(entries)['bytes'])}"
