"""Pointwise and scatter kernels: one program per block of points, with no loop."""

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.scope import Scope, pointer_name, program_ids, span
from toolchain.compiler.codegen.triton.emit.writer import Writer
from toolchain.compiler.codegen.triton.scheduling.atomics import combining_store, needs_swap_loop
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule, block_count
from toolchain.compiler.ir import scalars
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Kernel, Role, Store, effect_roots
from toolchain.compiler.ir.sym import Sym


def emit_pointwise(writer: Writer, kernel: Kernel, schedule: Schedule) -> Sym:
    across = tuple(axis for axis in kernel.axes if axis.name == schedule.across)
    rows = tuple(sorted((a for a in kernel.axes if a not in across), key=lambda a: a.name == schedule.innermost))
    writer.rank = 2 if across else 1
    grid, (row, column) = program_ids(
        writer, row_block=block_count(rows, schedule.rows), column_block=block_count(across, schedule.columns)
    )
    scope = Scope(
        writer,
        kernel,
        span(rows, schedule.rows, row, writer.lane("row", schedule.rows, 0)),
        span(across, schedule.columns, column, writer.lane("column", schedule.columns, 1)),
    )
    scope.begin(schedule, effect_roots(kernel))
    if store := combining_store(kernel):
        with scope.effect(store):
            _combine(scope, store)
    else:
        scope.run_effects(inner=False)
        scope.run_effects(inner=True)
    return grid


def _combined(writer: Writer, combine: str, dtype: DType, old: str, new: str) -> str:
    """Returns source that combines `old` with `new`. `old` and the result have the type that `dtype` is stored as."""
    stored, wide = operators.stored_as(dtype), operators.widened(dtype)
    args = [operators.cast(old, stored, wide), operators.cast(new, dtype, wide)]
    result = writer.let("combined", operators.apply(scalars.COMBINE[combine], args, wide, wide))
    return operators.cast(operators.cast(result, wide, dtype), dtype, stored)


def _combine(scope: Scope, store: Store) -> None:
    writer, kernel = scope.writer, scope.kernel
    dtype = kernel.params[store.param].dtype
    value = scope.tile(store.value, dtype, scope.lanes, 1, 0)
    if needs_swap_loop(kernel):
        _swap_loop(scope, store, value)
        return
    address, mask, _ = scope.access(store.param, store.offset, store.mask, scope.lanes)
    if kernel.with_role(Role.REDUCE) and dtype.is_float and store.combine != "sum":
        inside, bits = mask.removeprefix(", mask=") or writer.condition(1), 8 * dtype.size
        writer.line(
            f"atomic_extreme({address}, {value}, {inside}, {store.combine == 'max'}, tl.int{bits}, tl.uint{bits})"
        )
    elif kernel.with_role(Role.REDUCE):
        operation = "add" if store.combine == "sum" else store.combine
        writer.line(f'tl.atomic_{operation}({address}, {value}{mask}, sem="relaxed")')
    else:
        pointers = writer.let("pointers", address)
        old = writer.let("old", f"tl.load({pointers}{mask})")
        writer.line(f"tl.store({pointers}, {_combined(writer, store.combine, dtype, old, value)}{mask})")


def _swap_loop(scope: Scope, store: Store, value: str) -> None:
    """Compare and swap the aligned word that holds each element, until every lane's update has landed.

    Triton's swap takes no mask, so a lane with nothing to do swaps a word for itself.
    """
    writer, dtype = scope.writer, scope.kernel.params[store.param].dtype
    word = DType.U64 if dtype.size == 8 else DType.U32
    bits, stored = DType(f"uint{8 * dtype.size}"), operators.stored_as(dtype)
    word_type, per_word = operators.type_name(word), word.size // dtype.size
    mask, offset = scope.formula(store.mask) * scope.inside(scope.lanes), scope.formula(store.offset)
    pending = writer.let("pending", writer.spread(writer.condition(mask), writer.lanes(mask), scope.lanes))
    element = writer.let("element", f"tl.where({pending}, {writer.integer(offset)}, 0)")
    base = f"{pointer_name(scope.kernel, store.param)}.to(tl.pointer_type({word_type}))"
    words = writer.let("words", f"{base} + {element} // {per_word}")
    shift = writer.let("shift", f"({element} % {per_word} * {8 * dtype.size}).to({word_type})")
    seen = writer.let("seen", f"tl.load({words}, mask={pending}, other=0)")
    with writer.block(f"while tl.max({pending}.to(tl.int32)) != 0"):
        old_bits = writer.let("old_bits", operators.cast(f"({seen} >> {shift})", word, bits))
        old = writer.let("old", operators.apply("bitcast", [old_bits], bits, stored))
        new = operators.apply("bitcast", [_combined(writer, store.combine, dtype, old, value)], stored, bits)
        change = writer.let("change", f"({old_bits} ^ {new}).to({word_type}) << {shift}")
        wanted = f"tl.where({pending}, {seen} ^ {change}, {seen})"
        found = writer.let("found", f'tl.atomic_cas({words}, {seen}, {wanted}, sem="relaxed")')
        writer.line(f"{pending} = {pending} & ({found} != {seen})")
        writer.line(f"{seen} = {found}")
