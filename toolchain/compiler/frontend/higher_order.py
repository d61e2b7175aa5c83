"""Higher-order operators: branches and loops become subgraphs, and regions are inlined."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

import sympy
import torch
from torch import fx
from torch._ops import OpOverload

from toolchain.compiler.frontend.core.functionalize import Ref, stored
from toolchain.compiler.frontend.core.meta import Meta
from toolchain.compiler.frontend.core.op_builder import OpCall
from toolchain.compiler.frontend.core.random_streams import RegionStreams
from toolchain.compiler.frontend.core.scalars import NUMBER_TYPES, scalar_node
from toolchain.compiler.frontend.core.symbols import Symbolic
from toolchain.compiler.frontend.core.values import Number, Refusal
from toolchain.compiler.frontend.dispatch import (
    NoLowering,
    as_node,
    call_as,
    call_op,
    construct_subclass,
    from_node,
    results_from_nodes,
    wrap_results,
)
from toolchain.compiler.frontend.fallback import call_fallback
from toolchain.compiler.frontend.flex_attention import flex_attention
from toolchain.compiler.frontend.ops.support.looping import repeated
from toolchain.compiler.frontend.ops.support.terms import Term
from toolchain.compiler.frontend.pre_grad import place
from toolchain.compiler.frontend.scope import Scope
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.pytorch.arguments import OpValue, leaves, mapped, written_parameters
from toolchain.compiler.pytorch.fakes import SYMBOLIC, Fake
from toolchain.trace.record.origins import PreGradNode


def is_effect(node: Node) -> bool:
    return isinstance(node.op, g.Assert | g.Check)


def _inline(
    outer: Scope, call: PreGradNode, body: fx.GraphModule, operands: Sequence[OpValue], **mode: OpValue
) -> OpValue:
    """Lowers a region's body into the graph around it. `mode` holds fields of the scope to change for the body."""
    return replace(outer, prefix=f"{call.name}.", parent=call, **mode).run(body, operands)


def _inline_with_own_sizes(
    outer: Scope, call: PreGradNode, body: fx.GraphModule, operands: Sequence[OpValue], fake: Fake
) -> OpValue:
    """Inlines a region that may be called more than once. Each call gives the region's size symbols new meanings."""
    sizes = outer.sizes.nested(outer.sizes.builder)
    for placeholder, operand in zip(body.graph.find_nodes(op="placeholder"), operands):
        inner = placeholder.meta.get("val")
        if isinstance(operand, Ref) and isinstance(inner, torch.Tensor):
            for raw, extent in zip(inner.shape, operand.meta.shape):
                if isinstance(raw, torch.SymInt) and sizes.is_new(raw.node.expr):
                    sizes.known[raw.node.expr] = extent
    results = _inline(replace(outer, sizes=sizes), call, body, operands)
    c = OpCall(outer.sizes)
    return wrap_results(c, mapped(lambda x: Number(scalar_node(c, x)) if isinstance(x, Symbolic) else x, results), fake)


def _require_unchanged(operands: Sequence[object]) -> None:
    if any(isinstance(x, Ref) and x.storage.writer for x in operands):
        raise Refusal("its body changes an operand in place; change a clone and return that")


class _Subgraph(NamedTuple):
    """A lowered subgraph, with the last values of the operands that it changes in place, by their position."""

    graph: Graph
    written: dict[int, Node]
    writers: dict[int, tuple[str, ...]]  # the pre-grad nodes that made those writes
    streams: RegionStreams

    def returning(self, positions: Sequence[int]) -> Graph:
        """Returns the graph with the operands at `positions` as further outputs."""
        extra = (g.Output(self.written.get(k, self.graph.inputs[k])) for k in positions)
        return replace(self.graph, outputs=(*self.graph.outputs, *extra))


