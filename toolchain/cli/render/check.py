"""The text and the Markdown that `tc check` prints."""

import click

from toolchain.cli.render import markdown
from toolchain.cli.render.causes import causes_markdown, print_causes
from toolchain.cli.render.output import Column, Printer
from toolchain.tools.check import Check, CheckResult
from toolchain.trace import units


def print_check(result: CheckResult) -> None:
    out = Printer()
    rows = [[_mark(check, "FAILED"), units.label(check.name), check.detail] for check in result.checks]
    out.table([Column("", style="bold"), Column(""), Column("", wraps=True)], rows)
    print_causes(out, result.causes)
    if result.config:
        out.line((f"Budgets from {result.config}", "dim"))
    verdict, style = ("passes", "green") if result.passed else ("fails", "red")
    out.line((f"{result.artifact} {verdict}.", style))


def print_check_markdown(result: CheckResult) -> None:
    verdict = "passes" if result.passed else "fails"
    rows = [
        [_mark(check, "**FAILED**"), units.label(check.name), markdown.text(check.detail)] for check in result.checks
    ]
    title = f"### tc check: {markdown.code(result.artifact, in_table=False)} {verdict}"
    click.echo("\n".join([title, "", *markdown.table(["", "check", "detail"], rows), *causes_markdown(result.causes)]))


def _mark(check: Check, failed: str) -> str:
    return "unsure" if check.inconclusive else "ok" if check.passed else failed
