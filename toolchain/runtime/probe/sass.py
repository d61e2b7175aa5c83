"""The few fields of NVIDIA's 128-bit machine instructions that lead from a wait or a subroutine to its cause.

An instruction whose result takes a varying time, such as a load, names one of six *scoreboards*. The first instruction
that needs the result, or overwrites an operand, waits for that scoreboard.
"""

from collections.abc import Iterator

INSTRUCTION_BYTES = 16

_CALL = 0x944  # CALL.REL
_NO_SCOREBOARD = 7
_FARTHEST = 4096  # instructions between a wait and what it waits for


def _field(code: bytes, offset: int, first_bit: int, bits: int) -> int:
    return int.from_bytes(code[offset : offset + INSTRUCTION_BYTES], "little") >> first_bit & (1 << bits) - 1


def awaited(code: bytes, offset: int) -> Iterator[int]:
    """Yields the offsets of the earlier instructions that the one at `offset` waits for. It follows no branch."""
    pending = _field(code, offset, 116, 6)
    for earlier in range(offset - INSTRUCTION_BYTES, -1, -INSTRUCTION_BYTES)[:_FARTHEST]:
        if not pending:
            return
        control = _field(code, earlier, 110, 12)
        if any(board != _NO_SCOREBOARD and pending >> board & 1 for board in (control & 7, control >> 3 & 7)):
            yield earlier
        pending &= ~(control >> 6)


def calls(code: bytes, capability: int) -> Iterator[tuple[int, int]]:
    """Yields the offset of each call, and that of the subroutine that it calls."""
    for offset in range(0, len(code), INSTRUCTION_BYTES):
        if code[offset] == _CALL & 255 and _field(code, offset, 0, 12) == _CALL:
            words = _field(code, offset, 34, 24)
            if capability >= 90:
                words = words << 8 | _field(code, offset, 16, 8)
            yield offset, (offset + INSTRUCTION_BYTES + 4 * words) % (1 << 26)
