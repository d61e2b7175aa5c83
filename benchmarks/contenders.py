"""How each contender is loaded and called."""

import signal
from collections.abc import Callable
from contextlib import nullcontext
from importlib.util import find_spec
from typing import Any

import torch
import torch._inductor.async_compile
import torch._inductor.config

import toolchain
from benchmarks.cases import Case, Inputs
from benchmarks.peers import LOADERS
from benchmarks.probes import without_avx512

# Each contender, with the compiler whose package it runs.
COMPILERS = {
    "eager": None,
    "aoti": "aoti",
    "aoti-autotune": "aoti-autotune",
    "aoti-graph": "aoti",
    "max-autotune": None,
    "onnxruntime": "onnxruntime",
    "openvino": "openvino",
    **{name: name for name in ("tc", "tc-dynamic", "tc-inline", "tc-fast", "tc-int8", "tc-tuned")},
}
_ON_REQUEST = {"cpu": ("tc-inline", "tc-fast", "tc-int8", "tc-tuned")}
_ON_REQUEST["cuda"] = ("tc-inline", "tc-fast", "tc-int8", "aoti-autotune")
_PACKAGES = {"onnxruntime": ("onnxruntime", "onnxscript"), "openvino": ("openvino",)}


def usual_contenders(device: str) -> list[str]:
    return [name for name in COMPILERS if name not in _ON_REQUEST[device]]


def enters(contender: str, case: Case) -> bool:
    if contender in _PACKAGES:
        installed = all(find_spec(package) for package in _PACKAGES[contender])
        stateless = case.model != "smollm2_decode"  # their exporters turn a cache into a constant that each call copies
        return installed and stateless and (case.device, case.dtype) == ("cpu", "float32")
    if contender in ("aoti-graph", "max-autotune"):
        return case.device == "cuda"
    return contender != "tc-dynamic" or case.model == "minilm"


def compile_here(
    module: torch.nn.Module, args: Inputs, patience: int, mode: str = "max-autotune-no-cudagraphs"
) -> Callable[[], Any]:
    """`torch.compile`'s kernels, with frozen weights.

    Its own CUDA graphs check guards in Python at each call, and are skipped if a frozen model has state. So it gets the
    same bare replay as AOTInductor.
    """

    def give_up(*_: object) -> None:
        torch._inductor.async_compile.shutdown_compile_workers()
        raise TimeoutError(f"not compiled in {patience} s")

    compiled = torch.compile(module, mode=mode, dynamic=False, fullgraph=True)
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(patience)
    try:
        with torch._inductor.config.patch(freezing=True, autotune_num_choices_displayed=0):
            return replayed(compiled, args)
    finally:
        signal.alarm(0)


def load_contender(contender: str, package: str, args: Inputs, threads: int, arch: str = "native") -> Callable[[], Any]:
    """A function that runs the package once on `args`."""
    if contender in _PACKAGES:
        arrays = [arg.numpy() for arg in args]
        with without_avx512() if (contender, arch) == ("onnxruntime", "avx2") else nullcontext():
            run = LOADERS[contender](package, threads)
            run(arrays)  # by now it has chosen its kernels
        return lambda: run(arrays)
    if contender.startswith("aoti"):
        from torch._inductor import aoti_load_package

        peer = aoti_load_package(package, run_single_threaded=contender == "aoti-graph")
        return replayed(peer, args) if contender == "aoti-graph" else lambda: peer(*args)
    model = toolchain.load(package, threads=threads)
    return lambda: model(*args)


def replayed(model: Callable[..., Any], args: Inputs) -> Callable[[], Any]:
    """The peer's best case: the inputs stay where they were captured, so a call is the replay and nothing else."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            model(*args)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        output = model(*args)

    def replay(_weights: object = model) -> Any:  # the graph reads memory that the model owns
        graph.replay()
        return output

    return replay
