"""The text that `tc verify` prints."""

import shlex
from collections.abc import Iterator

from toolchain.cli.render.output import Column, Printer
from toolchain.cli.render.quantization import print_ranking
from toolchain.tools.verify.result import Culprit, Trial, VerifyResult
from toolchain.trace import units

_STATUS_WORDS = {"passed": "ok", "failed": "FAILED", "skipped": "skipped"}
_COLUMNS = (
    Column("", style="bold"),
    Column("inputs"),
    Column("output"),
    Column("error", right=True),
    Column("limit", right=True),
    Column("", wraps=True),
)


def print_verification(result: VerifyResult) -> None:
    out = Printer()
    out.table(_COLUMNS, [row for trial in result.trials for row in _rows(trial)])
    if result.culprit:
        _print_culprit(out, result.culprit, result.artifact)
    if result.ranking:
        print_ranking(out, result.ranking)
    if result.passed:
        within = f", within the limit for {result.quantize}" if result.quantize not in (None, "int8") else ""
        out.line((f"{result.artifact} matches eager{within}.", "green"))
    else:
        out.line((f"{result.artifact} does not match eager.", "red"))
        out.paragraph("SOURCE, its weights, and --dtype if there was one, must be those of the build.", style="dim")
        if result.quantize and not result.ranking:
            out.paragraph(
                f"--by module ranks the layers by the error that --quantize {result.quantize} causes in each, which "
                "adds up from layer to layer. The build's --keep-float or --max-error spares some."
            )
        if result.quantize in ("w8a8", "fp8") and result.quantization and result.quantization.calibration_calls:
            out.paragraph("Values beyond those of its calibration are clipped: give --inputs that are like those.")


def _rows(trial: Trial) -> Iterator[list[str]]:
    name = f"{trial.function}: {trial.name}" if trial.function else trial.name
    name = " ".join([name, *(f"{symbol}={size}" for symbol, size in trial.sizes.items())])
    if not trial.outputs:
        yield [_STATUS_WORDS[trial.status], name, "", "", "", trial.note]
    for output in trial.outputs:
        error = "" if output.error is None else f"{output.error:.1e}"
        limit = f"{output.tolerance:.1e}".replace(".0e", "e") if output.tolerance else "0"
        yield ["ok" if output.passed else "FAILED", name, output.name, error, limit, output.note]


def _print_culprit(out: Printer, culprit: Culprit, path: str) -> None:
    what = "NaN" if culprit.kind == "nan" else "wrong launch"
    out.heading(f"First {what}, on the {culprit.trial}")
    fields = [("launch", culprit.key), ("module", units.module(culprit.module))]
    fields += [("also" if k else "line", units.quoted_line(line)) for k, line in enumerate(culprit.lines)]
    fields += [("node", culprit.node or ""), ("fault", culprit.detail)]
    if culprit.input_error is not None:
        fields.append(("its inputs", f"are within {culprit.input_error:.1e} of eager's"))
    if culprit.unchecked:
        fields.append(("or else", f"{', '.join(culprit.unchecked)}, which eager has no value for"))
    fields += [("note", note) for note in culprit.notes]
    fields.append(("next", f"tc provenance {culprit.key} {shlex.quote(path)}"))
    out.fields(fields, "  ")
    out.line()
