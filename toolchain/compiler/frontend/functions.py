"""Imports the functions of one artifact. Their weights and state are declared once, over all of them."""

import re
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, replace

import torch
from torch.export import ExportedProgram

from toolchain.artifact.manifest import RANDOM_STATE
from toolchain.compiler.custom_operators import Operators
from toolchain.compiler.export.functions import naming_function
from toolchain.compiler.frontend.core.random_streams import initial_random_state
from toolchain.compiler.frontend.importer import import_program
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Data, Graph, Node
from toolchain.compiler.ir.program import ModelTensor, Program
from toolchain.compiler.pytorch.export_notes import ExportNotes, notes_of
from toolchain.errors import UnsupportedError

_NAME = re.compile(r"""'[^']*'|(?<![\w.])[A-Za-z_][\w.]*+(?![=(])""")  # among a pre-grad node's arguments


@dataclass(frozen=True)
class Functions:
    programs: tuple[Program, ...]
    tensors: tuple[ModelTensor, ...]  # of all of them, each once


def import_functions(
    exported: Mapping[str, ExportedProgram], allow_fallback: bool, replaceable: bool, operators: Operators | None = None
) -> Functions:
    """A buffer that one function writes is state in the others too."""
    programs = _imported(exported, allow_fallback, set(), operators)
    if overlapping := _partly_shared_state(programs):
        programs = _imported(exported, allow_fallback, set(overlapping), operators)
        for written, other in _partly_shared_state(programs).values():
            raise UnsupportedError(
                f"tc cannot compile this model: one function writes to {written}, "
                f"whose memory another reads as {other} "
                f"with another dtype. Keep only {written}, and take the other view of it in the function"
            )
    notes = {name: notes_of(program) or ExportNotes() for name, program in exported.items()}
    declared = _declare(programs, notes, replaceable)
    _warn_of_copied_state({name: programs[name] for name, one in exported.items() if notes_of(one) is None})
    if replaceable:
        _refuse_views_of_weights([tensor for program in programs.values() for tensor in program.tensors])
    linked = []
    for name, program in programs.items():
        own = {tensor.data: declared[_memory(tensor)] for tensor in program.tensors}
        prefix = f"{name}." if len(programs) > 1 else ""
        linked.append(_linked(replace(program, name=name, node_prefix=prefix), own))
    return Functions(tuple(linked), tuple(declared.values()))


def _imported(
    exported: Mapping[str, ExportedProgram], allow_fallback: bool, pooled: set[int], operators: Operators | None
) -> dict[str, Program]:
    programs, random_state = {}, initial_random_state()
    for name, program in exported.items():
        with naming_function(name, len(exported)):
            programs[name] = import_program(program, allow_fallback, pooled, random_state, operators)
    return programs


def _tensor(tensor: ModelTensor) -> torch.Tensor:
    assert isinstance(tensor.data.source, torch.Tensor)
    return tensor.data.source


def _memory(tensor: ModelTensor) -> Hashable:
    x = _tensor(tensor)
    return x.device, x.data_ptr() or tensor.names[0], tensor.dtype, tensor.shape, x.stride()


def _partly_shared_state(programs: Mapping[str, Program]) -> dict[int, tuple[str, str]]:
    """For each storage that holds state and another view too: the names of the two."""
    by_storage: dict[int, dict[Hashable, ModelTensor]] = defaultdict(dict)
    tensors = [tensor for program in programs.values() for tensor in program.tensors]
    for tensor in sorted(tensors, key=lambda tensor: not tensor.is_state):
        by_storage[_tensor(tensor).untyped_storage().data_ptr()].setdefault(_memory(tensor), tensor)
    found = {}
    for storage, views in by_storage.items():
        first, *others = views.values()
        if storage and first.is_state and others:
            found[storage] = first.names[0], others[0].names[0]
    return found


def _warn_of_copied_state(programs: Mapping[str, Program]) -> None:
    """Programs that were saved and loaded no longer show which of their buffers were one."""
    by_name: dict[tuple[object, ...], dict[Hashable, tuple[str, bool]]] = defaultdict(dict)
    for function, program in programs.items():
        for tensor in program.tensors:
            copies = by_name[tensor.names[0], tensor.dtype, tensor.shape]
            if tensor.is_state or _memory(tensor) not in copies:
                copies[_memory(tensor)] = function, tensor.is_state
    for (name, *_), copies in by_name.items():
        if len(copies) > 1 and any(is_state for _, is_state in copies.values()):
            warnings.warn(
                f"the functions {' and '.join(function for function, _ in copies.values())} each have their own "
                f"{name}, so none sees what another writes. To share it, give them the same tensor in their "
                "state_dict or constants, or build from the module",
                stacklevel=1,
            )
            return


