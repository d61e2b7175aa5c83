"""Times flex_attention on the GPU against `torch.compile`, both replayed as CUDA graphs.

The peer is given its `BlockMask` ready made. So is tc, but for `document_input`, where it takes the documents' numbers
and finds the keys that they leave in every call. Everything is first compiled side by side, which fills Inductor's
cache. Exits with status 1 if tc is slower or wrong.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import toolchain
from benchmarks.command import log, save
from benchmarks.contenders import replayed
from benchmarks.measure import relative_error, time_interleaved
from benchmarks.tables import Result, table

MASKS = ("causal", "sliding_window", "alibi", "document", "document_input")
HEADS, DOCUMENTS = 16, 8
_MOST_ERROR = 0.01  # each side rounds to bfloat16
_TURN_SECONDS = 0.1


class Workload:
    def __init__(self, mask: str, depth: int, options: argparse.Namespace) -> None:
        self.mask, self.length, self.device = mask, options.length, options.device
        random = torch.Generator(self.device).manual_seed(0)
        shape = (3, options.batch, HEADS, self.length, depth)
        operands = torch.randn(shape, generator=random, device=self.device, dtype=torch.bfloat16)
        self.operands = tuple(x.clone() for x in operands)
        starts = torch.randint(self.length, (DOCUMENTS - 1, 1), generator=random, device=self.device)
        self.numbers = (torch.arange(self.length, device=self.device) >= starts).sum(0)

    def block_mask(self, numbers: Tensor) -> BlockMask:
        window = self.length // 4

        def causal(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return i >= j

        def sliding_window(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (i >= j) & (i - j < window)

        def document(batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return (i >= j) & (numbers[i] == numbers[j])

        function = {"causal": causal, "alibi": causal, "sliding_window": sliding_window}.get(self.mask, document)
        return create_block_mask(function, None, None, self.length, self.length, self.device)

    def attention(self, attend: Callable[..., Tensor], mask: BlockMask) -> Callable[..., Tensor]:
        score_function = _alibi if self.mask == "alibi" else None
        return lambda q, k, v: attend(q, k, v, score_mod=score_function, block_mask=mask)

    def program(self) -> tuple[Callable[..., Tensor], tuple[Tensor, ...]]:
        """Returns what tc builds, and its inputs."""
        if self.mask != "document_input":
            return self.attention(flex_attention, self.block_mask(self.numbers)), self.operands

        def with_numbers(q: Tensor, k: Tensor, v: Tensor, numbers: Tensor) -> Tensor:
            return flex_attention(q, k, v, block_mask=self.block_mask(numbers))

        return with_numbers, (*self.operands, self.numbers)

    def peer(self) -> Callable[..., Tensor]:
        torch.compiler.reset()  # past eight variants, Dynamo would run it eagerly
        return self.attention(torch.compile(flex_attention, dynamic=False), self.block_mask(self.numbers))


def _alibi(score: Tensor, batch: Tensor, head: Tensor, i: Tensor, j: Tensor) -> Tensor:
    return score + torch.exp2(-(head + 1) * (8.0 / HEADS)) * (j - i)


def _build(mask: str, depth: int, options: argparse.Namespace, folder: Path) -> str:
    return str(toolchain.build(Workload(mask, depth, options).program(), folder / f"{mask}_{depth}.tc"))


def _compile_peer(mask: str, depth: int, options: argparse.Namespace) -> None:
    workload = Workload(mask, depth, options)
    with torch.no_grad():
        workload.peer()(*workload.operands)


@torch.no_grad()
def _measure(workload: Workload, artifact: str, rounds: int) -> Result:
    with toolchain.load(artifact, verify=False) as model:
        calls = {"peer": replayed(workload.peer(), workload.operands), "tc": partial(model, *workload.program()[1])}
        error = relative_error(calls["tc"](), calls["peer"]())
        time_interleaved(calls, "cuda", 1, _TURN_SECONDS)  # else the first would have a cool GPU
        times = time_interleaved(calls, "cuda", rounds, _TURN_SECONDS)
    return {**{name: statistics.median(found) for name, found in times.items()}, "error": error}


def _outcome(build: Future[str], mask: str, depth: int, options: argparse.Namespace) -> Result:
    try:
        found = _measure(Workload(mask, depth, options), build.result(), options.rounds)
    except Exception as error:  # the other cases are still worth their times
        found = {"failed": f"{type(error).__name__}: {error}"}
    log(f"{mask}, heads of {depth}: {found}")
    return {"mask": mask, "depth": depth, **found}


def passes(case: Result) -> bool:
    return "failed" not in case and case["tc"] <= case["peer"] and case["error"] < _MOST_ERROR


def markdown(cases: list[Result], gpu: str) -> str:
    def figures(case: Result) -> list[str]:
        if "failed" in case:
            return ["failed"] * 4
        return [f"{case['peer']:.3f}", f"{case['tc']:.3f}", f"{case['peer'] / case['tc']:.2f}", f"{case['error']:.2g}"]

    rows = [[case["mask"], str(case["depth"]), *figures(case)] for case in cases]
    return table([gpu, "head size", "torch.compile, ms", "tc, ms", "speed-up", "difference"], rows) + "\n"


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.flex", description=__doc__)
    add = parser.add_argument
    add("--masks", nargs="+", choices=MASKS, default=list(MASKS))
    add("--depths", nargs="+", type=int, default=[64, 128], metavar="N", help="the sizes of a head")
    add("--batch", type=int, default=4, metavar="N")
    add("--length", type=int, default=8192, metavar="N")
    add("--rounds", type=int, default=3, help="turns that each side gets")
    add("--jobs", type=int, default=min(os.cpu_count() or 1, 18), metavar="N", help="compile N at once")
    add("--output", type=Path, default=Path("build/benchmark"), metavar="DIR", help="for the results")
    parser.set_defaults(device="cuda")
    options = parser.parse_args()
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # each job has one kernel, and needs no pool
    wanted = [(mask, depth) for mask in options.masks for depth in options.depths]
    with tempfile.TemporaryDirectory(prefix="tc-benchmark-") as folder:
        with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
            builds = [pool.submit(_build, *case, options, Path(folder)) for case in wanted]
            for mask, depth in dict.fromkeys((mask.removesuffix("_input"), depth) for mask, depth in wanted):
                pool.submit(_compile_peer, mask, depth, options)  # a failure comes again when it is measured
        cases = [_outcome(build, *case, options) for build, case in zip(builds, wanted)]
    gpu = torch.cuda.get_device_name()
    report = {"version": 1, "gpu": gpu, "batch": options.batch, "length": options.length, "cases": cases}
    save(options.output / "flex", report, markdown(cases, gpu))
    print(markdown(cases, gpu))
    return int(not all(map(passes, cases)))


if __name__ == "__main__":
    sys.exit(main())