class _SubgraphOperands:
    """The nodes that a subgraph takes: its tensors, the numbers that it carries, and the `item()`s that it uses."""

    def __init__(self, c: OpCall, operands: Sequence[OpValue], carried: int = 0) -> None:
        self.operands, self.carried = operands, carried
        self.passed = [k for k, x in enumerate(operands) if k < carried or isinstance(x, Ref)]
        used = {s for x in operands[carried:] if isinstance(x, Symbolic) for s in x.expr.free_symbols}
        self.scalars = [s for s in c.sizes.scalars if s in used and s not in c.sizes.known]
        self.nodes = [as_node(c, operands[k]) for k in self.passed] + [c.sizes.scalars[s][0] for s in self.scalars]

    def lower(self, outer: Scope, call: PreGradNode, label: str, body: fx.GraphModule) -> _Subgraph:
        """Lowers `body` to a graph of its own, whose inputs are these operands."""
        builder = Builder()
        streams = RegionStreams(is_loop_test=label == "test")
        sizes = outer.sizes.nested(builder, streams)
        inputs = [builder.input(f"operand{k}", x.dtype, x.shape) for k, x in enumerate(self.nodes)]
        sizes.scalars = {symbol: (node, ()) for symbol, node in zip(self.scalars, inputs[len(self.passed) :])}
        operands: list[OpValue] = [replace(x, sizes=sizes) if isinstance(x, Symbolic) else x for x in self.operands]
        placeholders = body.graph.find_nodes(op="placeholder")
        for k, node in zip(self.passed, inputs):
            fake = placeholders[k].meta.get("val")
            if isinstance(operands[k], Ref):
                operands[k] = stored(node, operands[k].meta)
            elif isinstance(fake, SYMBOLIC) and isinstance(fake.node.expr, sympy.Symbol):
                sizes.known.pop(fake.node.expr, None)
                sizes.scalars[fake.node.expr] = (node, ())
                operands[k] = Symbolic.of(fake, sizes)
        builder.origins = (call.name,)
        results = replace(outer, sizes=sizes, prefix=f"{call.name}.{label}.", parent=call).run(body, operands)
        outputs = [g.Output(as_node(OpCall(sizes), x)) for x in leaves(results) if x is not None]
        storages = {k: operands[at].storage for k, at in enumerate(self.passed) if isinstance(operands[at], Ref)}
        changed = {k: storage for k, storage in storages.items() if storage.writer}
        return _Subgraph(
            builder.finish(inputs, outputs),
            {k: storage.value for k, storage in changed.items()},
            {k: storage.writer for k, storage in changed.items()},
            streams,
        )

    def with_seed(self, c: OpCall, *regions: _Subgraph) -> Sequence[_Subgraph]:
        """If any of the regions draws random numbers, gives them all a seed as their last operand."""
        if not any(region.streams.used for region in regions):
            return regions
        self.nodes.append(c.sizes.streams.new_seed(c))
        return [region._replace(graph=region.streams.with_seed_input(region.graph)) for region in regions]

    def write_back(self, c: OpCall, position: int, node: Node) -> None:
        """Writes an operand's value after the branch or the loop to the caller's tensor."""
        target = self.operands[self.passed[position]]
        if sum(isinstance(x, Ref) and x.storage is target.storage for x in self.operands) > 1:
            raise Refusal("its body changes an operand in place that shares its memory with another operand")
        target.write(c, stored(node, target.meta).read(c))


def _unpack_results(
    c: OpCall, nodes: Sequence[Node], fake: Fake, passed: _SubgraphOperands, written: Sequence[int]
) -> OpValue:
    """Returns the operator's own results, which come first in `nodes`. The rest are written to their operands."""
    results = iter(nodes)
    own = results_from_nodes(c, results, fake)
    for position, node in zip(written, results, strict=True):
        if position < len(passed.passed):  # any other is a seed
            passed.write_back(c, position, node)
    return own


def _cond(outer: Scope, call: PreGradNode, args: Sequence[OpValue], fake: Fake) -> OpValue:
    test, then, otherwise, operands = args
    if not isinstance(test, Ref | Symbolic):
        return _inline_with_own_sizes(outer, call, then if test else otherwise, operands, fake)
    c = OpCall(outer.sizes)
    flag = c.cast(c.reshape(as_node(c, test), ()), DType.BOOL)
    passed = _SubgraphOperands(c, operands)
    outside = set(c.sizes.symbols.examples)
    yes = passed.lower(outer, call, "then", then)
    no = passed.lower(outer, call, "else", otherwise)
    yes, no = passed.with_seed(c, yes, no)
    written = sorted({*yes.written, *no.written})
    branches = yes.returning(written), no.returning(written)
    merged: dict[tuple[sym.Sym, sym.Sym], sym.Expr] = {}

    def merged_size(a: sym.Sym, b: sym.Sym) -> sym.Sym:
        if a == b and sym.names(a) <= outside:
            return a
        if (a, b) not in merged:
            lows, highs = zip(sym.bounds(a), sym.bounds(b))
            merged[a, b] = c.sizes.symbols.new("branch_size", max(min(lows), 0), max(highs))
            c.sizes.symbols.from_branches |= sym.names(merged[a, b])
        return merged[a, b]

    types = tuple(
        g.TensorType(a.node.dtype, tuple(map(merged_size, a.node.shape, b.node.shape)))
        for a, b in zip(branches[0].outputs, branches[1].outputs, strict=True)
    )
    op = g.Cond(types, *branches, tuple((symbol, a, b) for (a, b), symbol in merged.items()))
    return _unpack_results(c, c.results(op, flag, *passed.nodes), fake, passed, written)


