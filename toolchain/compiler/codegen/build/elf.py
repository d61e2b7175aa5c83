"""Reads the sections and symbols of a 64-bit little-endian ELF file, and replaces those that are never loaded."""

import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

_SECTION = struct.Struct("<IIQQQQIIQQ")
_SYMBOL = struct.Struct("<IBBHQQ")
_SECTION_TABLE_AT, _SECTION_COUNT_AT = 0x28, 0x3C  # in the file's header; the index of the names follows the count
_PROGBITS, _NOTE, _NOBITS, _FUNCTION, _LOADED = 1, 7, 8, 2, 2
_SEGMENT_TABLE_AT = 0x20
_HEADER_BYTES, _SEGMENT_BYTES, _SEGMENT_COUNT_AT = 64, 56, 0x38


class Section(NamedTuple):
    name: int  # an offset in the table of section names
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


class Function(NamedTuple):
    name: str
    address: int  # in an object file, from the start of its section
    size: int
    section: int
    number: int  # in the symbol table


class Elf:
    def __init__(self, image: bytes) -> None:
        self._image = image
        (table,) = struct.unpack_from("<Q", image, _SECTION_TABLE_AT)
        count, self._names = struct.unpack_from("<HH", image, _SECTION_COUNT_AT)
        self.sections = [Section(*_SECTION.unpack_from(image, table + k * _SECTION.size)) for k in range(count)]
        names = self._contents(self.sections[self._names])
        self.numbers = {_string(names, section.name): number for number, section in enumerate(self.sections)}

    def _contents(self, section: Section) -> bytes:
        return self._image[section.offset : section.offset + section.size]

    def read(self, name: str) -> bytes:
        """Returns a section's contents, which are empty if the file has no such section."""
        return self._contents(self.sections[self.numbers[name]]) if name in self.numbers else b""

    def functions(self) -> list[Function]:
        """Returns the functions that the file defines."""
        names = self.read(".strtab")
        return [
            Function(_string(names, name), address, size, section, number)
            for number, (name, info, _, section, address, size) in enumerate(_SYMBOL.iter_unpack(self.read(".symtab")))
            if info & 15 == _FUNCTION and section
        ]

    def renamed_symbols(self, names: Mapping[int, str]) -> dict[str, bytes]:
        """Returns the symbol table and its strings, with new names for the symbols of these numbers."""
        symbols, strings = bytearray(self.read(".symtab")), bytearray(self.read(".strtab"))
        for number, name in names.items():
            struct.pack_into("<I", symbols, number * _SYMBOL.size, len(strings))
            strings += name.encode() + b"\0"
        return {".symtab": bytes(symbols), ".strtab": bytes(strings)} if names else {}

    def with_sections(self, contents: Mapping[str, bytes]) -> bytes:
        """Returns the file with these sections added or replaced. Only one that keeps its size may be a loaded one."""
        image, sections = bytearray(self._image), list(self.sections)
        names = self._contents(sections[self._names])

        def placed(section: Section, data: bytes) -> Section:
            if len(data) != section.size:
                image.extend(bytes(-len(image) % 8))
                section = section._replace(offset=len(image), size=len(data))
            image[section.offset : section.offset + len(data)] = data
            return section

        for name, data in contents.items():
            if name in self.numbers:
                sections[self.numbers[name]] = placed(sections[self.numbers[name]], data)
            else:
                sections.append(placed(Section(len(names), _PROGBITS, 0, 0, 0, 0, 0, 0, 4, 0), data))
                names += name.encode() + b"\0"
        sections[self._names] = placed(sections[self._names], names)
        return _with_section_table(image, sections)

    def with_resized_sections(self, contents: Mapping[str, bytes]) -> bytes:
        """Returns the file with other contents in these sections, which no segment holds. What follows each moves."""
        image, sections = bytearray(self._image), list(self.sections)
        (count,) = struct.unpack_from("<H", image, _SEGMENT_COUNT_AT)
        tables = list(struct.unpack_from("<QQ", image, _SEGMENT_TABLE_AT))  # of the segments and of the sections
        segments = [struct.unpack_from("<Q", image, tables[0] + k * _SEGMENT_BYTES + 8)[0] for k in range(count)]
        alignment = max(8, *(section.alignment for section in sections if section.type != _NOBITS))
        for name, data in contents.items():
            old = sections[self.numbers[name]]
            padded, end = data + bytes((old.size - len(data)) % alignment), old.offset + old.size
            image[old.offset : end] = padded
            shift = len(padded) - old.size
            tables, segments = ([at + shift if at >= end else at for at in offsets] for offsets in (tables, segments))
            for k, section in enumerate(sections):
                if (section.offset, section.size) == (old.offset, old.size):  # two sections may share their bytes
                    sections[k] = section._replace(size=len(data))
                elif section.offset >= end:
                    sections[k] = section._replace(offset=section.offset + shift)
        struct.pack_into("<QQ", image, _SEGMENT_TABLE_AT, *tables)
        for k, offset in enumerate(segments):
            struct.pack_into("<Q", image, tables[0] + k * _SEGMENT_BYTES + 8, offset)
        for k, section in enumerate(sections):
            _SECTION.pack_into(image, tables[1] + k * _SECTION.size, *section)
        return bytes(image)

    def without_code(self) -> bytes:
        """Returns the file as a separate debug file has it: the loaded sections keep their addresses, and are empty."""
        (segments,) = struct.unpack_from("<H", self._image, _SEGMENT_COUNT_AT)
        image, sections = bytearray(self._image[: _HEADER_BYTES + segments * _SEGMENT_BYTES]), self.sections[:1]
        for section in self.sections[1:]:
            if section.flags & _LOADED and section.type != _NOTE:
                sections.append(section._replace(type=_NOBITS))
                continue
            image.extend(bytes(-len(image) % 8))
            sections.append(section._replace(offset=len(image)))
            image += self._contents(section)
        return _with_section_table(image, sections)


def _with_section_table(image: bytearray, sections: Sequence[Section]) -> bytes:
    image.extend(bytes(-len(image) % 8))
    struct.pack_into("<Q", image, _SECTION_TABLE_AT, len(image))
    struct.pack_into("<H", image, _SECTION_COUNT_AT, len(sections))
    return bytes(image) + b"".join(_SECTION.pack(*section) for section in sections)


def _string(table: bytes, offset: int) -> str:
    return table[offset : table.index(0, offset)].decode(errors="replace")
