"""The GPU memory that a new process takes to load a model and run it, beyond PyTorch's CUDA context and the inputs.

Unlike the figure of `benchmarks.run`, this one includes the libraries and the workspaces that a contender brings in.
"""

import argparse
import dataclasses
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import torch

from benchmarks.build import built
from benchmarks.cases import Case
from benchmarks.command import add_common_options, describe_setup, package_folder, save
from benchmarks.contenders import load_contender
from benchmarks.gpu_probes import memory_in_use
from benchmarks.models import REFERENCE
from benchmarks.tables import table

_CONTENDERS = ("aoti", "tc")


def _serve(case: Case, contender: str, package: str, parent: Connection) -> None:
    """The driver reports on the whole card, so a process touches it only when its turn comes."""
    _, example = case.convert(*dataclasses.replace(case, device="cpu").load())
    parent.recv()
    args = tuple(arg.cuda() for arg in example)
    before = memory_in_use()
    call = load_contender(contender, package, args, 1)
    for _ in range(3):
        call()
    parent.send(memory_in_use() - before)


def _measure(jobs: list[tuple[Case, str]], folder: Path, builders: int) -> list[int]:
    with ThreadPoolExecutor(builders) as pool:
        packages = list(pool.map(lambda job: built(*job, folder, alone=False)["path"], jobs))
    context, waiting, sizes = multiprocessing.get_context("spawn"), [], []
    for job, path in zip(jobs, packages):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(*job, path, theirs), daemon=True)
        process.start()
        theirs.close()
        waiting.append((process, ours))
    for process, pipe in waiting:
        pipe.send(None)
        sizes.append(pipe.recv())
        process.join()
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.footprint", description=__doc__)
    parser.add_argument("--models", nargs="+", metavar="M", default=list(REFERENCE))
    parser.add_argument("--batch", type=int, default=1, metavar="N")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="bfloat16")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="build N packages at once")
    add_common_options(parser)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU and a CUDA build of PyTorch")
    os.environ["TORCHINDUCTOR_VEC_ISA_OK"] = "0"  # spares each build and load a long probe of the host's processor
    cases = [Case(m, arguments.batch, "cuda", arguments.dtype, not arguments.random_weights) for m in arguments.models]
    with package_folder(arguments) as folder:
        sizes = iter(_measure([(case, name) for case in cases for name in _CONTENDERS], folder, arguments.jobs))
    found = {case.model: {name: next(sizes) for name in _CONTENDERS} for case in cases}
    rows = [[model, *(f"{size / 2**20:.0f}" for size in own.values())] for model, own in found.items()]
    text = f"### GPU memory of a new process, MiB\n\n{table(['model', *_CONTENDERS], rows)}\n"
    save(arguments.output / "footprint", {"setup": describe_setup(arguments, "cuda", arguments.dtype), **found}, text)
    print(text)


if __name__ == "__main__":
    main()
