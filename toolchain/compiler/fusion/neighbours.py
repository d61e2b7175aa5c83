"""Fuses adjacent launches after `canonicalize`, for devices on which a launch costs more than a little repeated work.

A norm over one row, or over a few before a small product, becomes that product's prologue, though every block of
columns then computes it again. Scatters of one shape, such as the updates of a key and a value cache, share a launch.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from toolchain.compiler.fusion.group import MOST_BUFFERS, MOST_VALUES, CannotFuse, joint_costs
from toolchain.compiler.ir import loops, plan, scalars, sym
from toolchain.compiler.ir.body import Body, restate
from toolchain.compiler.ir.loops import Kind, Role
from toolchain.compiler.ir.plan import Buffer, Launch, Space, Step
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.target import Target

_LONGEST_ROW = 8192  # a program holds the row in registers
_LONGEST_OF_SEVERAL, _MOST_MULTIPLY_ADDS = 1024, 8e7  # of a product with several rows


def join_neighbours(steps: Sequence[Step], target: Target) -> tuple[Step, ...]:
    if not target.joins_neighbours:
        return tuple(steps)
    readers = plan.reader_counts(steps)

    def in_region(region: Sequence[Step]) -> tuple[Step, ...]:
        result: list[Step] = []
        for step in region:
            if result and isinstance(before := result[-1], Launch) and isinstance(step, Launch):
                try:
                    joined = _with_prologue(before, step, readers, target) or _merged_scatters(before, step)
                except CannotFuse as refusal:
                    joined, step = None, replace(step, refusals=(f"{step.costs[-1][0]} has no prologue: {refusal}",))
                if joined:
                    result[-1] = joined
                    continue
            result.append(plan.map_regions(step, in_region))
        return tuple(result)

    return in_region(steps)


def _touched(launch: Launch, written: bool) -> set[Buffer]:
    return {buffer for buffer, is_written in plan.accesses(launch) if is_written == written}


def _with_prologue(rows: Launch, product: Launch, readers: Counter[Buffer], target: Target) -> Launch | None:
    """Returns the product with the reduction `rows` as its prologue, or None if it does not read that.

    Raises `CannotFuse` if it does, but the two cannot be one kernel.
    """
    if (rows.kernel.kind, product.kernel.kind) != (Kind.REDUCTION, Kind.CONTRACTION):
        return None
    kernel, made = product.kernel, _touched(rows, True)
    operand = next(value.args[0] for value in kernel.body if isinstance(value, loops.Dot))
    load = kernel.body[operand]
    if not isinstance(load, loops.Load) or (source := product.buffers[load.param]) not in made:
        return None
    variables = _row_variables(rows, product, target)
    stores = [effect for effect in rows.kernel.effects if isinstance(effect, loops.Store)]
    (store, *others) = (store for store in stores if rows.buffers[store.param] is source)
    if others or (store.mask, load.mask) != (1, 1) or sym.substitute(store.offset, variables) != load.offset:
        raise CannotFuse(f"it does not read {source.name} row by row")
    again = [v for v in kernel.body if isinstance(v, loops.Load) and v != load and product.buffers[v.param] in made]
    shared = any(operand in loops.reads(item) for item in kernel.items if type(item) is not loops.Dot)
    if again or shared or not _touched(product, True).isdisjoint(rows.buffers):
        raise CannotFuse("its epilogue needs memory of the kernel before it")
    if not all(effect.inner for effect in rows.kernel.effects):
        raise CannotFuse("the kernel before it also stores a value for each row")

    body = Body()
    moved = _copy_values(body, rows, variables, {})
    unread = source.space is Space.ARENA and readers[source] == 1
    effects = [body.copy(e, moved, variables, rows.buffers) for e in stores if not (unread and e is store)]
    moved = _copy_values(body, product, {}, {operand: moved[store.value]})
    return _joined(product, rows, body, [*effects, *(body.copy(e, moved, {}, product.buffers) for e in kernel.effects)])


def _row_variables(rows: Launch, product: Launch, target: Target) -> dict[str, Sym]:
    """Maps the reduction's axes to the product's, or raises `CannotFuse`."""
    if rows.sizes or product.sizes:
        raise CannotFuse("its sizes are dynamic")
    ours = [axis for axis in product.kernel.axes if axis.role is not Role.COLUMN and axis.extent != 1]
    theirs = [axis for axis in rows.kernel.axes if axis.extent != 1]
    as_rows = [(Role.ROW if axis.role is Role.PARALLEL else axis.role, axis.extent) for axis in theirs]
    kinds = {value.kind for value in rows.kernel.body if isinstance(value, loops.Reduction)}
    if (
        len(product.kernel.axes) != 3
        or as_rows != [(a.role, a.extent) for a in ours]
        or kinds & {*scalars.ARG_REDUCTIONS}
    ):
        raise CannotFuse("the kernel before it does not work along the same rows")
    count, columns, length = (sym.bounds(axis.extent)[1] for axis in product.kernel.axes)
    dots = loops.values_of(product.kernel, loops.Dot).values()
    is_half = all(product.kernel.body[dot.args[0]].dtype.is_half and not dot.encoding for dot in dots)
    is_small = length <= _LONGEST_OF_SEVERAL and max(count, 16) * columns * length * len(dots) <= _MOST_MULTIPLY_ADDS
    if length > _LONGEST_ROW or (count > 1 and not (target.uses_gluon and is_half and is_small)):
        raise CannotFuse("repeating the kernel before it for each block of columns would cost more than a launch")
    return {axis.name: own.var for axis, own in zip(theirs, ours)}


def _merged_scatters(first: Launch, second: Launch) -> Launch | None:
    """Returns one launch for two independent scatters with the same axes, and None for any other pair."""

    def shape(launch: Launch) -> object:
        return launch.kernel.kind, launch.kernel.axes, launch.kernel.sizes, launch.sizes

    effects = (*first.kernel.effects, *second.kernel.effects)
    if (
        first.kernel.kind is not Kind.SCATTER
        or shape(first) != shape(second)
        or not all(isinstance(effect, loops.Store) and effect.combine == "set" for effect in effects)
        or not _touched(first, True).isdisjoint(second.buffers)
        or not _touched(second, True).isdisjoint(first.buffers)
    ):
        return None
    body = Body()
    copies: list[loops.Effect] = []
    for launch in (first, second):
        moved = _copy_values(body, launch, {}, {})
        copies += [body.copy(effect, moved, {}, launch.buffers) for effect in launch.kernel.effects]
    return _joined(second, first, body, copies)


def _copy_values(body: Body, launch: Launch, variables: Mapping[str, Sym], known: Mapping[int, int]) -> dict[int, int]:
    """Copies the launch's values, other than those in `known`, to `body`. Returns the new position of each."""
    moved = dict(known)
    for k, value in enumerate(launch.kernel.body):
        if k not in moved:
            moved[k] = body.add(body.copy(value, moved, variables, launch.buffers))
    return moved


def _joined(later: Launch, earlier: Launch, body: Body, effects: Sequence[loops.Effect]) -> Launch:
    if len(body.values) > MOST_VALUES or len(body.buffers) > MOST_BUFFERS:
        raise CannotFuse("the kernel would grow too long")
    kind, axes, sizes = later.kernel.kind, later.kernel.axes, later.kernel.sizes
    kernel, buffers = restate(body.kernel(kind, axes, effects, sizes), tuple(body.buffers), axes, {}, sizes)
    return replace(
        later,
        kernel=kernel,
        buffers=buffers,
        costs=joint_costs((earlier, later)),
        flops=earlier.flops + later.flops,
        refusals=earlier.refusals,
    )
