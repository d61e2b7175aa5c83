"""The two kernels of a merge sort of int64 keys. Both use bitonic networks."""

from toolchain.compiler.codegen.triton.emit.reduction import RowBlock
from toolchain.compiler.codegen.triton.emit.scope import Scope, Span, program_ids, span
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count, extent
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Kernel, Merged, Role, Sorted, values_of
from toolchain.compiler.ir.sym import Sym

_PROBES = 128  # at each step of a search


def emit_key_sort(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    return (_merge if values_of(kernel, Merged) else _sort)(writer, kernel, schedule)


def _network(writer: Writer, keys: str, schedule: Schedule, merge_only: bool) -> str:
    """Emits a bitonic network over the block of keys, and returns source for the sorted block.

    Level k turns bitonic runs of 2**k keys into runs that rise and fall in turn.

    A step compares the keys whose positions differ in one bit. Triton keeps the top bits of a position within a thread,
    so the block is rearranged to have a window of adjacent bits on top, and the window moves when it lacks that bit.
    """
    size, count = schedule.reduce, schedule.depth
    bits, window = size.bit_length() - 1, count.bit_length() - 1
    top = lowest = bits - window  # the window's lowest bit

    def move_window(keys: str, old: int, new: int) -> str:
        whole = f"{keys}.reshape({[count, size // count >> old, 1 << old]}).permute(1, 0, 2)"
        moved = f"{whole}.reshape({[size // count >> new, count, 1 << new]}).permute(1, 0, 2)"
        return writer.let("keys", f"{moved}.reshape([{size}])")

    def place_of(bit: int) -> int:
        if lowest <= bit < lowest + window:
            return 1 << (top + bit - lowest)
        return 1 << (bit - window) if bit < bits else 0

    if not merge_only:
        lowest = 0  # the keys are in no order yet, so any arrangement will do
    for level in range(bits if merge_only else 1, bits + 1):
        for bit in reversed(range(level)):
            if not lowest <= bit < lowest + window:
                keys, lowest = move_window(keys, lowest, max(bit + 1 - window, 0)), max(bit + 1 - window, 0)
            keys = writer.let("keys", f"order_pairs({keys}, {size}, {place_of(bit)}, {place_of(level)})")
    return move_window(keys, lowest, top)


def _sort(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    ((k, value),) = values_of(kernel, Sorted).items()
    rows = RowBlock(writer, kernel, schedule)
    rows.begin(schedule)
    scope = rows.first
    keys = scope.tile(value.args[0], DType.I64, scope.lanes, scope.spans[-1].inside, DType.I64.highest)
    scope.define(k, _network(writer, keys, schedule, merge_only=False), scope.lanes)
    scope.run_effects(inner=True)
    return rows.grid


def _merge(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    """Emits a merge in which each program makes one block of the result.

    The program first searches for how many of the keys before its block come from each run.
    """
    ((k, value),) = values_of(kernel, Merged).items()
    parallel, axes, block = kernel.with_role(Role.PARALLEL), kernel.with_role(Role.REDUCE), schedule.reduce
    grid, (row, number) = program_ids(writer, row=extent(parallel), block=block_count(axes, block))
    outer = Scope(writer, kernel, span(parallel, 1, row, 0))
    lane, probe = writer.lane("point", block, 0), writer.lane("probe", _PROBES, 0)
    outer.begin(schedule)
    outer.hoist(value.args)

    def keys_at(position: str, inside: str, like: Sym) -> str:
        lanes = sym.names(like)
        at = sym.axis(writer.let("position", position, lanes), extent(axes))
        present = sym.size(writer.let("present", f"({inside}).to(tl.int32)", lanes), 0, 1)
        scope = outer.within(Span(axes, at, lanes, present))
        return scope.tile(value.args[0], DType.I64, lanes, present, DType.I64.highest)

    writer.check_range(3 * extent(axes))  # no position below exceeds this
    width = writer.let("width", f"{outer.value(value.args[1])}.to({writer.index_type})")
    first, length = writer.integer(number * block), writer.integer(extent(axes))
    for line in (
        f"before = ({first}) % (2 * {width})",
        f"left = {first} - before",
        f"right = tl.minimum(left + {width}, {length})",
        f"end = tl.minimum(right + {width}, {length})",
        "low = tl.maximum(before - (end - right), 0)",
        "high = tl.minimum(before, right - left)",
    ):
        writer.line(line)
    with writer.block("while low < high"):
        writer.line(f"stride = (high - low + {_PROBES - 1}) // {_PROBES}")
        writer.line(f"taken = low + {probe} * stride")
        ours, theirs = (keys_at(at, "taken < high", probe) for at in ("left + taken", "right + before - 1 - taken"))
        writer.line(f"passed = tl.sum((({ours} <= {theirs}) & (taken < high)).to(tl.int32))")
        writer.line("high = tl.minimum(high, low + passed * stride)")
        writer.line("low = tl.where(passed > 0, low + (passed - 1) * stride + 1, low)")
    # The lesser of one run going up and the other going down is a bitonic sequence of the next keys.
    rising = keys_at(f"left + low + {lane}", f"{lane} < right - left - low", lane)
    writer.line(f"last = right + before - low + {block - 1}")
    falling = keys_at(f"last - {lane}", f"{lane} > last - end", lane)
    scope = outer.within(span(axes, block, number, lane))
    keys = writer.let("keys", f"tl.minimum({rising}, {falling})")
    scope.define(k, _network(writer, keys, schedule, merge_only=True), scope.lanes)
    scope.run_effects(inner=True)
    return grid
