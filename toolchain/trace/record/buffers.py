"""buffers.json: the memory that each launch reads and writes, and its work, at any size of the inputs."""

import msgspec

from toolchain.errors import ArtifactError
from toolchain.trace.record.formulas import Size
from toolchain.trace.record.json_io import Count, Handle, NewerVersionError, decode_versioned

TABLE_VERSION = 1


class BufferRecord(msgspec.Struct, frozen=True):
    name: str
    space: str  # "input", "output", "weight", "state" or "arena"
    dtype: str
    shape: list[Size]
    bytes: Size
    place: Size  # the offset in its space, or which input or output it is
    node: str  # the post-grad node whose value it holds, or that reads it if it is a weight; "" if there is none
    first: Handle  # the first and the last launch during which it is live
    last: Handle


class LaunchWork(msgspec.Struct, frozen=True):
    operands: list[Count]  # positions in the table, in the order in which the hooks list them
    written: list[Count]  # positions in `operands`
    flops: Size
    bytes: Size
    matrix: str | None  # the dtype of its matrix products' operands, if it has any
    rounds_left: bool = False  # on the CPU, the kernel rounds a float operand to int8 and multiplies integers


class BufferTable(msgspec.Struct, frozen=True):
    buffers: list[BufferRecord]
    launches: list[LaunchWork]  # in handle order
    version: int = TABLE_VERSION


def decode_table(text: bytes, launch_count: int) -> BufferTable:
    """Returns the table of a build that has `launch_count` launches."""
    try:
        table = decode_versioned(text, BufferTable, "version", TABLE_VERSION)
        _check_positions(table, launch_count)
    except NewerVersionError as error:
        raise ArtifactError(f"the buffer table {error}") from None
    except ValueError as error:
        raise ArtifactError(f"the buffer table is damaged ({error})") from error
    return table


def _check_positions(table: BufferTable, launch_count: int) -> None:
    if len(table.launches) != launch_count:
        raise ValueError(f"it lists {len(table.launches)} launches, and the manifest lists {launch_count}")
    for buffer in table.buffers:
        if max(buffer.first, buffer.last) > max(launch_count, 1):
            raise ValueError(f"{buffer.name} is live during a launch that does not exist")
    for handle, work in enumerate(table.launches, 1):
        if any(k >= len(table.buffers) for k in work.operands) or any(k >= len(work.operands) for k in work.written):
            raise ValueError(f"launch {handle} uses a buffer that does not exist")
