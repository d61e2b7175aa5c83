"""Reads the line of each address from a `.debug_line` section of DWARF 2 or 3, as ptxas writes it."""

import struct
from collections.abc import Iterator

_EXTENDED, _COPY, _ADVANCE_PC, _ADVANCE_LINE, _CONSTANT_ADD_PC, _FIXED_ADVANCE_PC = 0, 1, 2, 3, 8, 9
_END_SEQUENCE = 1
_HEADER = struct.Struct("<IHIBBbBB")


def first_sequence(section: bytes) -> Iterator[tuple[int, int]]:
    """Yields the addresses and lines of the first function, which starts at address 0."""
    length, version, header_bytes, step, _, line_base, line_range, opcode_base = _HEADER.unpack_from(section)
    if version > 3:
        raise ValueError(f"its line table is DWARF {version}")
    operand_counts = section[_HEADER.size - 1 :]
    program = iter(section[10 + header_bytes : 4 + length])
    address, line = 0, 1
    for opcode in program:
        if opcode >= opcode_base:
            steps, lines = divmod(opcode - opcode_base, line_range)
            address, line = address + steps * step, line + line_base + lines
            yield address, line
        elif opcode == _COPY:
            yield address, line
        elif opcode == _ADVANCE_PC:
            address += _leb128(program) * step
        elif opcode == _ADVANCE_LINE:
            line += _leb128(program, signed=True)
        elif opcode == _CONSTANT_ADD_PC:
            address += (255 - opcode_base) // line_range * step
        elif opcode == _FIXED_ADVANCE_PC:
            address += next(program) + 256 * next(program)
        elif opcode == _EXTENDED:
            if [next(program) for _ in range(_leb128(program))] == [_END_SEQUENCE]:
                return
        else:
            for _ in range(operand_counts[opcode]):
                _leb128(program)


def _leb128(data: Iterator[int], signed: bool = False) -> int:
    number, shift = 0, 0
    for byte in data:
        number, shift = number | (byte & 127) << shift, shift + 7
        if byte < 128:
            return number - (1 << shift) if signed and byte & 64 else number
    raise ValueError("its line table ends inside a number")
