"""What provenance and hooks cost, and how soon the reading commands answer: `python -m benchmarks.tools [MODEL...]`.

Given `.tc` files in place of models, it only times the commands.
"""

import compileall
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import toolchain
from benchmarks.models import make
from toolchain.compiler import driver
from toolchain.compiler.export.origins import OriginFinder
from toolchain.compiler.frontend import interpreter
from toolchain.compiler.passes.history import History
from toolchain.trace.record import folder
from toolchain.trace.record.record import Provenance

# Walking and parsing stacks, the pass history, the record with its proof, and the trace folder's contents.
PROVENANCE_WORK = (
    (OriginFinder, "stack"),
    (OriginFinder, "module_in_body"),
    (interpreter, "pre_grad_node"),
    (History, "begin"),
    (History, "after"),
    (driver, "record_provenance"),
    (Provenance, "modules"),
    (folder, "encode_record"),
    (folder, "tlparse_files"),
)
WITHOUT_TORCH = "import sys; sys.modules['torch'] = None; from toolchain.cli.main import main; main()"
REPEATS = 7


def provenance_share(program: Any, output: Path) -> str:
    """Of one build, from the export on."""
    spent: list[float] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            start = time.perf_counter()
            result = function(*arguments)
            spent.append(time.perf_counter() - start)
            return result

        return call

    with ExitStack() as patches:
        for owner, name in PROVENANCE_WORK:
            patches.enter_context(mock.patch.object(owner, name, timed(getattr(owner, name))))
        start = time.perf_counter()
        toolchain.build(program, output)
        whole = time.perf_counter() - start
    return f"{sum(spent):.3f} of {whole:.1f} s, {sum(spent) / whole:.1%}"


def answer_seconds(*arguments: object) -> tuple[float, float]:
    """Median wall time and mean processor time of new processes that cannot import torch, with bytecode cached."""
    compileall.compile_dir(Path(toolchain.__file__).parent, quiet=1)
    times, before = [], resource.getrusage(resource.RUSAGE_CHILDREN)
    for _ in range(REPEATS):
        start = time.perf_counter()
        subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *map(str, arguments)], check=True, capture_output=True)
        times.append(time.perf_counter() - start)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return statistics.median(times), (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / REPEATS


def checksum_seconds(path: Path) -> float:
    """The floor of `tc check`: one read of the weights by the runtime's own checksum, as the time it adds to a load."""

    def load_seconds(verify: bool) -> float:
        start = time.perf_counter()
        with toolchain.load(path, threads=1, verify=verify):
            return time.perf_counter() - start

    return statistics.median(load_seconds(True) - load_seconds(False) for _ in range(REPEATS))


def print_answer_times(name: str, path: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        page = Path(scratch, "report.html")
        for command in (["inspect"], ["provenance", 7], ["diff", path], ["check"], ["report", "-o", page]):
            wall, processor = answer_seconds(*command, path)
            floor = f", beside {checksum_seconds(path):.2f} s for the checksum" if command == ["check"] else ""
            print(f"{name}: tc {command[0]}: {wall:.2f} s ({processor:.2f} s of processor time){floor}", flush=True)


def latency(path: Path, runs: int) -> tuple[float, int]:
    """The median in seconds, and the number of launches."""
    with toolchain.load(path) as model, model.bench(model.artifact.example_inputs() or {}) as bench:
        return statistics.median(bench.time() for _ in range(runs)), len(model.manifest.launches)


class Chain(torch.nn.Module):
    """Launches that do next to nothing. The whole time of one is more than the test for hooks in it can take."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for step in range(400):
            x = x.cumsum(step % 2)
        return x


def main() -> None:
    if sys.argv[1:] and all(name.endswith(".tc") for name in sys.argv[1:]):
        for name in sys.argv[1:]:
            print_answer_times(name, Path(name))
        return
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "m.tc")
        seconds, launches = latency(toolchain.build((Chain(), (torch.zeros(2, 2),)), path), 2000)
        empty_launch = seconds / launches
        print(f"a launch that does next to nothing, with hooks off: {empty_launch * 1e9:.0f} ns")
        for name in sys.argv[1:] or ("minilm", "resnet50", "smollm2"):
            program = make(name)
            with mock.patch.dict(os.environ, TC_CACHE_DIR=f"{scratch}/{name}"):
                for cache in ("empty", "warm"):
                    print(f"{name}: provenance on the {cache} cache: {provenance_share(program, path)}")
            seconds, launches = latency(path, 30)
            print(f"{name}: hooks off cost less than {launches * empty_launch / seconds:.3%}")
            print_answer_times(name, path)


if __name__ == "__main__":
    main()
