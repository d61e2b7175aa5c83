"""Lays out memory: one arena for the intermediates, in which buffers with separate lifetimes share space."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import chain

from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.plan import ALIGNMENT, Buffer
from toolchain.compiler.ir.sym import Expr, Sym
from toolchain.compiler.planning.order import Lifetime, LifetimeChain
from toolchain.errors import UnsupportedError

MOST_SEARCHED = 256  # places in one search for room, so that the time to plan is linear in the number of buffers
_BANKS_SEARCHED = 3


class SizeBounds:
    """Upper bounds, in terms of the input shapes, on sizes that are known only part of the way through a run."""

    def __init__(self, late: Mapping[Expr, list[Sym]]) -> None:
        """`late` lists those sizes in the order of the run, each with the values that a `SetSize` gives it."""
        self._ranges: dict[str, Sym] = {}
        self._unbounded: set[str] = set()
        for symbol, choices in late.items():
            atom = sym.as_atom(symbol)
            assert atom is not None
            top = atom.limit
            if top is None and not math.isinf(atom.hi):
                top = int(atom.hi)
            if choices:
                top = self.of(choices[0])
                for choice in choices[1:]:
                    top = sym.maximum(top, self.of(choice))
            if top is None:
                self._unbounded.add(atom.name)
            else:
                self._ranges[atom.name] = sym.axis(atom.name, self.of(top) + 1)

    def of(self, size: Sym) -> Sym:
        """Returns an upper bound on `size` that reads only input shapes. Raises `UnsupportedError` if none exists."""
        late = self._unbounded | set(self._ranges)
        if late.isdisjoint(sym.names(size)):
            return size
        # A bound counts each late size from 0, which a size that can be negative would break.
        if all(atom.lo >= 0 for atom in sym.atoms(size) if atom.name in late):
            top = sym.upper(sym.substitute(size, self._ranges))
            if top is not None and late.isdisjoint(sym.names(top)):
                return top
        if math.isinf(sym.bounds(size)[1]):
            raise UnsupportedError(f"the size {size} depends on the data and has no upper bound; add a torch._check")
        return int(sym.bounds(size)[1])

    def span_of(self, buffer: Buffer) -> Sym:
        return shapes.span([self.of(extent) for extent in buffer.shape], [self.of(step) for step in buffer.strides])

    def bytes_of(self, buffer: Buffer) -> Sym:
        elements = sym.product(sym.maximum(self.of(extent), 0) for extent in buffer.shape)
        return elements * buffer.dtype.size


def _padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _Bank:
    """A part of the arena for buffers of known size.

    It has at most `MOST_SEARCHED` distinct byte ranges, which bounds the time of a search for a gap.
    """

    def __init__(self, start: int) -> None:
        self.start = self.end = start
        self._users: dict[tuple[int, int], LifetimeChain] = {}  # by extent

    def place(self, size: int, life: Lifetime, may_grow: bool) -> int | None:
        """Puts a buffer into the lowest gap and returns its offset, or None if the bank has no place for it."""
        start = self.start
        for low, high in sorted(extent for extent, users in self._users.items() if not users.admits(life)):
            if start + size <= low:
                break
            start = max(start, high)
        extent = (start, start + size)
        if extent not in self._users:
            if len(self._users) == MOST_SEARCHED or (extent[1] > self.end and not may_grow):
                return None
            self._users[extent] = LifetimeChain()
        self._users[extent].add(life)
        self.end = max(self.end, extent[1])
        return start


def _place_fixed(sizes: Mapping[Buffer, int], lives: Mapping[Buffer, Lifetime]) -> tuple[dict[Buffer, int], int]:
    """Places buffers of known size, largest first, each in the lowest gap. Returns the offsets and the end."""
    offsets = dict.fromkeys(sizes, 0)
    banks, cursor = [_Bank(0)], 0
    for buffer in sorted((b for b in sizes if sizes[b]), key=lambda b: -sizes[b]):
        size, life = sizes[buffer], lives[buffer]
        offset = None
        # The cursor goes round the full banks, and stays at one for as long as that has room.
        for _ in range(min(len(banks) - 1, _BANKS_SEARCHED)):
            offset = banks[cursor].place(size, life, may_grow=False)
            if offset is not None:
                break
            cursor = (cursor + 1) % (len(banks) - 1)
        while offset is None:
            offset = banks[-1].place(size, life, may_grow=True)
            if offset is None:
                banks.append(_Bank(banks[-1].end))
        offsets[buffer] = offset
    return offsets, banks[-1].end


@dataclass
class _Slot:
    """A place that buffers of symbolic size take in turns."""

    size: Sym
    buffers: list[Buffer] = field(default_factory=list)
    users: LifetimeChain = field(default_factory=LifetimeChain)


def _share_slots(sizes: Mapping[Buffer, Sym], lives: Mapping[Buffer, Lifetime]) -> list[_Slot]:
    """Gives each buffer of symbolic size a free slot: one of equal size, else a larger one, else any or a new one."""
    slots: list[_Slot] = []
    latest = 0
    for buffer, size in sizes.items():
        nearby = sorted((latest + k) % len(slots) for k in range(min(len(slots), MOST_SEARCHED)))
        free = [k for k in nearby if slots[k].users.admits(lives[buffer])]
        equal = (k for k in free if slots[k].size == size)
        larger = (k for k in free if sym.proves_nonneg(slots[k].size - size))
        latest = next(chain(equal, larger, free), len(slots))
        if latest == len(slots):
            slots.append(_Slot(size))
        slot = slots[latest]
        slot.size = sym.maximum(slot.size, size)
        slot.buffers.append(buffer)
        slot.users.add(lives[buffer])
    return slots


def place_in_arena(lives: Mapping[Buffer, Lifetime], bounds: SizeBounds) -> tuple[dict[Buffer, Sym], Sym]:
    """The buffers' offsets and the arena's size. Buffers of known size come first."""
    sizes = {buffer: bounds.bytes_of(buffer) for buffer in lives}
    fixed = {buffer: _padded(size) for buffer, size in sizes.items() if isinstance(size, int)}
    placed, fixed_bytes = _place_fixed(fixed, lives)
    offsets: dict[Buffer, Sym] = {**placed}
    end: Sym = fixed_bytes
    for slot in _share_slots({buffer: size for buffer, size in sizes.items() if buffer not in fixed}, lives):
        offsets.update(dict.fromkeys(slot.buffers, end))
        end += sym.ceildiv(slot.size, ALIGNMENT) * ALIGNMENT
    return offsets, end
