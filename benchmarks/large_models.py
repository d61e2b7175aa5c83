"""GPU workloads at the sizes that people deploy, with random weights. `make(name)` gives (module, args) in bfloat16."""

import torch
import transformers as hf
from torch import nn

from benchmarks.models import LLAMAS, First
from toolchain.generation import Step, TransformersModel

DECODED_POSITION = 128


class Residual(nn.Module):
    """A block of a diffusion model's decoder."""

    def __init__(self, channels):
        super().__init__()
        self.body = nn.Sequential()
        for _ in range(2):
            self.body.extend([nn.GroupNorm(32, channels), nn.SiLU(), nn.Conv2d(channels, channels, 3, padding=1)])

    def forward(self, x):
        return x + self.body(x)


class Decode(nn.Module):
    """Scores the token after `DECODED_POSITION` others. That count is an input, so every call does the same work."""

    def __init__(self, model, room):
        super().__init__()
        self.model, self.room = TransformersModel(model), room
        self.model(_tokens(1, DECODED_POSITION), Step(room, torch.tensor(0), DECODED_POSITION))

    def forward(self, input_ids, seen):
        return self.model(input_ids, Step(self.room, seen, 1))


class Attention(nn.Module):
    def __init__(self, causal):
        super().__init__()
        self.causal = causal

    def forward(self, q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)


def _tokens(*shape):
    return torch.randint(1000, 20000, shape)


def _llama(name, **changes):
    return hf.AutoModelForCausalLM.from_config(hf.LlamaConfig(**LLAMAS[name] | changes), dtype=torch.bfloat16).eval()


def _last_scores(model, tokens):
    return First(model, "input_ids", use_cache=False, logits_to_keep=1), (_tokens(1, tokens),)


def _decode(name, room):
    return Decode(_llama(name), room), (_tokens(1, 1), torch.tensor(DECODED_POSITION))


def _image(name):
    import timm

    return timm.create_model(name), (torch.randn(64, 3, 224, 224),)


def _attention(*shape, causal):
    return Attention(causal), tuple(torch.randn(shape) for _ in "qkv")


def _moe(tokens):
    sizes = {"vocab_size": 32000, "hidden_size": 2048, "num_hidden_layers": 2, "moe_intermediate_size": 768}
    config = hf.Qwen3MoeConfig(**sizes, num_experts=64, num_experts_per_tok=4)
    return _last_scores(hf.Qwen3MoeForCausalLM(config), tokens)


def _bert_large():
    config = hf.BertConfig(hidden_size=1024, num_hidden_layers=24, num_attention_heads=16, intermediate_size=4096)
    mask = (torch.arange(512) < torch.randint(64, 513, (32, 1))).long()
    return First(hf.BertModel(config), "input_ids", "attention_mask"), (_tokens(32, 512), mask)


def _vae():
    layers = [nn.Conv2d(4, 512, 3, padding=1)]
    for wide, narrow in ((512, 512), (512, 256), (256, 128)):
        layers += [Residual(wide), Residual(wide), nn.Upsample(scale_factor=2.0), nn.Conv2d(wide, narrow, 3, padding=1)]
    return nn.Sequential(*layers, Residual(128), nn.Conv2d(128, 3, 3, padding=1)), (torch.randn(1, 4, 64, 64),)


GROUPS = {
    "dense": {
        "bert_large": _bert_large,
        "convnext": lambda: _image("convnext_tiny"),
        "vit": lambda: _image("vit_base_patch16_224"),
        "mobilenet": lambda: _image("mobilenetv3_large_100"),
        "vae": _vae,
        "llama1b_prefill": lambda: _last_scores(_llama("llama1b"), 4096),
        "llama1b_decode_256": lambda: _decode("llama1b", 256),
        "llama1b_decode_8k": lambda: _decode("llama1b", 8192),
        "llama8b_decode": lambda: _decode("llama8b", 1024),
    },
    "experts": {"moe_1": lambda: _moe(1), "moe_1024": lambda: _moe(1024)},
    "kernels": {
        "gemm": lambda: (nn.Linear(8192, 8192, bias=False), (torch.randn(8192, 8192),)),
        "attention_causal": lambda: _attention(2, 32, 8192, 128, causal=True),
        "attention_full": lambda: _attention(4, 24, 4096, 64, causal=False),
    },
}
WORKLOADS = {name: workload for group in GROUPS.values() for name, workload in group.items()}


def llama_functions(name, tokens, device="cuda", **changes):
    """Decoding one token and reading a prompt of `tokens`, as (module, args) that share one model's weights."""
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        model = _llama(name, **changes)
        decode = Decode(model, 1024), (_tokens(1, 1), torch.tensor(DECODED_POSITION))
        functions = {"decode": decode, "prefill": _last_scores(model, tokens)}
    return {function: (module.eval(), args) for function, (module, args) in functions.items()}


def make(name, device="cuda"):
    torch.manual_seed(0)
    with torch.device(device), torch.no_grad():
        module, args = WORKLOADS[name]()
    return module.eval().bfloat16(), tuple(arg.bfloat16() if arg.is_floating_point() else arg for arg in args)
