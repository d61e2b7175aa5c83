"""`tc doctor`: what this machine can build and run, and what to install for the rest."""

import click

from toolchain.cli.arguments import json_option
from toolchain.cli.render.output import Printer, print_json
from toolchain.compiler.diagnosis import Status
from toolchain.tools.doctor import doctor

_STYLES = {Status.OK: "green", Status.ABSENT: "dim", Status.WARNING: "yellow", Status.PROBLEM: "bold red"}


@click.command("doctor")
@json_option
def command(as_json: bool) -> None:
    """Check the compiler, the processor, the GPU and the libraries.

    The exit status is 1 if there is a problem. What is optional and absent, such as a GPU, is no problem.
    """
    result = doctor()
    if as_json:
        print_json(result)
    else:
        out = Printer()
        for check in result.checks:
            out.line((f"{check.status:9}", _STYLES[check.status]), (f"{check.name:14}", "bold"), check.detail)
            for line in check.advice.splitlines():
                out.paragraph(line, " " * 23, "dim")
    if not result.passed:
        raise click.exceptions.Exit(1)
