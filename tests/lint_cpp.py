"""Checks the hand-written C++: `python -m tests.lint_cpp [--fix]`.

Every file must be as clang-format leaves it, and compile with no warnings. `--fix` formats the files in place. Builds
themselves ignore warnings, so that a user's newer compiler cannot break them.
"""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from toolchain.compiler.codegen.build import native
from toolchain.compiler.codegen.build.processors import available_processors
from toolchain.compiler.codegen.cpp.machines import MACHINES

PACKAGE = Path(__file__).parents[1] / "toolchain"
LIBRARY = PACKAGE / "compiler" / "codegen" / "cpp" / "library"
OPERATORS = PACKAGE / "compiler" / "frontend" / "opaque" / "vision"  # included by the code that calls them
# The library's vectors never cross a library's boundary, so the ABI of passing them does not matter. Its
# structures end with optional fields, which an initializer leaves out to make them zero.
WARNINGS = ("-Wall", "-Wextra", "-Werror", "-Wno-psabi", "-Wno-missing-field-initializers")
LIBRARY_TYPES = ("-DTC_REAL=float", "-DTC_STORED=int8_t", "-DTC_BITS=4", "-DTC_SHORT_SUMS=0")


def compile_commands(sources):
    """The kernel library is compiled once for each instruction set that needs no cross compiler."""
    common = [*native.find_compiler(), *native.BASE_FLAGS, *WARNINGS, "-fsyntax-only", f"-I{native.RUNTIME_FOLDER}"]
    for path in sources:
        if path.parent != LIBRARY:
            yield [*common, *(["-Wno-unused-function"] if path.parent == OPERATORS else []), path]
            continue
        for machine in MACHINES.values():
            if not machine.foreign:
                yield [*common, *machine.flags, *LIBRARY_TYPES, path]


def main(arguments):
    sources, headers = sorted(PACKAGE.rglob("*.cpp")), sorted(PACKAGE.rglob("*.h"))
    formatting = ["-i"] if arguments == ["--fix"] else ["--dry-run", "--Werror"]
    failed = subprocess.call([Path(sys.executable).with_name("clang-format"), *formatting, *sources, *headers])
    with ThreadPoolExecutor(available_processors()) as pool:
        statuses = list(pool.map(subprocess.call, compile_commands(sources)))
    return int(failed or any(statuses))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
