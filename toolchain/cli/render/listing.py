"""Prints the model's source with launches and time in the margin."""

from collections.abc import Sequence

from toolchain.cli.render.output import Printer
from toolchain.trace import units
from toolchain.trace.query.annotated_source import SourceLine, SourceListing

_LISTED_HANDLES = 4


def print_listings(out: Printer, listings: Sequence[SourceListing], total_us: float | None) -> None:
    for listing in listings:
        out.line((listing.file, "bold green"))
        if not listing.found:
            advice = "so only the lines that the build quotes are shown. --source-root says where to look."
            out.paragraph(f"The file is not here, or has changed since the build, {advice}", style="dim")
        _print_lines(out, listing.lines, total_us)
        out.line()
    timing = " A fused launch's time is split by estimated cost." if total_us is not None else ""
    out.paragraph(f"The margin has launches by handle. > marks a line that only calls others.{timing}", style="dim")


def _print_lines(out: Printer, lines: Sequence[SourceLine], total_us: float | None) -> None:
    margins = [_margin(line, total_us) for line in lines]
    widths = [max(map(len, column)) for column in zip(*margins)]
    previous = None
    for line, margin in zip(lines, margins):
        if previous is not None and line.line > previous + 1:
            out.line((" ".join(" " * width for width in widths) + " ...", "dim"))
        *figures, number = (cell.rjust(width) for cell, width in zip(margin, widths))
        mark = ">" if line.launches and not line.own else "|"
        out.line(
            (" ".join(figures), "cyan" if line.own else "dim"),
            (f" {number} {mark} ", "dim"),
            (line.text.expandtabs(4), "" if line.launches else "dim"),
        )
        previous = line.line


def _margin(line: SourceLine, total_us: float | None) -> list[str]:
    """Returns the cells before a line's text: its time and share if there is a profile, its handles and its number."""
    cells = [units.handles(line.launches, _LISTED_HANDLES) + " ", str(line.line)]
    if total_us is None or line.time_us is None:
        return cells
    if not line.launches:
        return ["", "", *cells]
    return [units.duration(line.time_us), f"{line.time_us / (total_us or 1):.1%} ", *cells]
