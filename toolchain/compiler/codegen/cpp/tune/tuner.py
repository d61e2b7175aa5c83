"""`--tune` on the CPU: how each matrix product is cut into blocks for the caches.

A candidate is timed inside a run of the whole plan, where the weights are as cold as in a real one. Blocking is decided
at run time, so the kernels compile once, and one run tries a candidate on every product.
"""

import itertools
import platform
import statistics
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass

from toolchain.compiler.codegen.build import cache
from toolchain.compiler.codegen.cpp.machines import Machine, find_machine
from toolchain.compiler.codegen.cpp.products import is_convolution_3x3
from toolchain.compiler.codegen.cpp.tune.tuning_run import TuningRun
from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.codegen.tuning.staging import Weights
from toolchain.compiler.codegen.tuning.tuning_file import Winner, only_timer, unsuitable
from toolchain.compiler.ir.loops import Kernel, Kind
from toolchain.compiler.ir.plan import Plan
from toolchain.compiler.ir.printing import print_kernel
from toolchain.compiler.options import Progress
from toolchain.errors import BuildError

_FIRST_ROUNDS, _FINALISTS, _FINAL_ROUNDS = 2, 2, 7
_LEAST_GAIN = 0.01  # less than this is noise, and the default stays
_LARGEST_BLOCK = 4096


@dataclass(frozen=True)
class Blocking:
    """Mirrors the structure in library/matrix.h. A zero leaves the choice to the kernel library."""

    rows: int = 0
    depth: int = 0

    def __str__(self) -> str:
        return f"{{{self.rows}, {self.depth}}}" if self.rows or self.depth else "{}"


def _key(kernel: Kernel, machine: Machine) -> str:
    return cache.content_key(repr([machine.name, [(size.lo, size.hi) for size in kernel.sizes]]), print_kernel(kernel))


def stored_blocking(kernel: Kernel, machine: Machine, winners: Mapping[str, Winner]) -> Blocking:
    """Returns the kernel's blocking from a tuning file, or the default."""
    if not winners or (key := _key(kernel, machine)) not in winners:
        return Blocking()
    fields = winners[key].schedule
    known = isinstance(fields, dict) and fields.keys() <= asdict(Blocking()).keys()
    if not (known and all(type(value) is int and 0 <= value <= _LARGEST_BLOCK for value in fields.values())):
        raise unsuitable(key, winners[key])
    return Blocking(**fields)


def check_processor(machine: Machine) -> None:
    if machine.foreign or not set(machine.features) <= set(find_machine(None).features):
        raise BuildError(
            f"--tune times kernels on this processor, which cannot run {machine.name} code. "
            "Tune on a machine that can, and pass its file to this build with --tuning."
        )


def _candidates(kernel: Kernel, machine: Machine) -> list[Blocking]:
    if is_convolution_3x3(kernel):
        return [Blocking(tiles) for tiles in (0, 12, 18, 24, 36, 48, 66)]
    depths = (0, machine.depth // 2, 2 * machine.depth, 4 * machine.depth)
    return [Blocking(rows, depth) for rows, depth in itertools.product((0, 48, 96, 288), depths)]


def _compare(
    tuning_run: TuningRun, candidates: Mapping[str, Sequence[Blocking]], rounds: int, progress: Progress, title: str
) -> dict[str, dict[Blocking, float]]:
    """Returns, for each kernel and candidate, the median microseconds of all the kernel's launches."""
    times: dict[str, dict[Blocking, list[float]]] = {name: {b: [] for b in own} for name, own in candidates.items()}
    runs = rounds * max(map(len, candidates.values()))
    for run in range(runs):
        progress(title, run, runs)
        chosen = {name: own[run % len(own)] for name, own in candidates.items()}
        spent = tuning_run.run({name: (blocking.rows, blocking.depth) for name, blocking in chosen.items()})
        for name, blocking in chosen.items():
            times[name][blocking].append(spent[name])
    return {name: {b: statistics.median(seen) for b, seen in own.items()} for name, own in times.items()}


def tune_plan(
    plan: Plan,
    sizes: SizeBindings,
    weights: Weights,
    machine: Machine,
    fast_math: bool,
    known: Mapping[str, Winner],
    progress: Progress,
) -> dict[str, Winner]:
    """Returns the winner for each product that `known` lacks."""
    keys = {name: _key(kernel, machine) for name, kernel in plan.kernels.items() if kernel.kind is Kind.CONTRACTION}
    if set(keys.values()) <= known.keys():
        return {}
    with closing(TuningRun(plan, sizes, weights, machine, fast_math, progress)) as tuning_run, only_timer():
        names = [name for name in tuning_run.run({}) if name in keys and keys[name] not in known]
        if not names:
            return {}
        candidates = {name: _candidates(plan.kernels[name], machine) for name in names}
        first_times = _compare(tuning_run, candidates, _FIRST_ROUNDS, progress, "Timing candidates")
        best = {name: sorted(times, key=times.__getitem__)[:_FINALISTS] for name, times in first_times.items()}
        finalists = {name: list(dict.fromkeys([Blocking(), *best[name]])) for name in names}
        final_times = _compare(tuning_run, finalists, _FINAL_ROUNDS, progress, "Timing finalists")
    return {keys[name]: _winner(name, times) for name, times in final_times.items()}


def _winner(name: str, times: Mapping[Blocking, float]) -> Winner:
    best = min(times, key=times.__getitem__)
    if times[best] * (1 + _LEAST_GAIN) >= times[Blocking()]:
        best = Blocking()
    return Winner(asdict(best), round(times[best], 1), round(times[Blocking()], 1), name, platform.machine())
