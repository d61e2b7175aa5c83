"""instructions.json: which statement of its kernel each instruction of a CUDA model's cubins belongs to."""

from bisect import bisect_right

import msgspec

from toolchain.artifact.addresses import SHARED
from toolchain.errors import ArtifactError
from toolchain.trace.record.json_io import Count, NewerVersionError, decode_versioned

INSTRUCTIONS_VERSION = 1


class CubinTable(msgspec.Struct, frozen=True):
    """One kernel under one schedule. Statements are positions among the kernel's, as in addresses.json."""

    image: tuple[Count, Count]  # where the cubin starts and ends in the model's library
    code: tuple[Count, Count]  # where its instructions start and end in the cubin
    starts: list[Count]  # rising offsets from the first instruction
    owners: list[int]  # from each start on: a statement, or SHARED
    loads: list[Count]  # the statements that read memory
    stores: list[Count]
    uses_library: bool  # cuBLASLt runs in its place, wherever that is installed

    def owner(self, offset: int) -> int:
        run = bisect_right(self.starts, offset)
        return self.owners[run - 1] if run else SHARED


class KernelTable(msgspec.Struct, frozen=True):
    handles: list[Count]  # of the launches that run it
    cubins: list[CubinTable]


class InstructionTable(msgspec.Struct, frozen=True):
    kernels: list[KernelTable]
    version: int = INSTRUCTIONS_VERSION


def decode_instructions(text: bytes) -> InstructionTable:
    try:
        table = decode_versioned(text, InstructionTable, "version", INSTRUCTIONS_VERSION)
    except NewerVersionError as error:
        raise ArtifactError(f"the instruction table {error}") from None
    except ValueError as error:
        raise ArtifactError(f"the instruction table is damaged ({error})") from error
    if any(len(cubin.starts) != len(cubin.owners) for kernel in table.kernels for cubin in kernel.cubins):
        raise ArtifactError("the instruction table is damaged (it does not have an owner for each start)")
    return table