def _with_outputs(graph: Graph, outer: Scope, types: Sequence[g.TensorType]) -> Graph:
    """Returns the graph with its outputs converted to `types`."""
    builder = Builder()
    builder.nodes, builder.origins = list(graph.nodes), outer.sizes.builder.origins
    c = OpCall(outer.sizes.nested(builder))
    nodes = [c.cast(output.node, t.dtype) for output, t in zip(graph.outputs, types, strict=True)]
    outputs = [c.fit(x, t.shape) if t.shape else c.reshape(x, ()) for x, t in zip(nodes, types)]
    return builder.finish(graph.inputs, list(map(g.Output, outputs)))


def _first_write(outer: Scope, body: _Subgraph) -> str:
    """Says where a subgraph changes the first of the operands that it changes."""
    writers = body.writers[min(body.writers)]
    return next((f", at {place(node)}" for node in outer.log.nodes if node.name in writers), "")


def _with_next_seed(body: _Subgraph, call: PreGradNode) -> _Subgraph:
    """Makes a loop's body change its seed, so that every trip draws anew."""
    builder = Builder()
    builder.nodes, builder.origins = list(body.graph.nodes), (call.name,)
    written = {**body.written, len(body.graph.inputs) - 1: body.streams.new_seed(builder)}
    return body._replace(graph=replace(body.graph, nodes=tuple(builder.nodes)), written=written)


def _while(outer: Scope, call: PreGradNode, args: Sequence[OpValue], fake: Fake) -> OpValue:
    test, body, carried, fixed = args
    c = OpCall(outer.sizes)
    passed = _SubgraphOperands(c, [*carried, *fixed], len(carried))
    test = passed.lower(outer, call, "test", test)
    body = passed.lower(outer, call, "body", body)
    test, body = passed.with_seed(c, test, body)
    body = _with_next_seed(body, call) if test.streams.used or body.streams.used else body
    written = sorted(body.written)
    if test.written:
        raise Refusal(
            f"the loop's condition writes to a tensor in place{_first_write(outer, test)}. A condition may only read: "
            "compute the new value in the loop's body, and return it among the carried values"
        )
    if changed := [k for k in written if k < len(carried)]:
        raise Refusal(
            f"the loop's body writes to carried value {changed[0]} in place{_first_write(outer, body)}; "
            "write to a clone of it, and return that"
        )
    # An operand that the body changes in place is carried too.
    order = list(dict.fromkeys([*range(len(carried)), *written, *range(len(passed.nodes))]))
    types = tuple(passed.nodes[k].type for k in order[: len(carried) + len(written)])
    test = _with_outputs(test.graph, outer, [g.TensorType(NUMBER_TYPES[bool], ())])
    body = _with_outputs(body.returning(written), outer, types)
    test, body = (replace(graph, inputs=tuple(graph.inputs[k] for k in order)) for graph in (test, body))
    results = c.results(g.While(types, test, body), *(passed.nodes[k] for k in order))
    return _unpack_results(c, results, fake, passed, written)


def _scan(outer: Scope, call: PreGradNode, args: Sequence[OpValue], fake: Fake) -> OpValue:
    """Lowers `scan` to a loop that fills its results row by row. `map` is a scan that carries nothing."""
    body, initial, sequences, fixed = args
    c = OpCall(outer.sizes)
    rows, fakes = [as_node(c, x) for x in sequences], list(leaves(fake))
    metas = [Meta(x.meta["val"], c.sizes) for x in body.graph.find_nodes(op="placeholder")[: len(initial) + len(rows)]]
    stacked = [Meta(x, c.sizes) for x in fakes[len(initial) :]]
    empty = [c.full(0, meta.dtype, meta.stored_shape) for meta in stacked]
    shared = [(as_node(c, x), x.meta) if isinstance(x, Ref) else None for x in fixed]

    def iteration(step: Term, *state: Term) -> list[Term]:
        builder = Builder()
        builder.nodes, builder.origins = c.nodes, c.origins
        current = [
            c.view(x, x.shape[1:], (g.looked_up(0), *shapes.axes(x.shape[1:])), lookups=[step.node]) for x in rows
        ]
        operands = list(map(stored, [*(x.node for x in state[: len(initial)]), *current], metas))
        operands += [stored(*tensor) if tensor else x for tensor, x in zip(shared, fixed)]
        sizes = outer.sizes.nested(builder, outer.sizes.streams.for_trips(step.node))
        results = _inline(replace(outer, sizes=sizes), call, body, operands)
        _require_unchanged(operands)
        new = [as_node(c, x) for x in leaves(results)]
        for k in range(len(initial), len(new)):
            new[k] = c.scatter(state[k].node, new[k], (g.looked_up(0), *shapes.axes(new[k].shape)), [step.node])
        return [Term(c, x) for x in new]

    state = [Term(c, x) for x in (*(as_node(c, x) for x in initial), *empty)]
    final = iter(repeated(c, rows[0].shape[0], iteration, *state, unroll=-1))
    return wrap_results(c, mapped(lambda x: from_node(c, next(final).node, x), fake), fake)


