"""The layers that `--quantize` may round, under the names that the model gives them."""

import difflib
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import NamedTuple

from toolchain.compiler.ir.graph import Graph
from toolchain.compiler.ir.program import ModelTensor, Program
from toolchain.compiler.passes.quantization.layers import Layer, embedding_names, find_layers, reason_to_stay_float
from toolchain.compiler.passes.quantization.request import Quantization
from toolchain.compiler.target import Target
from toolchain.errors import BuildError
from toolchain.trace.record.origins import Frame, PreGradNode
from toolchain.trace.record.record import user_frame


class FloatGraphs(NamedTuple):
    """A function just before it is quantised."""

    program: Program
    apart: Graph  # with a product for each of Q, K and V
    merged: Graph  # as the pass sees it


@dataclass(frozen=True)
class NamedLayer:
    """All the products and lookups that read one weight. They are quantised together, or not at all."""

    weight: str  # the largest of the model's tensors that its weights are made from
    module: str
    line: Frame | None
    names: frozenset[str]  # by which `--keep-float` reaches it, as does any module above one of them
    flag: str  # the one of those that reaches no other layer
    is_product: bool  # and not only looked up
    reason: str | None = None  # why it stays float


def layers_in(graph: Graph, program: Program) -> Iterator[Layer]:
    """Yields the layers of a graph and of its branches and loops."""
    embeddings = embedding_names(program.pre_grad)
    for region in (graph, *(region for node in graph.walk() for region in node.subgraphs)):
        yield from find_layers(region, embeddings)


def tensors_by_name(program: Program) -> dict[str, ModelTensor]:
    return {tensor.data.name: tensor for tensor in program.tensors}


def weight_of(layer: Layer, tensors: Mapping[str, ModelTensor]) -> str:
    return max(sorted(layer.tensors), key=lambda name: math.prod(tensors[name].shape) if name in tensors else 0)


def named_layers(functions: Sequence[FloatGraphs], request: Quantization, target: Target) -> list[NamedLayer]:
    """Returns the layers in program order."""
    found: dict[str, NamedLayer] = {}
    reasons: dict[str, list[str | None]] = {}
    for program, apart, merged in functions:
        tensors, pre_grad = tensors_by_name(program), {node.name: node for node in program.pre_grad}
        for layer in layers_in(apart, program):
            weight = weight_of(layer, tensors)
            named = _named(layer, weight, tensors, [pre_grad[name] for name in layer.node.origins])
            earlier = found.get(weight, named)
            shown = earlier if earlier.is_product else named  # a tied table goes by its output layer
            found[weight] = replace(shown, names=earlier.names | named.names)
        for layer in layers_in(merged, program):
            reason = reason_to_stay_float(layer, request, target)
            for name in layer.tensors:
                reasons.setdefault(name, []).append(reason)
    layers = [
        replace(one, reason=reasons[name][0] if all(reasons[name]) else None)
        for name, one in found.items()
        if name in reasons  # else it turned out to be quantised already
    ]
    reached = _reach(layers)
    return [one if len(reached.get(one.module, ())) == 1 else replace(one, flag=one.weight) for one in layers]


def _named(layer: Layer, weight: str, tensors: Mapping[str, ModelTensor], origins: Sequence[PreGradNode]) -> NamedLayer:
    """A layer is the module that owns its weight, if the caller is that module or one above it."""

    def aliases(name: str) -> tuple[str, ...]:
        return tensors[name].names if name in tensors else (name,)

    caller = origins[-1].module if origins else ""
    inside = [name for name in aliases(weight) if not caller or name.startswith(f"{caller}.")]
    module = inside[0].partition(".parametrizations.")[0] if inside else caller
    if module in inside:
        module = module.rpartition(".")[0]
    names = {module, caller, *(alias for name in layer.tensors for alias in aliases(name))}
    line = user_frame(origins[-1].stack) if origins else None
    return NamedLayer(weight, module, line, frozenset(names), module, not layer.is_lookup)


def _with_parents(names: Iterable[str]) -> set[str]:
    paths = [name.split(".") for name in names if name]
    return {".".join(path[:length]) for path in paths for length in range(1, len(path) + 1)}


def _reach(layers: Iterable[NamedLayer]) -> dict[str, list[str]]:
    """Returns the layers' weights under each name."""
    reached: dict[str, list[str]] = {}
    for layer in layers:
        for name in _with_parents(layer.names):
            reached.setdefault(name, []).append(layer.weight)
    return reached


def kept_weights(
    patterns: Sequence[str], layers: Sequence[NamedLayer], programs: Sequence[Program], is_whole_model: bool
) -> frozenset[str]:
    """Returns the weights of the layers that `--keep-float` names. A part of a model may lack some of the names."""
    reached = _reach(layers)
    modules = (node.module for program in programs for node in program.pre_grad)
    known = _with_parents([*modules, *(name for one in programs for tensor in one.tensors for name in tensor.names)])
    kept: set[str] = set()
    for pattern in patterns:
        matches = [name for name in known | reached.keys() if name == pattern or fnmatchcase(name, pattern)]
        weights = {weight for name in matches for weight in reached.get(name, ())}
        if not matches and is_whole_model:
            raise BuildError(f"--keep-float: the model has no module {pattern!r}. {_advice(pattern, layers)}")
        if not weights:
            warnings.warn(f"--keep-float {pattern} spares nothing: no layer here has that name", stacklevel=1)
        kept |= weights
    return frozenset(kept)


def _advice(pattern: str, layers: Sequence[NamedLayer]) -> str:
    modules = sorted(_with_parents(layer.flag for layer in layers))
    if endings := [name for name in modules if name.endswith(f".{pattern}")]:
        return f"Did you mean {endings[0]}?" if len(endings) == 1 else f"For {endings[0]} and its like: '*.{pattern}'"
    if near := difflib.get_close_matches(pattern, modules, 3):
        return f"Did you mean {' or '.join(near)}?"
    flags = [layer.flag for layer in layers]
    return f"Its layers are {', '.join(flags[:8]) or 'none'}{', ...' if flags[8:] else ''}"
