"""Small random models of transformers, whose greedy tokens must equal those of their own `generate`.

    python -m tests.generation.architectures [--device cuda] [--batch N] [NAME...]

A NAME is a model class, such as LlamaForCausalLM; it need not be listed here.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import toolchain
from tests.frontend.architectures import small_model

NEW_TOKENS, CONTEXT = 12, 300
MAMBA = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 12}
LINEAR = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 4}

ARCHITECTURES = {
    # Full attention
    "GPT2LMHeadModel": {},
    "GPTNeoXForCausalLM": {},
    "GPTJForCausalLM": {},
    "GPTBigCodeForCausalLM": {},
    "OPTForCausalLM": {},
    "BloomForCausalLM": {},
    "FalconForCausalLM": {},
    "LlamaForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "PhiForCausalLM": {},
    "Phi3ForCausalLM": {},
    "Olmo2ForCausalLM": {},
    # Sliding and mixed attention
    "MistralForCausalLM": {},
    "Gemma2ForCausalLM": {},
    "Gemma3ForCausalLM": {"layer_types": ["sliding_attention", "full_attention"]},
    "Cohere2ForCausalLM": {"layer_types": ["sliding_attention", "full_attention"]},
    # Experts
    "MixtralForCausalLM": {},
    "Qwen3MoeForCausalLM": {},
    "GptOssForCausalLM": {},
    "Llama4ForCausalLM": {"attention_chunk_size": 8, "intermediate_size_mlp": 48},
    "DeepseekV3ForCausalLM": LATENT
    | {"num_key_value_heads": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1},
    # State-space and other recurrent layers
    "MambaForCausalLM": {},
    "Mamba2ForCausalLM": {"head_dim": 16, "n_groups": 1, "state_size": 8, "chunk_size": 16},
    "JambaForCausalLM": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "BambaForCausalLM": MAMBA | {"attn_layer_indices": [1]},
    "FalconH1ForCausalLM": MAMBA | {"mamba_d_ssm": 64},
    "Lfm2ForCausalLM": {"layer_types": ["conv", "full_attention"]},
    "Qwen3NextForCausalLM": LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    # Encoder-decoders
    "T5ForConditionalGeneration": {"decoder_start_token_id": 0},
    "BartForConditionalGeneration": {},
    "MarianMTModel": {"decoder_vocab_size": 200},
    "PegasusForConditionalGeneration": {},
    "M2M100ForConditionalGeneration": {},
}


def greedy_tokens(model, prompt, count=NEW_TOKENS, **options):
    """The new tokens that transformers gives for one prompt alone."""
    ids = torch.tensor([prompt])
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": count, "do_sample": False, "num_beams": 1}
    return model.generate(ids, **options)[0, 1 if model.config.is_encoder_decoder else len(prompt) :].tolist()


def check(name, device="cpu", batch=1):
    model = small_model(name, ARCHITECTURES.get(name, {}))
    generator = torch.Generator().manual_seed(1)
    prompts = [torch.randint(5, 190, (length,), generator=generator).tolist() for length in (70, 1, 9, 2)]
    with tempfile.TemporaryDirectory() as folder:
        path = toolchain.build(
            model, Path(folder, "m.tc"), task="generate", context=CONTEXT, batch=batch, device=device
        )
        with toolchain.load(path) as loaded:
            assert loaded.generate(prompts, NEW_TOKENS).tokens == [greedy_tokens(model, prompt) for prompt in prompts]
        assert toolchain.verify(model, path, trials=0, tolerance=1e-3).passed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--batch", type=int, default=1)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    failures = 0
    for name in options.names:
        start, outcome = time.perf_counter(), "ok"
        try:
            check(name, options.device, options.batch)
        except Exception as error:
            outcome, failures = f"{type(error).__name__}: {error}", failures + 1
        print(f"{name:36} {time.perf_counter() - start:5.1f} s  {outcome:.500}", flush=True)
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
