"""`tc verify --by`: ranks a quantised artifact's layers by the output error that each alone causes.

The source is imported again, and run in the interpreter with the build's own rounding of one group of layers at a time.
"""

import math
import os
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch.export import ExportedProgram

from toolchain.artifact import members
from toolchain.artifact.manifest import Manifest
from toolchain.artifact.reader import Artifact
from toolchain.compiler import driver
from toolchain.compiler.accuracy.calls import Call, Episode
from toolchain.compiler.accuracy.choice import Subject, interface_of
from toolchain.compiler.accuracy.episodes import read_episodes
from toolchain.compiler.accuracy.named_layers import NamedLayer, named_layers, tensors_by_name
from toolchain.compiler.accuracy.samples import Interface, read_calls
from toolchain.compiler.accuracy.statistics import decode_statistics
from toolchain.compiler.accuracy.study import Study, affordable, float_graphs
from toolchain.compiler.frontend.functions import import_functions
from toolchain.compiler.options import Options, Progress, calibration_data
from toolchain.compiler.passes.quantization.request import Quantization
from toolchain.compiler.sources.generation.export import export_generation
from toolchain.compiler.sources.generation.load import load_language_model
from toolchain.compiler.sources.generation.tokenizer_files import source_tokenizer
from toolchain.compiler.sources.input_specs import DynamicSpec, Example
from toolchain.compiler.sources.load import export_example
from toolchain.errors import BuildError, InputError, OptionError
from toolchain.tools.verify.eager import Eager
from toolchain.tools.verify.result import Grouping, LayerError, Ranking

_CONTEXT = 256  # no layer's rounding depends on the context, and a short cache is quick to run
_ADVISED_SHARE, _MOST_ADVISED = 0.75, 8


def given_calls(source: object, artifact: Artifact, inputs: object) -> list[Call]:
    """Returns the calls of the artifact's function in anything that `--calibrate` takes."""
    function = artifact.function
    interface = Interface({function.name: function}, False, None, partial(source_tokenizer, source), False)
    try:
        return [call for episode in read_calls(_data(inputs), interface) for call in episode]
    except InputError as error:
        raise InputError(f"{inputs}: {error}" if isinstance(inputs, str | os.PathLike) else str(error)) from None


def _data(inputs: object) -> object:
    try:
        return calibration_data(inputs)
    except BuildError:
        raise OptionError(f"inputs is a file, a dict of inputs or an iterable of calls, not {inputs!r:.60}") from None


def rank_functions(
    artifact: Artifact, eagers: Mapping[str, Eager], calls: Sequence[Call], by: Grouping, progress: Progress
) -> Ranking:
    exported: dict[str, ExportedProgram] = {}
    usable: list[Call] = []
    for name, eager in eagers.items():
        own = [call for call in calls if call.function == name]
        exported[name], fitting = _export(eager, artifact.for_function(name).manifest, own)
        usable += fitting
    ranker = _Ranker(artifact, exported, progress)
    return ranker.rank([usable] if artifact.manifest.state_bytes else [[call] for call in usable], by)


def _export(eager: Eager, manifest: Manifest, calls: Sequence[Call]) -> tuple[ExportedProgram, Sequence[Call]]:
    """Returns a program with the calls that it takes: all, or failing that those with the largest call's shapes."""
    if eager.program:
        return eager.program, calls
    largest = max(calls, key=lambda call: sum(x.numel() for x in call.inputs.values()))
    example = Example(eager.module, *eager.arguments(manifest, eager.copies(list(largest.inputs.values()))))
    alike = [call for call in calls if _shapes(call) == _shapes(largest)]
    sizes = [size for port in manifest.inputs for size in port.shape if isinstance(size, str)]
    if len(alike) < len(calls) and set(sizes) <= {symbol.name for symbol in manifest.symbols}:
        with suppress(BuildError):
            return export_example(example, list(_dynamic_specs(manifest))), calls
    return export_example(example), alike


def _dynamic_specs(manifest: Manifest) -> Iterator[DynamicSpec]:
    symbols = {symbol.name: symbol for symbol in manifest.symbols}
    for port in manifest.inputs:
        for dim, size in enumerate(port.shape):
            if isinstance(size, str):
                yield DynamicSpec(port.name, dim, size, (symbols[size].min or 1, symbols[size].max))


def _shapes(call: Call) -> list[torch.Size]:
    return [x.shape for x in call.inputs.values()]


