"""The causes of a slowdown, as `tc diff` and `tc check` print them."""

from collections.abc import Sequence

from toolchain.cli.render import markdown
from toolchain.cli.render.output import Printer
from toolchain.trace import units
from toolchain.trace.query.causes import Cause


def print_causes(out: Printer, causes: Sequence[Cause]) -> None:
    if causes:
        out.heading("Causes, costliest first")
    for cause in causes:
        out.line((_cost(cause), "red"), "  ", (units.quoted_line(cause.line), "green"))
        out.fields(
            [("cause", cause.reason), ("in", units.launches(cause.keys)), ("advice", cause.advice or "")], "    "
        )


def causes_markdown(causes: Sequence[Cause]) -> list[str]:
    rows = [
        [
            _cost(cause),
            markdown.code(units.quoted_line(cause.line)),
            markdown.text(cause.reason),
            markdown.text(cause.advice or ""),
        ]
        for cause in causes
    ]
    return ["**Causes**", "", *markdown.table(["cost", "line", "cause", "advice"], rows)] if rows else []


def _cost(cause: Cause) -> str:
    if cause.lost_us is None:
        return f"about {cause.slowdown:+.0%}"
    return f"+{units.duration(cause.lost_us)} ({cause.slowdown:+.0%})"