def _auto_functionalized(
    outer: Scope, op: OpOverload, kwargs: dict[str, OpValue], fake: OpValue, by_base: bool
) -> OpValue:
    """Lowers a mutating operator that PyTorch has wrapped. It runs on copies, which become further results."""
    c = OpCall(outer.sizes)
    written = written_parameters(op)
    if by_base:
        bases = kwargs.pop("_all_bases")
        if any(key.endswith(("_size", "_slice_dim", "_length")) and key.startswith("_") for key in kwargs):
            raise Refusal(f"{op} writes to a view, which is supported only before run_decompositions()")
        copies = [Ref.fresh(base.read(c), base.meta) for base in bases]
        positions = {name: kwargs.pop(f"_{name}_base_index") for name in written}
        kwargs = {key: value for key, value in kwargs.items() if not key.endswith("_alias")}
        kwargs |= {name: None if k is None else copies[k] for name, k in positions.items()}
    else:
        copies = [
            mapped(lambda x: None if x is None else Ref.fresh(x.read(c), x.meta), kwargs[name]) for name in written
        ]
        kwargs |= dict(zip(written, copies))
    own = fake[: len(fake) - len(copies)]
    own = own[0] if len(own) == 1 else own
    try:
        result = call_op(outer.sizes, op, (), kwargs, own)
    except NoLowering:
        if not outer.log.allow_fallback:
            raise
        result = call_fallback(outer.sizes, op, (), kwargs, own)
    return [*(result if len(op._schema.returns) > 1 else [result]), *copies]


def _with_result_type(op: OpOverload, dtype: torch.dtype, *operands: OpValue) -> torch.Tensor:
    """`out_dtype`, with which quantisers ask for the 32-bit sums of 8-bit products."""
    types = [x.dtype for x in operands if isinstance(x, torch.Tensor)]
    if op is torch.ops.aten.mm.default and (types, dtype) == ([torch.int8] * 2, torch.int32):
        return torch._int_mm(*operands)
    wide = reduce(torch.promote_types, types, dtype)
    return op(*(x.to(wide) if isinstance(x, torch.Tensor) else x for x in operands)).to(dtype)


def call_higher_order(
    outer: Scope, call: PreGradNode, name: str, args: Sequence[OpValue], kwargs: dict[str, OpValue], fake: Fake
) -> OpValue:
    """Lowers a call of the higher-order operator `name`, and returns its results."""
    match name:
        case "cond":
            return _cond(outer, call, args, fake)
        case "while_loop":
            return _while(outer, call, args, fake)
        case "scan":
            return _scan(outer, call, args, fake)
        case "map_impl":
            return _scan(outer, call, [args[0], [], *args[1:]], fake)
        case "invoke_subgraph":
            return _inline_with_own_sizes(outer, call, args[0], args[2:], fake)
        case "wrap_with_set_grad_enabled":
            return _inline(outer, call, args[1], args[2:])
        case "wrap_with_autocast":
            return _inline(outer, call, args[4], args[5:], autocast=bool(args[2]))
        case "hints_wrapper" | "strict_mode":
            return _inline(outer, call, args[0], args[1])
        case "wrap" | "tag_activation_checkpoint":
            return _inline(outer, call, args[0], args[1:])
        case "flat_apply":
            return construct_subclass(args, fake)
        case "flex_attention":
            return flex_attention(outer, call, args, fake)
        case "out_dtype":
            return call_as(outer.sizes, _with_result_type, args[0], args, fake)
        case "auto_functionalized" | "auto_functionalized_v2":
            return _auto_functionalized(outer, args[0], kwargs, fake, by_base=name.endswith("_v2"))
    raise Refusal("this higher-order operator is not supported")
