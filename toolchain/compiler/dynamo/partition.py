"""Splits a graph from Dynamo into the part that tc compiles, and the glue around it that PyTorch runs.

An artifact returns new tensors. But the code after a graph break may write to one result and read another, or an
input. So results that share memory are computed once, and PyTorch takes their views again.
"""

import keyword
import operator
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import fx
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree as pytree

from toolchain.compiler.pytorch.arguments import OpValue
from toolchain.compiler.pytorch.internals import UntestedTorchError
from toolchain.errors import UnsupportedError

_STATIC_MARK = "_dynamo_static_input_type"


@dataclass(frozen=True)
class PartInput:
    name: str
    dynamic: tuple[int, ...] | bool  # a tensor's dimensions that vary, or whether a number does
    is_weight: bool  # a parameter or a buffer of a static shape, whose version counter shows any write
    is_parameter: bool
    needs_gradient: bool  # its `requires_grad` after the graph has run


@dataclass(frozen=True)
class PartOutput:
    device: torch.device | None  # None for a number
    needs_gradient: bool


@dataclass(frozen=True)
class Part:
    """The part of a graph that tc compiles. It takes flat inputs, and gives flat outputs that share no memory."""

    module: fx.GraphModule
    inputs: tuple[PartInput, ...]
    outputs: tuple[PartOutput, ...]


def _example_value(node: fx.Node) -> OpValue:
    return node.meta.get("example_value")


def _storages(node: fx.Node) -> set[StorageWeakRef]:
    tensors = [x for x in pytree.tree_leaves(_example_value(node)) if isinstance(x, torch.Tensor)]
    return {StorageWeakRef(x.untyped_storage()) for x in tensors if x.layout is torch.strided}


def _view_source(node: fx.Node) -> fx.Node | None:
    """Returns the argument whose memory the node's result shares, or None if the result is new."""
    own = _storages(node)
    source = next((arg for arg in node.all_input_nodes if own & _storages(arg)), None)
    if source is not None and not isinstance(_example_value(source), torch.Tensor) and _view_source(source) is None:
        return None  # one of an operator's several new results
    return source


def _view_base(node: fx.Node) -> fx.Node:
    """Follows a chain of views back to the node that allocated their memory."""
    while (source := _view_source(node)) is not None:
        node = source
    return node


