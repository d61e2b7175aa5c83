"""How each contender is loaded and called."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

import toolchain
from benchmarks.cases import Case, Inputs

# Each contender, with the compiler whose package it runs.
COMPILERS = {
    "eager": None,
    "aoti": "aoti",
    "aoti-graph": "aoti",
    "onnxruntime": "onnxruntime",
    "tc": "tc",
    "tc-dynamic": "tc-dynamic",
}


def enters(contender: str, case: Case) -> bool:
    if contender == "onnxruntime":
        installed = find_spec("onnxruntime") is not None and find_spec("onnxscript") is not None
        return installed and (case.device, case.dtype) == ("cpu", "float32")
    if contender == "aoti-graph":
        return case.device == "cuda"
    return contender != "tc-dynamic" or case.model == "minilm"


def load_contender(contender: str, package: str, args: Inputs, threads: int) -> Callable[[], Any]:
    """A function that runs the package once on `args`."""
    if contender == "onnxruntime":
        return _onnx_runtime(package, args, threads)
    if contender.startswith("aoti"):
        from torch._inductor import aoti_load_package

        peer = aoti_load_package(package, run_single_threaded=contender == "aoti-graph")
        return _replayed(peer, args) if contender == "aoti-graph" else lambda: peer(*args)
    model = toolchain.load(package, threads=threads)
    return lambda: model(*args)


def _replayed(model: Callable[..., Any], args: Inputs) -> Callable[[], Any]:
    """The peer's best case: the inputs stay where they were captured, so a call is the replay and nothing else."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            model(*args)
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        output = model(*args)

    def replay(_weights: object = model) -> Any:  # the graph reads memory that the model owns
        graph.replay()
        return output

    return replay


def _onnx_runtime(package: str, args: Inputs, threads: int) -> Callable[[], Any]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(package, options, providers=["CPUExecutionProvider"])
    feeds = {port.name: arg.numpy() for port, arg in zip(session.get_inputs(), args)}
    return lambda: session.run(None, feeds)[0]
