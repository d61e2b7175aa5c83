"""What the functions of one artifact share: a count of handles, the names of kernels, and stored memory."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from toolchain.compiler.ir.data import Identities, byte_count, is_all_zero_bits
from toolchain.compiler.ir.graph import Data
from toolchain.compiler.ir.plan import ALIGNMENT, Buffer, Plan
from toolchain.compiler.ir.sym import Sym

_SMALLEST_BLANK = 1 << 12  # bytes


class StoredMemory:
    """The weights, or the state: blocks one after another. Data with the same bytes is stored once."""

    def __init__(self) -> None:
        self.bytes = 0
        self._identities = Identities()
        self._offsets: dict[bytes, int] = {}

    def offset_of(self, data: Data) -> int:
        if (key := self._identities.key(data)) not in self._offsets:
            self._offsets[key] = self.bytes
            self.bytes += -(-byte_count(data) // ALIGNMENT) * ALIGNMENT
        return self._offsets[key]

    def place(self, buffers: Iterable[Buffer]) -> dict[Buffer, Sym]:
        return {buffer: self.offset_of(buffer.data) for buffer in buffers if buffer.data is not None}


@dataclass
class Linkage:
    """Each function's plan adds to this, in turn."""

    tables: frozenset[Data] = frozenset()  # the constants whose transpose is a product's weights, in any function
    handles: int = 0  # how many are taken
    kernel_names: dict[Hashable, str] = field(default_factory=dict)  # a callback's call stands for its kernel
    weights: StoredMemory = field(default_factory=StoredMemory)
    state: StoredMemory = field(default_factory=StoredMemory)
    blank_state_bytes: int = 0

    def place_blank_state(self, initial_values: Iterable[Data]) -> None:
        """Puts large buffers that start as zeros, such as caches, first in the state. They are not stored."""
        for data in initial_values:
            if byte_count(data) >= _SMALLEST_BLANK and not data.is_replaceable and is_all_zero_bits(data):
                self.state.offset_of(data)
        self.blank_state_bytes = self.state.bytes


def joined_plan(plans: Sequence[Plan]) -> Plan:
    """Returns the steps, the kernels and the buffers of all functions as one plan. Its ports are the first one's."""
    return replace(
        plans[0],
        steps=tuple(step for one in plans for step in one.steps),
        kernels={name: kernel for one in plans for name, kernel in one.kernels.items()},
        offsets={buffer: offset for one in plans for buffer, offset in one.offsets.items()},
        weight_bytes=plans[-1].weight_bytes,
        state_bytes=plans[-1].state_bytes,
    )
