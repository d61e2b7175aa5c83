"""The values that PyTorch gives a build's pre-grad nodes.

The source is exported again for the inputs at hand, and run one operator at a time. Node names shift with the dynamic
sizes and with every edit, so nodes are paired with the record's by module, operator, stack and order.
"""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

import torch
from torch import fx
from torch.utils import _pytree as pytree

from toolchain.artifact.reader import Artifact
from toolchain.compiler.frontend.pre_grad import pre_grad_node, target_name
from toolchain.compiler.sources.input_specs import Example
from toolchain.compiler.sources.load import export_example
from toolchain.tools.verify.eager import Eager, exact_inference
from toolchain.trace.record.origins import PreGradNode
from toolchain.trace.record.record import Provenance

_Path = tuple[fx.Node, ...]  # the calls and subgraphs that lead to a node, and the node
_Body = Callable[..., object]  # runs a subgraph


@dataclass
class NodeValues:
    """What eager PyTorch computes in one call of the model."""

    values: dict[str, list[list[torch.Tensor]]] = field(default_factory=dict)  # a node's tensors, each time it runs
    outputs: list[torch.Tensor] = field(default_factory=list)
    missing: set[str] = field(default_factory=set)  # nodes that the source does not have


def compute_node_values(
    eager: Eager, artifact: Artifact, record: Provenance, wanted: Collection[str], inputs: Sequence[torch.Tensor]
) -> NodeValues:
    """Returns the values of the `wanted` nodes. It advances the eager model's state, as a call does."""
    args, kwargs = eager.arguments(artifact.manifest, eager.copies(inputs))
    module = eager.module if eager.program else export_example(Example(eager.module, args, kwargs)).module()
    assert isinstance(module, fx.GraphModule)
    prefix = f"{artifact.function.name}." if len(artifact.manifest.functions) > 1 else ""
    own = {name: node for name, node in record.pre_grad.items() if name.startswith(prefix)}
    names = _pair(own.values(), dict(_nodes(module, (), None)))
    found = NodeValues(missing=(own.keys() & set(wanted)) - set(names.values()))

    def keep(path: _Path, value: object) -> None:
        if names.get(path) in wanted:
            found.values.setdefault(names[path], []).append(_tensors(value))

    with exact_inference():
        found.outputs = _tensors(_ReportingInterpreter(module, (), keep).call(*pytree.tree_leaves((args, kwargs))))
    return found


def _tensors(value: object) -> list[torch.Tensor]:
    """Returns copies of a value's tensors, since a later operator may write to them."""
    return [x.to("cpu", copy=True) for x in pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def _subgraphs(module: fx.GraphModule, node: fx.Node) -> Iterator[tuple[fx.Node, fx.GraphModule]]:
    for operand in node.all_input_nodes:
        if operand.op == "get_attr" and isinstance(body := attrgetter(str(operand.target))(module), fx.GraphModule):
            yield operand, body


def _nodes(module: fx.GraphModule, path: _Path, parent: PreGradNode | None) -> Iterator[tuple[_Path, PreGradNode]]:
    for node in module.graph.nodes:
        if node.op == "call_function":
            described = pre_grad_node(node, node.name, parent)
            yield (*path, node), described
            for operand, body in _subgraphs(module, node):
                yield from _nodes(body, (*path, node, operand), described)


def _pair(recorded: Iterable[PreGradNode], fresh: dict[_Path, PreGradNode]) -> dict[_Path, str]:
    """Returns the recorded name of each fresh node. Nodes that are alike pair up in order, if equally many."""
    features: list[Callable[[PreGradNode], Hashable]] = [
        lambda node: (node.module, node.op, *((os.path.basename(frame.file), frame.line) for frame in node.stack)),
        lambda node: (node.module, node.op, *(frame.text for frame in node.stack[-1:])),
        lambda node: (node.module, node.op),
    ]
    names: dict[_Path, str] = {}
    waiting = list(recorded)
    for feature in features:
        ours, theirs = defaultdict(list), defaultdict(list)
        for node in waiting:
            ours[feature(node)].append(node.name)
        for path, node in fresh.items():
            if path not in names:
                theirs[feature(node)].append(path)
        for key, paths in theirs.items():
            if len(paths) == len(ours[key]):
                names.update(zip(paths, ours[key]))
        paired = set(names.values())
        waiting = [node for node in waiting if node.name not in paired]
    return names


class _ReportingInterpreter(fx.Interpreter):
    """Reports each node's value, inside branches, loops and regions too."""

    def __init__(self, module: fx.GraphModule, path: _Path, report: Callable[[_Path, object], None]) -> None:
        super().__init__(module)
        self._owner, self._path, self._report = module, path, report

    def call(self, *operands: object) -> object:
        return self.run(*operands, enable_io_processing=False)

    def run_node(self, node: fx.Node) -> object:
        if node.op == "call_module":
            return None  # export's checks of the inputs
        control = _CONTROL.get(target_name(node.target)) if node.op == "call_function" else None
        if control is None:
            value = super().run_node(node)
        else:
            bodies = {
                operand: _ReportingInterpreter(body, (*self._path, node, operand), self._report).call
                for operand, body in _subgraphs(self._owner, node)
            }
            value = control(*fx.node.map_arg(node.args, lambda operand: bodies.get(operand, self.env[operand])))
        self._report((*self._path, node), value)
        return value


def _cond(predicate: object, then: _Body, otherwise: _Body, operands: Sequence[object]) -> object:
    return (then if predicate else otherwise)(*operands)


def _while(
    test: _Body, body: Callable[..., Sequence[object]], carried: Sequence[object], fixed: Sequence[object]
) -> object:
    while pytree.tree_leaves(test(*carried, *fixed))[0]:
        carried = body(*carried, *fixed)
    return tuple(carried)


def _autocast(device: str, dtype: torch.dtype, enabled: bool, cached: bool, body: _Body, *operands: object) -> object:
    with torch.autocast(device, dtype, enabled, cached):
        return body(*operands)


# Plain versions of the higher-order operators, which call their subgraphs as functions and so let them report.
_CONTROL: dict[str, Callable[..., object]] = {
    "higher_order.cond": _cond,
    "higher_order.while_loop": _while,
    "higher_order.invoke_subgraph": lambda body, name, *operands: body(*operands),
    "higher_order.wrap_with_set_grad_enabled": lambda enabled, body, *operands: body(*operands),
    "higher_order.wrap_with_autocast": _autocast,
}
