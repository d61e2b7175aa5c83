"""What `--math fast` and `--quantize int8` cost SmolLM2 in predicting English text: by default, Python's own manual."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.nn.functional as F
import transformers

import toolchain
from benchmarks.models import SMOLLM2, make
from benchmarks.tables import table

_PASSAGES, _LENGTH = 16, 256
_BUILDS = {"default": {}, "--math fast": {"math": "fast"}, "--quantize int8": {"quantize": "int8"}}


def _scores(logits: torch.Tensor, reference: torch.Tensor, tokens: torch.Tensor) -> list[str]:
    ours, theirs = logits.log_softmax(-1), reference.log_softmax(-1)
    perplexity = F.nll_loss(ours[:, :-1].flatten(0, 1), tokens[:, 1:].flatten()).exp()
    divergence = F.kl_div(ours, theirs, log_target=True, reduction="none").sum(-1).mean()
    agreement = (logits.argmax(-1) == reference.argmax(-1)).float().mean()
    return [f"{perplexity:.3f}", f"{agreement:.1%}", f"{abs(divergence):.1e}"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--text", type=Path, metavar="FILE", help=f"its first {_PASSAGES * _LENGTH} tokens are scored")
    path = parser.parse_args().text
    text = path.read_text() if path else topics["execmodel"] + topics["objects"] + topics["types"]
    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, return_tensors="pt").input_ids[0]
    if len(tokens) < _LENGTH:
        parser.error(f"the text has {len(tokens)} tokens, and a passage takes {_LENGTH}")
    tokens = tokens.unfold(0, _LENGTH, _LENGTH)[:_PASSAGES]
    torch.set_grad_enabled(False)
    module, _ = make("smollm2")
    reference = torch.cat([module(passage) for passage in tokens.split(1)])
    program = torch.export.export(module, (tokens[:1],))
    rows = [["eager", *_scores(reference, reference, tokens), ""]]
    with tempfile.TemporaryDirectory(prefix="tc-accuracy-") as folder:
        for name, options in _BUILDS.items():
            artifact = toolchain.build(program, Path(folder, "model.tc"), **options)
            with toolchain.load(artifact) as model:
                logits = torch.cat([model(passage) for passage in tokens.split(1)])
            rows.append([name, *_scores(logits, reference, tokens), f"{artifact.stat().st_size / 2**20:.0f}"])
    print(table([f"{tokens.numel()} tokens", "perplexity", "same top token", "KL divergence", "MiB"], rows))


if __name__ == "__main__":
    main()
