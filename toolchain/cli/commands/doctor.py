"""`tc doctor`: what this machine can build and run, and what to install for the rest."""

import sys

import click

from toolchain.cli.arguments import json_option
from toolchain.cli.render.output import Printer, print_json
from toolchain.compiler.diagnosis import Status, diagnose

_STYLES = {Status.OK: "green", Status.ABSENT: "dim", Status.WARNING: "yellow", Status.PROBLEM: "bold red"}


@click.command("doctor")
@json_option
def command(as_json: bool) -> None:
    """Check the compiler, the processor, the GPU and the libraries.

    The exit status is 1 if there is a problem. What is optional and absent, such as a GPU, is none.
    """
    findings = diagnose()
    passed = all(finding.status is not Status.PROBLEM for finding in findings)
    if as_json:
        print_json({"passed": passed, "checks": [finding._asdict() for finding in findings]})
    else:
        out = Printer()
        for name, status, detail, advice in findings:
            out.line((f"{status:9}", _STYLES[status]), (f"{name:14}", "bold"), detail)
            for line in advice.splitlines():
                out.paragraph(line, " " * 23, "dim")
    if not passed:
        sys.exit(1)
