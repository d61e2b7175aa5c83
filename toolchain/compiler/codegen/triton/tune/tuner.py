"""`--tune` on a GPU. A candidate is timed inside a run of the whole plan, since its neighbours and the cache count."""

import contextlib
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace

import torch

from toolchain.compiler.closeness import compare
from toolchain.compiler.codegen.build import cache
from toolchain.compiler.codegen.sizes import SizeBindings
from toolchain.compiler.codegen.triton.compile.variants import Variant, compile_variants
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu, find_gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import Choice
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.codegen.triton.tune.candidates import candidates, is_valid
from toolchain.compiler.codegen.triton.tune.launcher import Launcher, Queue
from toolchain.compiler.codegen.triton.tune.tuning_run import TuningRun
from toolchain.compiler.codegen.tuning.staging import Weights
from toolchain.compiler.codegen.tuning.tuning_file import Winner, only_timer, unsuitable
from toolchain.compiler.ir.loops import Kernel
from toolchain.compiler.ir.plan import Launch, Plan
from toolchain.compiler.ir.printing import print_kernel
from toolchain.compiler.options import Progress
from toolchain.errors import BuildError, InternalError

_MEASUREMENT_MICROSECONDS = 1500
_FINALISTS, _FINAL_ROUNDS = 3, 7
_LEAST_GAIN = 0.001  # of a whole run; less than this is noise, and the heuristic's choice stays


@dataclass(frozen=True)
class Winners:
    """The schedules that won earlier timings."""

    entries: Mapping[str, Winner]
    gpu: Gpu
    tf32: bool

    def key(self, kernel: Kernel, choice: Choice) -> str:
        ranges = [(size.lo, size.hi) for size in kernel.sizes]
        return cache.content_key(repr([self.gpu.arch, self.tf32, choice.most_rows, ranges]), print_kernel(kernel))

    def including(self, found: Mapping[str, Winner]) -> "Winners":
        return replace(self, entries={**self.entries, **found})

    def apply(self, kernel: Kernel, choice: Choice) -> Choice:
        """Returns the choice with its stored winner's schedule, if it has one."""
        key = self.key(kernel, choice) if self.entries else ""
        if key not in self.entries:
            return choice
        with contextlib.suppress(TypeError):  # a field that `Schedule` lacks
            won = replace(choice, schedule=Schedule(**self.entries[key].schedule))
            if is_valid(kernel, won, choice.schedule, self.gpu):
                return won
        raise unsuitable(key, self.entries[key])


def check_gpu(gpu: Gpu) -> None:
    if not torch.cuda.is_available():
        raise BuildError(
            "--tune times kernels on the GPU, and PyTorch sees none here. "
            "Tune on a machine that has one, and pass its file to this build with --tuning."
        )
    if (present := find_gpu(None).arch) != gpu.arch:
        raise BuildError(f"--tune times kernels on this machine's GPU, which is {present}, not {gpu.arch}")


def tune_plan(
    plan: Plan,
    sizes: SizeBindings,
    weights: Weights,
    variants: Mapping[str, Sequence[Variant]],
    known: Winners,
    progress: Progress,
) -> Iterator[dict[str, Winner]]:
    """Yields the winner for each kernel that `known` lacks, as soon as it is found."""
    with contextlib.ExitStack() as stack:
        launcher = stack.enter_context(contextlib.closing(Launcher()))
        run = TuningRun(launcher, plan, sizes, weights, known.gpu)
        comparison = Comparison(run, [run.selected(launch, variants[launch.name]) for launch in run.launches])
        # Each variant with the first launch that uses it. The last variant is timed first.
        untimed = {
            variant: launch
            for launch, variant in reversed(list(zip(run.launches, comparison.variants)))
            if known.key(variant.kernel, variant.choice) not in known.entries
        }
        wanted = [
            (launch.name, variant.kernel, replace(variant.choice, schedule=schedule))
            for variant, launch in untimed.items()
            for schedule in candidates(variant.kernel, variant.choice, run.rows(launch), known.gpu)
        ]
        compiled = compile_variants(wanted, known.gpu, progress, lenient=True)
        fitting = [other for other in compiled if other.cubin.shared_bytes <= known.gpu.shared_bytes]
        stack.enter_context(only_timer())
        for done, (variant, launch) in enumerate(untimed.items()):
            progress("Timing candidates", done, len(untimed))
            same = (variant.kernel, variant.choice.most_rows)
            if others := [other for other in fitting if (other.kernel, other.choice.most_rows) == same]:
                best, time, default = comparison.decide(variant, others)
                winner = Winner(asdict(best.choice.schedule), time, default, launch.name, torch.cuda.get_device_name())
                yield {known.key(variant.kernel, variant.choice): winner}


