"""The memory part of a profile or a report. It follows from the plan, so no code runs."""

from collections.abc import Mapping
from dataclasses import asdict

from toolchain.artifact.reader import Artifact
from toolchain.cli.documents import Document
from toolchain.trace.profile.memory import blocks, memory_use
from toolchain.trace.record.formulas import evaluate
from toolchain.trace.record.record import Provenance


def describe_memory(artifact: Artifact, record: Provenance | None, sizes: Mapping[str, int]) -> Document | None:
    """None for an artifact that is older than the buffer table."""
    manifest, table = artifact.manifest, artifact.buffer_table()
    if table is None:
        return None
    arena, stored = evaluate(manifest.arena_formula, sizes), manifest.weight_bytes + manifest.state_bytes
    memory = memory_use(list(blocks(table, sizes, record)), len(manifest.launches), arena, stored)
    return asdict(memory) | {"peak_key": memory.peak_handle and manifest.launches[memory.peak_handle - 1].key}
