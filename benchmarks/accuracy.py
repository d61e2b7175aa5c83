"""What `--math fast` and `--quantize` cost SmolLM2 in predicting English text: by default, Python's own manual.

Calibration reads another part of that manual. The row for llama.cpp needs the package `gguf`.
"""

import argparse
import copy
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F

import toolchain
from benchmarks.models import SMOLLM2, make
from benchmarks.real_inputs import CALIBRATION_TEXT, SCORED_TEXT, passages
from benchmarks.tables import table

_PASSAGES, _LENGTH = 16, 256
_BUILDS = {
    "default": {},
    "--math fast": {"math": "fast"},
    "--quantize int8": {"quantize": "int8"},
    "--quantize w8a8": {"quantize": "w8a8"},
    "--quantize int4": {"quantize": "int4"},
    "--quantize int4 --calibrate": {"quantize": "int4", "calibrate": True},
}


def _scores(model: Callable[[torch.Tensor], torch.Tensor], reference: torch.Tensor, tokens: torch.Tensor) -> list[str]:
    """`reference` is eager's log-probabilities."""
    ours = torch.cat([model(passage).log_softmax(-1) for passage in tokens.split(1)])
    perplexity = F.nll_loss(ours[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).exp()
    divergence = F.kl_div(ours, reference, log_target=True, reduction="none").sum(-1).mean()
    agreement = (ours.argmax(-1) == reference.argmax(-1)).float().mean()
    return [f"{perplexity:.3f}", f"{agreement:.1%}", f"{abs(divergence):.2g}"]


def _with_rounding_of_q4_0(module: torch.nn.Module) -> torch.nn.Module:
    """Returns the model with the weights of llama.cpp's Q4_0 file, which keeps this model's tied table in Q8_0."""
    import gguf

    rounded = copy.deepcopy(module)
    for name, weight in rounded.named_parameters():
        if weight.dim() == 2:
            kind = gguf.GGMLQuantizationType["Q8_0" if "embed_tokens" in name else "Q4_0"]
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().numpy(), kind), kind)))
    return rounded


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help=f"its first {_PASSAGES * _LENGTH} tokens are scored")
    path = parser.parse_args().text
    tokens = passages(SMOLLM2, path.read_text() if path else SCORED_TEXT, _LENGTH, _PASSAGES)
    if not len(tokens):
        parser.error(f"the text is too short: a passage takes {_LENGTH} tokens")
    calibration = [(passage,) for passage in passages(SMOLLM2, CALIBRATION_TEXT, _LENGTH, _PASSAGES // 2).split(1)]
    torch.set_grad_enabled(False)
    module, _ = make("smollm2")
    reference = torch.cat([module(passage).log_softmax(-1) for passage in tokens.split(1)])
    program = torch.export.export(module, (tokens[:1],))
    rows = [["eager", *_scores(module, reference, tokens), ""]]
    with tempfile.TemporaryDirectory(prefix="tc-accuracy-") as folder:
        for name, options in _BUILDS.items():
            given = options | ({"calibrate": calibration} if "calibrate" in options else {})
            artifact = toolchain.build(program, Path(folder, "model.tc"), **given)
            with toolchain.load(artifact) as model:
                rows.append([name, *_scores(model, reference, tokens), f"{artifact.stat().st_size / 2**20:.0f}"])
    rows.append(["eager, with Q4_0's weights", *_scores(_with_rounding_of_q4_0(module), reference, tokens), ""])
    print(table([f"{tokens.numel()} tokens", "perplexity", "same top token", "KL divergence", "MiB"], rows))


if __name__ == "__main__":
    main()
