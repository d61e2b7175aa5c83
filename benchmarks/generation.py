"""Generation, through `Model.generate` and so with the choice of tokens included.

tokens     whether greedy tokens equal those of transformers, on published models
room       a context of 8,192 against one of 256, at the same position
cpu        SmolLM2 against llama.cpp and the measured bandwidth, in float32 and int8
bandwidth  on the GPU, one sequence of Llama-1B and Llama-8B against a copy's bandwidth
batch      on the GPU, 32 sequences at 2,048 tokens against Inductor replayed as a CUDA graph
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers as hf

import toolchain
from benchmarks.gpu_probes import copy_bandwidth, device_seconds
from benchmarks.models import LLAMAS, SMOLLM2, llama
from benchmarks.probes import read_bandwidth

Speeds = tuple[float, float]  # tokens a second in the prompt, and after it

PROMPT, NEW_TOKENS = list(range(1000, 1128)), 64
_SEQUENCES, _LONG = 32, 2048
_SETTLE_SECONDS = 0.25
_TEXTS = ("The quickest way to learn a language is", "translate English to German: The house is wonderful.", "Why?")


def built(name: str, folder: Path, device: str, context: int, batch: int = 1, quantize: str | None = None) -> Path:
    """Builds a published model, or one of `LLAMAS`, unless the folder has it."""
    path = folder / f"{name.rpartition('/')[2]}-{device}-{context}-{batch}-{quantize}.tc"
    if not path.exists():
        source = llama(name) if name in LLAMAS else f"hf:{name}"
        toolchain.build(source, path, task="generate", device=device, context=context, batch=batch, quantize=quantize)
    return path


def speeds(model: toolchain.Model, prompts: Any = PROMPT) -> Speeds:
    done = model.generate(prompts, NEW_TOKENS, ignore_eos=True)
    return done.prompt_tokens_per_second, done.tokens_per_second


def in_turns(contenders: Mapping[str, Callable[[], Speeds]], rounds: int) -> dict[str, Speeds]:
    """Returns the medians. The first round is not counted."""
    found: dict[str, list[Speeds]] = {name: [] for name in contenders}
    for _ in range(rounds + 1):
        for name, run in contenders.items():
            time.sleep(_SETTLE_SECONDS)
            found[name].append(run())
    return {name: tuple(map(statistics.median, zip(*runs[1:]))) for name, runs in found.items()}


def tokens(options: argparse.Namespace) -> Iterator[str]:
    greedy = {"max_new_tokens": 40, "do_sample": False}
    for name in (SMOLLM2, "openai-community/gpt2", "google-t5/t5-small"):
        kind = hf.AutoModelForSeq2SeqLM if "t5" in name else hf.AutoModelForCausalLM
        eager, tokenizer = kind.from_pretrained(name, dtype=torch.float32), hf.AutoTokenizer.from_pretrained(name)
        inputs = [tokenizer(text, return_tensors="pt") for text in _TEXTS]
        starts = [1 if eager.config.is_encoder_decoder else one.input_ids.shape[1] for one in inputs]
        wanted = [eager.generate(**one, **greedy)[0, start:].tolist() for one, start in zip(inputs, starts)]
        with toolchain.load(built(name, options.folder, options.device, 256, batch=3)) as model:
            yield f"{name}: {sum(map(len, wanted))} tokens, equal: {model.generate(_TEXTS, 40).tokens == wanted}"
    name, seconds = "openai/whisper-tiny", np.arange(64000) / 16000
    sound = np.fromfile(options.sound, "<f4") if options.sound else np.sin(900 * seconds**2).astype(np.float32) / 3
    features = hf.AutoFeatureExtractor.from_pretrained(name)(sound, sampling_rate=16000, return_tensors="pt")
    eager = hf.WhisperForConditionalGeneration.from_pretrained(name)
    whole = eager.generate(**features, **greedy, return_dict_in_generate=True).sequences[0].tolist()
    with toolchain.load(built(name, options.folder, options.device, 256)) as model:
        done = model.generate(audio=sound, max_new_tokens=40)
    yield f"{name}: {len(done.tokens[0])} tokens, equal: {done.tokens[0] == whole[done.prompt_tokens[0] :]}"


def room(options: argparse.Namespace) -> Iterator[str]:
    name = SMOLLM2 if options.device == "cpu" else "llama1b"
    models = {str(size): toolchain.load(built(name, options.folder, options.device, size)) for size in (256, 8192)}
    small, large = in_turns({size: partial(speeds, model) for size, model in models.items()}, options.rounds).values()
    for part, a, b in zip(("prompt", "generating"), small, large):
        yield f"{name}, {part}: {a:.0f} tokens a second with 256, and {b:.0f} with 8,192 ({a / b - 1:+.1%} of time)"


def cpu(options: argparse.Namespace) -> Iterator[str]:
    from benchmarks.llama_cpp_peer import LlamaCpp, write_gguf

    source = options.folder / "F32.gguf"
    write_gguf(hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32), source)
    for quantize, kind in ((None, "F32"), ("int8", "Q8_0")):
        with toolchain.load(built(SMOLLM2, options.folder, "cpu", 8192, quantize=quantize)) as model:
            peer, weights = LlamaCpp(source, kind, 8192, model.threads), model.manifest.weight_bytes

            def bare_reads(threads: int = model.threads, weights: int = weights) -> Speeds:
                return 0, read_bandwidth("native", threads, weights) / weights

            runs = {"tc": partial(speeds, model), kind: partial(peer.speeds, PROMPT, NEW_TOKENS), "": bare_reads}
            ours, theirs, floor = in_turns(runs, options.rounds).values()
        for part, a, b in zip(("prompt", "generating"), ours, theirs):
            yield f"{quantize or 'float32'}, {part}: {a:.1f} tokens a second, {b:.1f} for {kind} ({a / b:.2f} times)"
        yield f"{quantize or 'float32'}: {ours[1] / floor[1]:.0%} of {floor[1] * weights / 1e9:.1f} GB/s"


def bandwidth(options: argparse.Namespace) -> Iterator[str]:
    for name in options.models:
        with toolchain.load(built(name, options.folder, "cuda", 8192)) as model:
            speed = in_turns({name: partial(speeds, model)}, options.rounds)[name][1]
            sizes = LLAMAS[name]
            unread = 0 if sizes.get("tie_word_embeddings") else 2 * sizes["vocab_size"] * sizes["hidden_size"]
            read, copy = model.manifest.weight_bytes - unread, copy_bandwidth()
        yield f"{name}: {1e3 / speed:.3f} ms a token, {speed * read / copy:.0%} of a copy's {copy / 1e9:.0f} GB/s"


def inductor_step() -> Callable[[], object]:
    """Returns a greedy step of all the sequences, at the end of a full static cache, as a CUDA graph."""
    eager = llama("llama1b")
    cache = hf.StaticCache(eager.config, max_cache_len=_LONG)
    ids = torch.ones(_SEQUENCES, 1, dtype=torch.int64, device="cuda")
    eager(ids, past_key_values=cache)
    compiled = torch.compile(lambda: eager(ids, past_key_values=cache).logits[:, -1].argmax(-1), fullgraph=True)

    def step() -> None:
        torch._foreach_copy_(lengths, [last] * len(lengths))
        compiled()

    lengths = [layer.cumulative_length for layer in cache.layers]
    last = torch.full_like(lengths[0], _LONG - 1)
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda: (graph.replay(), step)  # the graph reads tensors that `step` keeps alive


def batch(options: argparse.Namespace) -> Iterator[str]:
    prompts = torch.randint(1000, 20000, (_SEQUENCES, _LONG - NEW_TOKENS // 2))
    peer = inductor_step()
    with toolchain.load(built("llama1b", options.folder, "cuda", _LONG + NEW_TOKENS, _SEQUENCES)) as model:
        runs = {"tc": partial(speeds, model, prompts), "peer": lambda: (0, _SEQUENCES / device_seconds(peer))}
        ours, theirs = (1e3 * _SEQUENCES / found[1] for found in in_turns(runs, min(options.rounds, 3)).values())
    yield f"llama1b: {ours:.2f} ms a step, and {theirs:.2f} for Inductor ({theirs / ours:.2f} times)"


def main() -> None:
    parts = {part.__name__: part for part in (tokens, room, cpu, bandwidth, batch)}
    parser = argparse.ArgumentParser(
        "python -m benchmarks.generation", None, __doc__, None, [], argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="for tokens and room")
    parser.add_argument("--models", nargs="+", choices=list(LLAMAS), default=list(LLAMAS), help="for bandwidth")
    parser.add_argument("--sound", type=Path, help="for Whisper: raw float32 at 16 kHz; by default a rising tone")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--folder", type=Path, help="keeps the artifacts, and uses those that it has")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="tc-benchmark-") as folder, torch.no_grad():
        options.folder = options.folder or Path(folder)
        for name in options.parts:
            for line in parts[name](options):
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
