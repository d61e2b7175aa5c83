"""Finds the dynamic sizes of 0 and 1 at which the exported graph does not compute what the model does.

Export traces as if each dynamic size were at least 2. It records no guard for `if n == 1`, and it turns `max(n, 1)`
into `n`. Many such branches are short cuts that change nothing, like skipping the causal mask of a single token. So
eager and the exported graph both run at the size in doubt, which is refused only if they differ.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import NamedTuple

import sympy
import torch
from torch import fx
from torch._functorch import predispatch
from torch._functorch.pyfunctorch import retrieve_all_functorch_interpreters
from torch._ops import OpOverload
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.sym_node import SymNode
from torch.utils import _pytree as pytree

from toolchain.compiler.export.examples import Arguments, resized, same_result
from toolchain.compiler.export.state.module_snapshot import Snapshot, TensorCopier, storages
from toolchain.compiler.export.unsafe_calls import rejecting_unsafe_calls
from toolchain.compiler.pytorch.arguments import OpValue, by_name, written_parameters
from toolchain.compiler.pytorch.export_notes import RefusedSize, needs_grad_mode
from toolchain.compiler.pytorch.size_ranges import size_range

SymbolValues = Mapping[sympy.Symbol, int]


class _Branch(NamedTuple):
    condition: SymNode
    taken: bool
    place: str


@dataclass
class BranchLog:
    """The Python branches on sizes that the model took during one trace."""

    branches: list[_Branch] = field(default_factory=list)

    def record(self, condition: torch.SymBool, frame: FrameType) -> None:
        if condition.node.hint is not None:
            place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
            self.branches.append(_Branch(condition.node, bool(condition.node.hint), place))

    def changed_by_ones(self, example: SymbolValues) -> dict[frozenset[sympy.Symbol], str]:
        """Returns the sets of symbols that send a branch the other way when they are 1, with the branch's place."""
        found: dict[frozenset[sympy.Symbol], str] = {}
        for condition, taken, place in dict.fromkeys((b.condition.expr, b.taken, b.place) for b in self.branches):
            symbols = sorted(condition.free_symbols & example.keys(), key=str)
            for ones in (*([symbol] for symbol in symbols), symbols):
                with contextlib.suppress(ZeroDivisionError):
                    if ones and condition.subs({**example, **dict.fromkeys(ones, 1)}) == (not taken):
                        found.setdefault(frozenset(ones), place)
        return found

    def possible_tests_for_zero(self) -> list[str]:
        """Returns the places of the constant conditions. A size is a positive symbol, so `n == 0` is just False."""
        return list(dict.fromkeys(b.place for b in self.branches if not b.condition.expr.free_symbols))


class _Outcome(NamedTuple):
    """What is left after some calls."""

    values: list[object]  # the last call's results and inputs
    buffers: Mapping[str, torch.Tensor]


class _WithoutSizeChecks(fx.Interpreter):
    """Runs a graph without its checks on sizes. tc makes those that the model itself asks for in any case."""

    def run(self, *args: OpValue, **kwargs: OpValue) -> OpValue:
        """A graph that raises inside `torch.vmap` would leave the whole thread in it."""
        depth = len(retrieve_all_functorch_interpreters())
        try:
            return super().run(*args, **kwargs)
        finally:
            while len(retrieve_all_functorch_interpreters()) > depth:
                predispatch._vmap_decrement_nesting()

    def call_function(self, target: fx.node.Target, args: tuple[OpValue, ...], kwargs: dict[str, OpValue]) -> object:
        if target is torch.ops.aten._assert_scalar.default:
            return None
        return super().call_function(target, args, kwargs)


def _written_values(node: fx.Node) -> Iterator[object]:
    if isinstance(node.target, OpOverload) and node.target._schema.is_mutable:
        given = by_name(node.target, node.args, node.kwargs)
        for name in written_parameters(node.target):
            yield fx.node.map_arg(given.get(name), lambda source: source.meta["val"])


def _may_write_parameters(exported: ExportedProgram) -> bool:
    for module in exported.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            inputs = module.graph.find_nodes(op="placeholder")
            if module is exported.graph_module:  # any input of a subgraph may be a parameter
                inputs = [node for node in inputs if node.name in exported.graph_signature.inputs_to_parameters]
            written = storages([value for node in module.graph.nodes for value in _written_values(node)])
            if written & storages([node.meta.get("val") for node in inputs]):
                return True
    return False


