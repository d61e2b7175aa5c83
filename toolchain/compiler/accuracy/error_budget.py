"""`--max-error`: chooses the layers to spare in simulation, and holds the built artifact to the limit."""

import math
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path

import torch

from toolchain.compiler.accuracy.search import fewest_to_spare
from toolchain.compiler.accuracy.study import FloatEpisode, Study, affordable, output_error
from toolchain.compiler.options import Progress
from toolchain.compiler.passes.quantization.request import Quantization
from toolchain.errors import BuildError, RunError, ToolchainError
from toolchain.runtime.model import Model, load

_RETRY_SECONDS = 30  # nominal, for trying spared layers in quantised form again


class ErrorBudget:
    """The error is the largest of any output of any call, against the float model."""

    def __init__(
        self,
        study: Study,
        request: Quantization,
        layers: Sequence[str],
        episodes: Sequence[FloatEpisode],
        limit: float,
        progress: Progress,
    ) -> None:
        """`layers` has the weight of each layer that may be quantised."""
        self._study, self._request, self._layers, self._limit = study, request, layers, limit
        self._progress, self._episodes, self._trials = progress, list(episodes), 0
        self._ranked: list[str] = []
        self.spared: list[str] = []
        self.is_measured = False
        progress("Simulating the quantised model", 0, 0)
        errors = study.episode_errors(request, layers, episodes)
        self.error = max(errors)
        # The worst come first: they decide the ranking, and show soonest that a choice is not enough.
        self._episodes = [episodes[k] for k in sorted(range(len(errors)), key=lambda k: -errors[k])]
        if self.error > limit:
            self._spare_for(limit)

    def _spare_for(self, limit: float) -> None:
        study, request = self._study, self._request
        if not self._ranked:
            sample = affordable(self._episodes, len(self._layers))
            alone = study.errors_alone(request, [[weight] for weight in self._layers], sample)
            self._ranked = [weight for _, weight in sorted(zip(alone, self._layers), key=lambda pair: -pair[0])]
        self._progress("Choosing the layers to spare", 0, 0)
        found = {frozenset(self._layers): 0.0}

        def is_enough(spared: frozenset[str]) -> bool:
            found[spared] = max(study.episode_errors(request, self._without(spared), self._episodes, limit))
            return found[spared] <= limit

        retries = int(_RETRY_SECONDS / sum(one.seconds for one in self._episodes[0]))
        self.spared = fewest_to_spare(self._ranked, is_enough, retries)
        self.error = found[frozenset(self.spared)]

    def _without(self, spared: Collection[str]) -> set[str]:
        return set(self._layers).difference(spared)

    def accepts(self, trial: Path) -> bool:
        """Returns whether an artifact with these layers spared meets the limit. If not, it spares more."""
        self._progress("Measuring the artifact's error", 0, 0)
        try:
            model = load(trial)
        except ToolchainError:
            warnings.warn(
                "this machine cannot run the artifact, so --max-error is met in simulation only: "
                "check it with `tc verify` where it runs",
                stacklevel=1,
            )
            return True
        with model:
            measured = max(_measured_error(model, episode) for episode in self._episodes)
        if measured <= self._limit:
            self.error, self.is_measured = measured, True
            return True
        if not self._without(self.spared):
            raise BuildError(
                f"--max-error {self._limit:g} cannot be met: with every layer in float the error is {measured:.2g}"
            )
        self._spare_more(measured)
        return False

    def _spare_more(self, measured: float) -> None:
        """Kernels round in ways that the simulation does not. So it aims that much lower, and more so each time."""
        before, self._trials = self.spared, self._trials + 1
        ratio = self._limit / measured if math.isfinite(measured) else 0.0
        self._spare_for(self.error * ratio**self._trials)
        if len(self.spared) <= len(before):
            self.spared = [
                *before,
                *[weight for weight in self._ranked if weight not in before][: 2 ** (self._trials - 1)],
            ]


def _measured_error(model: Model, episode: FloatEpisode) -> float:
    model.reset()
    worst = 0.0
    for one in episode:
        function = model[one.call.function]
        inputs = {name: x.clone() for name, x in one.call.inputs.items()}
        try:
            outputs = function.run(inputs)
        except RunError:
            return math.inf
        got = [torch.as_tensor(outputs[port.name]).cpu() for port in function.manifest.outputs]
        got += [inputs[port.name] for port in function.manifest.inputs if port.mutated]
        worst = max(worst, output_error([torch.view_as_real(x) if x.is_complex() else x for x in got], one.results))
    return worst
