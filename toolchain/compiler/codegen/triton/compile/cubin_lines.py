"""Gives a cubin the model's lines, and lists the statement of each of its instructions.

The cache holds cubins with the lines of the generated source and no path, so it serves every model and survives an edit
that only shifts lines. Each build rewrites that line table. The machine code stays as it is.
"""

import re
import struct
from bisect import bisect_right
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from toolchain.artifact.addresses import SHARED
from toolchain.artifact.instructions import CubinTable
from toolchain.compiler.codegen.backend import CubinLines
from toolchain.compiler.codegen.build import cache, dwarf
from toolchain.compiler.codegen.build.elf import Elf
from toolchain.compiler.codegen.build.line_program import first_sequence
from toolchain.compiler.codegen.triton.compile.variants import Variant
from toolchain.compiler.ir.loops import Load, Store
from toolchain.runtime.probe import sass
from toolchain.trace.record.record import LaunchRecord, Provenance

_LINES = ".debug_line"
# The generated source's lines, the PTX as text, and each instruction's line of that, which would double a cubin's size.
_DROPPED = re.compile(r"(\.rela?)?\.(debug_line|nv_debug_line_sass|nv_debug_ptx_txt.*)")

Place = tuple[str, int]  # a file and a line
T = TypeVar("T")


def model_lines(record: Provenance, launch: LaunchRecord) -> Callable[[int], Place] | None:
    """Returns the line of each statement. What has none, such as the kernel's set-up, gets the launch's."""
    if (default := record.line(launch)) is None:
        return None
    frames = [record.statement_line(launch, position) or default for position in range(len(launch.statements))]
    places = {position: (frame.file, frame.line) for position, frame in enumerate(frames)}
    return lambda position: places.get(position, (default.file, default.line))


def with_lines(
    variant: Variant, place_of: Callable[[int], Place] | None, capability: int
) -> tuple[Variant, CubinLines | None]:
    """Returns the variant with the cubin to ship, which has no lines if `place_of` is None, and its table."""
    image, text = variant.cubin.path.read_bytes(), f".text.{variant.entry}"
    if not image.startswith(b"\x7fELF") or not (elf := Elf(image)).read(_LINES):
        return variant, None
    runs = _statement_runs(elf, text, variant.source.statements_by_line(), capability)
    contents = {name: b"" for name in elf.numbers if _DROPPED.fullmatch(name)}
    if place_of:
        contents |= _line_sections(elf, {start: place_of(owner) for start, owner in runs.items()}, len(elf.read(text)))
    shipped = elf.with_resized_sections(contents)
    path = cache.get_or_make("shipped-cubins", cache.content_key(shipped), ".cubin", lambda to: to.write_bytes(shipped))
    placed = Elf(shipped)
    code, items = placed.sections[placed.numbers[text]], list(enumerate(variant.kernel.items))
    table = CubinTable(
        image=(0, len(shipped)),
        code=(code.offset, code.offset + code.size),
        starts=list(runs),
        owners=list(runs.values()),
        loads=[position for position, item in items if isinstance(item, Load)],
        stores=[position for position, item in items if isinstance(item, Store)],
        uses_library=variant.library is not None,
    )
    return replace(variant, cubin=replace(variant.cubin, path=path)), CubinLines(shipped, table)


def _statement_runs(elf: Elf, text: str, statements: Mapping[int, int], capability: int) -> dict[int, int]:
    """Returns the statement from each offset on. A subroutine, as for a division, is its first caller's."""
    subroutines = sorted(f.address for f in elf.functions() if f.section == elf.numbers[text] and f.address)
    rows = {0: SHARED}
    for offset, line in first_sequence(elf.read(_LINES)):
        if line and not (subroutines and offset >= subroutines[0]):
            rows[offset] = statements.get(line, SHARED)
    callers = {target: offset for offset, target in reversed(list(sass.calls(elf.read(text), capability)))}
    starts = list(rows)

    def called_for(subroutine: int) -> int:
        if (call := callers.get(subroutine)) is None:
            return SHARED
        if call < subroutines[0]:
            return rows[starts[bisect_right(starts, call) - 1]]
        return called_for(subroutines[bisect_right(subroutines, call) - 1])

    return _changes(rows | {start: called_for(start) for start in subroutines})


def _line_sections(elf: Elf, places: Mapping[int, Place], end: int) -> dict[str, bytes]:
    """Returns a line table, and the relocation that puts the kernel's address into it."""
    rows = [dwarf.Row(start, *place) for start, place in _changes(places).items()]
    program, address_at = dwarf.relocatable_lines(rows, end)
    name = next(name for name in (f".rela{_LINES}", f".rel{_LINES}") if elf.read(name))
    first = elf.read(name)[: elf.sections[elf.numbers[name]].entry_size]
    return {_LINES: program, name: struct.pack("<Q", address_at) + first[8:]}


def _changes(runs: Mapping[int, T]) -> dict[int, T]:
    return {start: value for (start, value), before in zip(runs.items(), [None, *runs.values()]) if value != before}
