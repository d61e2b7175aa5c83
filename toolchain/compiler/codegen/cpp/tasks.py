"""Emits the loop nest over a kernel's parallel axes, cut into tasks for the thread pool. `rows.py` emits its body."""

from collections.abc import Callable

from toolchain.compiler.codegen.cpp.rows import RowEmitter
from toolchain.compiler.codegen.cpp.schedule import LoopSchedule, row_length
from toolchain.compiler.codegen.cpp.syntax import CppWriter
from toolchain.compiler.ir import loops, sym
from toolchain.compiler.ir.loops import Axis, Kernel, Role


def emit_tasks(kernel: Kernel, plan: LoopSchedule, width: int, out: CppWriter) -> Callable[[], None]:
    """Writes the task function, and returns a function that writes the body of the kernel's entry."""
    rows = RowEmitter(kernel, plan, width, out)
    emit = rows.emit
    grouped = plan.jammed or plan.across
    outer = [
        Axis("group", sym.ceildiv(axis.extent, plan.copies), Role.PARALLEL) if axis is grouped else axis
        for axis in kernel.with_role(Role.PARALLEL)
        if axis is not plan.vector
    ]
    vector = None if rows.lanes_along_row else plan.vector
    blocked = vector is not None and sym.bounds(vector.extent)[1] > plan.block
    points = plan.copies * row_length(kernel)
    if vector:
        if blocked:
            outer.append(Axis("block", sym.ceildiv(vector.extent, plan.block), Role.PARALLEL))
        points *= sym.minimum(vector.extent, plan.block)
    roots = [k for effect in kernel.effects for k in loops.reads(effect)]
    roots += [k for value in kernel.body if isinstance(value, loops.Aggregate) for k in value.args]
    early = kernel.before_aggregates(roots)

    with emit.scope("static void task(const void* context, int64_t task, void* scratch)"):
        out.line("const Args& args = *(const Args*)context;")
        emit.unpack("args.")
        emit.hoist(early, kernel.axes)
        out.line("const int64_t end = args.units * (task + 1) / args.tasks;")
        with emit.scope("for (int64_t unit = args.units * task / args.tasks; unit < end; ++unit)"):
            emit.decode("unit", outer)
            if vector is None:
                rows.one_point()
            else:
                emit.hoist(early, [vector, *rows.inner, *([grouped] if grouped else [])])
                if blocked:
                    out.line(f"const int64_t start = block * {plan.block};")
                    out.line(f"const int64_t stop = smaller(start + {plan.block}, {emit.text(vector.extent)});")
                emit.vector_loop(vector, rows.one_point, ranged=blocked)

    def entry() -> None:
        emit.unpack_sizes("")
        units = emit.text(sym.product(axis.extent for axis in outer))
        out.line(f"run_units(cpu, buffers, sizes, {units}, {plan.cost}.0 * ({emit.text(points)}), task);")

    return entry