def _refuse_views_of_weights(tensors: Collection[ModelTensor]) -> None:
    """Such a view follows its weight in eager, and would keep the old values here."""

    def addresses(tensor: ModelTensor) -> range:
        x = _tensor(tensor)
        return range(x.data_ptr(), x.data_ptr() + shapes.span(x.shape, x.stride()) * x.element_size())

    followed = {_memory(tensor) for tensor in tensors if tensor.is_saved or tensor.is_state}
    weights = [(tensor, addresses(tensor)) for tensor in tensors if tensor.is_saved]
    for view, own in ((tensor, addresses(tensor)) for tensor in tensors if _memory(tensor) not in followed):
        for weight, other in weights:
            if max(own.start, other.start) < min(own.stop, other.stop):
                raise UnsupportedError(
                    f"tc cannot make {weight.names[0]} replaceable: {view.names[0]} is a view of it that the "
                    "state_dict leaves out. Take the view in forward"
                )


def _declare(
    programs: Mapping[str, Program], notes: Mapping[str, ExportNotes], replaceable: bool
) -> dict[Hashable, ModelTensor]:
    """Returns each tensor once, by its memory.

    A name is the module's own. If one would stand for two tensors, every name starts with its function's.
    """
    uses = [
        (function, name.removeprefix(notes[function].wrapper_prefix), tensor)
        for function, program in programs.items()
        for tensor in program.tensors
        for name in tensor.names
    ]
    named = [(name, _memory(tensor)) for _, name, tensor in uses if tensor.is_saved or tensor.is_state]
    is_ambiguous = len(set(named)) > len(dict(named))
    groups: dict[Hashable, list[tuple[str, str, ModelTensor]]] = defaultdict(list)
    for function, name, tensor in uses:
        is_qualified = is_ambiguous and name != RANDOM_STATE
        groups[_memory(tensor)].append((function, f"{function}.{name}" if is_qualified else name, tensor))
    declared = {}
    for memory, group in groups.items():
        function, name, first = group[0]
        is_saved, is_state = (any(getattr(one, flag) for *_, one in group) for flag in ("is_saved", "is_state"))
        source: torch.Tensor | Node = _tensor(first)
        if (casts := notes[function].casts) and (unconverted := casts.source_of(_tensor(first))) is not None:
            b = Builder()
            source = b.cast(b.constant(unconverted, name), DType.of(_tensor(first).dtype))
        data = Data(source, name, replaceable and is_saved, frozenset([name]))
        names = tuple(dict.fromkeys(name for _, name, _ in group))
        declared[memory] = replace(first, names=names, data=data, is_saved=is_saved, is_state=is_state)
    return declared


def _linked(program: Program, declared: Mapping[Data, ModelTensor]) -> Program:
    """Returns the program on the declared tensors, with its prefix before the names of its pre-grad nodes."""
    prefix, known = program.node_prefix, {node.name for node in program.pre_grad}

    def leaf(op: g.Op) -> g.Op:
        data = op.data if isinstance(op, g.Constant) else op.initial if isinstance(op, g.State) else None
        if data is None or (tensor := declared.get(data)) is None:
            return op
        return g.State(tensor.data) if tensor.is_state else g.Constant(tensor.data)

    def qualified(found: re.Match[str]) -> str:
        return prefix + found[0] if found[0] in known else found[0]

    program = replace(program, graph=_renewed(program.graph, leaf, prefix), tensors=tuple(declared.values()))
    if not prefix:
        return program
    nodes = (replace(n, name=prefix + n.name, arguments=_NAME.sub(qualified, n.arguments)) for n in program.pre_grad)
    return replace(program, pre_grad=tuple(nodes), fates={prefix + name: fate for name, fate in program.fates.items()})


def _renewed(graph: Graph, leaf: Callable[[g.Op], g.Op], prefix: str) -> Graph:
    new: dict[Node, Node] = {}
    for node in graph.nodes:
        op = leaf(node.op)
        if node.subgraphs:
            regions = {name: value for name, value in vars(op).items() if isinstance(value, Graph)}
            op = replace(op, **{name: _renewed(region, leaf, prefix) for name, region in regions.items()})
        origins = tuple(prefix + name for name in node.origins) if prefix else node.origins
        new[node] = Node(op, tuple(new[arg] for arg in node.args), node.type, origins)
    return Graph(
        tuple(new.values()),
        tuple(new[node] for node in graph.inputs),
        tuple(replace(output, node=new[output.node]) for output in graph.outputs),
        tuple((new[target], new[value]) for target, value in graph.updates),
    )
