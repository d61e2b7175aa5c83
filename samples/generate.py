"""Greedy text generation from a compiled language model whose key-value cache is the artifact's own state.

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
from torch import nn

import toolchain


class StaticCache(nn.Module):
    """One layer's keys and values. A buffer that the model writes to becomes state, kept from call to call."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self, heads: int, length: int, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, heads, length, width, dtype=dtype))
        self.register_buffer("values", torch.zeros(1, heads, length, width, dtype=dtype))

    def forward(self, keys: torch.Tensor, values: torch.Tensor, at: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return self.keys.index_copy_(2, at, keys), self.values.index_copy_(2, at, values)


class Decoder(nn.Module):
    """Takes the tokens that follow those it has seen, and gives the scores of the next one."""

    seen: torch.Tensor

    def __init__(self, model: Any, length: int) -> None:
        super().__init__()
        config = model.config
        self.model, self.length = model, length
        shape = (config.num_key_value_heads, length, config.head_dim)
        self.caches = nn.ModuleList(StaticCache(*shape, model.dtype) for _ in range(config.num_hidden_layers))
        self.register_buffer("seen", torch.zeros((), dtype=torch.int64))

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        count, device = input_ids.shape[1], input_ids.device
        at = self.seen + torch.arange(count, device=device)
        self.seen.add_(count)
        visible = (torch.arange(self.length, device=device) <= at[:, None])[None, None]
        body = self.model.model
        hidden = body.embed_tokens(input_ids)
        rotation = body.rotary_emb(hidden, at[None])
        for layer, cache in zip(body.layers, self.caches):
            hidden = self.block(layer, cache, hidden, rotation, at, visible)
        return self.model.lm_head(body.norm(hidden[:, -1]))

    @staticmethod
    def block(layer: Any, cache: nn.Module, hidden: torch.Tensor, rotation: Any, at: Any, visible: Any) -> torch.Tensor:
        attention, x = layer.self_attn, layer.input_layernorm(hidden)
        q, k, v = (
            project(x).unflatten(-1, (-1, attention.head_dim)).transpose(1, 2)
            for project in (attention.q_proj, attention.k_proj, attention.v_proj)
        )
        q, k = transformers.models.llama.modeling_llama.apply_rotary_pos_emb(q, k, *rotation)
        keys, values = cache(k, v, at)
        mixed = nn.functional.scaled_dot_product_attention(q, keys, values, visible, enable_gqa=True)
        hidden = hidden + attention.o_proj(mixed.transpose(1, 2).flatten(2))
        return hidden + layer.mlp(layer.post_attention_layernorm(hidden))


def compile_decoder(model: Any, length: int, output: Path, device: str = "cpu") -> Any:
    """`model` is of the Llama family. The cache has room for `length` tokens."""
    shapes = {"input_ids": {1: torch.export.Dim("tokens", min=1, max=length)}}
    example = (Decoder(model, length).eval(), (torch.zeros(1, 1, dtype=torch.int64),))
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
    model: Any = transformers.LlamaForCausalLM.from_pretrained(options.model, dtype=torch.float32)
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
