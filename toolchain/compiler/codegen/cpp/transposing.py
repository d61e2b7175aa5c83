"""Emits pointwise kernels that read or write across their vector axis, by transposing squares of registers."""

from collections.abc import Iterator
from contextlib import contextmanager

from toolchain.compiler.codegen.cpp.lanes import Emitter
from toolchain.compiler.codegen.cpp.schedule import transposed
from toolchain.compiler.codegen.cpp.syntax import vector_type
from toolchain.compiler.ir import loops
from toolchain.compiler.ir.loops import Axis


def emit_transposing(emit: Emitter, across: Axis) -> None:
    """Emits one vector of points for each of up to W points of `across`.

    An access that is contiguous along `across` is made in vectors along that axis, and transposed in registers.
    """
    kernel, out, lanes, items = emit.kernel, emit.out, emit.lanes, emit.kernel.items
    assert lanes is not None
    moved = transposed(kernel, lanes.axis, across)
    loads = [k for k in moved if k < len(kernel.body)]
    stores = {k: store for k in moved if isinstance(store := items[k], loops.Store)}
    out.line(f"const int64_t first_lane = q * W, lanes = {lanes.count or 'W'};")
    out.line(f"const int copies = smaller(W, {emit.text(across.extent)} - group * W);")
    for k in moved:
        out.line(f"{vector_type(kernel.body[stores[k].value if k in stores else k].dtype)} square{k}[W];")

    @contextmanager
    def along_across() -> Iterator[None]:
        with emit.scope("for (int64_t i = 0; i < lanes; ++i)"), emit.one_vector(across, "group", "copies"):
            out.line(f"const int64_t {lanes.axis.name} = first_lane + i;")
            yield

    for k in loads:
        with out.statement(k), along_across():
            out.line(f"square{k}[i] = {emit.value(k)};")
            emit.prefetch([k], {across.name: across.var + 2 * emit.width})  # too many streams for hardware prefetch
        with out.statement(k):
            out.line(f"transpose_square(square{k});")
    with emit.scope("for (int copy = 0; copy < copies; ++copy)"):
        out.line(f"const int64_t {across.name} = group * W + copy;")
        for k in loads:
            emit.define(k, f"square{k}[copy]")
        for k, effect in enumerate(kernel.effects, len(kernel.body)):
            if k in stores:
                with out.statement(k):
                    out.line(f"square{k}[copy] = {emit.value(stores[k].value)};")
            else:
                emit.effect(effect)
    for k, store in stores.items():
        with out.statement(k):
            out.line(f"transpose_square(square{k});")
        with along_across():
            emit.define(store.value, f"square{k}[i]", k)
            emit.effect(store)