class Comparison:
    """Compares variants of one kernel at a time, in a run in which all others have the best variant found so far."""

    def __init__(self, run: TuningRun, variants: Sequence[Variant]) -> None:
        self._run, self.variants = run, list(variants)
        self.work = [self._queue(launch, variant) for launch, variant in zip(run.launches, variants)]

    def _queue(self, launch: Launch, variant: Variant) -> Queue:
        """Like the runtime, this launches the cubin where cuBLASLt is missing or declines."""
        plain = replace(variant.choice, schedule=replace(variant.choice.schedule, library=-1))
        queue = self._run.queue(launch, variant) or self._run.queue(launch, replace(variant, choice=plain))
        if queue is None:
            raise InternalError(f"{launch.key} needs more working memory than tuning provides")
        return queue

    def work_with(self, old: Variant, new: Variant) -> list[Queue]:
        places = zip(self._run.launches, self.variants, self.work)
        return [self._queue(launch, new) if variant is old else queue for launch, variant, queue in places]

    def agreeing(self, current: Variant, others: Sequence[Variant]) -> list[Variant]:
        """Returns the others that run here and give the current variant's results, up to the order of their sums."""
        first = next(k for k, variant in enumerate(self.variants) if variant is current)
        launch = self._run.launches[first]
        for earlier in self.work[:first]:
            earlier()
        expected = self._run.results(launch, self.work[first])
        runnable = [(other, queue) for other in others if (queue := self._run.queue(launch, other))]
        return [other for other, queue in runnable if all(map(_is_close, self._run.results(launch, queue), expected))]

    def decide(self, current: Variant, others: Sequence[Variant]) -> tuple[Variant, float, float]:
        """Puts the fastest in `current`'s place. Returns it, with the microseconds of a run with it and before.

        Every variant is timed briefly. The fastest few and `current` are then timed in turns, so that a drift in the
        GPU's clock affects them alike.
        """
        launcher, compared = self._run.launcher, [current, *self.agreeing(current, others)]
        graphs = [launcher.record(self.work_with(current, variant)) for variant in compared]
        replays = max(1, round(_MEASUREMENT_MICROSECONDS / launcher.microseconds(graphs[0], 1)))
        first_times = [min(launcher.microseconds(graph, replays) for _ in range(2)) for graph in graphs]
        finalists = [0, *sorted(range(1, len(graphs)), key=first_times.__getitem__)[:_FINALISTS]]
        rounds = [[launcher.microseconds(graphs[k], replays) for k in finalists] for _ in range(_FINAL_ROUNDS)]
        times = dict(zip(finalists, map(statistics.median, zip(*rounds))))
        best = min(times, key=times.__getitem__)
        if times[best] * (1 + _LEAST_GAIN) >= times[0]:
            best = 0
        self.work = self.work_with(current, compared[best])
        self.variants = [compared[best] if variant is current else variant for variant in self.variants]
        return compared[best], round(times[best], 1), round(times[0], 1)


def _is_close(result: torch.Tensor, expected: torch.Tensor) -> bool:
    is_rounded = expected.is_floating_point() and bool(expected.any())  # zeros and integers must be exact
    tolerance = 2 * max(torch.finfo(expected.dtype).eps, 1e-4) if is_rounded else 0.0
    return compare(result, expected, tolerance).passed
