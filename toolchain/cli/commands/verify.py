"""`tc verify`: does the artifact compute what the eager model does?"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import get_args

import click

from toolchain.cli.arguments import FILE, FLOAT_DTYPES, artifact_argument, find_artifact, json_option, threads_option
from toolchain.cli.render.output import print_json
from toolchain.cli.render.progress import show_progress
from toolchain.cli.render.verify import print_verification
from toolchain.tools.verify.result import Grouping
from toolchain.tools.verify.verify import verify


@click.command("verify")
@click.argument("source")
@artifact_argument
@click.option("--function", metavar="NAME", help="Compare only this function.  [default: all in turn]")
@click.option("--inputs", type=FILE, help="Start from this file of inputs.  [default: the example]")
@click.option("--trials", type=click.IntRange(0), metavar="N", default=3, help="Sets of new inputs.  [default: 3]")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", default=0, help="Of the new inputs.")
@click.option("--tolerance", type=click.FloatRange(0), metavar="E", help="Relative L2 error.  [default: by dtype]")
@click.option("--dtype", type=FLOAT_DTYPES, help="As given to `tc build`.  [default: from the artifact]")
@click.option("--by", type=click.Choice(get_args(Grouping)), help="Rank the quantised layers by the error they cause.")
@threads_option
@json_option
def command(
    source: str,
    path: Path | None,
    function: str | None,
    inputs: Path | None,
    trials: int,
    seed: int,
    tolerance: float | None,
    dtype: str | None,
    by: Grouping | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Compare an artifact with eager PyTorch.

    SOURCE is what the artifact was built from. Both run on the example, and then on new inputs with similar values.
    If they differ, the exit status is 1, and the first launch that goes wrong is named. So is the first NaN.

    For a quantised artifact, --inputs takes all that --calibrate does, and --by tries each rounded layer alone.
    """
    path = find_artifact(path)
    with redirect_stdout(sys.stderr), show_progress(quiet=by is None) as progress:  # the model may print
        result = verify(
            source,
            path,
            function=function,
            inputs=inputs,
            trials=trials,
            seed=seed,
            tolerance=tolerance,
            dtype=dtype,
            threads=threads,
            by=by,
            progress=progress,
        )
    if as_json:
        print_json(result)
    else:
        print_verification(result)
    if not result.passed:
        raise click.exceptions.Exit(1)
