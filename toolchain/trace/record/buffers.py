"""The buffer table: the memory that each launch reads and writes, and its work, at any size of the inputs."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from toolchain.errors import ArtifactError
from toolchain.trace.record.formulas import Size
from toolchain.trace.record.typecheck import misfit

TABLE_VERSION = 1


@dataclass(frozen=True)
class BufferRecord:
    name: str
    space: str  # "input", "output", "weight", "state" or "arena"
    dtype: str
    shape: list[Size]
    bytes: Size
    place: Size  # the offset in its space, or which input or output it is
    node: str  # the post-grad node whose value it holds, or that a weight serves; "" if there is no one such
    first: int  # the handles between which it must be kept
    last: int


@dataclass(frozen=True)
class LaunchWork:
    operands: list[int]  # positions in the table, in the order in which the hooks list them
    written: list[int]  # positions in `operands`
    flops: Size
    bytes: Size
    matrix: str | None  # the type of its matrix products' operands, if it has any


@dataclass(frozen=True)
class BufferTable:
    buffers: list[BufferRecord]
    launches: list[LaunchWork]  # by handle
    version: int = TABLE_VERSION

    @staticmethod
    def from_json(data: Mapping[str, Any]) -> "BufferTable":
        def rows(kind: Any, name: str) -> list[Any]:
            return [kind(*(row[field.name] for field in fields(kind))) for row in data[name]]

        try:
            if data["version"] > TABLE_VERSION:
                raise ArtifactError(
                    f"the buffer table has version {data['version']}, and this tc reads up to {TABLE_VERSION}: "
                    "upgrade tc"
                )
            table = BufferTable(rows(BufferRecord, "buffers"), rows(LaunchWork, "launches"))
        except (KeyError, TypeError) as error:
            raise ArtifactError(f"the buffer table is damaged ({type(error).__name__}: {error})") from error
        if place := misfit(table):
            raise ArtifactError(f"the buffer table is damaged ({place} has the wrong type)")
        return table
