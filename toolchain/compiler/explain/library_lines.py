"""Leads from the machine code in a CPU model's library back to the model.

Kernels compile under a hash, with no names or paths, so that they stay in the cache. After the link, this gives
their functions the kernels' names and the model's lines, and lists the statement at each address for the sampler.
"""

import hashlib
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from toolchain.artifact import members
from toolchain.artifact.addresses import RUNTIME, SHARED, AddressTable
from toolchain.compiler.codegen.backend import KernelCode, MachineLines
from toolchain.compiler.codegen.build import dwarf
from toolchain.compiler.codegen.build.elf import Elf, Function
from toolchain.trace.record.record import LaunchRecord, Provenance

_IN_KERNEL_LIBRARY = re.compile(r"_ZZ?NK?2tc7kernels")
_STATIC_FUNCTION = re.compile(r"_Z(?:N2tc7kernels\d+tc_kernel_[0-9a-f]+_code)?L(\d+)(.+)")
_BUILD_ID, _NOTE_HEADER_BYTES = ".note.gnu.build-id", 16


class _PlacedKernel(NamedTuple):
    name: str
    addresses: list[int]  # where each run of `statements` starts, and last where the kernel ends
    statements: Sequence[int | None]
    functions: dict[Function, str]  # with their new names


class AnnotatedLibrary(NamedTuple):
    image: bytes  # with the kernels' names. It holds no path, and is the same at every provenance level
    debug_file: bytes | None  # the model's lines, which `image` links to
    addresses: AddressTable | None


def annotate_library(image: bytes, code: Mapping[str, KernelCode], record: Provenance) -> AnnotatedLibrary:
    """The library's machine code stays as it is."""
    elf = Elf(image)
    functions = {function.name: function for function in elf.functions()}
    lines = {name: kernel.machine_lines for name, kernel in code.items() if kernel.machine_lines}
    if not lines or len(lines) < len(code) or any(found.entry not in functions for found in lines.values()):
        return AnnotatedLibrary(image, None, None)
    kernels = _placed(lines, functions, elf.functions())
    table = _address_table(kernels, elf.functions(), functions["tc_abi_version"].address)
    first_launches = {launch.name: launch for launch in reversed(record.launches)}
    units = [unit for kernel in kernels if (unit := _unit(kernel, record, first_launches[kernel.name]))]
    debug = dwarf.debug_sections(units)
    sections = elf.renamed_symbols({f.number: name for kernel in kernels for f, name in kernel.functions.items()})
    if note := elf.read(_BUILD_ID):  # perf keeps a library's names and lines under this id
        contents = b"".join([image, *sections.values(), *debug.values()])
        sections[_BUILD_ID] = note[:_NOTE_HEADER_BYTES] + hashlib.shake_128(contents).digest(
            len(note) - _NOTE_HEADER_BYTES
        )
    if not debug or elf.read(".debug_info"):  # with TC_CXXFLAGS=-g, the lines stay those of the generated code
        return AnnotatedLibrary(elf.with_sections(sections), None, table)
    debug_file = Elf(elf.with_sections(sections | debug)).without_code()
    name = members.DEBUG_FILE.encode()
    sections[".gnu_debuglink"] = name + bytes(4 - len(name) % 4) + zlib.crc32(debug_file).to_bytes(4, "little")
    return AnnotatedLibrary(elf.with_sections(sections), debug_file, table)


def _placed(
    lines: Mapping[str, MachineLines], by_name: Mapping[str, Function], functions: Sequence[Function]
) -> list[_PlacedKernel]:
    """Kernels that differ only in what their C++ leaves out share their machine code. It gets the first one's name."""
    kernels: dict[str, _PlacedKernel] = {}
    for name, found in lines.items():
        addresses = [by_name[found.entry].address + offset for offset in found.offsets]
        inside = (function for function in functions if addresses[0] <= function.address < addresses[-1])
        names = {function: new for function in inside if (new := _name(function.name, found.entry, name))}
        kernels.setdefault(found.entry, _PlacedKernel(name, addresses, found.statements, names))
    return list(kernels.values())


def _name(symbol: str, entry: str, kernel: str) -> str | None:
    """Returns `kernel` for its entry, and such as `kernel.finish` for the functions that it hands to a driver."""
    if found := _STATIC_FUNCTION.match(symbol):
        return f"{kernel}.{found[2][: int(found[1])]}"
    return kernel if symbol == entry else None


def _unit(kernel: _PlacedKernel, record: Provenance, launch: LaunchRecord) -> dwarf.Unit | None:
    """A kernel that several launches share has the lines of the first."""
    if (default := record.line(launch)) is None:
        return None
    rows: list[dwarf.Row] = []
    for address, statement in zip(kernel.addresses, kernel.statements):
        frame = (None if statement is None else record.statement_line(launch, statement)) or default
        if not rows or rows[-1][1:] != (frame.file, frame.line):
            rows.append(dwarf.Row(address, frame.file, frame.line))
    subprograms = [dwarf.Subprogram(name, f.address, f.size) for f, name in kernel.functions.items()]
    return dwarf.Unit(rows, kernel.addresses[-1], subprograms)


def _address_table(kernels: Sequence[_PlacedKernel], functions: Sequence[Function], anchor: int) -> AddressTable:
    runs = dict(sorted(dict(_runs(kernels, functions)).items()))
    changes = [
        (start, owner) for (start, owner), before in zip(runs.items(), [None, *runs.values()]) if owner != before
    ]
    end = max(function.address + function.size for function in functions)
    return AddressTable(anchor, [*(start for start, _ in changes), end], [*(owner for _, owner in changes), RUNTIME])


def _runs(kernels: Sequence[_PlacedKernel], functions: Sequence[Function]) -> Iterator[tuple[int, int]]:
    """Yields addresses with their owners. Of two for one address, the later holds."""
    own = {function for kernel in kernels for function in kernel.functions}
    for function in functions:
        is_kernel_code = _IN_KERNEL_LIBRARY.match(function.name) or _STATIC_FUNCTION.match(function.name)
        if function not in own:
            yield function.address, SHARED if is_kernel_code else RUNTIME
    for kernel in kernels:
        yield from zip(kernel.addresses, (SHARED if k is None else k for k in kernel.statements))
