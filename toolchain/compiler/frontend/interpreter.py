"""Walks an exported graph node by node, keeping the record of what became of each."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx
from torch._ops import HigherOrderOperator, OpOverload

from toolchain.compiler.frontend import control, guards, stacks
from toolchain.compiler.frontend.aliases import Ref
from toolchain.compiler.frontend.context import Call
from toolchain.compiler.frontend.dispatch import Missing, call_op, results_of
from toolchain.compiler.frontend.fallback import call_back
from toolchain.compiler.frontend.numbers import check
from toolchain.compiler.frontend.sizes import SYMBOLIC, Meta, Sizes, Symbolic
from toolchain.compiler.frontend.values import Refusal, each_part, leaves, mapped
from toolchain.errors import InternalError, UnsupportedError
from toolchain.trace.origins import Fate, Frame, PreGradNode

_PLACES_SHOWN = 5


@dataclass
class Journal:
    """What one import has seen, across all subgraphs."""

    allow_fallback: bool
    incidental: frozenset[Any] = frozenset()  # see `guards.incidental`
    nodes: list[PreGradNode] = field(default_factory=list)
    fates: dict[str, Fate] = field(default_factory=dict)  # what a node is if its lowering added nothing to the graph
    refusals: list[tuple[PreGradNode, Refusal]] = field(default_factory=list)

    def raise_refusals(self) -> None:
        if not self.refusals:
            return
        places: dict[tuple[str, str], dict[str, None]] = {}
        for node, refusal in self.refusals:
            places.setdefault((node.op, str(refusal).removeprefix(f"{node.op} ")), {})[_place(node)] = None
        lines = [f"the model uses {len(places)} operator{'s' * (len(places) > 1)} that tc cannot compile:"]
        for (op, reason), found in places.items():
            lines += [f"  {op}: {reason}", *(f"    at {place}" for place in list(found)[:_PLACES_SHOWN])]
            if len(found) > _PLACES_SHOWN:
                lines.append(f"    and at {len(found) - _PLACES_SHOWN} more lines")
        if not self.allow_fallback and any(isinstance(refusal, Missing) for _, refusal in self.refusals):
            lines.append("With --allow-fallback, operators that have no lowering run through PyTorch.")
        raise UnsupportedError("\n".join(lines))


def _place(node: PreGradNode) -> str:
    outside: list[Frame] = [frame for frame in node.stack if "/torch/" not in frame.file] or list(node.stack)
    if not outside:
        return f"node {node.name}"
    return f"{outside[-1].file}:{outside[-1].line} in {outside[-1].function}: {outside[-1].text}"


def _is_dead(node: fx.Node) -> bool:
    """Whether nothing depends on a pure node, however indirectly."""
    pending, seen = [node], {node}
    while pending:
        current = pending.pop()
        if current.op == "output" or current.meta.get("val") is None or isinstance(current.target, HigherOrderOperator):
            return False
        if isinstance(current.target, OpOverload) and current.target._schema.is_mutable:
            return False
        pending += [user for user in current.users if user not in seen]
        seen.update(current.users)
    return True


@dataclass(frozen=True)
class Interpreter:
    """Lowers one FX graph into the graph that `sizes.builder` is building."""

    journal: Journal
    sizes: Sizes
    prefix: str = ""
    parent: PreGradNode | None = None
    autocast: bool = False

    def run(self, module: fx.GraphModule, operands: Sequence[Any]) -> Any:
        builder = self.sizes.builder
        outer = builder.origins
        values: dict[fx.Node, Any] = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        for node in module.graph.nodes:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "get_attr":
                values[node] = operator.attrgetter(node.target)(module)
            elif node.op == "call_function":
                record = stacks.describe(node, self.prefix + node.name, self.parent)
                self.journal.nodes.append(record)
                builder.origins = (record.name,)
                values[node] = self._attempt(node, record, args, dict(kwargs))
            elif node.op == "output":
                builder.origins = outer
                return args[0]
            elif node.op != "placeholder":
                raise UnsupportedError(f"the exported graph has a {node.op} node, {node.name}; export it again, flat")
        raise InternalError("the exported graph has no output")

    def _attempt(self, node: fx.Node, record: PreGradNode, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        fake, sizes = node.meta.get("val"), self.sizes
        if any(isinstance(x, _Lost) for x in leaves([args, kwargs])):
            return _Lost()
        start, known = len(sizes.builder.nodes), dict(sizes.known)
        cells = {x.cell: (x.cell.value, x.cell.writer) for x in leaves([args, kwargs]) if isinstance(x, Ref)}
        try:
            return self._call(node, record, args, kwargs)
        except Refusal as error:
            refusal = error
        # Effects of the failed attempt must not stay. Its other nodes are dead, and may be cached as reads.
        for cell, (value, writer) in cells.items():
            cell.value, cell.writer = value, writer
        if sizes.known.keys() == known.keys():
            sizes.builder.nodes[start:] = [n for n in sizes.builder.nodes[start:] if not control.is_effect(n)]
        if _is_dead(node):
            self.journal.fates[record.name] = Fate.DEAD
            return self._dead(node)
        if self.journal.allow_fallback and isinstance(node.target, OpOverload):
            try:
                return call_back(sizes, node.target, args, kwargs, fake)
            except Refusal as error:
                refusal = error
        self.journal.refusals.append((record, refusal))
        return self._stand_in(fake)

    def _dead(self, node: fx.Node) -> "_Lost":
        pending = list(node.users)
        while pending:
            user = pending.pop()
            if self.journal.fates.get(self.prefix + user.name) is not Fate.DEAD:
                self.journal.fates[self.prefix + user.name] = Fate.DEAD
                pending += user.users
        return _Lost()

    def _stand_in(self, fake: Any) -> Any:
        """Results for a refused call, so that the import can go on and find the other refusals."""
        c = Call(self.sizes)

        def zeros(x: Any) -> Any:
            for raw in x.shape if isinstance(x, torch.Tensor) else [x]:
                for symbol in raw.node.expr.free_symbols if isinstance(raw, SYMBOLIC) else ():
                    if c.sizes.is_new(symbol):
                        c.sizes.known[symbol] = c.sizes.symbols.new("count", 0, 2**31)
            return c.full(0, Meta(x, c.sizes).dtype, Meta(x, c.sizes).shape) if isinstance(x, torch.Tensor) else None

        try:
            return results_of(c, mapped(zeros, fake), fake)
        except Refusal:
            return _Lost()

    def _call(self, node: fx.Node, record: PreGradNode, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        target, fake, fates = node.target, node.meta.get("val"), self.journal.fates
        if target is operator.getitem:
            fates[record.name] = Fate.VIEW
            return args[0][args[1]]
        if isinstance(target, HigherOrderOperator):
            fates[record.name] = Fate.VIEW  # holds if its subgraph is inlined
            return control.call_higher_order(self, record, target.name(), args, kwargs, fake)
        if target is torch.ops.aten._assert_scalar.default:
            fates[record.name] = Fate.CHECK
            return self._assert_scalar(*args)
        if isinstance(fake, (*SYMBOLIC, int, float)) and not _reads_data(target, args):
            fates[record.name] = Fate.SIZE
            return Symbolic.of(fake, self.sizes)
        if not isinstance(target, OpOverload):
            raise Missing(record.op)
        if self.autocast:
            args = self._autocast(target, args, fake)
        result = call_op(self.sizes, target, args, kwargs, fake)
        tensors = any(isinstance(x, Ref) for x in leaves(result))
        fates[record.name] = Fate.VIEW if tensors else Fate.CHECK if result is None else Fate.SIZE
        return result

    def _assert_scalar(self, condition: Any, message: str) -> None:
        if isinstance(condition, Symbolic):
            if guards.is_among(condition.expr, self.journal.incidental, self.sizes):
                return
            generated = message.startswith("Runtime assertion failed")
            check(Call(self.sizes), condition, "the model requires {}" if generated else message)
        elif not condition:
            raise Refusal(f"it always fails: {message}")

    def _autocast(self, op: OpOverload, args: Sequence[Any], fake: Any) -> Any:
        """Export leaves autocast's casts out of the graph, but they show in the result's type."""
        result = next(leaves(fake))
        casts = any(torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), f"Autocast{d}") for d in ("CPU", "CUDA"))
        if not (casts and isinstance(result, torch.Tensor) and result.is_floating_point()):
            return args
        c = Call(self.sizes)

        def cast(x: Any) -> Any:
            if not isinstance(x, Ref) or x.meta.torch_dtype not in (torch.float16, torch.bfloat16, torch.float32):
                return x
            meta = x.meta.with_dtype(result.dtype)
            return Ref.fresh(each_part(lambda part: c.cast(part, meta.dtype), x.read(c)), meta)

        return mapped(cast, args)


class _Lost:
    """The result of a call that was not lowered, and of whatever depends on it."""


def _reads_data(target: Any, args: Sequence[Any]) -> bool:
    """Whether an operator that gives a Python number needs more than its arguments' shapes."""
    if not isinstance(target, OpOverload) or not any(isinstance(x, Ref) for x in leaves(args)):
        return False
    name = target._schema.name.removeprefix("aten::").removeprefix("sym_")
    return name not in ("size", "stride", "numel", "storage_offset", "dim", "is_contiguous", "is_same_size")
