"""The text that `tc repro` prints."""

from toolchain.cli.render.output import Printer
from toolchain.tools.repro.result import ReproResult
from toolchain.trace import units


def print_repro(result: ReproResult) -> None:
    out = Printer()
    out.line((result.key, "bold cyan"))
    out.fields(
        [
            ("line", units.quoted_line(result.line)),
            ("call", f"{result.call} of {result.calls}; --call N picks another" if result.calls > 1 else ""),
            ("fails", (result.failure or "").partition("\n")[0]),
        ],
        "  ",
    )
    out.line(f"Wrote {result.folder}, {units.size(result.bytes)}. To run, check and time its {result.kernel}:")
    out.line(f"  {result.command}")
