"""Times bfloat16 products under many schedules on this GPU, and fits the constants that schedules are chosen by.

It prints a record for `scheduling/rates.py`, and how much slower than the fastest schedule the current constants and
the fitted ones choose. A product alone finds all its operands in the cache, so try a new record on whole models too.
"""

import argparse
import json
import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

import torch

from toolchain.compiler.codegen.triton.compile.variants import Variant, compile_variants
from toolchain.compiler.codegen.triton.scheduling import specialised, tiling
from toolchain.compiler.codegen.triton.scheduling.gpu import Gpu, find_gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import Choice, describe_product
from toolchain.compiler.codegen.triton.scheduling.schedule import Schedule
from toolchain.compiler.codegen.triton.tune.launcher import Launcher
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.graph import Output
from toolchain.compiler.ir.plan import Launch
from toolchain.compiler.options import no_progress
from toolchain.compiler.pipeline import plan_graph
from toolchain.compiler.target import Target

# Rows, columns and the length of the sum.
SMALL = ((32, 960, 576), (64, 768, 3072), (128, 1536, 384), (196, 256, 2304), (257, 1152, 384), (257, 384, 1536))
SMALL += ((512, 2048, 512), (784, 512, 128), (1500, 384, 1536), (1024, 1024, 1024), (3136, 256, 64), (4096, 1152, 384))
LARGE = ((16384, 1024, 1024), (16384, 4096, 1024), (4096, 2048, 8192), (12608, 768, 3072), (12608, 3072, 768))
LARGE += ((12544, 1536, 384), (50176, 768, 192), (50176, 192, 768), (3136, 768, 3072), (2048, 2560, 2048))
_LOOPED_CANDIDATES = 8
_LAUNCHES, _TURN_MICROSECONDS = 8, 4000


@dataclass(frozen=True)
class Problem:
    name: str
    launch: Launch
    shape: tiling.ProductShape
    schedules: list[Schedule]


def _launch(rows: int, columns: int, length: int, with_gelu: bool, gpu: Gpu) -> Launch:
    b = Builder()
    sizes = {"x": (rows, length), "weight": (columns, length), "bias": (columns,)}
    x, weight, bias = inputs = [b.input(name, DType.BF16, s, shapes.dense_strides(s)) for name, s in sizes.items()]
    b.origins = ("product",)
    y = b.cast(b.pointwise("add", b.matmul(x, b.permute(weight, (1, 0))), b.cast(bias, DType.F32)), DType.BF16)
    if with_gelu:
        y = b.cast(y, DType.F32)
        gate = b.pointwise("add", b.pointwise("erf", b.pointwise("mul", y, math.sqrt(0.5))), 1)
        y = b.cast(b.pointwise("mul", b.pointwise("mul", y, 0.5), gate), DType.BF16)
    graph = b.finish(inputs, [Output(y, shapes.dense_strides(y.shape))])
    (launch,) = plan_graph(graph, Target("cuda", gpu.arch, 0, gpu.processors, 16384)).steps
    assert isinstance(launch, Launch)
    return launch


def problems(sizes: Sequence[tuple[int, int, int]], is_specialised: bool, gpu: Gpu) -> list[Problem]:
    """A product that widens its rows is also timed with a GELU, as in a transformer."""
    found = []
    for rows, columns, length in sizes:
        for with_gelu in (False, True) if columns >= 4 * length else (False,):
            launch = _launch(rows, columns, length, with_gelu, gpu)
            p = describe_product(launch.kernel, rows, None)
            looped = tiling.looped_schedules(p, gpu)[:_LOOPED_CANDIDATES]
            schedules = specialised.product_schedules(launch.kernel, p, gpu) if is_specialised else looped
            name = f"{rows}x{columns}x{length}" + "+gelu" * with_gelu
            found.append(Problem(name, launch, p, [replace(s, overlap=gpu.overlaps_launches) for s in schedules]))
    return [problem for problem in found if problem.schedules]


