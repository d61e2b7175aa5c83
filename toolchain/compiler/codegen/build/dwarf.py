"""Writes the least DWARF 4 by which `perf`, `gdb` and `addr2line` lead from an address to a function and a line."""

import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

# Abbreviation 1 is a compilation unit with children: name, language, low_pc, high_pc and stmt_list.
# Abbreviation 2 is a subprogram: name, low_pc and high_pc.
_ABBREVIATIONS = bytes.fromhex("01 11 01 0308 130b 1101 1207 1017 0000  02 2e 00 0308 1101 1207 0000  00")
_LANGUAGE_C99 = 12
# Instruction length, operations in each, is_stmt, line base, line range, opcode base, the opcodes' operand counts.
_LINE_PARAMETERS = bytes([1, 1, 1, 0, 1, 13, 0, 1, 1, 1, 1, 0, 0, 0, 1, 0, 0, 1])
_PTXAS_PARAMETERS = bytes([1, 1, 251, 14, 10, 0, 1, 1, 1, 1, 0, 0, 0, 1])  # DWARF 2 has no count of operations
_COPY, _ADVANCE_PC, _ADVANCE_LINE, _SET_FILE = (bytes([code]) for code in (1, 2, 3, 4))
_SET_ADDRESS, _END_SEQUENCE = bytes([0, 9, 2]), bytes([0, 1, 1])


class Row(NamedTuple):
    """The code from this address up to the next row's comes from this line."""

    address: int
    file: str
    line: int


class Subprogram(NamedTuple):
    name: str
    address: int
    size: int


class Unit(NamedTuple):
    """A contiguous piece of code."""

    rows: Sequence[Row]  # by rising address
    end: int
    subprograms: Sequence[Subprogram]


def debug_sections(units: Sequence[Unit]) -> dict[str, bytes]:
    info, lines = bytearray(), bytearray()
    for unit in units:
        info += _unit_info(unit, len(lines))
        lines += _line_program(unit)
    return {".debug_abbrev": _ABBREVIATIONS, ".debug_info": bytes(info), ".debug_line": bytes(lines)} if units else {}


def relocatable_lines(rows: Sequence[Row], end: int) -> tuple[bytes, int]:
    """Returns a line table alone, in the form that ptxas gives it, and where in it the first row's address lies."""
    paths = [os.path.split(file) for file in dict.fromkeys(row.file for row in rows)]
    folders = {folder: k for k, folder in enumerate(dict.fromkeys(folder or "." for folder, _ in paths), 1)}
    files = b"".join(_string(name) + _leb128(folders[folder or "."]) + bytes(2) for folder, name in paths)
    header = _PTXAS_PARAMETERS + b"".join(map(_string, folders)) + b"\0" + files + b"\0"
    start = struct.pack("<H", 2) + _with_length(header)
    return _with_length(start + _rows(rows, end)), 4 + len(start) + len(_SET_ADDRESS)


def _unit_info(unit: Unit, line_program: int) -> bytes:
    start = unit.rows[0].address
    body = struct.pack("<HIB", 4, 0, 8) + b"\1" + _string(unit.rows[0].file)
    body += struct.pack("<BQQI", _LANGUAGE_C99, start, unit.end - start, line_program)
    for name, address, size in unit.subprograms:
        body += b"\2" + _string(name) + struct.pack("<QQ", address, size)
    return _with_length(body + b"\0")


def _line_program(unit: Unit) -> bytes:
    files = dict.fromkeys(row.file for row in unit.rows)
    header = _LINE_PARAMETERS + b"\0" + b"".join(_string(file) + bytes(3) for file in files) + b"\0"
    return _with_length(struct.pack("<H", 4) + _with_length(header) + _rows(unit.rows, unit.end))


def _rows(rows: Sequence[Row], end: int) -> bytes:
    """Files are numbered in the order in which the rows name them."""
    files = {file: number for number, file in enumerate(dict.fromkeys(row.file for row in rows), 1)}
    address, line = rows[0].address, 1
    program = bytearray(_SET_ADDRESS + struct.pack("<Q", address))
    for row in rows:
        program += _SET_FILE + _leb128(files[row.file]) + _ADVANCE_PC + _leb128(row.address - address)
        program += _ADVANCE_LINE + _leb128(row.line - line) + _COPY
        address, line = row.address, row.line
    return bytes(program + _ADVANCE_PC + _leb128(end - address) + _END_SEQUENCE)


def _with_length(data: bytes) -> bytes:
    return struct.pack("<I", len(data)) + data


def _string(text: str) -> bytes:
    return os.fsencode(text).replace(b"\0", b"") + b"\0"


def _leb128(number: int) -> bytes:
    """The signed form, which for a number that is not negative also reads as the unsigned one."""
    digits = bytearray()
    while not -64 <= number < 64:
        digits.append(number & 127 | 128)
        number >>= 7
    return bytes([*digits, number & 127])