def _reshapes_in_place(node: fx.Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    op = getattr(torch.ops.aten, name, None) if name.endswith("_") and name != "detach_" else None
    return op is not None and any(torch.Tag.inplace_view in getattr(op, k).tags for k in op.overloads())


def _is_input(node: fx.Node) -> bool:
    return node.op == "placeholder" or (node.op == "get_attr" and isinstance(_example_value(node), torch.Tensor))


def _input_name(node: fx.Node, taken: Sequence[str]) -> str:
    """Shortens Dynamo's name: `l_self_modules_layers_modules_0_parameters_weight_` becomes `layers_0_weight`."""
    name = re.sub(r"^[lg]_(self_)?|(?<![a-z0-9])(modules|parameters|buffers)_", "", node.name).strip("_")
    usable = name.isidentifier() and not keyword.iskeyword(name) and name not in ("self", *taken)
    return name if usable else node.name


def _is_marked_static(node: fx.Node) -> bool:
    """Whether Dynamo has marked an input as a tensor that a module holds."""
    marked = torch.empty(0)
    torch._dynamo.mark_static_address(marked)
    if _STATIC_MARK not in torch._dynamo.utils._extract_tensor_dict(marked):
        raise UntestedTorchError(f"Dynamo's mark {_STATIC_MARK}")
    return _STATIC_MARK in node.meta.get("tensor_dict", {})  # tensors that are not arguments have no such entry


def _describe(node: fx.Node, name: str, example: object) -> PartInput:
    fake = _example_value(node)
    if not isinstance(fake, torch.Tensor):
        return PartInput(name, isinstance(fake, torch.SymInt) and not fake.node.expr.is_number, False, False, False)
    dims = tuple(d for d, n in enumerate(fake.shape) if isinstance(n, torch.SymInt) and not n.node.expr.is_number)
    is_parameter = isinstance(example, torch.nn.Parameter)
    in_module = is_parameter or _is_marked_static(node)
    has_version = isinstance(example, torch.Tensor) and not example.is_inference()
    return PartInput(name, dims, in_module and has_version and not dims, is_parameter, fake.requires_grad)


def _extract_part(
    module: fx.GraphModule, results: Sequence[fx.Node], examples: Mapping[fx.Node, object]
) -> tuple[Part, list[fx.Node]]:
    """Returns the part that computes `results`, and the nodes of `module` that are its inputs."""
    given = [node for node in module.graph.nodes if _is_input(node)]
    tensors = [node for node in given if isinstance(_example_value(node), torch.Tensor)]
    extents = {
        n.node.expr: (node, d)
        for node in reversed(tensors)
        for d, n in enumerate(_example_value(node).shape)
        if isinstance(n, torch.SymInt)
    }
    used = [node for node in given if any(user.op != "output" for user in node.users)]
    # Dynamo passes each dynamic size as a number too. Read from its tensor, it stays a size.
    sizes = {
        node: extents[_example_value(node).node.expr]
        for node in used
        if isinstance(_example_value(node), torch.SymInt) and _example_value(node).node.expr in extents
    }
    needed = {*used, *(tensor for tensor, _ in sizes.values())} - sizes.keys()
    sources = [node for node in given if node in needed]
    graph, inputs = fx.Graph(), list[PartInput]()
    for node in sources:
        inputs.append(_describe(node, _input_name(node, [other.name for other in inputs]), examples.get(node)))
    copies = {node: graph.placeholder(node.name) for node in sources}
    for node, (tensor, dim) in sizes.items():
        copies[node] = graph.call_method("size", (copies[tensor], dim))
        copies[node].meta["stack_trace"] = next(iter(node.users)).meta.get("stack_trace")
    for node in module.graph.nodes:
        if not _is_input(node) and node.op != "output":
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    outputs = (
        PartOutput(getattr(x, "device", None), getattr(x, "requires_grad", False)) for x in map(_example_value, results)
    )
    return Part(fx.GraphModule(module, graph), tuple(inputs), tuple(outputs)), sources


def _computes(node: fx.Node) -> bool:
    """Whether a node does more than take a view or work out a size."""
    if not node.op.startswith("call_") or node.target is torch._C._set_grad_enabled:
        return False
    source = _view_source(node)
    if source is not None:
        return _example_value(node) is _example_value(source)  # an operator that returns its operand writes to it
    return bool(_storages(node)) or _example_value(node) is None


def _require_dynamo_meta(module: fx.GraphModule, examples: Sequence[object]) -> None:
    """Raises if Dynamo has renamed an entry of a node's `meta` that this module reads."""
    for node, example in zip(module.graph.find_nodes(op="placeholder"), examples):
        for key, kind in (("example_value", torch.Tensor), ("tensor_dict", torch.nn.Parameter)):
            if isinstance(example, kind) and key not in node.meta:
                raise UntestedTorchError(f"the entry {key} of a Dynamo node's meta")


def partition(
    module: fx.GraphModule, examples: Sequence[object], compile_part: Callable[[Part], Callable[..., object]]
) -> Callable[..., object]:
    """Returns a function that does what `module` does, with one call of the function that `compile_part` returns."""
    nodes = list(module.graph.nodes)
    _require_dynamo_meta(module, examples)
    if not any(map(_computes, nodes)):
        return module.forward
    sharers = Counter(_view_base(node) for node in nodes[-1].all_input_nodes)
    shared = {owner for owner, count in sharers.items() if count > 1 or _is_input(owner)}
    for node in filter(_reshapes_in_place, nodes):
        if _view_base(node) in shared:
            raise UnsupportedError(
                f"{node.target} changes the shape of a tensor that shares its memory with another result or an input; "
                f"use the form without the _\n{node.meta.get('stack_trace', '')}"
            )

    glue = fx.Graph()
    values = {node: glue.node_copy(node) for node in nodes if _is_input(node)}

    def run_part(*args: object) -> object:
        return compiled(*args)

    call = glue.call_function(run_part)
    results: list[fx.Node] = []

    def value(node: fx.Node) -> fx.Node:
        if node not in values:
            source = _view_source(node) if _view_base(node) in shared else None
            if source is None:
                values[node] = glue.call_function(operator.getitem, (call, len(results)))
                results.append(node)
            elif _example_value(node) is _example_value(source):  # a write in place, which the part has made already
                values[node] = value(source)
            else:  # a view, which PyTorch takes again
                values[node] = glue.node_copy(node, value)
        return values[node]

    returned = fx.node.map_arg(nodes[-1].args[0], value)
    for node in module.graph.find_nodes(op="call_function", target=torch._C._set_grad_enabled)[-1:]:
        glue.node_copy(node)
    glue.output(returned)
    part, sources = _extract_part(module, results, dict(zip(module.graph.find_nodes(op="placeholder"), examples)))
    compiled = compile_part(part)
    call.args = tuple(values[node] for node in sources)
    return fx.GraphModule(module, glue).forward
