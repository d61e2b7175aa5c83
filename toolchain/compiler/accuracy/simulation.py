"""Runs a model's graphs in the interpreter, many times over, without repeating work.

The graphs that are compared differ in a few layers. Whatever comes before those is the same node in both, so its value
in the float run is used again. Weights are prepared once, as far as memory allows.
"""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import orjson
import torch
from torch import Tensor

from toolchain.compiler.accuracy.calls import Call
from toolchain.compiler.ir import data, interpreter
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.evaluation import data_value, evaluate_node
from toolchain.compiler.ir.graph import Data, Graph, Node
from toolchain.compiler.ir.opaque import NativeCode, PerDevice
from toolchain.compiler.passes.rewriting import prune, rewrite
from toolchain.compiler.passes.weights import constant_nodes
from toolchain.compiler.pipeline import plan_graph
from toolchain.compiler.storage.compiled_recipes import RecipeRunner
from toolchain.errors import UnsupportedError
from toolchain.runtime.fallback import call_operator

Observer = Callable[[Node, Sequence[Tensor], Tensor], None]  # takes a node, its operands and its value
State = Mapping[Data, Tensor]  # what calls have written so far

_PART_OF_MEMORY = 4  # prepared weights are kept up to one part in this many of the machine's memory


@dataclass(frozen=True)
class Outcome:
    """What one call did."""

    results: Sequence[Tensor]  # the outputs, and then the inputs that it wrote
    before: State
    after: State
    kept: Mapping[Node, Tensor] = field(default_factory=dict)  # values for other graphs to start from


class Simulator:
    def __init__(self) -> None:
        self._identities = data.Identities()
        self._weights: dict[bytes, tuple[Data, Tensor]] = {}  # the data is held, since its key may be its address
        self._room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _PART_OF_MEMORY
        self._sized = interpreter.SizedNodes()
        self._evaluate: Callable[[Data], Tensor] = data_value

    @contextmanager
    def ready_for(self, graphs: Iterable[Graph]) -> Iterator[None]:
        """Inside the block, those graphs' weights are rounded by compiled kernels, if that is quicker."""
        constants = (node.op.data for graph in graphs for node in graph.walk() if isinstance(node.op, g.Constant))
        missing = [one for one in constants if isinstance(one.source, Node) and self._key(one) not in self._weights]
        with RecipeRunner(missing, plan_graph) as runner:
            self._evaluate = runner.value
            try:
                yield
            finally:
                self._evaluate = data_value

    @torch.no_grad()
    def run(
        self,
        graph: Graph,
        call: Call,
        state: State,
        observer: Observer | None = None,
        keep: Collection[Node] = (),
        like: Outcome | None = None,
    ) -> Outcome:
        """Runs one call. `keep` names the nodes to keep, and `like` is the same call of a graph that kept some."""
        inputs = [torch.view_as_real(x) if x.is_complex() else x for x in call.inputs.values()]
        sizes = interpreter.input_sizes(graph, inputs)
        values: dict[Node, Tensor] = dict(zip(graph.inputs, inputs))
        for node in graph.nodes:
            if isinstance(node.op, g.State):
                initial = node.op.initial
                values[node] = state[initial] if initial in state else self._weight(initial)
        if like is not None:
            values |= _still_valid(graph, state, like)
        kept: dict[Node, Tensor] = {}

        def compute(node: Node, args: Sequence[Tensor], sizes: Mapping[str, int]) -> Tensor:
            if isinstance(node.op, g.Constant):
                return self._weight(node.op.data)
            if isinstance(node.op, g.Attention) and not isinstance(node.op, g.FlexAttention) and args[4:]:
                args = _up_to_last_key(*args)
            value = evaluate_node(self._sized.of(node, sizes), args)
            if observer:
                observer(node, args, value)
            if node in keep:
                kept[node] = value
            return value

        interpreter.run_nodes(replace(graph, nodes=_needed(graph, values)), values, sizes, _fallback, compute)
        written = {target.op.initial: values[new] for target, new in graph.updates if isinstance(target.op, g.State)}
        results = [values[output.node] for output in graph.outputs]
        updates = dict(graph.updates)
        results += [values[updates[node]] for node in graph.inputs if node in updates]
        return Outcome(results, state, {**state, **written}, kept)

    def _key(self, weight: Data) -> bytes:
        return self._identities.key(weight) + repr(tuple(weight.source.shape)).encode()

    def _weight(self, weight: Data) -> Tensor:
        source = weight.source
        if isinstance(source, Tensor) and source.is_cpu:
            return source
        if (key := self._key(weight)) in self._weights:
            return self._weights[key][1]
        value = self._evaluate(weight)
        if (cost := value.untyped_storage().nbytes()) <= self._room:
            self._room -= cost
            self._weights[key] = weight, value
        return value


def with_weights_unpacked(graph: Graph) -> Graph:
    """Makes a constant of each product's operand that is computed from codes, so that it is unpacked only once."""
    fixed = constant_nodes(graph, lambda node: isinstance(node.op, g.Constant | g.Full | g.Iota | g.Pointwise | g.View))
    products = (node for node in graph.nodes if isinstance(node.op, g.Matmul | g.Conv) and node.op.encoding)
    operands = fixed.intersection(node.args[1] for node in products)
    return prune(rewrite(graph, lambda b, node, _: b.stored(Data(node)) if node in operands else None))


def _up_to_last_key(q: Tensor, k: Tensor, v: Tensor, bias: Tensor, *key_range: Tensor) -> list[Tensor]:
    """Leaves out the keys that no query sees, which in a cache are most."""
    end = max(int(key_range[1].max()), 1) if key_range[1].numel() else 1
    return [q, k[..., :end, :], v[..., :end, :], bias[..., :end]]


def _still_valid(graph: Graph, state: State, like: Outcome) -> dict[Node, Tensor]:
    """Returns the kept values, but for those that depend on state which has come to differ."""
    stale: set[Node] = set()
    for node in graph.nodes:
        differs = isinstance(node.op, g.State) and state.get(node.op.initial) is not like.before.get(node.op.initial)
        if differs or not stale.isdisjoint(node.args):
            stale.add(node)
    return {node: like.kept[node] for node in graph.nodes if node in like.kept and node not in stale}


def _needed(graph: Graph, known: Collection[Node]) -> tuple[Node, ...]:
    """Returns the nodes to run if those are known: what the results need, and what checks or sets a size."""
    needed = set(graph.results())
    for node in reversed(graph.nodes):
        if isinstance(node.op, (*g.EFFECTS, g.Cond)):
            needed.add(node)
        if node in needed and node not in known:
            needed.update(node.args)
    return tuple(node for node in graph.nodes if node in needed)


def _fallback(node: Node, args: Sequence[Tensor]) -> list[Tensor]:
    """An opaque launch's sizes follow its tensors in `args`."""
    assert isinstance(node.op, g.Fallback | g.Opaque)
    if isinstance(node.op, g.Opaque) and not isinstance(node.op.code, NativeCode):
        code = node.op.code.cpu if isinstance(node.op.code, PerDevice) else node.op.code
        raise UnsupportedError(
            f"tc cannot measure the layers of a model that calls {code.name}, as it simulates the model on one "
            "CPU; quantise it without --calibrate and --max-error"
        )
    operands = [x.clone(memory_format=torch.contiguous_format) for x in args]
    results = call_operator(orjson.loads(node.op.call), operands, torch.device("cpu"))
    return [torch.as_tensor(x, dtype=wanted.dtype.torch) for x, wanted in zip(results, node.op.results)]
