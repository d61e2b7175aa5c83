"""Computes one element of a node as scalar code. Views become index arithmetic, and roots become loads."""

from collections import Counter
from collections.abc import Mapping, Sequence

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import loops, shapes, sym
from toolchain.compiler.ir.body import Body
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Node
from toolchain.compiler.ir.plan import Buffer
from toolchain.compiler.ir.scalars import SCALAR_OPS
from toolchain.compiler.ir.sym import Shape, Sym
from toolchain.compiler.lowering.layouts import is_reshape

GATHER_COST = 4


class ScalarBody:
    """A kernel body that is being built, with the cost of each post-grad node at one point of the kernel.

    Methods that return an int return a position in the body. Nodes that a mask hides entirely are added to `skipped`.
    A value gets the origin of the node that is being computed. A load is the work of the node that reads it.
    """

    def __init__(self, buffer_of: Mapping[Node, Buffer], skipped: set[Node]) -> None:
        self.body = Body()
        self.costs: Counter[str] = Counter()
        self._buffer_of, self._skipped = buffer_of, skipped
        self._done: dict[tuple[Node, Shape, Sym], int] = {}
        self._origin = loops.Origin()
        self.last_charged = ""

    def read(self, node: Node, index: Shape, mask: Sym = 1) -> int:
        """The element at `index`. Where `mask` fails, the index may be out of range and the value means nothing."""
        key = (node, index, mask)
        if key not in self._done:
            if mask == 0:
                self._skipped.add(node)
                self._done[key] = self.body.const(0, node.dtype)
            elif buffer := self._buffer_of.get(node):
                self._done[key] = self.load(buffer, index, mask)
            else:
                self._done[key] = self.compute(node, index, mask)
        return self._done[key]

    def load(self, buffer: Buffer, index: Shape, mask: Sym = 1) -> int:
        offset = shapes.flatten(index, buffer.strides)
        origin = loops.Origin(self._origin.node, buffer.layout or self._origin.layout)
        return self.body.add(loops.Load(buffer.dtype, self.body.param(buffer), offset, mask, origin=origin))

    def padded(self, node: Node, index: Shape, inside: Sym, fill: g.Full, mask: Sym = 1) -> int:
        """The element at `index` where `inside` holds, else `fill`."""
        position = self.read(node, index, mask * inside)
        value, filler = self.body.values[position], g.Full(node.dtype.convert(fill.value))
        zeroed = isinstance(value, loops.Load) and value.mask * inside == value.mask
        if inside == 1 or (zeroed and filler == g.Full(node.dtype.convert(0))):
            return position
        return self._select(inside, position, self.body.add(loops.Const(node.dtype, filler, origin=self._origin)))

    def variables(self, lookups: Sequence[Node], index: Shape, mask: Sym = 1) -> dict[str, Sym]:
        """What the variables of a view's or a scatter's formulas stand for at `index`."""
        values = shapes.bind(index)
        for k, lookup in enumerate(lookups):
            position = self.read(lookup, shapes.broadcast_index(lookup.shape, index), mask)
            value = self.body.values[position]
            values[g.lookup_name(k)] = value.formula if isinstance(value, loops.Index) else loops.value_of(position)
        return values

    def layout(self) -> str:
        """The view that decides the order of the first load that has one, or ""."""
        loads = (value for value in self.body.values if isinstance(value, loops.Load))
        return next((load.origin.layout for load in loads if load.origin.layout), "")

    def charge(self, node: Node, cost: int) -> None:
        """Adds `cost` to the post-grad node that `node` is part of."""
        self.last_charged = node.origins[0]
        self.costs[self.last_charged] += cost

    def _select(self, condition: Sym, first: int, second: int) -> int:
        if isinstance(condition, int):
            return first if condition else second
        test = self.body.add(loops.Index(DType.BOOL, condition, origin=self._origin))
        dtype = self.body.values[first].dtype
        return self.body.add(loops.Apply(dtype, (test, first, second), "where", origin=self._origin))

    def compute(self, node: Node, index: Shape, mask: Sym = 1) -> int:
        """Computes the element at `index` from the node's operands, even if the node has a buffer."""
        if isinstance(node.op, g.Full):
            return self.body.add(loops.Const(node.dtype, node.op, origin=self._origin))
        reader, name = self._origin, node.origins[0]
        if not isinstance(node.op, g.View):
            self._origin = loops.Origin(name, reader.layout)
        elif len(node.args) > 1 or node.op.mask != 1:
            self._origin = loops.Origin(name, name)
        else:
            self._origin = loops.Origin(reader.node, reader.layout if reader.layout and is_reshape(node) else name)
        position = self._compute(node, index, mask)
        self._origin = reader
        return position

    def _compute(self, node: Node, index: Shape, mask: Sym) -> int:
        op, args = node.op, node.args
        if isinstance(op, g.Pointwise):
            self.charge(node, SCALAR_OPS[op.name].cost)
            operands = tuple(self.read(arg, shapes.broadcast_index(arg.shape, index), mask) for arg in args)
            return self.body.add(loops.Apply(node.dtype, operands, op.name, origin=self._origin))
        if isinstance(op, g.View):
            self.charge(node, GATHER_COST if len(args) > 1 else 0)
        else:
            self.charge(node, 1)
        if isinstance(op, g.Iota):
            formula = sym.substitute(op.value, shapes.bind(index))
            wide = self.body.add(loops.Index(DType.I64, formula, origin=self._origin))
            if node.dtype is DType.I64:
                return wide
            return self.body.add(loops.Apply(node.dtype, (wide,), "cast", origin=self._origin))
        if isinstance(op, g.Scores):
            return self.body.add(loops.Score(node.dtype, origin=self._origin))
        if isinstance(op, g.View):
            values = self.variables(args[1:], index, mask)
            source = tuple(sym.substitute(formula, values) for formula in op.index)
            return self.padded(args[0], source, sym.substitute(op.mask, values), op.fill, mask)
        if isinstance(op, g.Concat):
            return self._concat(args, op.dim, index, mask)
        assert isinstance(op, g.Relayout), f"{node} is neither stored nor computable in place"
        return self.read(args[0], index, mask)

    def _concat(self, parts: Sequence[Node], dim: int, index: Shape, mask: Sym) -> int:
        first, rest = parts[0], parts[1:]
        if not rest:
            return self.read(first, index, mask)
        here = sym.lt(index[dim], first.shape[dim])
        beyond = (*index[:dim], index[dim] - first.shape[dim], *index[dim + 1 :])
        left = self.read(first, index, mask * here)
        return self._select(here, left, self._concat(rest, dim, beyond, mask * sym.nonneg(beyond[dim])))
