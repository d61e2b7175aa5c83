"""`tc diff`: what changed between two builds. It loads no code from either, but for `--measure`."""

from pathlib import Path

import click

from toolchain.cli.arguments import (
    FILE,
    PERCENT,
    check_one_format,
    function_option,
    graph_option,
    json_option,
    markdown_option,
    measure_option,
)
from toolchain.cli.render.diff import print_diff, print_diff_markdown
from toolchain.cli.render.output import print_json
from toolchain.tools.diff import diff


@click.command("diff")
@click.argument("old_path", metavar="OLD", type=click.Path(path_type=Path))
@click.argument("new_path", metavar="NEW", type=click.Path(path_type=Path))
@click.option("--profiles", nargs=2, type=FILE, metavar="OLD NEW", help="Compare times: profiles or torch traces.")
@measure_option
@function_option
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
    measure: bool,
    function: str | None,
    threshold: float,
    by: str | None,
    everything: bool,
    graph: int | None,
    as_json: bool,
    as_markdown: bool,
) -> None:
    """Compare two builds, and name the causes of a slowdown.

    Each is an artifact, its trace folder, an AOTInductor .pt2 or a TORCH_TRACE log.
    """
    check_one_format(as_json, as_markdown)
    result = diff(
        old_path, new_path, profiles=profiles, measure=measure, function=function, threshold=threshold, graph=graph
    )
    by = by or ("module" if result.modules else "line")
    if as_json:
        print_json(result)
    elif as_markdown:
        print_diff_markdown(result, by, everything)
    else:
        print_diff(result, by, everything)
