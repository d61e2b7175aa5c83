"""Gluon's layouts: which thread of a program holds each element of a tile."""

from collections.abc import Callable, Sequence

from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, doublings
from toolchain.compiler.ir.dtypes import DType

Placement = Callable[[int, int], tuple[int, ...]]  # from a column or a row, and a term of the sum, to a tile's element


def by_rows(s: Schedule, width: int, slices: int = 0) -> str:
    """A layout of whole vectors in which each row lies in one warp. With `slices`, a thread has its part of each."""
    vector = max(1, min(8, s.rows * width // (32 * s.warps)))
    across = min(32, width // vector, max(1, 32 * s.warps // s.rows))
    parts = [1, vector], [32 // across, across], [s.warps, 1], [1, 0]
    if slices:
        parts = [slices, *parts[0]], [1, *parts[1]], [1, *parts[2]], [2, 1, 0]
    return f"gl.BlockedLayout{parts}"


def along_rows(width: int, warps: int, run: int) -> str:
    """A layout in which neighbouring threads have neighbouring runs of a row."""
    lanes = min(32, width // run)
    across = min(warps, width // run // lanes)
    return f"gl.BlockedLayout([1, {run}], [{32 // lanes}, {lanes}], [{warps // across}, {across}], [1, 0])"


def shared_layout(shape: Sequence[int], dtype: DType) -> str:
    """How the matrix units want a tile to lie in shared memory."""
    return f"gl.NVMMASharedLayout({min(128, shape[-1] * dtype.size)}, {8 * dtype.size}, {len(shape)})"


def in_runs_of_columns(writer: Writer, tile: str, count: int) -> list[str]:
    """Splits a tile into `count` equal runs of its columns, which the layout must keep in each thread."""
    if count == 1:
        return [tile]
    halves = [writer.declare("part") for _ in range(2)]
    writer.line(f"{', '.join(halves)} = in_halves({tile})")
    return [part for half in halves for part in in_runs_of_columns(writer, half, count // 2)]


def of_weights(s: Schedule, shape: Sequence[int], place: Placement) -> str:
    """The layout of a tile in which each thread has what it needs for its part of a step's weights."""
    sharers = s.warps // s.slices
    return _of_fragments(s, shape, place, [8, *doublings(16 * sharers, s.columns)], doublings(16, 16 * sharers))


def of_inputs(s: Schedule, rows: int) -> str:
    """The layout in which the matrix instructions take a step's rows, if the weights are their left operand."""
    unshared = [0 for _ in doublings(1, s.warps // s.slices)]
    return _of_fragments(s, [rows, s.reduce], lambda row, k: (row, k), doublings(8, rows), unshared)


def _of_fragments(s: Schedule, shape: Sequence[int], place: Placement, own: list[int], by_warp: list[int]) -> str:
    run = s.reduce // s.slices
    registers = [place(0, k) for k in (1, *doublings(8, run))] + [place(n, 0) for n in own]
    lanes = [place(0, 2), place(0, 4), place(1, 0), place(2, 0), place(4, 0)]
    warps = [place(n, 0) for n in by_warp] + [place(0, k) for k in doublings(run, s.reduce)]
    bases: tuple[list, ...] = (sorted(filter(any, registers)), lanes, warps, [])
    return f"gl.DistributedLinearLayout{(*([list(base) for base in level] for level in bases), list(shape))}"