def measure(all_problems: Sequence[Problem], gpu: Gpu) -> dict[str, list[float | None]]:
    """Returns the microseconds of each schedule, or None if it does not fit. They take turns, there and back."""
    wanted = [("product", one.launch.kernel, Choice(s, one.shape.rows)) for one in all_problems for s in one.schedules]
    compiled, times = iter(compile_variants(wanted, gpu, no_progress)), {}
    workspace, scratch = (torch.zeros(64 << 20, dtype=torch.uint8, device="cuda") for _ in range(2))

    def record(variant: Variant, buffers: list[torch.Tensor]) -> torch.cuda.CUDAGraph:
        arguments = [x.data_ptr() for x in (*buffers, *[workspace] * (variant.workspace_bytes > 0))]
        grid, start = int(sym.bounds(variant.source.grid)[1]), variant.start(gpu)
        halves = [[*arguments, half.data_ptr()] for half in scratch.chunk(2)]  # launches that overlap need their own
        queues = [launcher.kernel(variant.cubin, variant.entry, grid, passed, start) for passed in halves]
        return launcher.record(queues * (_LAUNCHES // 2))

    def time(graph: torch.cuda.CUDAGraph) -> float:
        return launcher.microseconds(graph, math.ceil(_TURN_MICROSECONDS / launcher.microseconds(graph, 1))) / _LAUNCHES

    with closing(Launcher()) as launcher:
        for one in all_problems:
            buffers = [torch.randn(b.shape, device="cuda").to(b.dtype.torch) / 4 for b in one.launch.buffers]
            variants = [next(compiled) for _ in one.schedules]
            graphs = [v.cubin.shared_bytes <= gpu.shared_bytes and record(v, buffers) for v in variants]
            there, back = ([graph and time(graph) for graph in order] for order in (graphs, graphs[::-1]))
            times[one.name] = [(a + b) / 2 or None for a, b in zip(there, back[::-1])]
    return times


def fitted(rates: Any, loss: Callable[[Any], float]) -> Any:
    """Scales one constant at a time, by ever smaller factors, while that lowers the loss."""
    best, factor = list(astuple(rates)), 1.5
    while factor > 1.005:
        moves = ([*best[:k], x * f, *best[k + 1 :]] for k, x in enumerate(best) for f in (factor, 1 / factor))
        moved = min(moves, key=lambda values: loss(type(rates)(*values)))
        if loss(type(rates)(*moved)) < 0.999 * loss(type(rates)(*best)):
            best = moved
        else:
            factor = math.sqrt(factor)
    return type(rates)(*(float(f"{x:.3g}") for x in best))


def report(timed: Sequence[tuple[Problem, list[float | None]]], rates: Any, estimate: Callable[..., float]) -> str:
    def pairs(rates: Any) -> list[list[tuple[float, float]]]:
        return [[(estimate(one.shape, s, rates), t) for s, t in zip(one.schedules, times) if t] for one, times in timed]

    def loss(rates: Any) -> float:
        """Only the order of a problem's schedules matters, so an error that they all share counts for little."""
        errors = [[math.log(guess / time) for guess, time in found] for found in pairs(rates)]
        return sum(statistics.pvariance(some) + 0.1 * statistics.fmean(some) ** 2 for some in errors)

    def regret(rates: Any) -> str:
        ratios = [min(found)[1] / min(time for _, time in found) for found in pairs(rates)]
        return (
            f"{statistics.geometric_mean(ratios) - 1:.1%} slower than the fastest, and at worst {max(ratios) - 1:.0%}"
        )

    new = fitted(rates, loss)
    return f"{new}\n    current: {regret(rates)}\n    fitted: {regret(new)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tiling", description=__doc__)
    parser.add_argument("--times", type=Path, help="keeps the times in this JSON file, or fits those that it has")
    parser.add_argument("--arch", help="with such a file: the GPU that it was made on")
    options = parser.parse_args()
    gpu = find_gpu(options.arch)
    small, large = problems(SMALL, False, gpu), problems(LARGE, True, gpu)
    kept = options.times and options.times.exists()
    times = json.loads(options.times.read_text()) if kept else measure([*small, *large], gpu)
    if options.times and not kept:
        options.times.write_text(json.dumps(times))
    timed = [[(one, times[one.name]) for one in family] for family in (small, large)]
    print(report(timed[0], gpu.rates.looped, lambda p, s, rates: tiling.microseconds(p, s, gpu, rates)))
    if large:
        print(report(timed[1], gpu.rates.specialised, lambda p, s, r: specialised.microseconds(p, s, p.programs(s), r)))


if __name__ == "__main__":
    main()
