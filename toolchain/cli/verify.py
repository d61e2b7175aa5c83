"""`tc verify`: does the artifact compute what the eager model does?"""

import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path

import click

from toolchain.cli.arguments import (
    FILE,
    FLOAT_DTYPES,
    artifact_argument,
    find_artifact,
    json_option,
    threads_option,
    verbose_option,
)
from toolchain.cli.documents import Document
from toolchain.cli.output import Column, Printer, print_json
from toolchain.cli.profiling import starting_inputs
from toolchain.runtime.model import load


@click.command("verify")
@click.argument("source")
@artifact_argument
@click.option("--inputs", type=FILE, help="Start from this file of inputs.  [default: the example]")
@click.option("--trials", type=click.IntRange(0), metavar="N", default=3, help="Sets of new inputs.  [default: 3]")
@click.option("--seed", type=click.IntRange(0, 2**63 - 1), metavar="N", default=0, help="Of the new inputs.")
@click.option("--tolerance", type=click.FloatRange(0), metavar="E", help="Relative L2 error.  [default: by dtype]")
@click.option("--dtype", type=FLOAT_DTYPES, help="As given to `tc build`.  [default: from the artifact]")
@threads_option
@verbose_option
@json_option
def command(
    source: str,
    path: Path | None,
    inputs: Path | None,
    trials: int,
    seed: int,
    tolerance: float | None,
    dtype: str | None,
    threads: int | None,
    as_json: bool,
) -> None:
    """Compare an artifact with eager PyTorch.

    SOURCE is what the artifact was built from. Both run on the example, and then on new inputs of like values.
    The exit status is 1 if they differ.
    """
    path = find_artifact(path)
    with load(path, threads) as model, redirect_stdout(sys.stderr):
        example = starting_inputs(model.artifact, inputs)
        from toolchain.compiler.verification import load_eager, verify

        eager = load_eager(source, model.manifest, example, dtype)
        results = [asdict(trial) for trial in verify(model, eager, example, trials, seed, tolerance)]

    passed = all(trial["status"] != "failed" for trial in results)
    if as_json:
        print_json({"artifact": str(path), "source": source, "passed": passed, "trials": results})
    else:
        _print(path, passed, results)
    if not passed:
        raise click.exceptions.Exit(1)


def _print(path: Path, passed: bool, trials: list[Document]) -> None:
    rows = []
    for trial in trials:
        name = " ".join([trial["name"], *(f"{symbol}={size}" for symbol, size in trial["sizes"].items())])
        if not trial["outputs"]:
            rows.append(
                [{"passed": "ok", "failed": "FAILED"}.get(trial["status"], "skipped"), name, "", "", "", trial["note"]]
            )
        for output in trial["outputs"]:
            error = "" if output["error"] is None else f"{output['error']:.1e}"
            limit = f"{output['tolerance']:.0e}" if output["tolerance"] else "0"
            rows.append(["ok" if output["passed"] else "FAILED", name, output["name"], error, limit, output["note"]])
    out = Printer()
    columns = [Column("", style="bold"), Column("inputs"), Column("output"), Column("error", right=True)]
    out.table([*columns, Column("limit", right=True), Column("", spills=True)], rows)
    out.line((f"{path} {'matches' if passed else 'does not match'} eager.", "green" if passed else "red"))
    errors = [output["error"] or 0 for trial in trials for output in trial["outputs"]]
    if not passed and min(errors, default=0) > 0.1:
        out.paragraph("Errors this large usually mean that the source's weights are not those of the build.")
    elif not passed:
        out.paragraph("SOURCE, and --dtype if there was one, must be those of the build.", style="dim")
