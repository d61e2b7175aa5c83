"""What functions, replaceable weights and large models cost in size, time and memory.

size      T5-small's encoder and decoder in one artifact, against the model's own size
replace   a MiniLM with new weights: the time, and whether it equals a fresh build
latency   the reference models, replaceable against fixed, in turns
memory    the most anonymous memory of a build from a large hf: folder, and from a module
load      a large artifact onto the GPU, against a plain pinned copy of its file
"""

import argparse
import copy
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import transformers as hf
from safetensors.torch import save_file

import toolchain
from benchmarks.models import REFERENCE, make

_MIB, _GB = 2**20, 10**9
_PINNED_BYTES = 64 << 20
_WIDE = 8192


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def size(options: argparse.Namespace, folder: Path) -> Iterator[str]:
    config = hf.T5Config(decoder_start_token_id=0)
    kind = hf.T5ForConditionalGeneration
    t5 = (kind(config) if options.random_weights else kind.from_pretrained("google-t5/t5-small")).to(options.device)
    ids, hidden = torch.randint(1000, (1, 32), device=options.device), torch.randn(1, 32, 512, device=options.device)

    def encode(ids: torch.Tensor) -> torch.Tensor:
        return t5.encoder(input_ids=ids).last_hidden_state

    def decode(ids: torch.Tensor, hidden: torch.Tensor) -> torch.Tensor:
        return t5(decoder_input_ids=ids, encoder_outputs=(hidden,), use_cache=False).logits

    t5.eval()
    functions = {"encode": (encode, (ids,)), "decode": (decode, (ids[:, :8].clone(), hidden))}
    path = toolchain.build(functions, folder / "t5.tc")
    ours, model = path.stat().st_size / _MIB, sum(x.nbytes for x in t5.parameters()) / _MIB
    is_right = toolchain.verify(functions, path, trials=1).passed
    yield f"{ours:.1f} MiB for a model of {model:.1f} MiB ({ours / model - 1:+.1%}); matches eager: {is_right}"


def _reference(name: str, options: argparse.Namespace) -> tuple[torch.nn.Module, tuple[torch.Tensor, ...]]:
    module, args = make(name, 1, not options.random_weights)
    dtype = torch.bfloat16 if options.device == "cuda" else torch.float32
    args = tuple(x.to(options.device, dtype if x.is_floating_point() else None) for x in args)
    return module.to(options.device, dtype).requires_grad_(False), args


def replace(options: argparse.Namespace, folder: Path) -> Iterator[str]:
    old, args = _reference("minilm", options)
    new, file = copy.deepcopy(old), folder / "new.safetensors"
    for weight in new.parameters():
        weight += 0.01 * torch.randn_like(weight)
    save_file(new.state_dict(), file)
    before, fresh = (toolchain.build((m, args), folder / f"{k}.tc", replaceable=True) for k, m in enumerate((old, new)))
    command = [sys.executable, "-m", "toolchain", "weights", "replace", before, file, "-o", folder / "replaced.tc"]
    stored = statistics.median(_seconds(partial(subprocess.check_output, command)) for _ in range(5))
    is_same_file = (folder / "replaced.tc").read_bytes() == fresh.read_bytes()
    yield f"tc weights replace: {stored:.2f} s, Python's start included; the same file as a fresh build: {is_same_file}"
    with toolchain.load(before) as swapped, toolchain.load(fresh) as built:
        live = [_seconds(partial(swapped.load_weights, file)) for _ in range(5)]
        is_same = torch.equal(swapped(*args), built(*args))
    yield f"load_weights: {live[0]:.3f} s, and then {statistics.median(live[1:]):.3f} s; the same output: {is_same}"


def latency(options: argparse.Namespace, folder: Path) -> Iterator[str]:
    for name in options.models:
        module, args = _reference(name, options)
        program = torch.export.export(module, args)
        paths = [toolchain.build(program, folder / f"{is_on}.tc", replaceable=is_on) for is_on in (False, True)]
        with toolchain.load(paths[0]) as fixed, toolchain.load(paths[1]) as replaceable:
            ratios = _in_turns([partial(fixed, *args), partial(replaceable, *args)], options.seconds)
            counts = " and ".join(str(len(model.manifest.launches)) for model in (fixed, replaceable))
        error = 2 * statistics.stdev(ratios) / len(ratios) ** 0.5
        yield f"{name}: replaceable takes {statistics.median(ratios):.3f} ± {error:.3f} of the time; {counts} launches"


def _in_turns(calls: Sequence[Callable[[], object]], seconds: float) -> list[float]:
    """Returns the second call's time over the first's, in each round. A turn's first call is not timed."""
    ratios: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(ratios) < 10 or time.perf_counter() < deadline:
        times = {}
        for position in (0, 1) if len(ratios) % 2 else (1, 0):
            calls[position]()
            times[position] = _seconds(calls[position])
        ratios.append(times[1] / times[0])
    return ratios


