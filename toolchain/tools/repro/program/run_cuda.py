"""Compiles kernel.py with Triton, runs it on the captured inputs, checks its results and times it."""

import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from toolchain.compiler.codegen.triton.compile import worker
from toolchain.tools.repro.program import captured

FOLDER = Path(__file__).resolve().parent
LAUNCHES_PER_GRAPH = 20


def compile_kernel(launch: captured.Json) -> Any:
    """Compiles for fixed argument types, as tc does. Calling the function itself would specialise it on its values."""
    import triton

    sys.dont_write_bytecode = True  # a cached module could hide a quick edit
    spec = importlib.util.spec_from_file_location("kernel", FOLDER / "kernel.py")
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    function = getattr(module, launch["name"])
    types = {argument["name"]: argument["type"] for argument in launch["arguments"]}
    target = triton.runtime.driver.active.get_current_target()
    kernel = triton.compile(worker.source_of(function, types), target=target, options=launch["options"])
    kernel.kernel = worker.mended_cubin(kernel, target, launch["options"])
    return kernel


def timer(queue: Callable[[], None]) -> Callable[[], float]:
    """Returns a function that gives the microseconds of one launch. A CUDA graph keeps Python out of that time."""
    import torch

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(LAUNCHES_PER_GRAPH):
            queue()

    def microseconds() -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # so that the GPU is busy while the timed one is queued
        start.record()
        graph.replay()
        stop.record()
        stop.synchronize()
        return 1e3 * start.elapsed_time(stop) / LAUNCHES_PER_GRAPH

    return microseconds


def main() -> None:
    options = captured.option_parser(__doc__).parse_args()
    launch = captured.read_launch(FOLDER)
    print(launch["key"], flush=True)
    try:
        import torch
        import triton
    except ImportError as error:
        captured.give_up(f"this needs PyTorch and Triton: {error}")
    if not torch.cuda.is_available():
        captured.give_up(f"this needs an NVIDIA GPU; the kernel was written for {launch['arch']}")

    def zeros(count: int) -> torch.Tensor:
        return torch.zeros(count, dtype=torch.uint8, device="cuda")

    blocks = []
    for description in launch["blocks"]:
        start, size = description["remainder"], description["bytes"]
        blocks.append(zeros(start + size + 1)[start:])  # the spare byte gives an empty tensor an address
        if size:
            data = bytearray(captured.read_block(FOLDER, description, "before"))
            blocks[-1][:size] = torch.frombuffer(data, dtype=torch.uint8)
    values = {operand["name"]: blocks[operand["block"]][operand["offset"] :] for operand in launch["operands"]}
    values |= {argument["name"]: zeros(argument["zeros"]) for argument in launch["arguments"] if "zeros" in argument}
    arguments = [values.get(argument["name"], argument.get("value")) for argument in launch["arguments"]]
    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.uint8, device="cuda"))
    try:
        kernel = compile_kernel(launch)
    except (SyntaxError, triton.TritonError) as error:
        captured.give_up(f"kernel.py does not compile: {error}")

    def queue() -> None:
        kernel[tuple(launch["grid"])](*arguments)

    def read(number: int) -> bytes:
        data = bytearray(launch["blocks"][number]["bytes"] + 1)
        torch.frombuffer(data, dtype=torch.uint8).copy_(blocks[number])
        return bytes(data[:-1])

    queue()
    handle, site, value = values["error"].view(torch.int64).tolist() if "error" in values else (0, 0, 0)
    matches = captured.check(FOLDER, launch, read, (site, value) if handle else None, options.tolerance)
    captured.report_time(timer(queue), options.runs, f"on {torch.cuda.get_device_name()}")
    captured.finish(matches)


if __name__ == "__main__":
    main()
