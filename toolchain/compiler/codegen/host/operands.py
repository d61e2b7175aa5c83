"""Describes each launch's buffers for the launch hooks. They are tables, which compile much faster than code.

`Site::operands` in runtime/native/common/program.h gives the encoding.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from toolchain.compiler.codegen.host.c_syntax import c_dtype
from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.plan import Branch, Buffer, Launch, Opaque, Plan, SetsSymbol, Step, accesses, regions
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.runtime.abi import DYNAMIC, MAX_RANK

Row = tuple[int | str, ...]


@dataclass(frozen=True)
class Operands:
    rows: tuple[Row, ...]  # each distinct list of operands once
    row_of: dict[int, int]  # by handle
    formulas: tuple[Sym, ...]


def describe_operands(plan: Plan, sizes: SizeBindings) -> Operands:
    known = {binding.symbol.name for binding in sizes.bindings}
    formulas: dict[Sym, int] = {}
    rows: dict[Row, int] = {}
    row_of = {}

    def code(e: Sym) -> int:
        """Encodes a size: a constant as itself, formula k as `-2 - k`, and one that is not known yet as `DYNAMIC`."""
        if isinstance(e, int):
            return e
        return -2 - formulas.setdefault(e, len(formulas)) if sym.names(e) <= known else DYNAMIC

    def visit(steps: Sequence[Step]) -> None:
        nonlocal known
        for step in steps:
            if isinstance(step, SetsSymbol):
                known = known | sym.names(step.symbol)
            elif isinstance(step, Launch | Opaque):
                row: list[int | str] = []
                for buffer, written in accesses(step):
                    shape, strides = _layout(buffer)
                    row += [int(written), c_dtype(buffer.dtype.value), len(shape), *map(code, (*shape, *strides))]
                row_of[step.handle] = rows.setdefault(tuple(row), len(rows))
            before = known
            for region in regions(step):
                if isinstance(step, Branch):  # one side knows nothing of the sizes that the other sets
                    known = before
                visit(region)

    visit(plan.steps)
    return Operands(tuple(rows), row_of, tuple(formulas))


def _layout(buffer: Buffer) -> tuple[Shape, Shape]:
    """Returns the buffer's shape and strides, or those of a flat array if a `tc_tensor` cannot hold its rank."""
    if len(buffer.shape) > MAX_RANK:
        return (sym.product(buffer.shape),), (1,)
    return buffer.shape, buffer.strides
