"""A model in float and with some of its layers quantised, compared in the interpreter on the same calls."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from toolchain.compiler.accuracy.calls import Call, Episode
from toolchain.compiler.accuracy.named_layers import FloatGraphs, layers_in, tensors_by_name, weight_of
from toolchain.compiler.accuracy.simulation import Outcome, Simulator, State, with_weights_unpacked
from toolchain.compiler.accuracy.statistics import Statistics, Totals
from toolchain.compiler.closeness import compare
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.graph import Graph, Node
from toolchain.compiler.ir.program import Program
from toolchain.compiler.options import Progress, no_progress
from toolchain.compiler.passes.quantization.layers import embedding_names, find_layers
from toolchain.compiler.passes.quantization.products import channel_dim
from toolchain.compiler.passes.quantization.quantize import quantize_layers
from toolchain.compiler.passes.quantization.request import Quantization
from toolchain.compiler.passes.rewriting import in_every_graph
from toolchain.compiler.pipeline import STAGES, Compilation, Stage, run_pipeline
from toolchain.compiler.target import Target
from toolchain.errors import InputError, RunError
from toolchain.trace import units
from toolchain.trace.record.record import user_frame

# How much of the data a ranking uses is decided in nominal seconds, not measured ones, so that builds are repeatable.
_RANKING_SECONDS = 20
_SECONDS_OF_A_NODE, _SECONDS_OF_AN_ELEMENT, _SECONDS_OF_A_PRODUCT = 4e-5, 1e-9, 4e-11


@dataclass(frozen=True)
class FloatCall:
    call: Call
    results: Sequence[Tensor]
    seconds: float  # nominal


FloatEpisode = Sequence[FloatCall]


def float_graphs(program: Program, target: Target) -> FloatGraphs:
    """Runs the passes that come before quantisation: once as a build does, and once with no product merged."""
    names = [stage.name for stage in STAGES]
    merging, quantizing = names.index("merge_projections"), names.index("quantize_weights")

    def after(stages: Sequence[Stage], graph: Graph) -> Graph:
        any_request = Quantization("int8")  # these passes prepare for every mode alike
        return run_pipeline(Compilation(graph, target, program.pre_grad, quantization=any_request), stages).graph

    unmerged = after(STAGES[:merging], program.graph)
    return FloatGraphs(
        program, after(STAGES[merging + 1 : quantizing], unmerged), after(STAGES[merging:quantizing], unmerged)
    )


def output_error(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> float:
    """Returns the largest error that `tc verify` would report of a call's results. A stray NaN makes it infinite."""
    errors = [compare(ours, theirs, 0).error for ours, theirs in zip(got, wanted, strict=True)]
    return max((math.inf if error is None else error for error in errors), default=0.0)


