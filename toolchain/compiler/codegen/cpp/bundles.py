"""Puts several kernels into one translation unit, since starting the compiler takes longer than most kernels do.

Each kernel keeps a namespace, a section and line numbers of its own, so its machine code can still be told apart.
"""

import re
from collections.abc import Iterable, Sequence

from toolchain.compiler.codegen.build.line_info import LINE_INFO_FLAGS, SOURCE_NAME, section_of
from toolchain.compiler.codegen.build.native import Job
from toolchain.compiler.codegen.cpp.source import LIBRARY, CppSource, kernel_flags

BUNDLE_LENGTH = 16_000  # characters: about eight usual kernels, so that a model still has work for several processors

_FUNCTION = re.compile(r'^(static|extern "C") ', re.MULTILINE)


def bundles(sources: Iterable[CppSource]) -> list[list[CppSource]]:
    """Returns the distinct kernels in groups. They follow the kernels' order, and depend on nothing else."""
    groups: list[list[CppSource]] = []
    room = 0
    for source in {source.symbol: source for source in sources}.values():
        if len(source.functions) > room:
            groups.append([])
            room = BUNDLE_LENGTH
        groups[-1].append(source)
        room -= len(source.functions)
    return groups


def bundle_job(sources: Sequence[CppSource]) -> Job:
    """In the object's line information, line 1 is the first of each kernel's `functions`."""
    preamble = dict.fromkeys(line for source in sources for line in source.preamble.splitlines(keepends=True))
    machine = sources[0].machine
    flags = (*kernel_flags(machine), *LINE_INFO_FLAGS)
    return Job("".join([*preamble, *map(_set_apart, sources)]), flags, (LIBRARY,), machine.foreign)


def _set_apart(source: CppSource) -> str:
    code = _FUNCTION.sub(rf'\1 __attribute__((section("{section_of(source.symbol)}"))) ', source.code(source.symbol))
    return f'namespace tc::kernels::{source.symbol}_code {{\n#line 1 "{SOURCE_NAME}"\n{code}}}\n'
