"""`tc report`: one self-contained HTML page. It loads code from the artifact only with `--run`."""

from pathlib import Path

import click

from toolchain.cli.arguments import (
    FILE,
    artifact_argument,
    find_artifact,
    graph_option,
    source_root_option,
    threads_option,
)
from toolchain.tools.report import report


@click.command("report")
@artifact_argument
@click.option("--function", metavar="NAME", help="Show only this function.  [default: the profiled one, or all]")
@click.option("--output", "-o", type=FILE, default="report.html", show_default=True, help="The page to write.")
@click.option("--profile", "saved", type=FILE, help="Add times, from `tc run --save` or a torch.profiler trace.")
@click.option("--run", is_flag=True, help="Add them by profiling the artifact now, on its example inputs.")
@click.option("--baseline", type=click.Path(path_type=Path), metavar="OLD", help="Show what changed since this build.")
@click.option("--profiles", nargs=2, type=FILE, metavar="OLD NEW", help="With --baseline, compare times too.")
@threads_option
@source_root_option
@graph_option
def command(
    path: Path | None,
    function: str | None,
    output: Path,
    saved: Path | None,
    run: bool,
    baseline: Path | None,
    profiles: tuple[Path, Path] | None,
    threads: int | None,
    source_root: Path | None,
    graph: int | None,
) -> None:
    """Write an HTML page that links source lines, graphs, code and time."""
    report(
        find_artifact(path),
        output,
        function=function,
        profile=saved,
        run=run,
        threads=threads,
        source_root=source_root,
        baseline=baseline,
        profiles=profiles,
        graph=graph,
    )
    hint = f", with no times: --run or {'--profiles OLD NEW' if baseline else '--profile FILE'} adds them"
    click.echo(f"Wrote {output}" + ("" if saved or profiles or run else hint))
