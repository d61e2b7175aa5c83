"""How a kernel is tiled and threaded. Emitters read this record, and never choose anything themselves."""

from dataclasses import dataclass

from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import Axis
from toolchain.compiler.ir.sym import Sym

GROUP_ROWS = 64  # of a result of the matrix units, which a group of four warps holds
# A split product's workspace starts with one int32 counter per tile, zero between launches. Partial sums follow.
SPLIT_TILES = 1024


@dataclass(frozen=True)
class Schedule:
    """The tiling of one kernel. Tuning files store these fields by name, so they cannot be renamed.

    Block sizes are powers of two. A reduce block that is shorter than its axes makes a loop.
    """

    rows: int  # the block of the row axes, or of the parallel axes in a kernel that has no row axes
    columns: int = 1  # the block of the column axis; or of `across`
    reduce: int = 1
    depth: int = 1  # the block of the depth axis; in a transform or a sort, the elements that a thread holds
    warps: int = 4
    stages: int = 1  # how many steps of a loop have their loads in flight
    split: int = 1  # how many programs share one tile's reduce axes
    innermost: str = ""  # the axis that varies fastest within `rows`, if that is not the last one
    across: str = ""  # a parallel axis that is tiled by itself. A reduction then takes one point at a time.
    rows_first: bool = False  # neighbouring programs differ in their rows, and so share their columns' operand
    early_epilogue: bool = False  # the epilogue's loads are issued before the main loop
    held: bool = False  # a small product has no loop: it loads all its weights before it waits for its inputs
    programs: int = 0  # at most this many programs take a product's tiles in turn; 0 gives each tile its own
    flatten: bool = False  # such a program loads its next tile during the epilogue of this one
    bulk_loads: bool = False  # TMA fetches a product's operands
    bulk_stores: bool = False  # TMA writes a product's results
    skew: int = 1  # a tile takes every skew-th row: those are equally misaligned, so shifting its columns aligns them
    library: int = -1  # if not negative, cuBLASLt runs the product, with the algorithm of this rank in its list
    by_counting: bool = False  # a sort ranks each element by counting those ahead of it
    precision: str = "ieee"  # of `tl.dot` on float32
    overlap: bool = False  # the launch may start before the one ahead of it has ended, and waits for it by itself
    consumers: int = 0  # if not 0, the kernel is warp-specialised: one warp loads, and this many groups of four compute
    in_turns: bool = False  # the consumers use the matrix units in turns; in a product, each has tiles of its own
    band: int = 1  # the tiles that run together take this many blocks of columns, or this many heads of an attention
    slices: int = 0  # if not 0, a held product uses the matrix units, and this many warps share each reduce block
    streamed: bool = False  # quantised weights are decoded in registers; `slices` warps share each reduce block
    warp_groups: bool = False  # such a product uses Hopper's matrix instructions for four warps
    strip: int = 1  # a thread computes this many neighbouring windows, which share their loads


def extent(axes: tuple[Axis, ...]) -> Sym:
    return sym.product(axis.extent for axis in axes)


def doublings(first: int, stop: int) -> list[int]:
    """Returns `first`, twice that, and so on below `stop`, which is `first` times a power of two."""
    return [first << k for k in range((stop // first).bit_length() - 1)]


def power_of_two(n: float, most: int = 1 << 30) -> int:
    """The smallest power of two that is at least `n`, but no more than `most`."""
    return most if n >= most else 1 << max(int(n) - 1, 0).bit_length()


def block_count(axes: tuple[Axis, ...], block: int) -> Sym:
    """Returns the number of blocks that cover the axes."""
    return 1 if block > 1 and sym.bounds(extent(axes))[1] <= block else sym.ceildiv(extent(axes), block)
