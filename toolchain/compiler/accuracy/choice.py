"""Turns `--quantize` and the options that go with it into what the pass is asked for, and reports what it did."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from toolchain.artifact import members
from toolchain.artifact.manifest import KEPT_BY_NAME, KEPT_FOR_ERROR, FloatLayer, Generation, QuantizationSummary
from toolchain.compiler.accuracy.calls import Call, Episode
from toolchain.compiler.accuracy.episodes import read_episodes
from toolchain.compiler.accuracy.error_budget import ErrorBudget
from toolchain.compiler.accuracy.named_layers import FloatGraphs, NamedLayer, kept_weights, named_layers
from toolchain.compiler.accuracy.samples import Interface
from toolchain.compiler.accuracy.statistics import Statistics, encode_statistics
from toolchain.compiler.accuracy.study import FloatEpisode, Study, float_graphs
from toolchain.compiler.codegen.sizes import input_sizes
from toolchain.compiler.ir.program import Program
from toolchain.compiler.make_manifest import describe_call
from toolchain.compiler.options import Options, Progress
from toolchain.compiler.passes.quantization.request import Quantization
from toolchain.compiler.target import Target
from toolchain.errors import BuildError, InputError, TensorFileError
from toolchain.trace import units


@dataclass(frozen=True)
class Subject:
    """What is known of a model beyond its programs."""

    tokenizer: Callable[[], bytes | None] = lambda: None  # gives tokenizer.json
    is_whole_model: bool = True  # not so for one graph of `torch.compile`
    stores_examples: bool = True  # otherwise they serve only `--max-error`


def check_mode(mode: str | None, target: Target) -> None:
    if mode is not None and mode not in target.quantize_modes:
        needs = "needs a GPU of sm_89 or later" if mode == "fp8" else "is not supported"
        raise BuildError(
            f"--quantize {mode} {needs}, and this build is for {target.device} ({target.arch}), "
            f"which runs {', '.join(target.quantize_modes)}"
        )


def interface_of(programs: Sequence[Program], generation: Generation | None, subject: Subject) -> Interface:
    functions = {program.name: describe_call(program, input_sizes(program)) for program in programs}
    has_state = any(tensor.is_state for program in programs for tensor in program.tensors)
    return Interface(functions, has_state, generation, subject.tokenizer)


class Choice:
    """Which layers one build quantises, and with which statistics."""

    def __init__(
        self,
        programs: Sequence[Program],
        target: Target,
        options: Options,
        generation: Generation | None,
        subject: Subject,
        progress: Progress,
    ) -> None:
        assert options.quantize is not None
        self._programs, self._target, self._options, self._progress = programs, target, options, progress
        self._interface = interface_of(programs, generation, subject)
        self._asked, self._calls = Quantization.of(options.quantize, programs), 0
        self._budget: ErrorBudget | None = None
        if options.keep_float:
            kept = kept_weights(options.keep_float, self._layers, programs, subject.is_whole_model)
            self._asked = replace(self._asked, kept=kept)
        if options.calibrate is not None or options.max_error is not None:
            self._study_the_model()

    @cached_property
    def _graphs(self) -> list[FloatGraphs]:
        return [float_graphs(program, self._target) for program in self._programs]

    @cached_property
    def _layers(self) -> list[NamedLayer]:
        return named_layers(self._graphs, Quantization.of(self._asked.mode, self._programs), self._target)

    def _study_the_model(self) -> None:
        given, limit = self._options.calibrate, self._options.max_error
        study = Study(self._graphs, self._target, self._progress)
        observed: list[FloatEpisode] = []
        if given is not None or self._interface.generation:
            try:
                episodes = read_episodes(given, self._interface, study)
                observed, statistics = study.observe(episodes, keeps_results=limit is not None)
            except TensorFileError as error:
                raise BuildError(f"--calibrate: {error}") from error
            except InputError as error:
                option = "--max-error" if given is None else "--calibrate"
                raise BuildError(f"{option}{f' {given}' if isinstance(given, Path) else ''}: {error}") from error
            if given is not None:
                self._calibrate(statistics, sum(map(len, observed)))
        if limit is not None:
            observed += self._examples(study, {one.call.function for episode in observed for one in episode})
            layers = [one.weight for one in self._layers if not one.reason and one.weight not in self._asked.kept]
            self._budget = ErrorBudget(study, self._asked, layers, observed, limit, self._progress)

    def _calibrate(self, statistics: Statistics, calls: int) -> None:
        self._calls = calls
        if self._asked.mode == "int8":
            return
        statistics = {key: one for key, one in statistics.items() if one.mean_square.any()}  # zeros show no range
        self._asked = replace(self._asked, statistics=statistics)
        reached = {weight for weight, _ in statistics} | self._asked.kept
        missed = [one for one in self._layers if one.is_product and not one.reason and one.weight not in reached]
        if missed:
            warnings.warn(
                f"the calibration data does not reach {units.listed(one.flag for one in missed)}, or only with zeros, "
                "so that is quantised as it would be with none",
                stacklevel=1,
            )

    def _examples(self, study: Study, called: set[str]) -> list[FloatEpisode]:
        """Runs the example of each function that the data does not call."""
        programs = [] if self._interface.generation else [one for one in self._programs if one.name not in called]
        calls = [
            Call(one.name, {port.name: x for port, x in zip(one.signature.inputs, one.examples)})
            for one in programs
            if one.examples is not None
        ]
        if not calls and not called:
            raise BuildError("--max-error needs inputs to measure on, and the program has no example: give --calibrate")
        episodes: list[Episode] = [calls] if self._interface.has_state and calls else [[call] for call in calls]
        try:
            return study.observe(episodes, keeps_results=True)[0]
        except InputError as error:
            raise BuildError(f"--max-error: on the example, {error}. Give other inputs with --calibrate") from error

    @property
    def request(self) -> Quantization:
        return replace(self._asked, kept=self._asked.kept.union(self._budget.spared if self._budget else ()))

    @property
    def needs_trial(self) -> bool:
        return self._budget is not None

    def accepts(self, trial: Path) -> bool:
        """Runs an artifact of `request`. If that misses `--max-error`, the next `request` spares more."""
        return self._budget is None or self._budget.accepts(trial)

    def summary(self, built: Sequence[FloatGraphs]) -> QuantizationSummary:
        """Returns what was done to the graphs of a build, and warns if that is nothing."""
        layers, budget = named_layers(built, self.request, self._target), self._budget
        reasons = dict.fromkeys(self._asked.kept, KEPT_BY_NAME) | dict.fromkeys(
            budget.spared if budget else (), KEPT_FOR_ERROR
        )
        floats = [FloatLayer(one.flag, one.weight, reasons.get(one.weight, one.reason)) for one in layers if one.reason]
        if len(floats) == len(layers):
            causes = "; ".join(dict.fromkeys(f"{one.name}: {one.reason}" for one in floats[:3]))
            cause = causes or "the model has no product or embedding with float weights of its own"
            warnings.warn(f"--quantize {self._asked.mode} quantised nothing ({cause})", stacklevel=1)
        return QuantizationSummary(
            layers=len(layers),
            quantized_layers=len(layers) - len(floats),
            float_layers=tuple(floats) if self._options.provenance else (),
            calibration_calls=self._calls,
            max_error=self._options.max_error,
            error=budget.error if budget and math.isfinite(budget.error) else None,
            error_is_measured=bool(budget and budget.is_measured),
        )

    def files(self) -> Mapping[str, bytes]:
        """Returns what `tc verify --by` needs in the artifact. It holds the names of weights, which level 0 hides."""
        statistics = self._asked.statistics
        return {members.STATISTICS: encode_statistics(statistics)} if statistics and self._options.provenance else {}
