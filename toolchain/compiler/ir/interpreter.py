"""Runs a tensor graph in eager PyTorch, with its sizes, checks, control flow and state."""

from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import fields, replace
from typing import Any, cast

import torch
from torch import Tensor

from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.evaluation import data_value, evaluate_node
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.sym import Expr
from toolchain.errors import InputError, InternalError, RunError


def _with_sizes(node: Node, sizes: Mapping[str, int]) -> Node:
    """`node` with numbers for its size symbols."""
    if not sizes:
        return node
    shape = tuple(sym.substitute(extent, sizes) for extent in node.shape)
    domain = node.args[1].shape if isinstance(node.op, g.Scatter) else node.shape
    values = {**sizes, **shapes.bind(shapes.axes([sym.substitute(extent, sizes) for extent in domain]))}

    def known(value: Any) -> Any:  # an attribute of any operator
        if isinstance(value, tuple):
            return tuple(map(known, value))
        return sym.substitute(value, values) if isinstance(value, Expr) else value

    op = replace(node.op, **{field.name: known(getattr(node.op, field.name)) for field in fields(node.op)})
    return Node(op, node.args, g.TensorType(node.dtype, shape), node.origins)


class SizedNodes:
    """Remembers the operators and types of nodes at given sizes, for graphs that are run many times."""

    def __init__(self) -> None:
        self._known: dict[object, tuple[g.Op, g.TensorType]] = {}

    def of(self, node: Node, sizes: Mapping[str, int]) -> Node:
        domain = node.args[1].shape if isinstance(node.op, g.Scatter) else None
        if (key := (node.op, node.type, domain, *sizes.items())) not in self._known:
            sized = _with_sizes(node, sizes)
            self._known[key] = sized.op, sized.type
        op, tensor_type = self._known[key]
        return Node(op, node.args, tensor_type, node.origins)


def _bind(symbol: Expr, value: int, sizes: dict[str, int], error: type[RunError]) -> None:
    (name,) = symbol.names
    if not symbol.lo <= value <= symbol.hi:
        raise error(f"{name} is {value}, outside its range of {symbol.lo} to {symbol.hi}")
    sizes[name] = value


def input_sizes(graph: Graph, inputs: Sequence[Tensor]) -> dict[str, int]:
    for node, x in zip(graph.inputs, inputs, strict=True):
        if x.dtype is not node.dtype.torch or x.dim() != len(node.shape):
            raise InputError(f"expected {node.type}, got {x.dtype}{list(x.shape)}")
    sizes: dict[str, int] = {}
    pairs = [pair for node, x in zip(graph.inputs, inputs) for pair in zip(node.shape, x.shape)]
    for extent, actual in pairs:
        unknown = sym.substitute(extent, sizes)
        if len(sym.names(unknown)) == 1:
            (atom,) = [a for a in sym.atoms(unknown) if a.name]
            match sym.linear(unknown, atom.name):
                case (int(step), int(start)):
                    _bind(sym.size(atom.name, atom.lo, atom.hi), (actual - start) // step, sizes, InputError)
    for extent, actual in pairs:
        if sym.substitute(extent, sizes) != actual:
            raise InputError(f"a dimension of size {actual} should be {extent}, where {sizes}")
    return sizes


FallbackCall = Callable[[Node, Sequence[Tensor]], Sequence[Tensor]]
Compute = Callable[[Node, Sequence[Tensor], Mapping[str, int]], Tensor]  # takes a node, its operands and the sizes


def _checked_value(node: Node, args: Sequence[Tensor], sizes: Mapping[str, int]) -> Tensor:
    known = _with_sizes(node, sizes)
    result = evaluate_node(known, args)
    if tuple(result.shape) != known.shape or result.dtype is not node.dtype.torch:
        raise InternalError(f"{node} from {node.origins} gave {result.dtype}{list(result.shape)}")
    return result


def run_nodes(
    graph: Graph,
    values: dict[Node, Any],
    sizes: dict[str, int],
    fallback: FallbackCall | None,
    compute: Compute = _checked_value,
) -> list[Tensor]:
    """Runs the nodes that have no value yet. A value is dropped after its last use, unless it is a result."""

    def call(subgraph: Graph, operands: Sequence[Tensor]) -> list[Tensor]:
        return run_nodes(subgraph, dict(zip(subgraph.inputs, operands, strict=True)), sizes, fallback, compute)

    nodes, results = [node for node in graph.nodes if node not in values], set(graph.results())
    last_readers = {arg: node for node in nodes for arg in node.args if arg not in results}
    for node in nodes:
        op, args = node.op, [values[arg] for arg in node.args]
        match op:
            case g.Assert():
                if not args[0].all():
                    detail = args[1][~args[0]][0].item() if args[1:] else ""
                    raise RunError(op.message.replace("{value}", str(detail)))
            case g.Check():
                if sym.substitute(op.condition, sizes) != 1:
                    raise RunError(op.message)
            case g.ReadSize():
                _bind(op.symbol, int(args[0]), sizes, RunError)
            case g.Cond():
                values[node] = call(op.then if args[0] else op.otherwise, args[1:])
                for symbol, a, b in op.sizes:
                    _bind(symbol, int(sym.bounds(sym.substitute(a if args[0] else b, sizes))[0]), sizes, RunError)
            case g.While():
                while call(op.test, args)[0]:
                    args[: len(op.results)] = call(op.body, args)
                values[node] = args
            case g.Repeat():
                for step in range(int(sym.bounds(sym.substitute(op.trips, sizes))[0])):
                    _bind(op.step, step, sizes, RunError)
                    args[: len(op.results)] = call(op.body, args)
                values[node] = args
            case g.Fallback() if fallback:
                values[node] = fallback(node, args)
            case g.Opaque() if fallback:
                values[node] = fallback(node, [*args, *(torch.tensor(sym.substitute(n, sizes)) for n in op.sizes)])
            case g.Result():
                values[node] = args[0][op.position]
            case _:
                values[node] = compute(node, args, sizes)
        for arg in node.args:
            if last_readers.get(arg) is node:
                values.pop(arg, None)
    return [values[output.node] for output in graph.outputs]


def evaluate_graph(
    graph: Graph,
    inputs: Sequence[Tensor],
    state: MutableMapping[g.Data, Tensor] | None = None,
    fallback: FallbackCall | None = None,
) -> list[Tensor]:
    """Runs `graph` as a compiled model would: it mutates `inputs`, and carries `state` over to the next call."""
    state = {} if state is None else state
    sizes = input_sizes(graph, inputs)
    values: dict[Node, Any] = {node: x.clone() for node, x in zip(graph.inputs, inputs)}
    for node in graph.nodes:
        if isinstance(node.op, g.State):
            values[node] = state[node.op.initial] if node.op.initial in state else data_value(node.op.initial)
    results = []
    for output, value in zip(graph.outputs, run_nodes(graph, values, sizes, fallback)):
        formulas = output.strides or shapes.dense_strides(value.shape)
        strides = [cast(int, sym.substitute(formula, sizes)) for formula in formulas]
        result = torch.empty_strided(value.shape, strides, dtype=value.dtype)
        distinct = tuple(slice(1 if stride == 0 else None) for stride in strides)
        result[distinct] = value[distinct]
        results.append(result)
    for target, update in graph.updates:
        if isinstance(target.op, g.State):
            state[target.op.initial] = values[update].clone()
        else:
            inputs[graph.inputs.index(target)].copy_(values[update])
    return results
