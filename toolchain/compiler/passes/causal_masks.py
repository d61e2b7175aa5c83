"""Recognises a causal mask from the formula that makes it, at sizes that are dynamic or too large to fold."""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType

import torch

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.sym import Sym
from toolchain.compiler.passes.find_key_ranges import hiding_gap
from toolchain.compiler.passes.rewriting import Fates, prune_as_folded, rewrite
from toolchain.compiler.passes.weights import is_plain_view, weight_value

_MOST_TERMS, _LONGEST = 64, 2**40
_ON_INTEGERS: Mapping[str, Callable[..., Sym]] = MappingProxyType(
    {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
        **{name: getattr(sym, name) for name in ("lt", "le", "eq")},
        "ne": lambda a, b: 1 - sym.eq(a, b),
    }
)
_ON_CONDITIONS: Mapping[str, Callable[..., Sym]] = MappingProxyType(
    {"and": operator.mul, "or": sym.either, "not": lambda a: 1 - a}
)


def _linear(node: Node) -> Sym | None:
    """Returns the formula of a constant that changes by a fixed step along each dimension, like an `arange`."""
    if 0 in node.shape or (value := weight_value(node)) is None:
        return None
    value, first = value.long(), int(value.flatten()[0])
    steps = [torch.unique(value.diff(dim=dim)).tolist() or [0] for dim in range(value.dim())]
    if any(len(found) > 1 for found in steps):
        return None
    return first + sym.total(found[0] * i for found, i in zip(steps, shapes.axes(node.shape)))


class Formulas:
    """Finds each node's elements as a formula of their position.

    That of a float is a condition: 1 where the element is low enough to hide a key, and 0 where it is zero.
    """

    def __init__(self, gap: float) -> None:
        self.gap = gap
        self.known: dict[Node, Sym] = {}

    @staticmethod
    def of(wanted: Iterable[Node], graph: Graph, gap: float) -> "Formulas":
        """Returns the formulas of the wanted nodes and of what they are made from, as far as they have any."""
        formulas, needed = Formulas(gap), set(wanted)
        for node in reversed(graph.nodes):
            if node in needed and isinstance(node.op, g.Pointwise | g.View):
                needed.update(node.args)
        for node in (node for node in graph.nodes if node in needed):
            formulas.add(node)
        return formulas

    def add(self, node: Node) -> None:
        found = self._of(node) if all(arg in self.known for arg in node.args) else None
        if found is None or len(sym.terms(found)) > _MOST_TERMS:
            return
        if isinstance(node.op, g.Position) or self._fits(found, node.dtype):
            self.known[node] = found

    def at(self, node: Node, index: Sequence[Sym]) -> Sym:
        return sym.substitute(self.known[node], shapes.bind(shapes.broadcast_index(node.shape, tuple(index))))

    @staticmethod
    def _fits(found: Sym, dtype: DType) -> bool:
        """Whether the elements cannot wrap. No mask is longer than `_LONGEST` along a dimension."""
        variables = (atom for atom in sym.atoms(found) if atom.name)
        bounded = {atom.name: sym.variable(atom.name, atom.lo, min(atom.hi, _LONGEST)) for atom in variables}
        lowest, highest = sym.bounds(sym.substitute(found, bounded))
        return not dtype.is_int or dtype.lowest <= lowest <= highest <= dtype.highest

    def _literal(self, value: int | float, dtype: DType) -> Sym | None:
        if not dtype.is_float:
            return int(value) if abs(value) < 2**31 else None
        return 0 if value == 0 else 1 if value <= -self.gap else None

    def _of(self, node: Node) -> Sym | None:
        op = node.op
        if isinstance(op, g.Full):
            return self._literal(op.value, node.dtype)
        if isinstance(op, g.Iota):
            return op.value
        if isinstance(op, g.Constant) and node.dtype in (DType.I64, DType.I32, DType.BOOL):
            return _linear(node)
        if isinstance(op, g.View) and is_plain_view(node):
            fill = 0 if op.mask == 1 else self._literal(op.fill.value, node.dtype)
            return None if fill is None else op.mask * self.at(node.args[0], op.index) + (1 - op.mask) * fill
        return self._pointwise(op.name, node) if isinstance(op, g.Pointwise) else None

    def _pointwise(self, name: str, node: Node) -> Sym | None:
        args, source = [self.at(arg, shapes.axes(node.shape)) for arg in node.args], node.args[-1].dtype
        if name == "where":
            return args[0] * args[1] + (1 - args[0]) * args[2]
        if name == "cast" and source.is_float == node.dtype.is_float:
            return 1 - sym.eq(args[0], 0) if node.dtype is DType.BOOL else args[0]
        table = _ON_CONDITIONS if source is DType.BOOL else _ON_INTEGERS if source.is_int else {}
        return table[name](*args) if name in table else None

    def is_causal(self, bias: Node) -> bool:
        """Whether the bias hides just the keys after each query's own position."""
        if bias not in self.known or len(bias.shape) < 2:
            return False
        *batch, _, _ = shapes.axes(bias.shape)
        nearer, further = sym.size("nearer"), sym.size("further")
        past, future = (nearer + further, nearer), (nearer, nearer + further + 1)
        return self.at(bias, (*batch, *past)) == 0 and self.at(bias, (*batch, *future)) == 1


def recognise_causal_masks(graph: Graph, fates: Fates) -> Graph:
    biased = [
        node for node in graph.nodes if type(node.op) in (g.Attention, g.FlexAttention) and len(node.mask_operands) == 1
    ]
    gaps = {hiding_gap(node.args[0].dtype) for node in biased}
    formulas = {gap: Formulas.of((node.args[3] for node in biased), graph, gap) for gap in gaps}
    causal = {node for node in biased if formulas[hiding_gap(node.args[0].dtype)].is_causal(node.args[3])}

    def rule(b: Builder, node: Node, args: tuple[Node, ...]) -> Node | None:
        if node not in causal or not isinstance(node.op, g.Attention):
            return None
        return b.add(replace(node.op, causal=True), (*args[:3], *args[4:]), node.dtype, node.shape)

    return prune_as_folded(rewrite(graph, rule), fates) if causal else graph
