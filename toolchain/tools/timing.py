"""Takes timing samples, so that a profile can be compared with the latency even on a noisy machine."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

from toolchain.artifact.manifest import Manifest
from toolchain.runtime.bench import Bench
from toolchain.trace.profile.document import IN_TURNS

_RUNS_IN_STEP = 50
_WARM_UP_SECONDS = 0.2
_ROUND_SECONDS = 1.0
_MIN_RUNS, _MAX_RUNS = 10, 5000
_TARGET_UNCERTAINTY = 0.04  # another round is sampled while a median is less certain than this
_MAX_ROUNDS = 4
_SETTLING_SECONDS, _TURN_SECONDS, _MOST_IN_A_TURN = 0.002, 0.01, 50


@dataclass
class Samples:
    latencies_us: list[float] = field(default_factory=list)  # of unprofiled runs
    profiles_us: list[dict[str, float]] = field(default_factory=list)  # for each profiled run, by key
    calls: dict[str, int] = field(default_factory=dict)  # how often each launch runs in one run of the model
    timing_method: str = ""  # of the profiled runs

    def add_latency(self, bench: Bench) -> None:
        self.latencies_us.append(bench.time() * 1e6)

    def add_profile(self, bench: Bench) -> None:
        launches = bench.profile()
        self.profiles_us.append({key: launch.microseconds for key, launch in launches.items()})
        self.calls = {key: launch.count for key, launch in launches.items()}


def sample(bench: Bench, manifest: Manifest, profile: bool, runs: int | None) -> Samples:
    """Warms the model up and times it, `runs` times or, if that is None, until the median is steady.

    All ranks must make a collective equally often, so then no count depends on the clock.
    """
    samples = Samples()
    totals: list[float] = []  # of each profiled run

    def plain() -> None:
        samples.add_latency(bench)

    def profiled() -> None:
        samples.add_profile(bench)
        totals.append(sum(samples.profiles_us[-1].values()))

    def both() -> None:
        """Swaps the order each time, so that neither kind of run always follows the other."""
        if len(totals) % 2:
            plain()
            profiled()
        else:
            profiled()
            plain()

    if manifest.has_collectives:
        runs = runs or _RUNS_IN_STEP
        _repeat_for(bench.time, math.inf, _MIN_RUNS)
    else:
        _repeat_for(bench.time, _WARM_UP_SECONDS)
    if profile and manifest.device == "cpu":
        _repeat(both, runs, [samples.latencies_us, totals])  # in turns, so that both meet the same noise
    else:
        _repeat(plain, runs, [samples.latencies_us])
        if profile:  # afterwards, because a GPU profiler slows every launch once it is attached
            bench.profile()
            _repeat(profiled, runs, [totals])
    if profile:
        samples.timing_method = bench.timing_method
    return samples


def sample_in_turns(benches: Sequence[Bench]) -> list[Samples]:
    """Times and profiles two models in short turns. Each turn starts with a run that is not timed.

    That run refills the caches, and lasts until the other model's threads have stopped spinning.
    """
    samples = [Samples() for _ in benches]
    for bench in benches:
        _repeat_for(bench.time, _WARM_UP_SECONDS)
    medians: list[list[float]] = [[] for _ in benches]
    for k in _turns():
        turn = Samples()
        _repeat_for(benches[k].time, _SETTLING_SECONDS)
        _repeat_for(partial(turn.add_latency, benches[k]), _TURN_SECONDS, _MOST_IN_A_TURN)
        medians[k].append(statistics.median(turn.latencies_us))
    for k in _turns():  # last, because a GPU profiler slows every launch once it is attached
        _repeat_for(benches[k].profile, _SETTLING_SECONDS)
        _repeat_for(partial(samples[k].add_profile, benches[k]), _TURN_SECONDS, _MOST_IN_A_TURN)
    for bench, taken, latencies in zip(benches, samples, steady_turns(*medians)):
        taken.latencies_us, taken.timing_method = latencies, bench.timing_method + IN_TURNS
    return samples


def _turns() -> Iterator[int]:
    """Yields which of two models runs next. Each gets as many turns, and goes first as often."""
    deadline, rounds = time.perf_counter() + 2 * _ROUND_SECONDS, 0
    while rounds < _MIN_RUNS or time.perf_counter() < deadline:
        rounds += 1
        yield from (0, 1) if rounds % 2 else (1, 0)


def steady_turns(old: Sequence[float], new: Sequence[float]) -> tuple[list[float], list[float]]:
    """Keeps the half of the pairs of turns whose ratios are most typical.

    In the others, the machine may have changed its speed between the two. If it has two speeds, they could put one
    model's median at each.
    """
    pairs = sorted(zip(old, new, strict=True), key=lambda pair: pair[1] / (pair[0] or 1.0))
    kept = pairs[len(pairs) // 4 : len(pairs) - len(pairs) // 4]
    return [before for before, _ in kept], [after for _, after in kept]


def _repeat_for(step: Callable[[], object], seconds: float, most: float = math.inf) -> None:
    """Calls `step` once, and then until the time is up."""
    deadline, count = time.perf_counter() + seconds, 0
    while count == 0 or (count < most and time.perf_counter() < deadline):
        step()
        count += 1


def _repeat(step: Callable[[], None], runs: int | None, series: Sequence[list[float]]) -> None:
    """Calls `step`, which appends to each of `series`, `runs` times or until their medians are steady."""
    if runs is not None:
        for _ in range(runs):
            step()
        return
    for _ in range(_MAX_ROUNDS):
        deadline, count = time.perf_counter() + _ROUND_SECONDS, 0
        while count < _MIN_RUNS or (count < _MAX_RUNS and time.perf_counter() < deadline):
            step()
            count += 1
        if all(_uncertainty(values) < _TARGET_UNCERTAINTY for values in series):
            return


def _uncertainty(values: Sequence[float]) -> float:
    """Returns half the width of the median's 95% confidence interval, relative to the median."""
    ordered = sorted(values)
    rank = max(0, round(len(ordered) / 2 - math.sqrt(len(ordered))))
    return (ordered[-1 - rank] - ordered[rank]) / 2 / (statistics.median(ordered) or 1.0)