class Study:
    def __init__(self, functions: Sequence[FloatGraphs], target: Target, progress: Progress = no_progress) -> None:
        self._functions = {one.program.name: one for one in functions}
        self._target, self._progress, self._simulator = target, progress, Simulator()
        self._products = {
            layer.node: weight_of(layer, tensors)
            for program, apart, _ in functions
            for tensors in [tensors_by_name(program)]
            for layer in layers_in(apart, program)
            if not layer.is_lookup
        }

    def run_in_float(self, call: Call, state: State) -> Outcome:
        return self._simulator.run(self._functions[call.function].apart, call, state)

    def observe(self, episodes: Sequence[Episode], keeps_results: bool) -> tuple[list[FloatEpisode], Statistics]:
        """Runs the float model. If a call fails only after others, as when a cache is full, it starts an episode."""
        totals: dict[tuple[str, int], Totals] = {}
        observed: list[list[FloatCall]] = []
        count, done = sum(map(len, episodes)), 0
        for episode in episodes:
            state: State = {}
            observed.append([])
            for call in episode:
                self._progress("Running the float model", done, count)
                done += 1
                try:
                    try:
                        outcome, seen, seconds = self._observed_call(call, state)
                    except RunError as error:
                        if not state or isinstance(error, InputError):
                            raise
                        outcome, seen, seconds = self._observed_call(call, {})
                        observed.append([])
                except RunError as error:
                    raise InputError(f"call {done} of {count} fails: {error}") from None
                state = outcome.after
                observed[-1].append(FloatCall(call, outcome.results if keeps_results else (), seconds))
                for key, one in seen:
                    totals[key] = totals[key] + one if key in totals else one
        return list(observed), {key: one.statistics() for key, one in totals.items()}

    def _observed_call(self, call: Call, state: State) -> tuple[Outcome, list[tuple[tuple[str, int], Totals]], float]:
        seen, seconds = [], 0.0

        def observer(node: Node, args: Sequence[Tensor], value: Tensor) -> None:
            nonlocal seconds
            seconds += _nominal_seconds(node, args, value)
            if node in self._products and args[0].numel():
                totals = Totals.of(args[0], channel_dim(node))
                if not totals.is_finite:
                    raise InputError(f"NaN or infinity reaches {self._place(node, call.function)}")
                seen.append(((self._products[node], len(totals.least)), totals))

        outcome = self._simulator.run(self._functions[call.function].apart, call, state, observer)
        return outcome, seen, seconds

    def _place(self, product: Node, function: str) -> str:
        stacks = (node.stack for node in self._functions[function].program.pre_grad if node.name in product.origins)
        line = units.quoted_line(user_frame(next(stacks, ())))
        return f"the layer of {self._products[product]}" + (f", at {line}" if line else "")

    def episode_errors(
        self, request: Quantization, weights: Collection[str], episodes: Sequence[FloatEpisode], limit: float = math.inf
    ) -> list[float]:
        """Returns each episode's largest error, with those weights' layers quantised, up to the first over `limit`."""
        graphs = self._quantized(request, weights, episodes)
        errors: list[float] = []
        with self._simulator.ready_for(graphs.values()):
            for episode in episodes:
                errors.append(self._error(graphs, episode, [None] * len(episode)))
                if errors[-1] > limit:
                    break
        return errors

    def errors_alone(
        self, request: Quantization, groups: Sequence[Collection[str]], episodes: Sequence[FloatEpisode]
    ) -> list[float]:
        """Returns the largest error of any call, for each group of weights if it alone is quantised."""
        variants = [self._quantized(request, weights, episodes) for weights in groups]
        frontier = self._frontier(variants)
        errors = [0.0] * len(groups)
        with self._simulator.ready_for(graph for variant in variants for graph in variant.values()):
            for number, episode in enumerate(episodes):
                outcomes: list[Outcome] = []
                for one in episode:
                    graph, state = self._functions[one.call.function].apart, outcomes[-1].after if outcomes else {}
                    outcomes.append(self._simulator.run(graph, one.call, state, keep=frontier))
                for k, graphs in enumerate(variants):
                    self._progress("Ranking the layers", number * len(groups) + k, len(episodes) * len(groups))
                    errors[k] = max(errors[k], self._error(graphs, episode, outcomes))
        return errors

    def _frontier(self, variants: Sequence[Mapping[str, Graph]]) -> set[Node]:
        """Returns the float graphs' nodes that are read by the nodes which differ in some variant."""
        own = {node for one in self._functions.values() for node in one.apart.nodes}
        graphs = [graph for variant in variants for graph in variant.values()]
        read = {arg for graph in graphs for node in graph.nodes if node not in own for arg in node.args}
        return own & read.union(*(graph.results() for graph in graphs))

    def _error(self, graphs: Mapping[str, Graph], episode: FloatEpisode, likes: Sequence[Outcome | None]) -> float:
        state: State = {}
        worst = 0.0
        for one, like in zip(episode, likes):
            try:
                outcome = self._simulator.run(graphs[one.call.function], one.call, state, like=like)
            except RunError:  # a check fails that holds in float
                return math.inf
            state, worst = outcome.after, max(worst, output_error(outcome.results, one.results))
        return worst

    def _quantized(
        self, request: Quantization, weights: Collection[str], episodes: Sequence[FloatEpisode]
    ) -> dict[str, Graph]:
        """Returns the graphs of the functions that are called."""

        def quantized(program: Program, graph: Graph) -> Graph:
            tensors, layers = tensors_by_name(program), find_layers(graph, embedding_names(program.pre_grad))
            chosen = [layer for layer in layers if weight_of(layer, tensors) in weights]
            return with_weights_unpacked(quantize_layers(graph, chosen, request, self._target))

        called = (self._functions[name] for name in {one.call.function for episode in episodes for one in episode})
        return {one.program.name: in_every_graph(one.apart, partial(quantized, one.program)) for one in called}


def affordable(episodes: Sequence[FloatEpisode], groups: int) -> list[FloatEpisode]:
    """Returns the first calls, as many as there is time to rank that many groups on. A layer is halfway on average."""
    chosen: list[FloatEpisode] = []
    left, has_results = 2 * _RANKING_SECONDS / max(groups, 1), False
    for episode in episodes:
        count = 0
        while count < len(episode) and (episode[count].seconds <= left or not has_results):
            left, has_results = left - episode[count].seconds, has_results or bool(episode[count].results)
            count += 1
        if count:
            chosen.append(episode[:count])
        if count < len(episode):
            break
    return chosen


def _nominal_seconds(node: Node, args: Sequence[Tensor], value: Tensor) -> float:
    terms = 0
    if isinstance(node.op, g.Conv):
        terms = math.prod(args[1].shape[1:])
    elif isinstance(node.op, g.Matmul):
        terms = args[0].shape[-1]
    elif isinstance(node.op, g.Attention):
        terms = 2 * args[1].shape[-2]
    elements = 0 if isinstance(node.op, g.View) and len(args) == 1 else value.numel()
    weights = args[1].numel() if isinstance(node.op, g.Matmul | g.Conv) else 0
    return (
        _SECONDS_OF_A_NODE
        + (elements + weights / 2) * _SECONDS_OF_AN_ELEMENT
        + elements * terms * _SECONDS_OF_A_PRODUCT
    )
