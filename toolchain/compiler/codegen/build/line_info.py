"""Reads which line of a generated kernel each byte of its machine code comes from.

Nearly every instruction belongs to an inlined library function, so the line is that of the call. `addr2line` finds it.
"""

import re
import shutil
import subprocess
from pathlib import Path

import msgspec

from toolchain.compiler.codegen.build import cache
from toolchain.compiler.codegen.build.elf import Elf

# Lines and inlined calls, and no types. They do not change the machine code. `addr2line` misreads version 5's files.
LINE_INFO_FLAGS = ("-gdwarf-4", "-g1")
SOURCE_NAME = "tc_kernel"  # the file name that a kernel's `#line` gives its own lines

_LINE = re.compile(rb"^" + SOURCE_NAME.encode() + rb":(\d+)", re.MULTILINE)


class ObjectLines(msgspec.Struct, frozen=True):
    """A kernel's section, in runs of bytes that come from one line. Offsets count from the entry function."""

    offsets: list[int]  # where each run starts, and last where the section ends
    lines: list[int]  # of each run; 0 is none


def section_of(entry: str) -> str:
    """Returns the section that holds all functions of the kernel with this entry."""
    return f".text.{entry}"


def object_lines(compiled: Path, entry: str, machine: str | None) -> ObjectLines | None:
    """Returns None if this machine has no binutils for `machine`. A profile's split is then an estimate."""
    program = shutil.which(f"{machine}-linux-gnu-addr2line" if machine else "addr2line")
    if program is None:
        return None

    def make(path: Path) -> None:
        path.write_bytes(msgspec.json.encode(_read(program, compiled, entry)))

    stored = cache.get_or_make("objects", cache.content_key("lines", compiled.name, entry), ".json", make)
    return msgspec.json.decode(stored.read_bytes(), type=ObjectLines | None)


def _read(program: str, compiled: Path, entry: str) -> ObjectLines | None:
    image = compiled.read_bytes()
    if not image.startswith(b"\x7fELF"):  # TC_CXXFLAGS may ask for link-time optimisation
        return None
    elf, section = Elf(image), section_of(entry)
    start = next((f.address for f in elf.functions() if (f.name, f.section) == (entry, elf.numbers.get(section))), None)
    if start is None:
        return None
    size = len(elf.read(section))
    command = [program, "--addresses", "--inlines", "--basenames", f"--section={section}", f"--exe={compiled}"]
    done = subprocess.run(command, input="\n".join(map(hex, range(size))).encode(), capture_output=True)
    answers = (b"\n" + done.stdout).split(b"\n0x")[1:]
    if done.returncode or len(answers) != size:
        return None
    offsets: list[int] = []
    lines: list[int] = []
    for offset, answer in enumerate(answers):
        line = int(found[1]) if (found := _LINE.search(answer)) else 0
        if lines[-1:] != [line]:
            offsets.append(offset - start)
            lines.append(line)
    return ObjectLines([*offsets, size - start], lines)
