"""`tc verify`: does the artifact compute what the eager model does?"""

from __future__ import annotations

import shlex
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from toolchain.cli.arguments import (
    FILE,
    FLOAT_DTYPES,
    artifact_argument,
    find_artifact,
    json_option,
    optional_record,
    threads_option,
    verbose_option,
)
from toolchain.cli.documents import Document, describe_launch
from toolchain.cli.profiling import starting_inputs
from toolchain.cli.render import units
from toolchain.cli.render.output import Column, Printer, harmless, print_json
from toolchain.errors import ToolchainError
from toolchain.runtime.model import Model, load
from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import Provenance, headline_frame

if TYPE_CHECKING:
    from toolchain.compiler.verification.eager import Eager
    from toolchain.compiler.verification.trials import Trial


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
    If they differ, the exit status is 1, and the first launch that goes wrong is named. So is the first NaN.
    """
    path = find_artifact(path)
    with load(path, threads) as model, redirect_stdout(sys.stderr):
        example = starting_inputs(model.artifact, inputs)
        from toolchain.compiler.verification.eager import load_eager
        from toolchain.compiler.verification.trials import default_tolerance, verify

        eager = load_eager(source, model.manifest, example, dtype)
        limit = default_tolerance(model.manifest, eager) if tolerance is None else tolerance
        results = list(verify(model, eager, example, trials, seed, limit))
        failed = [k for k, trial in enumerate(results) if trial.status == "failed"]
        suspect = failed or [k for k, trial in enumerate(results) if any(output.nans for output in trial.outputs)]
        culprit = None
        if suspect and (results[suspect[0]].outputs or results[suspect[0]].raised):
            if model.manifest.state_bytes:
                eager = load_eager(source, model.manifest, example, dtype)
            culprit = _culprit(model, eager, results[: suspect[0] + 1], limit)

    passed = not failed
    document = {
        "artifact": str(path),
        "source": source,
        "passed": passed,
        "trials": [_describe_trial(trial) for trial in results],
        "culprit": culprit,
    }
    if as_json:
        print_json(document)
    else:
        _print(document)
    if not passed:
        raise click.exceptions.Exit(1)


def _describe_trial(trial: Trial) -> Document:
    fields = {name: getattr(trial, name) for name in ("name", "sizes", "status", "note")}
    return fields | {"outputs": [asdict(output) for output in trial.outputs]}


def _culprit(model: Model, eager: Eager, trials: Sequence[Trial], tolerance: float) -> Document | None:
    """The verdict stands even if no launch can be blamed."""
    from toolchain.compiler.verification.blame import blame

    record, launches = optional_record(model.artifact), model.manifest.launches
    try:
        found = blame(model, eager, record, trials, tolerance)
    except ToolchainError as error:
        click.echo(f"warning: the first wrong launch was not found: {harmless(str(error))}", err=True)
        return None
    if found is None:
        return None
    launch = describe_launch(model.manifest, launches[found.handle - 1], record)
    return {
        "trial": trials[-1].name,
        **{name: launch[name] for name in ("key", "module", "line")},
        **asdict(found),
        "unchecked": [launches[handle - 1].key for handle in found.unchecked],
        "lines": [asdict(frame) for frame in _lines(record, found.handle)] if record else [],
    }


def _lines(record: Provenance, handle: int) -> list[Frame]:
    frames = (headline_frame(node.stack) for node, _ in record.shares(record.launch(handle)))
    return list(dict.fromkeys(filter(None, frames)))


def _print(document: Document) -> None:
    path, passed, trials = document["artifact"], document["passed"], document["trials"]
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
    if culprit := document["culprit"]:
        _print_culprit(out, culprit, path)
    out.line((f"{path} {'matches' if passed else 'does not match'} eager.", "green" if passed else "red"))
    if not passed:
        out.paragraph("SOURCE, its weights, and --dtype if there was one, must be those of the build.", style="dim")


def _print_culprit(out: Printer, culprit: Document, path: str) -> None:
    what = "NaN" if culprit["kind"] == "nan" else "wrong launch"
    out.heading(f"First {what}, on the {culprit['trial']}")
    read = culprit["input_error"]
    out.fields(
        [
            ("launch", culprit["key"]),
            ("module", units.module(culprit["module"])),
            *(
                ("also" if k else "line", f"{units.place(line)}  {line['text']}")
                for k, line in enumerate(culprit["lines"])
            ),
            ("node", culprit["node"] or ""),
            ("fault", culprit["detail"]),
            ("its inputs", "" if read is None else f"are within {read:.1e} of eager's"),
            (
                "or else",
                ", ".join(culprit["unchecked"]) + ", which eager has no value for" * bool(culprit["unchecked"]),
            ),
            *(("note", note) for note in culprit["notes"]),
            ("next", f"tc provenance {culprit['key']} {shlex.quote(path)}"),
        ],
        "  ",
    )
    out.line()
