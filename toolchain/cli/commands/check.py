"""`tc check`: a gate for CI. It loads no code from the artifact, but for `--measure`."""

from pathlib import Path
from typing import Any

import click

from toolchain.cli.arguments import (
    COUNT,
    FILE,
    PERCENT,
    SIZE,
    artifact_argument,
    check_one_format,
    find_artifact,
    json_option,
    markdown_option,
    measure_option,
)
from toolchain.cli.render.check import print_check, print_check_markdown
from toolchain.cli.render.output import print_json
from toolchain.tools.check import check


@click.command("check")
@artifact_argument
@click.option("--max-launches", type=COUNT, help="Launch sites.")
@click.option("--max-fallbacks", type=COUNT, help="Calls back into PyTorch.")
@click.option("--max-arena", type=SIZE, help="Memory for intermediates, like 64MiB.")
@click.option("--max-weights", type=SIZE, help="The weights.")
@click.option("--max-size", type=SIZE, help="The whole file.")
@click.option("--baseline", type=FILE, help="An earlier artifact: none of those five figures may grow beyond its.")
@click.option("--max-growth", type=PERCENT, help="Growth allowed.  [default: 0]")
@click.option("--max-slowdown", type=PERCENT, help="How much slower than the baseline it may be.")
@click.option("--profiles", nargs=2, type=FILE, metavar="OLD NEW", help="The two times, from `tc run --save`.")
@measure_option
@click.option("--function", metavar="NAME", help="Which function --measure runs.  [default: each that both have]")
@click.option("--config", type=FILE, help="A TOML file with [tool.tc].  [default: the nearest pyproject.toml]")
@click.option("--no-config", is_flag=True, help="Take budgets from the flags alone.")
@json_option
@markdown_option
def command(path: Path | None, as_json: bool, as_markdown: bool, **options: Any) -> None:
    """Check an artifact's integrity and budgets. A breach exits with 1.

    Budgets come from [tool.tc] in pyproject.toml, under the flags' names. A flag overrides the file.
    """
    check_one_format(as_json, as_markdown)
    result = check(find_artifact(path), **options)
    if as_json:
        print_json(result)
    elif as_markdown:
        print_check_markdown(result)
    else:
        print_check(result)
    if not result.passed:
        raise click.exceptions.Exit(1)
