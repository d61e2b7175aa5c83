"""`python -m tests.manual PAGE...`: runs the `sh` and `python` blocks of each page, in order.

A page starts in a scratch folder that holds `samples/`. Its Python blocks share their variables, and each shell block
has a shell of its own. A block under a line `<!-- not run: why -->` is left out.
"""

import contextlib
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
_BLOCK = re.compile(r"^(<!-- not run: \S.* -->\n)?```(\w*)\n((?:.*\n)*?)```$", re.MULTILINE)


def blocks(page):
    """(line, language, code) of those that run."""
    text = page.read_text()
    return [
        (text.count("\n", 0, block.start(3)), block[2], block[3])
        for block in _BLOCK.finditer(text)
        if not block[1] and block[2] in ("sh", "python")
    ]


def programs_on_path(folder):
    """An environment whose `tc` and `python` are this checkout and this interpreter, however they were started."""
    tc = "-P -c 'from toolchain.cli.main import main; main(prog_name=\"tc\")'"
    for name, arguments in (("tc", tc), ("python", "")):
        (folder / name).write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} {arguments} "$@"\n')
        (folder / name).chmod(0o755)
    path = os.pathsep.join([str(folder), os.path.dirname(sys.executable), os.environ["PATH"]])
    return {**os.environ, "PATH": path, "PYTHONPATH": str(ROOT), "BROWSER": "true"}


def run_page(page):
    variables = {"__name__": "__main__"}
    with tempfile.TemporaryDirectory() as programs, tempfile.TemporaryDirectory() as work, contextlib.chdir(work):
        environment = programs_on_path(Path(programs))
        shutil.copytree(ROOT / "samples", "samples")
        for line, language, code in blocks(page):
            print(f"--- {page}:{line}", flush=True)
            if language == "python":
                exec(compile("\n" * line + code, str(page), "exec"), variables)
            elif subprocess.run(["bash", "-eux", "-c", code], env=environment, stdin=subprocess.DEVNULL).returncode:
                sys.exit(f"the block at {page}:{line} failed")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run_page(Path(name).absolute())
