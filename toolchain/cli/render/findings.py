"""The findings, as `tc inspect` and `tc run --profile` print them."""

from collections.abc import Sequence

from toolchain.cli.render.output import Printer
from toolchain.trace import units
from toolchain.trace.profile.findings import Finding


def print_findings(out: Printer, findings: Sequence[Finding]) -> None:
    if findings:
        out.heading("Findings")
    for finding in findings:
        if finding.time_us is not None:
            cost = f"{units.duration(finding.time_us)}, {finding.share:.0%}"
        else:
            cost = f"about {finding.share:.0%} of the time"
        title = units.label(finding.kind) + (f" ({cost})" if finding.share else "")
        out.line((title, "yellow"), "  ", (units.quoted_line(finding.line), "green"))
        fields = [("cause", finding.message), ("in", units.launches(finding.keys)), ("advice", finding.advice)]
        out.fields(fields, "    ")
