"""`python -m tests.listings`: renews the IR listings in docs/architecture.md from the page's own example.

A listing is the code block under a line `<!-- listing: STAGE -->`. With `STAGE N`, it has only the first N launches.
"""

import re
import runpy
import tempfile
from pathlib import Path

from tests.support import ROOT
from toolchain.compiler.codegen.cpp.backend import CppBackend
from toolchain.compiler.driver import plan_program
from toolchain.compiler.dump import Dump
from toolchain.compiler.export.export import export_program
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.options import Options

PAGE = ROOT / "docs" / "architecture.md"
LISTING = re.compile(r"^(<!-- listing: (\w+) ?(\d*) -->\n```\n).*?^```$", re.MULTILINE | re.DOTALL)


def printed_stages(page):
    """The text of each IR of the model that the page writes to net.py, built with the page's `--arch`."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "net.py")
        source.write_text(re.search(r"<<'END'\n(.*?)^END$", page, re.MULTILINE | re.DOTALL)[1])
        program = import_program(export_program(runpy.run_path(str(source))["model"]()))
        target = CppBackend(Options(arch=re.search(r"--arch (\w+)", page)[1])).target
        plan_program(program, target, Dump(Path(folder)))
        stages = {path.stem.partition("_")[2]: path.read_text() for path in Path(folder).glob("*.txt")}
    calls = (f"{node.name}: {node.result} = {node.op}({node.arguments})\n" for node in program.pre_grad)
    return stages | {"pre_grad": "".join(calls)}


def renewed(page):
    stages = printed_stages(page)

    def listing(match):
        head, stage, count = match.groups()
        text = stages[stage]
        if count:
            text = "".join(re.findall(r"^\S.*\n(?: .*\n)*", text, re.MULTILINE)[: int(count)])
        return f"{head}{text}```"

    return LISTING.sub(listing, page)


if __name__ == "__main__":
    PAGE.write_text(renewed(PAGE.read_text()))