def memory(options: argparse.Namespace, folder: Path) -> Iterator[str]:
    stored = _write_llama(folder / "llama", options.gigabytes)
    build = [sys.executable, "-m", "toolchain", "build", f"hf:{folder / 'llama'}", "--input", "input_ids=1x16", "-q"]
    for dtype in ("bfloat16", "float16"):
        start = time.perf_counter()
        peak = _peak_anonymous([*build, "--dtype", dtype, "--device", options.device, "-o", folder / "llama.tc"])
        seconds = time.perf_counter() - start
        yield f"{stored / _GB:.1f} GB of bfloat16 in hf:, as {dtype}: {peak / _GB:.2f} GB, in {seconds:.0f} s"
    script = "import sys, toolchain; from benchmarks.weights import wide_stack; model = wide_stack(2)\n"
    idle = _peak_anonymous([sys.executable, "-c", script + "import time; time.sleep(1)"])
    peak = _peak_anonymous([sys.executable, "-c", script + "toolchain.build(model, sys.argv[1])", folder / "m.tc"])
    yield f"a module of 2 GB in tensors of {2 * _WIDE**2 / _GB:.2f} GB: {(peak - idle) / _GB:.2f} GB beyond holding it"


def wide_stack(gigabytes: float) -> tuple[torch.nn.Module, tuple[torch.Tensor]]:
    count = round(gigabytes * _GB / (2 * _WIDE**2))
    layers = [torch.nn.Linear(_WIDE, _WIDE, bias=False, device="meta") for _ in range(count)]
    for number, layer in enumerate(layers, 1):
        layer.weight = torch.nn.Parameter(torch.full((_WIDE, _WIDE), 1 / _WIDE, dtype=torch.bfloat16), False)
        layer.weight[0, 0] = number / 256  # equal weights would be stored once
    return torch.nn.Sequential(*layers), (torch.ones(1, _WIDE, dtype=torch.bfloat16),)


def _write_llama(folder: Path, gigabytes: float) -> int:
    """Writes a checkpoint with a shard for each tensor, and returns its size."""
    layers = max(round((gigabytes - 0.52) / 0.405), 1)  # of Llama-7B, whose two tables take 0.52 GB
    config = hf.LlamaConfig(num_hidden_layers=layers, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: x.shape for name, x in hf.LlamaForCausalLM(config).state_dict().items()}
    noise = (0.02 * torch.randn(max(shape.numel() for shape in shapes.values()) + len(shapes))).bfloat16()
    shards = {name: f"model-{k:05}.safetensors" for k, name in enumerate(shapes)}
    for k, (name, shape) in enumerate(shapes.items()):
        save_file({name: noise[k : k + shape.numel()].view(shape).clone()}, folder / shards[name], {"format": "pt"})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    return sum(2 * shape.numel() for shape in shapes.values())


def _peak_anonymous(command: Sequence[str | Path]) -> int:
    """Returns the most anonymous memory of a command and its children together, from a sample every 20 ms."""
    peak = 0
    with subprocess.Popen(command) as process:
        while process.poll() is None:
            peak = max(peak, _anonymous(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak


def _anonymous(process: int) -> int:
    with suppress(OSError, IndexError):  # it has ended
        own = 1024 * int(Path(f"/proc/{process}/status").read_text().partition("RssAnon:")[2].split()[0])
        lists = Path(f"/proc/{process}/task").glob("*/children")
        return own + sum(_anonymous(int(child)) for file in lists for child in file.read_text().split())
    return 0


def load(options: argparse.Namespace, folder: Path) -> Iterator[str]:
    path = toolchain.build(wide_stack(options.gigabytes), folder / "wide.tc", device="cuda")
    rounds = [(_seconds(partial(_pinned_copy, path)), _load_seconds(path)) for _ in range(2)]
    plain, ours = map(min, zip(*rounds))
    yield f"{path.stat().st_size / _GB:.1f} GB: {ours:.2f} s, and {plain:.2f} s for a pinned copy ({ours / plain:.2f}x)"


def _load_seconds(path: Path) -> float:
    start = time.perf_counter()
    with toolchain.load(path):
        return time.perf_counter() - start


def _pinned_copy(path: Path) -> None:
    """Reads into one pinned buffer while the other is copied, and checks nothing."""
    target = torch.empty(path.stat().st_size, dtype=torch.uint8, device="cuda")
    halves = torch.empty(2, _PINNED_BYTES, dtype=torch.uint8, pin_memory=True)
    with path.open("rb", buffering=0) as file:
        for number, piece in enumerate(target.split(_PINNED_BYTES)):
            half = halves[number % 2, : len(piece)]
            os.readv(file.fileno(), [half.numpy()])
            torch.cuda.synchronize()
            piece.copy_(half, non_blocking=True)
    torch.cuda.synchronize()


def main() -> None:
    parts = {part.__name__: part for part in (size, replace, latency, memory, load)}
    parser = argparse.ArgumentParser(
        "python -m benchmarks.weights", None, __doc__, None, [], argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--models", nargs="+", metavar="M", default=list(REFERENCE), help="for latency")
    parser.add_argument("--seconds", type=float, default=20, help="of timing for each of those")
    parser.add_argument("--gigabytes", type=float, default=8, help="for memory and load")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    options = parser.parse_args()
    for name in options.parts:
        with tempfile.TemporaryDirectory(prefix="tc-benchmark-") as folder:
            for line in parts[name](options, Path(folder)):
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
