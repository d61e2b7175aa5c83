"""Quantised models on the CPU against their peers, with published weights.

w8a8  MiniLM, DistilBERT and ResNet-50 against the int8 of ONNX Runtime and OpenVINO; needs nncf and scikit-image
int4  SmolLM2's speed and size against llama.cpp's Q4_0; `benchmarks.accuracy` has its KL divergence
"""

import argparse
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers as hf

import toolchain
from benchmarks import generation, real_inputs
from benchmarks.measure import relative_error, time_interleaved
from benchmarks.models import SMOLLM2, First, make
from benchmarks.peers import LOADERS
from benchmarks.quantized_peers import onnx_runtime_packages, openvino_packages
from benchmarks.tables import table

_TEXT_MODELS = {"minilm": "sentence-transformers/all-MiniLM-L6-v2", "distilbert": "distilbert/distilbert-base-uncased"}
_CALLS = 32


def _model_and_calls(name: str) -> tuple[torch.nn.Module, real_inputs.Calls, real_inputs.Calls]:
    if name not in _TEXT_MODELS:
        return make(name)[0], *real_inputs.photographs(_CALLS)
    model = hf.AutoModel.from_pretrained(_TEXT_MODELS[name], dtype=torch.float32)
    return First(model, "input_ids", "attention_mask").eval(), *real_inputs.sentences(_TEXT_MODELS[name], _CALLS)


def _compare(name: str, options: argparse.Namespace) -> dict[str, tuple[float, float]]:
    """Returns each contender's median milliseconds, and its relative error over all the scored calls."""
    module, calibration, scored = _model_and_calls(name)
    program, stem = torch.export.export(module, scored[0]), options.folder / name
    runners: dict[str, Callable[[Any], Any]] = {}
    builds = {"tc float32": {}, "tc w8a8": {"quantize": "w8a8"}}
    builds["tc w8a8, calibrated"] = {"quantize": "w8a8", "calibrate": calibration}
    for number, (label, given) in enumerate(builds.items()):
        model = toolchain.load(toolchain.build(program, f"{stem}-{number}.tc", **given), threads=options.threads)
        runners[label] = lambda arrays, model=model: model(*arrays)
    arrays = [[x.numpy() for x in call] for call in calibration]
    for peer, packages in (("onnxruntime", onnx_runtime_packages), ("openvino", openvino_packages)):
        for label, path in packages(program, arrays, name in _TEXT_MODELS, stem):
            runners[label] = LOADERS[peer](str(path), options.threads)
    reference, arrays = torch.cat([module(*call) for call in scored]), [[x.numpy() for x in call] for call in scored]
    times = time_interleaved({k: partial(run, arrays[0]) for k, run in runners.items()}, "cpu", options.rounds, 0.4)
    outputs = {label: torch.cat([torch.tensor(run(call)) for call in arrays]) for label, run in runners.items()}
    return {label: (statistics.median(times[label]), relative_error(outputs[label], reference)) for label in runners}


def w8a8(options: argparse.Namespace) -> Iterator[str]:
    """tc's entry is its faster build of those whose error is no greater than the fastest peer's."""
    found = {name: _compare(name, options) for name in options.models}
    labels = list(next(iter(found.values())))
    rows = [[label, *("{:.2f}, {:.3f}".format(*own[label]) for own in found.values())] for label in labels]
    gains = []
    for own in found.values():
        time, error = min(result for label, result in own.items() if not label.startswith("tc"))
        ours = [result[0] for label, result in own.items() if label.startswith("tc") and result[1] <= error]
        gains.append(time / min(ours))
    rows.append(["fastest peer over tc, at no greater error", *(f"{gain:.2f}" for gain in gains)])
    yield table(["ms, relative error", *found], rows)
    yield f"geometric mean: {statistics.geometric_mean(gains):.2f}"


def int4(options: argparse.Namespace) -> Iterator[str]:
    from benchmarks.llama_cpp_peer import LlamaCpp, write_gguf

    source = options.folder / "F32.gguf"
    write_gguf(hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32), source)
    peer = LlamaCpp(source, "Q4_0", 8192, options.threads)
    runs = {"llama.cpp Q4_0": partial(peer.speeds, generation.PROMPT, generation.NEW_TOKENS)}
    files = {"llama.cpp Q4_0": source.with_name("Q4_0.gguf")}
    for mode in ("int4", "int8"):
        files[f"tc {mode}"] = generation.built(SMOLLM2, options.folder, "cpu", 8192, quantize=mode)
        runs[f"tc {mode}"] = partial(generation.speeds, toolchain.load(files[f"tc {mode}"], threads=options.threads))
    bare = options.folder / "bare.tc"
    toolchain.build(f"hf:{SMOLLM2}", bare, task="generate", context=8192, quantize="int4", provenance_level=0)
    found = generation.in_turns(runs, options.rounds)
    rows = []
    for label, speeds in found.items():
        cells = [f"{ours:.0f} ({ours / theirs:.2f})" for ours, theirs in zip(speeds, found["llama.cpp Q4_0"])]
        rows.append([label, *cells, f"{files[label].stat().st_size / 1e6:.1f}"])
    yield table(["tokens a second (times Q4_0)", "prompt", "generating", "file, MB"], rows)
    weights, size = toolchain.inspect(bare).weight_bytes / 1e6, bare.stat().st_size / 1e6
    yield f"int4's weights are {weights:.1f} MB, and its file with the tokenizer and no provenance is {size:.1f} MB"


def main() -> None:
    parts, models = {part.__name__: part for part in (w8a8, int4)}, [*_TEXT_MODELS, "resnet50"]
    parser = argparse.ArgumentParser(
        "python -m benchmarks.quantized", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--models", nargs="+", choices=models, default=models, help="for w8a8")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)), help="for every contender")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="keeps the packages, and uses the peers' and int4's that it has")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tc-benchmark-") as folder, torch.no_grad():
        options.folder = options.folder or Path(folder)
        for name in options.parts:
            for text in parts[name](options):
                print(text, flush=True)


if __name__ == "__main__":
    main()
