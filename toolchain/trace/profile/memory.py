"""Where a run's memory goes: what is live at each launch, and which source lines hold the peak."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

from toolchain.trace.profile.times import line_label
from toolchain.trace.record.buffers import BufferTable
from toolchain.trace.record.formulas import evaluate
from toolchain.trace.record.origins import Frame
from toolchain.trace.record.record import Provenance


@dataclass(frozen=True)
class Block:
    """A buffer at the sizes of one call."""

    space: str
    dtype: str
    shape: list[int]
    bytes: int
    place: int
    first: int
    last: int
    line: Frame | None


@dataclass
class Holder:
    """What one source line holds at the peak."""

    name: str
    line: Frame | None = None
    bytes: int = 0  # the sum of the others
    live_bytes: int = 0  # intermediate results
    weight_bytes: int = 0  # with the state
    port_bytes: int = 0  # inputs and outputs, which are the caller's


@dataclass(frozen=True)
class Memory:
    peak_bytes: int  # the arena, the weights, the state, the inputs and the outputs
    arena_bytes: int
    live_bytes: int  # the most intermediate results that are needed at once
    peak_handle: int | None  # the launch at which they are
    timeline: list[int]  # live bytes, by handle
    lines: list[Holder]  # largest first; they sum to `peak_bytes`


def blocks(table: BufferTable, sizes: Mapping[str, int], record: Provenance | None) -> Iterator[Block]:
    """A buffer belongs to the line that computes it, and weights to the first line that reads them."""
    for buffer in table.buffers:
        line = record.node_line(buffer.node) if record and buffer.node in record.post_grad else None
        if record and record.launches and not line:
            line = record.line(record.launch(buffer.first))
        count, place, *shape = (evaluate(size, sizes) for size in (buffer.bytes, buffer.place, *buffer.shape))
        yield Block(buffer.space, buffer.dtype, shape, count, place, buffer.first, buffer.last, line)


def memory_use(held: list[Block], launches: int, arena_bytes: int, stored_bytes: int) -> Memory:
    """`stored_bytes` is the size of the weights and the state, with their padding."""
    changes = [0] * (launches + 2)
    for block in held:
        if block.space == "arena":
            changes[block.first - 1] += block.bytes
            changes[block.last] -= block.bytes
    timeline = list(accumulate(changes[:launches]))
    live = max(timeline, default=0)
    peak = timeline.index(live) + 1 if live else None

    holders: dict[str, Holder] = {}
    seen = set()
    for block in held:
        memory = (block.space, block.place, block.bytes)  # tied weights are stored once
        if block.space == "arena" and not (peak and block.first <= peak <= block.last):
            continue
        if block.bytes and (block.space == "arena" or memory not in seen):
            seen.add(memory)
            name, line = ("(inputs)", None) if block.space == "input" else (line_label(block.line), block.line)
            holder = holders.setdefault(name, Holder(name, line))
            holder.bytes += block.bytes
            holder.live_bytes += block.bytes * (block.space == "arena")
            holder.weight_bytes += block.bytes * (block.space in ("weight", "state"))
            holder.port_bytes += block.bytes * (block.space in ("input", "output"))
    lines = list(holders.values())
    gaps = max(arena_bytes - live, 0), max(stored_bytes - sum(holder.weight_bytes for holder in lines), 0)
    lines += [Holder("(gaps and padding)", None, sum(gaps), *gaps)] if any(gaps) else []
    lines.sort(key=lambda holder: -holder.bytes)
    return Memory(sum(holder.bytes for holder in lines), arena_bytes, live, peak, timeline, lines)
