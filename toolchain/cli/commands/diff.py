"""`tc diff`: what changed between two builds. It loads no code from either."""

from pathlib import Path

import click

from toolchain.artifact import members
from toolchain.cli.arguments import FILE, json_option, markdown_option, one_format
from toolchain.cli.budgets import PERCENT
from toolchain.cli.builds import graph_option, open_build
from toolchain.cli.render import units
from toolchain.cli.render.changes import markdown_changes, notes, print_changes
from toolchain.cli.render.output import print_json
from toolchain.trace.profile.saved import load_profile
from toolchain.trace.query.build_view import Build, Document
from toolchain.trace.query.diff import Timings, compare

_OPTIONS = ("format", "device", "arch", "tf32", "math", "quantize", "provenance", "needs_pytorch")


@click.command("diff")
@click.argument("old_path", metavar="OLD", type=click.Path(path_type=Path))
@click.argument("new_path", metavar="NEW", type=click.Path(path_type=Path))
@click.option("--profiles", nargs=2, type=FILE, metavar="OLD NEW", help="Compare times too, from `tc run --save`.")
@click.option("--threshold", type=PERCENT, default=10, show_default=True, help="A smaller change of time is noise.")
@click.option("--by", type=click.Choice(["module", "line"]), help="How to sum up.  [default: module, if known]")
@click.option("--all", "everything", is_flag=True, help="List every change, however many there are.")
@graph_option
@json_option
@markdown_option
def command(
    old_path: Path,
    new_path: Path,
    profiles: tuple[Path, Path] | None,
    threshold: float,
    by: str | None,
    everything: bool,
    graph: int | None,
    as_json: bool,
    as_markdown: bool,
) -> None:
    """Compare two builds: signature, memory, fusions, launches and time.

    Each is an artifact, its trace folder, an AOTInductor .pt2 or a TORCH_TRACE log.
    """
    one_format(as_json, as_markdown)
    with open_build(old_path, graph) as old, open_build(new_path, graph) as new:
        timings = profiles and Timings(
            load_profile(profiles[0], old.launches), load_profile(profiles[1], new.launches), threshold / 100
        )
        document = compare(old, new, timings)
    document["settings"] = _changed_settings(old, new)
    document["weights_differ"] = members.WEIGHTS in document["changed_members"]
    for change in document["launches"]:
        change["notes"] = notes(change)
    by = by or ("module" if document["modules"] else "line")
    if as_json:
        print_json(document)
    elif as_markdown:
        click.echo("\n".join(markdown_changes(document, by, everything)))
    else:
        print_changes(document, by, everything)


def _changed_settings(old: Build, new: Build) -> list[Document]:
    """An option that only one of the builds states has not changed, and compilers name inputs differently."""
    are_artifacts = old.document["format"] == new.document["format"] == "tc"
    before, after = _settings(old.document), _settings(new.document)
    return [
        {"name": name, "old": before.get(name), "new": after.get(name)}
        for name in before | after
        if before.get(name) != after.get(name) and (are_artifacts or None not in (before.get(name), after.get(name)))
    ]


def _settings(document: Document) -> Document:
    settings = {name: document.get(name) for name in _OPTIONS}
    for role in ("input", "output"):
        settings |= {f"{role} {port['name']}": units.tensor(port) for port in document[f"{role}s"]}
    return settings | {f"size {symbol['name']}": units.span(symbol) for symbol in document["symbols"]}
