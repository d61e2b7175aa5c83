"""The memory part of a profile or a report. It follows from the plan, so no code runs."""

from collections.abc import Mapping

from toolchain.artifact.manifest import Manifest
from toolchain.trace.profile.memory import Memory, memory_use, sized_buffers
from toolchain.trace.record.buffers import BufferTable
from toolchain.trace.record.formulas import evaluate
from toolchain.trace.record.record import Provenance


def planned_memory(
    manifest: Manifest, table: BufferTable, record: Provenance | None, sizes: Mapping[str, int]
) -> Memory:
    """Returns the memory of one call at these dynamic sizes."""
    return memory_use(
        sized_buffers(table, sizes, record),
        keys=[launch.key for launch in manifest.launches],
        arena_bytes=evaluate(manifest.arena_formula, sizes),
        stored_bytes=manifest.weight_bytes + manifest.state_bytes,
    )
