"""Conversions between jagged rows, held as values and offsets, and a padded dense tensor."""

from collections.abc import Sequence

from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.registry import Table
from toolchain.compiler.frontend.core.values import Operand
from toolchain.compiler.frontend.ops.ordering import bisect
from toolchain.compiler.frontend.ops.support.terms import Term, counting
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.sym import Sym

ops = Table()


def _row_bounds(c: OpCall, offsets: Node) -> tuple[Term, Term]:
    """Returns where each row starts and ends, after a check that the offsets never fall."""
    c.require(sym.le(1, offsets.shape[0]), "the offsets of a jagged tensor must not be empty")
    offsets, rows = c.cast(offsets, DType.I64), offsets.shape[0] - 1
    starts, ends = Term(c, c.slice(offsets, 0, 0, rows)), Term(c, c.slice(offsets, 0, 1, rows))
    c.ensure((starts >= 0).node, "an offset is {value}, but must not be negative", starts.node)
    c.ensure((ends >= starts).node, "the offset {value} is less than the one before it", ends.node)
    return starts, ends


@ops.lower("_jagged_to_padded_dense_forward")
def jagged_to_padded(
    c: OpCall, values: Node, offsets: Sequence[Node], max_lengths: Sequence[Sym], padding: Operand
) -> Node:
    """A row that is longer than the maximum is cut short. Export accepts only one jagged dimension."""
    rows, length, *features = c.shape
    starts, ends = (bound.reshape((rows, 1)) for bound in _row_bounds(c, offsets[0]))
    positions = starts + counting(c, length)
    inside = positions < ends
    available = ~inside | (positions < values.shape[0])
    message = f"the offsets reach position {{value}}, but there are only {values.shape[0]} values"
    c.ensure(available.node, message, positions.node)
    positions, inside = (x.reshape((rows, length, *[1] * len(features))) for x in (positions, inside))
    gathered = c.view(values, c.shape, (g.looked_up(0), *shapes.axes(c.shape)[2:]), lookups=[positions.node])
    return inside.where(gathered, padding).node


@ops.lower("_padded_dense_to_jagged_forward")
def padded_to_jagged(c: OpCall, padded: Node, offsets: Sequence[Node], total: Sym | None) -> Node:
    """Values before the first offset are uninitialised in eager, and 0 here."""
    rows, length, *features = padded.shape
    starts, ends = _row_bounds(c, offsets[0])
    c.require(sym.le(starts.shape[0], rows), f"there are offsets for {starts.shape[0]} rows, but only {rows} rows")
    lengths = ends - starts
    c.ensure((lengths <= length).node, f"a row has {{value}} values, but the padded length is {length}", lengths.node)
    last = Term(c, c.select(c.cast(offsets[0], DType.I64), 0, starts.shape[0]))
    if total is None:
        total = c.new_size(last.node, rows * length)
    else:
        c.ensure(last.equals(total).node, f"the last offset is {{value}}, but the stated total is {total}", last.node)
    positions = counting(c, total)
    row = bisect(ends, positions, right=True)
    column = positions - starts.take(0, row)
    shape = (total, *features)
    lookups = [x.reshape((total, *[1] * len(features))).node for x in (row, column)]
    return c.view(padded, shape, (g.looked_up(0), g.looked_up(1), *shapes.axes(shape)[1:]), lookups=lookups)
