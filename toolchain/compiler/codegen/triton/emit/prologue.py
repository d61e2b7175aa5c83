"""The start of a product that holds its operands: every load at once, and a row kernel fused in front of it."""

from collections.abc import Sequence

from toolchain.compiler.codegen.triton.emit import operators
from toolchain.compiler.codegen.triton.emit.reduction import identity_of, stages_of, working_type
from toolchain.compiler.codegen.triton.emit.scope import Scope
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.loops import Dot, Store, effect_roots, values_of
from toolchain.compiler.ir.sym import Sym


def load_held(lefts: Sequence[Scope], rights: Sequence[Scope], result: Scope, schedule: Schedule) -> None:
    """Emits the loads of each step's operands, so that all are in flight together. Weights load before the wait."""
    kernel, dots = result.kernel, list(values_of(result.kernel, Dot).values())
    left_roots, right_roots = [dots[0].args[0], *effect_roots(kernel, inner=True)], [dot.args[1] for dot in dots]
    wanted = [*((step, left_roots) for step in lefts), *((step, right_roots) for step in rights)]
    for step, roots in reversed(wanted):
        step.load_early(roots, weights_only=True)
    result.begin(schedule, effect_roots(kernel, inner=False) if schedule.early_epilogue else ())
    for step, roots in wanted:
        step.load_early(roots)


def emit_prologue(rows: Scope, steps: Sequence[Scope], column_block: Sym, column_blocks: Sym) -> None:
    """Emits the reductions and the stores of the row kernel. `steps` cover the rows between them."""
    writer, kernel = rows.writer, rows.kernel
    for stage in stages_of(kernel):
        for k, value in stage.items():
            dtype, fill = working_type(kernel, value), identity_of(kernel, value)
            partial, *rest = (s.tile(value.args[0], dtype, s.lanes, s.spans[-1].inside, fill) for s in steps)
            for terms in rest:
                with writer.statement(k):
                    partial = writer.let("partial", f"combine_{value.kind}({partial}, {terms})")
            along = f"1, combine_{value.kind}, keep_dims=True" if rows.lanes else f"None, combine_{value.kind}"
            rows.define(k, operators.cast(f"tl.reduce({partial}, {along})", dtype, value.dtype), rows.lanes)
            for step in steps:
                step.known[k] = rows.known[k]
    for number, step in enumerate(steps):  # the blocks of columns all compute these, and share out the stores
        mine = sym.eq(column_block, number % column_blocks)
        for effect in kernel.effects:
            if effect.inner and isinstance(effect, Store):
                step.store(effect, step.value(effect.value), mine)
