"""Lays out memory: one arena for the intermediates, in which buffers with separate lifetimes share space."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

from toolchain.compiler.ir import sym
from toolchain.compiler.ir.plan import ALIGNMENT, Buffer, Space
from toolchain.compiler.ir.sym import Expr, Sym
from toolchain.compiler.planning.order import Lifetime, Succession
from toolchain.errors import UnsupportedError


class Bounds:
    """Upper bounds, in terms of the input shapes, on sizes that are known only part of the way through a run."""

    def __init__(self, late: Mapping[Expr, list[Sym]]) -> None:
        """`late` gives, in the order of the run, the values that each such symbol can be set to, if they are known."""
        self._ranges: dict[str, Sym] = {}
        self._unbounded: set[str] = set()
        for symbol, choices in late.items():
            atom = sym.as_atom(symbol)
            assert atom is not None
            top = atom.limit if atom.limit is not None else None if math.isinf(atom.hi) else int(atom.hi)
            if choices:
                top = self.of(choices[0])
                for choice in choices[1:]:
                    top = sym.maximum(top, self.of(choice))
            if top is None:
                self._unbounded.add(atom.name)
            else:
                self._ranges[atom.name] = sym.axis(atom.name, self.of(top) + 1)

    def of(self, size: Sym) -> Sym:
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

    def bytes_of(self, buffer: Buffer) -> Sym:
        elements = sym.product(sym.maximum(self.of(extent), 0) for extent in buffer.shape)
        return elements * buffer.dtype.size


def _padded(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def place_in_sequence(buffers: Iterable[Buffer]) -> tuple[dict[Buffer, Sym], int]:
    """Offsets for buffers that live as long as the model, and their total size. Tied weights are stored once."""
    offsets: dict[Buffer, Sym] = {}
    places: dict[Hashable, int] = {}
    end = 0
    for buffer in buffers:
        assert buffer.data is not None
        memory = (buffer.data.data_ptr(), buffer.data.nbytes) if buffer.space is Space.WEIGHT else buffer
        if memory not in places:
            places[memory], end = end, end + _padded(buffer.data.nbytes)
        offsets[buffer] = places[memory]
    return offsets, end


def place_in_arena(lives: Mapping[Buffer, Lifetime], bounds: Bounds) -> tuple[dict[Buffer, Sym], Sym]:
    """Buffers of known size go largest first into the lowest gap. The others share slots that follow them."""
    sizes = {buffer: bounds.bytes_of(buffer) for buffer in lives}
    fixed = {buffer: _padded(size) for buffer, size in sizes.items() if isinstance(size, int)}
    placed: dict[Buffer, tuple[int, int]] = {}
    users: defaultdict[Hashable, Succession] = defaultdict(Succession)  # by extent, or by the number of a slot
    extents: set[tuple[int, int]] = set()
    for buffer in sorted(fixed, key=lambda b: -fixed[b]):
        life, start = lives[buffer], 0
        for low, high in sorted(extent for extent in extents if not users[extent].admits(life)):
            if start + fixed[buffer] <= low:
                break
            start = max(start, high)
        placed[buffer] = (start, start + fixed[buffer])
        if fixed[buffer]:
            extents.add(placed[buffer])
            users[placed[buffer]].add(life)

    slots: list[tuple[Sym, list[Buffer]]] = []
    for buffer in (b for b in lives if b not in fixed):
        size = sizes[buffer]
        free = [k for k in range(len(slots)) if users[k].admits(lives[buffer])]
        roomy = [k for k in free if slots[k][0] == size] or [k for k in free if sym.proves_nonneg(slots[k][0] - size)]
        if roomy or free:
            k = (roomy or free)[0]
            slots[k] = (sym.maximum(slots[k][0], size), slots[k][1])
        else:
            k = len(slots)
            slots.append((size, []))
        slots[k][1].append(buffer)
        users[k].add(lives[buffer])

    offsets: dict[Buffer, Sym] = {buffer: placed[buffer][0] for buffer in fixed}
    end: Sym = max((high for _, high in placed.values()), default=0)
    for size, held in slots:
        offsets.update(dict.fromkeys(held, end))
        end += sym.ceildiv(size, ALIGNMENT) * ALIGNMENT
    return offsets, end
