"""A generation loop of your own, on tc's caches. For the usual loop, `tc build --task generate` needs no code at all.

python samples/generate.py "What is the capital of France?" [--tokens 40] [--device cuda] [--verify]

One artifact reads the whole prompt in one call, and then one token a call. Needs the `hf` extra.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

import toolchain
from toolchain.generation import Step, TransformersModel


class Decoder(torch.nn.Module):
    """Takes the tokens that follow those it has seen, and gives the scores of the next one."""

    seen: torch.Tensor

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        self.model, self.length = TransformersModel(model.eval()), length
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64, device=model.device))
        with torch.no_grad():  # the caches take their shapes from a first call
            self.model(self.seen.view(1, 1), Step(length, self.seen, 1))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        step = Step(self.length, self.seen.clone(), input_ids.shape[1])
        self.seen.add_(step.count)
        return self.model(input_ids, step)


def compile_decoder(model: Any, length: int, output: Path, device: str = "cpu") -> toolchain.Model:
    shapes = {"input_ids": {1: torch.export.Dim("tokens", min=1, max=length)}}
    example = (Decoder(model, length), (torch.zeros(1, 2, dtype=torch.int64),))
    return toolchain.load(toolchain.build(example, output, device=device, dynamic_shapes=shapes))


def generate(decoder: Callable[..., torch.Tensor], prompt: torch.Tensor, count: int, stop: int) -> Iterator[int]:
    tokens = prompt
    for _ in range(count):
        tokens = decoder(tokens).argmax(-1, keepdim=True)
        yield int(tokens)
        if int(tokens) == stop:
            return


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("prompt", nargs="?", default="What is a compiler?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=40, help="how many to generate at most")
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--verify", action="store_true", help="compare the tokens with eager PyTorch's")
    options = parser.parse_args()
    if options.tokens < 1:
        parser.error("--tokens must be at least 1")

    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(options.model)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    text = options.prompt
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": text}]
        text = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    prompt, stop = tokenizer(text, return_tensors="pt").input_ids, tokenizer.eos_token_id

    with tempfile.TemporaryDirectory() as folder:
        decoder = compile_decoder(model, prompt.shape[1] + options.tokens, Path(folder, "decoder.tc"), options.device)
        tokens = list(generate(decoder, prompt.to(options.device), options.tokens, stop))
    print(tokenizer.decode(tokens, skip_special_tokens=True))

    if options.verify:
        eager = model.generate(prompt, max_new_tokens=options.tokens, do_sample=False, eos_token_id=stop)
        same = tokens == eager[0, prompt.shape[1] :].tolist()
        print(f"The {len(tokens)} tokens {'equal' if same else 'differ from'} eager PyTorch's.")
        return 0 if same else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
