"""The text about `--quantize`: what a build did, and which layers the error comes from."""

import shlex
from collections.abc import Iterable, Iterator

from toolchain.artifact.manifest import KEPT_FOR_ERROR, QuantizationSummary
from toolchain.cli.render.output import Column, Printer
from toolchain.tools.verify.result import LayerError, Ranking
from toolchain.trace import units

_MOST_ROWS = 20


def keep_float_flags(names: Iterable[str]) -> str:
    return " ".join(f"--keep-float {shlex.quote(name)}" for name in names)


def quantization_fields(summary: QuantizationSummary | None) -> Iterator[tuple[str, str]]:
    if summary is None:
        return
    calibrated = f", calibrated on {units.counted(summary.calibration_calls, 'call')}"
    counts = f"{summary.quantized_layers} of {units.counted(summary.layers, 'layer')}"
    yield "quantised", counts + (calibrated if summary.calibration_calls else "")
    by_reason: dict[str, list[str]] = {}
    for layer in summary.float_layers:
        by_reason.setdefault(layer.reason, []).append(layer.name)
    spared = by_reason.pop(KEPT_FOR_ERROR, [])
    for reason, names in by_reason.items():
        yield "in float", f"{units.listed(names)}: {reason}"
    if spared:
        yield "spared", f"{units.counted(len(spared), 'layer')} for --max-error: {keep_float_flags(spared)}"
    if summary.max_error is not None and summary.error is not None:
        inputs = "the calibration inputs" if summary.calibration_calls else "the example"
        how = "measured" if summary.error_is_measured else "simulated"
        yield "error", f"{summary.error:.3g} as {how} on {inputs}, within --max-error {summary.max_error:g}"


def print_ranking(out: Printer, ranking: Ranking) -> None:
    out.heading(f"Output error by {ranking.by}, with each alone quantised ({units.counted(ranking.calls, 'call')})")
    columns = [Column("error", right=True), Column("share", right=True), Column("module", wraps=True)]
    rows = [_row(layer, ranking) for layer in ranking.layers[:_MOST_ROWS]]
    out.table([*columns, Column("line", style="green", wraps=True)], rows, "  ")
    if rest := ranking.layers[_MOST_ROWS:]:
        share = sum(layer.share for layer in rest)
        out.line((f"  and {len(rest)} more, with {share:.0%} in all, which --json lists", "dim"))
    out.paragraph(f"All together give {_error(ranking.error)} in this simulation.")
    if ranking.keep_float:
        out.paragraph(f"For {_error(ranking.error_if_kept)}, add to the build:")
        out.line(f"  {keep_float_flags(ranking.keep_float)}")
    out.line()


def _row(layer: LayerError, ranking: Ranking) -> list[str]:
    module = units.counted(len(layer.weights), "layer") if layer.module is None else units.module(layer.module)
    line = units.quoted_line(layer.line) if ranking.by == "line" else units.location(layer.line)
    return [_error(layer.error), f"{layer.share:.0%}", module, line]


def _error(error: float | None) -> str:
    return "NaN" if error is None else f"{error:.1e}"