class _Comparison:
    """Runs a module and its exported graph at other sizes, on copies of whatever they may write to."""

    def __init__(self, module: torch.nn.Module, exported: ExportedProgram) -> None:
        self.module, self.exported = module, exported
        self.copies_parameters = _may_write_parameters(exported)

    def _in_eager(self, calls: Sequence[Arguments]) -> _Outcome | None:
        """Returns None if the model raises."""
        before = Snapshot(self.module)
        try:
            before.copy_tensors(TensorCopier(self.copies_parameters))
            for args, kwargs in pytree.tree_map_only(torch.Tensor, torch.clone, calls):
                try:
                    with torch.set_grad_enabled(needs_grad_mode(self.exported)):
                        results = self.module(*args, **kwargs)
                except Exception:
                    return None
            buffers = dict(self.module.named_buffers(remove_duplicate=False))
            return _Outcome(pytree.tree_leaves([results, args, kwargs]), buffers)
        finally:
            before.restore()

    def _as_exported(self, calls: Sequence[Arguments]) -> _Outcome | None:
        """Returns None if the graph raises."""
        specs, copy = self.exported.graph_signature.input_specs, TensorCopier(self.copies_parameters)
        weights = {name: copy(x) for name, x in (self.exported.state_dict | self.exported.constants).items()}
        interpreter = _WithoutSizeChecks(self.exported.graph_module)
        for call in calls:
            given = pytree.tree_map_only(torch.Tensor, torch.clone, pytree.tree_leaves(call))
            remaining = iter(given)
            inputs = [next(remaining) if s.kind is InputKind.USER_INPUT else weights[str(s.target)] for s in specs]
            try:
                results = interpreter.run(*inputs)
            except Exception:
                return None
        buffers = {str(s.target): weights[str(s.target)] for s in specs if s.kind is InputKind.BUFFER}
        return _Outcome([*results, *given], buffers)

    def agree(self, *calls: Arguments, both_may_raise: bool) -> bool:
        with torch.no_grad(), rejecting_unsafe_calls(self.exported.graph_module):
            with torch.random.fork_rng(devices=[]):
                eager = self._in_eager(calls)
            with torch.random.fork_rng(devices=[]):
                graph = self._as_exported(calls)
        if eager is None or graph is None:
            return both_may_raise and eager is None and graph is None
        names = graph.buffers.keys() & eager.buffers.keys()
        if len(graph.values) != len(eager.values) or not all(map(same_result, graph.values, eager.values)):
            return False
        if not all(same_result(graph.buffers[name], eager.buffers[name]) for name in names):
            return False
        if len(calls) == 1 and any(x._version for x in graph.buffers.values()):
            # The initial state may hide a branch, so a model with state is tried after another call too.
            return self.agree(self.exported.example_inputs, *calls, both_may_raise=both_may_raise)
        return True


def _input_shapes(exported: ExportedProgram) -> list[Sequence[int | torch.SymInt]]:
    names = set(exported.graph_signature.user_inputs)
    values = [node.meta["val"] for node in exported.graph.find_nodes(op="placeholder") if node.name in names]
    return [value.shape for value in values if isinstance(value, torch.Tensor)]


def _example_at(exported: ExportedProgram, sizes: SymbolValues) -> Arguments:
    shapes = iter(_input_shapes(exported))

    def at_sizes(x: torch.Tensor) -> torch.Tensor:
        return resized(x, [n if isinstance(n, int) else int(n.node.expr.subs(sizes)) for n in next(shapes)])

    return pytree.tree_map_only(torch.Tensor, at_sizes, exported.example_inputs)


def _may_index_out_of_range_on_gpu(call: Arguments) -> bool:
    """Indices into a tensor that was emptied would fail an assertion in a kernel, which ends the CUDA context."""
    tensors = [x for x in pytree.tree_leaves(call) if isinstance(x, torch.Tensor)]
    return any(x.is_cuda and x.numel() and x.dtype in (torch.int32, torch.int64) for x in tensors)


def find_refused_sizes(module: torch.nn.Module, exported: ExportedProgram, log: BranchLog) -> tuple[RefusedSize, ...]:
    dynamic = [extent.node for shape in _input_shapes(exported) for extent in shape if isinstance(extent, torch.SymInt)]
    example = {s: int(size.shape_env.backed_var_to_val[s]) for size in dynamic for s in size.expr.free_symbols}
    if not example:
        return ()
    minima = {symbol: size_range(exported, symbol)[0] for symbol in example}
    comparison = _Comparison(module, exported)
    refused: list[RefusedSize] = []

    for ones, place in log.changed_by_ones(example).items():
        if all(minima[symbol] <= 1 for symbol in ones) and not any(other.symbols < ones for other in refused):
            call = _example_at(exported, example | dict.fromkeys(ones, 1))
            if not comparison.agree(call, both_may_raise=False):
                refused.append(RefusedSize(ones, 1, place))

    places = log.possible_tests_for_zero()
    for symbol in sorted((symbol for symbol in example if minima[symbol] == 0), key=str):
        call = _example_at(exported, example | {symbol: 0})
        # If both raise, the example's other inputs may be to blame, and tc's own checks decide in each run.
        if (places or not _may_index_out_of_range_on_gpu(call)) and not comparison.agree(call, both_may_raise=True):
            refused.append(RefusedSize(frozenset([symbol]), 0, places[0] if len(places) == 1 else None))
    return tuple(refused)
