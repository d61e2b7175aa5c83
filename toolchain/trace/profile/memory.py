"""Where a run's memory goes: what is live at each launch, and which source lines hold the peak."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import msgspec

from toolchain.trace.profile.times import line_label
from toolchain.trace.record.buffers import BufferRecord, BufferTable
from toolchain.trace.record.formulas import evaluate
from toolchain.trace.record.json_io import Count, Handle, Key
from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import Provenance


class LineMemory(msgspec.Struct):
    """What one source line holds at the peak."""

    name: str
    line: Frame | None
    bytes: Count  # the sum of the next three
    live_bytes: Count  # intermediate results
    weight_bytes: Count  # weights and state
    port_bytes: Count  # inputs and outputs, which are the caller's


class Memory(msgspec.Struct, frozen=True):
    peak_bytes: Count  # the arena, the weights, the state, the inputs and the outputs
    arena_bytes: Count
    live_bytes: Count  # the most bytes of intermediate results that are live at once
    peak_handle: Handle | None  # the launch during which they are
    peak_key: Key | None
    timeline: list[Count]  # live bytes during each launch of the function, in handle order
    lines: list[LineMemory]  # largest first; they sum to `peak_bytes`


class LiveBuffer(msgspec.Struct, frozen=True):
    """An intermediate result, which takes memory from one launch to another."""

    name: str
    dtype: str
    shape: list[Count]
    bytes: Count
    first: Handle
    last: Handle
    node: str  # the post-grad node whose value it holds; "" if there is none
    line: Frame | None


class SizedBuffer(NamedTuple):
    """A buffer at the sizes of one call."""

    record: BufferRecord
    bytes: int
    place: int
    line: Frame | None


def sized_buffers(table: BufferTable, sizes: Mapping[str, int], record: Provenance | None) -> list[SizedBuffer]:
    return [
        SizedBuffer(buffer, evaluate(buffer.bytes, sizes), evaluate(buffer.place, sizes), _line(buffer, record))
        for buffer in table.buffers
    ]


def live_buffers(table: BufferTable, sizes: Mapping[str, int], record: Provenance | None) -> list[LiveBuffer]:
    """Returns the buffers that make up a `Memory`'s timeline, at the sizes of one call."""
    found = []
    for buffer, count, _, line in sized_buffers(table, sizes, record):
        if buffer.space == "arena" and count:
            shape = [evaluate(extent, sizes) for extent in buffer.shape]
            found.append(
                LiveBuffer(buffer.name, buffer.dtype, shape, count, buffer.first, buffer.last, buffer.node, line)
            )
    return found


def _line(buffer: BufferRecord, record: Provenance | None) -> Frame | None:
    """Returns the line that computes a buffer, or the first line that reads it if it is a weight."""
    if record is None:
        return None
    line = record.node_line(buffer.node) if buffer.node in record.post_grad else None
    if line is None and record.launches:
        return record.line(record.launch(buffer.first))
    return line


def memory_use(buffers: Sequence[SizedBuffer], keys: Mapping[int, str], arena_bytes: int, stored_bytes: int) -> Memory:
    """Returns the timeline of live bytes and what is held at its peak.

    `keys` are those of consecutive launches, by handle.
    `stored_bytes` is the size of the weights and the state, with their padding.
    """
    first, changes = min(keys, default=1), [0] * (len(keys) + 2)
    for buffer in buffers:
        if buffer.record.space == "arena":
            changes[buffer.record.first - first] += buffer.bytes
            changes[buffer.record.last - first + 1] -= buffer.bytes
    timeline = list(accumulate(changes[: len(keys)]))
    live_bytes = max(timeline, default=0)
    peak = timeline.index(live_bytes) + first if live_bytes else None

    lines = _by_line(_held_during(peak, buffers))
    arena_gaps = max(arena_bytes - live_bytes, 0)
    padding = max(stored_bytes - sum(line.weight_bytes for line in lines), 0)
    if arena_gaps or padding:
        lines.append(LineMemory("(gaps and padding)", None, arena_gaps + padding, arena_gaps, padding, 0))
    lines.sort(key=lambda line: -line.bytes)
    peak_key = keys[peak] if peak else None
    return Memory(sum(line.bytes for line in lines), arena_bytes, live_bytes, peak, peak_key, timeline, lines)


def _held_during(handle: int | None, buffers: Iterable[SizedBuffer]) -> list[SizedBuffer]:
    """Returns the buffers that take memory while a launch runs. Tied weights are stored once, and count once."""
    held = []
    seen = set()
    for buffer in buffers:
        if buffer.record.space == "arena":
            is_held = handle is not None and buffer.record.first <= handle <= buffer.record.last
        else:
            storage = (buffer.record.space, buffer.place, buffer.bytes)
            is_held = storage not in seen
            seen.add(storage)
        if is_held and buffer.bytes:
            held.append(buffer)
    return held


def _by_line(buffers: Iterable[SizedBuffer]) -> list[LineMemory]:
    lines: dict[str, LineMemory] = {}
    for buffer in buffers:
        space = buffer.record.space
        name, frame = ("(inputs)", None) if space == "input" else (line_label(buffer.line), buffer.line)
        line = lines.setdefault(name, LineMemory(name, frame, 0, 0, 0, 0))
        line.bytes += buffer.bytes
        if space == "arena":
            line.live_bytes += buffer.bytes
        elif space in ("weight", "state"):
            line.weight_bytes += buffer.bytes
        else:
            line.port_bytes += buffer.bytes
    return list(lines.values())
