"""How the exported program is called: the names and the structure of its arguments and results."""

import dataclasses
from collections import OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.utils import _pytree as pytree

from toolchain.compiler.frontend.core.functionalize import Ref
from toolchain.compiler.frontend.core.symbols import Symbolic
from toolchain.compiler.frontend.core.values import Refusal
from toolchain.compiler.ir.program import Port, Signature, Tree
from toolchain.compiler.pytorch.arguments import OpValue
from toolchain.compiler.pytorch.fakes import SYMBOLIC

_NamedSpecs = list[tuple[str, pytree.TreeSpec]]
NamedTrees = tuple[tuple[str, Tree], ...]

_OPTIONAL = "tc_optional"  # the key in the exported module's `meta`


@dataclass(frozen=True)
class Argument:
    """One leaf of the call's arguments."""

    name: str  # as the user knows it: "input_ids", or "batch.mask" inside a container
    placeholder: str
    fake: OpValue
    example: object  # None if the program has lost its example


def _children(spec: pytree.TreeSpec) -> list[pytree.TreeSpec]:
    return list(spec.children())


def _keys(spec: pytree.TreeSpec) -> list[Any] | None:
    """Returns the names of a container's items, or None if they have only positions."""
    kind, context = spec.type, spec.context
    if kind in (dict, OrderedDict):
        return list(context)
    if kind is defaultdict:
        return list(context[1])
    if kind is namedtuple:
        return list(context._fields)
    if hasattr(kind, "n_fields"):  # torch.return_types
        return list(kind.__match_args__)
    if isinstance(context, list) and len(context) == spec.num_children and all(isinstance(k, str) for k in context):
        return context
    if dataclasses.is_dataclass(kind) and isinstance(context, list | tuple) and context:
        return list(context[0])
    return None


def _paths(spec: pytree.TreeSpec, path: str) -> Iterator[str]:
    if spec.is_leaf():
        yield path
        return
    for key, child in zip(_keys(spec) or range(spec.num_children), _children(spec)):
        yield from _paths(child, f"{path}.{key}" if path else str(key))


def _unique(names: Sequence[str]) -> list[str]:
    return [f"{name}_{k}" if name in names[:k] else name for k, name in enumerate(names)]


def _parameters(exported: ExportedProgram) -> tuple[_NamedSpecs, _NamedSpecs]:
    """Returns the positional and the keyword arguments, each with its name and its structure."""
    args, kwargs = _children(exported.call_spec.in_spec)
    recorded = exported.module_call_graph[0].signature
    names = list(recorded.forward_arg_names or []) if recorded else []
    names += [f"arg_{k}" for k in range(len(names), args.num_children)]
    return list(zip(names, _children(args))), list(zip(kwargs.context, _children(kwargs)))


