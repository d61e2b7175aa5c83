"""The memory part of a profile or a report. It follows from the plan, so no code runs."""

from collections.abc import Mapping

from toolchain.artifact.manifest import Function, Manifest
from toolchain.trace.profile.memory import Memory, memory_use, sized_buffers
from toolchain.trace.record.buffers import BufferTable
from toolchain.trace.record.formulas import evaluate
from toolchain.trace.record.record import Provenance


def planned_memory(
    manifest: Manifest,
    table: BufferTable,
    record: Provenance | None,
    sizes: Mapping[str, int],
    function: Function | None,
) -> Memory:
    """Returns the memory of one call of the function at these dynamic sizes, or of all the functions in turn."""
    sizes, functions = {**manifest.example_sizes(), **sizes}, [function] if function else manifest.functions
    keys = {handle: manifest.launches[handle - 1].key for one in functions for handle in one.handles}
    return memory_use(
        [
            buffer
            for buffer in sized_buffers(table, sizes, record)
            if buffer.record.space in ("weight", "state") or buffer.record.first in keys or not manifest.launches
        ],
        keys,
        arena_bytes=max(evaluate(one.arena_formula, sizes) for one in functions),
        stored_bytes=manifest.weight_bytes + manifest.state_bytes,
    )
