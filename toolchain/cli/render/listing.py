"""Prints the model's source with launches and time in the margin."""

from collections.abc import Sequence

from toolchain.cli.render import units
from toolchain.cli.render.output import Printer
from toolchain.trace.query.annotated_source import Listing, Margin
from toolchain.trace.query.build_view import Document

_LISTED_HANDLES = 4


def describe_listing(listing: Listing, timed: bool) -> Document:
    def line(number: int, text: str) -> Document:
        margin = listing.margins.get(number, Margin())
        times = {"time_us": margin.time_us, "own_time_us": margin.own_time_us} if timed else {}
        return {"line": number, "text": text, "launches": margin.launches, "own": margin.is_own, **times}

    return {"file": listing.file, "found": listing.found, "lines": [line(*pair) for pair in listing.lines.items()]}


def print_listings(out: Printer, files: Sequence[Document], total_us: float | None) -> None:
    for file in files:
        out.line((file["file"], "bold green"))
        if not file["found"]:
            advice = "so only the lines that the build quotes are shown. --source-root says where to look."
            out.paragraph(f"The file is not here, or has changed since the build, {advice}", style="dim")
        _print_lines(out, file["lines"], total_us)
        out.line()
    timing = " A fused launch's time is split by estimated cost." if total_us is not None else ""
    out.paragraph(f"The margin has launches by handle. > marks a line that only calls others.{timing}", style="dim")


def _print_lines(out: Printer, lines: Sequence[Document], total_us: float | None) -> None:
    margins = [_margin(line, total_us) for line in lines]
    widths = [max(map(len, column)) for column in zip(*margins)]
    previous = None
    for line, margin in zip(lines, margins):
        if previous is not None and line["line"] > previous + 1:
            out.line((" ".join(" " * width for width in widths) + " ...", "dim"))
        *figures, number = (cell.rjust(width) for cell, width in zip(margin, widths))
        mark = ">" if line["launches"] and not line["own"] else "|"
        out.line(
            (" ".join(figures), "cyan" if line["own"] else "dim"),
            (f" {number} {mark} ", "dim"),
            (line["text"].expandtabs(4), "" if line["launches"] else "dim"),
        )
        previous = line["line"]


def _margin(line: Document, total_us: float | None) -> list[str]:
    cells = [units.handles(line["launches"], _LISTED_HANDLES) + " ", str(line["line"])]
    if total_us is None:
        return cells
    timed = [units.duration(line["time_us"]), f"{line['time_us'] / (total_us or 1):.1%} "]
    return (timed if line["launches"] else ["", ""]) + cells