def arguments(exported: ExportedProgram) -> list[Argument]:
    positional, keywords = _parameters(exported)
    names = _unique([path for name, spec in (*positional, *keywords) for path in _paths(spec, name)])
    placeholders = {node.name: node for node in exported.graph.find_nodes(op="placeholder")}
    used = [spec.arg.name for spec in exported.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    values: list[object] = []
    if exported.example_inputs is not None:
        args, kwargs = exported.example_inputs
        values = pytree.tree_leaves([args, [kwargs.get(name) for name, _ in keywords]])
    if len(values) != len(used):
        values = [None] * len(used)
    return [Argument(n, p, placeholders[p].meta.get("val"), v) for n, p, v in zip(names, used, values, strict=True)]


def examples(given: Sequence[Argument]) -> tuple[torch.Tensor, ...] | None:
    """Returns the example of each input, or None if the program no longer has them all."""
    found = []
    for argument in given:
        example = argument.example
        if isinstance(argument.fake, SYMBOLIC) and isinstance(example, int | float):
            found.append(torch.tensor(example, dtype=torch.float64 if isinstance(example, float) else None))
        elif isinstance(argument.fake, (torch.Tensor, *SYMBOLIC)):
            if (
                not isinstance(example, torch.Tensor)
                or example.is_meta
                or torch._subclasses.fake_tensor.is_fake(example)
            ):
                return None
            found.append(example.detach().cpu().resolve_conj().resolve_neg())
    return tuple(found)


def output_names(exported: ExportedProgram) -> list[str]:
    paths = _paths(exported.call_spec.out_spec, "")
    names = [f"output_{path}" if path[:1].isdigit() else path for path in paths]
    return _unique([name or "output" for name in names])


def _leaf_trees(values: Sequence[object]) -> Iterator[Tree]:
    """Describes each leaf: as a constant, or by its position among the artifact's inputs or outputs."""
    index = 0
    for value in values:
        if isinstance(value, Ref | Symbolic):
            yield {"kind": "tensor" if isinstance(value, Ref) else "scalar", "index": index}
            index += 1
        elif value is None or isinstance(value, float | str) or (isinstance(value, int) and abs(value) < 2**63):
            yield {"kind": "constant", "value": value}
        else:
            raise Refusal(f"it takes or returns a {type(value).__name__}, which is neither a tensor nor a plain value")


def _tree(spec: pytree.TreeSpec, leaves: Iterator[Tree]) -> Tree:
    if spec.is_leaf():
        return next(leaves)
    items, keys = [_tree(child, leaves) for child in _children(spec)], _keys(spec)
    if keys is None:
        return {"kind": "list" if spec.type in (list, deque) else "tuple", "items": items}
    if spec.type in (dict, OrderedDict, defaultdict):
        return {"kind": "dict", "keys": keys, "items": items}
    if dataclasses.is_dataclass(spec.type) and spec.context and isinstance(spec.context[-1], list):
        unset = spec.context[-1]  # PyTorch lists the fields that are None apart, and a call must leave them so
        keys, items = [*keys, *unset], [*items, *({"kind": "constant", "value": None} for _ in unset)]
    kind = spec.context if spec.type is namedtuple else spec.type
    family = "namedtuple" if issubclass(kind, tuple) else "object"
    return {"kind": family, "type": f"{kind.__module__}:{kind.__qualname__}", "keys": keys, "items": items}


def call_trees(exported: ExportedProgram, values: Sequence[object]) -> tuple[NamedTrees, NamedTrees]:
    leaves = _leaf_trees(values)
    positional, keywords = (tuple((name, _tree(spec, leaves)) for name, spec in part) for part in _parameters(exported))
    return positional, keywords


def result_tree(exported: ExportedProgram, values: Sequence[object]) -> Tree:
    return _tree(exported.call_spec.out_spec, _leaf_trees(values))


def mark_optional(exported: ExportedProgram, defaults: Mapping[str, int], outputs: Collection[str]) -> None:
    """Records by name the inputs and outputs that a call may leave out, and the value that then fills each input."""
    exported.graph_module.meta[_OPTIONAL] = (dict(defaults), tuple(outputs))


def with_optional_ports(signature: Signature, exported: ExportedProgram) -> Signature:
    """Applies what `mark_optional` recorded. A port that a required one follows stays required."""
    defaults, outputs = exported.graph_module.meta.get(_OPTIONAL, ({}, ()))
    fillable = {port.name for port in signature.inputs if port.dtype.startswith("int") and not port.mutated}
    return dataclasses.replace(
        signature,
        inputs=_optional_tail(signature.inputs, {name: defaults[name] for name in defaults if name in fillable}),
        outputs=_optional_tail(signature.outputs, dict.fromkeys(outputs, 0)),
    )


def _optional_tail(ports: Sequence[Port], defaults: Mapping[str, int]) -> tuple[Port, ...]:
    required = len(ports)
    while required and ports[required - 1].name in defaults:
        required -= 1
    optional = (dataclasses.replace(port, optional=True, default=defaults[port.name]) for port in ports[required:])
    return (*ports[:required], *optional)