def rank_generation(
    source: object, artifact: Artifact, inputs: object, dtype: str | None, by: Grouping, progress: Progress
) -> Ranking:
    assert artifact.manifest.generation is not None
    loaded = load_language_model(source, min(artifact.manifest.generation.context, _CONTEXT), 1, dtype)
    exported = export_generation(loaded.model, loaded.context, 1, None)
    reading = {name: one for name, one in exported.programs.items() if name.startswith(("prefill", "encode"))}
    ranker = _Ranker(artifact, reading, progress)
    subject = Subject(partial(exported.files.get, members.TOKENIZER))
    interface = interface_of(ranker.programs, exported.description, subject)
    return ranker.rank(read_episodes(None if inputs is None else _data(inputs), interface, ranker.study), by)


class _Ranker:
    def __init__(self, artifact: Artifact, exported: Mapping[str, ExportedProgram], progress: Progress) -> None:
        manifest, summary = artifact.manifest, artifact.manifest.quantization
        assert manifest.quantize is not None
        target = driver.choose_backend(manifest.device, Options(arch=manifest.arch)).target
        is_calibrated = members.STATISTICS in artifact.members
        statistics = decode_statistics(artifact.read(members.STATISTICS)) if is_calibrated else {}
        kept = frozenset(layer.weight for layer in summary.float_layers) if summary else frozenset()
        self.programs = import_functions(exported, True, manifest.replaceable).programs
        graphs = [float_graphs(program, target) for program in self.programs]
        plain = Quantization.of(manifest.quantize, self.programs)
        self._request = Quantization(plain.mode, kept, statistics, plain.tables)
        layers = named_layers(graphs, plain, target)
        is_whole = len(exported) == len(manifest.functions)
        known = {name for program in self.programs for name in tensors_by_name(program)}
        unknown = (kept | {weight for weight, _ in statistics}) - known
        if not is_whole and any(name.partition(".")[0] in (f.name for f in manifest.functions) for name in unknown):
            raise OptionError("these functions' weights are named together, so rank them together: give no function")
        if is_whole and unknown:
            raise OptionError(f"the source lacks the artifact's weight {min(unknown)}: give the build's source")
        # The first release, which recorded no summary, quantised no table that is only looked up.
        self._layers = [
            one for one in layers if not one.reason and one.weight not in kept and (summary or one.is_product)
        ]
        self.study = Study(graphs, target, progress)

    def rank(self, episodes: Sequence[Episode], by: Grouping) -> Ranking:
        groups: dict[Hashable, list[NamedLayer]] = {}
        for layer in self._layers:
            place = layer.line and (layer.line.file, layer.line.line)
            groups.setdefault(layer.module if by == "module" else place, []).append(layer)
        sample = affordable(self.study.observe(episodes, keeps_results=True)[0], len(groups))
        weights = [[layer.weight for layer in group] for group in groups.values()]
        errors = self.study.errors_alone(self._request, weights, sample)
        ranked = sorted(zip(_shares(errors), errors, groups.values()), key=lambda entry: -entry[1])
        layers = [_layer_error(group, error, share, by) for share, error, group in ranked]
        advised = _advised(layers)

        def error_without(spared: Sequence[LayerError]) -> float | None:
            quantized = {one.weight for one in self._layers}.difference(*(one.weights for one in spared))
            return _finite(max(self.study.episode_errors(self._request, quantized, sample)))

        return Ranking(
            by=by,
            calls=sum(map(len, sample)),
            error=error_without([]),
            layers=layers,
            keep_float=[name for layer in advised for name in layer.keep_float],
            error_if_kept=error_without(advised) if advised else None,
        )


def _layer_error(group: Sequence[NamedLayer], error: float, share: float, by: Grouping) -> LayerError:
    modules, lines = {layer.module for layer in group}, {layer.line for layer in group}
    return LayerError(
        module=group[0].module if len(modules) == 1 else None,
        line=group[0].line if by == "line" or len(lines) == 1 else None,
        error=_finite(error),
        share=share,
        weights=[layer.weight for layer in group],
        keep_float=[layer.flag for layer in group],
    )


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None


def _shares(errors: Sequence[float]) -> list[float]:
    """Independent errors add up in their squares. Beside an infinite one, no other counts."""
    is_finite = all(map(math.isfinite, errors))
    squares = [error**2 if is_finite else float(math.isinf(error)) for error in errors]
    return [square / (sum(squares) or 1.0) for square in squares]


def _advised(layers: Sequence[LayerError]) -> list[LayerError]:
    """Returns the first few, which cause most of the error. Sparing all would be no advice."""
    advised: list[LayerError] = []
    for layer in layers[: min(_MOST_ADVISED, len(layers) - 1)]:
        if layer.share and sum(one.share for one in advised) < _ADVISED_SHARE:
            advised.append(layer)
    return advised
