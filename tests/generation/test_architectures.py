"""One model of each kind. `python -m tests.generation.architectures` runs them all."""

import pytest
import torch
import transformers

import toolchain
from tests.cuda.conftest import driver, fake_driver  # noqa: F401
from tests.frontend.architectures import small_model
from tests.generation.architectures import ARCHITECTURES, check, greedy_tokens
from toolchain.compiler.sources.generation.load import load_language_model
from toolchain.errors import BuildError, UnsupportedError

KINDS = ("Gemma3ForCausalLM", "MixtralForCausalLM", "MambaForCausalLM", "Lfm2ForCausalLM", "T5ForConditionalGeneration")


@pytest.mark.parametrize("name", KINDS)
def test_greedy_tokens_equal_those_of_transformers(name, device):
    check(name, device, batch=1 + KINDS.index(name) % 2 * 2)


def test_the_models_own_options_apply(tmp_path):
    model = small_model("BartForConditionalGeneration", {})
    prompts = [[5, 9, 70, 33], [8, 8]]
    plain = [greedy_tokens(model, prompt) for prompt in prompts]
    model.generation_config.update(
        repetition_penalty=1.05,
        no_repeat_ngram_size=2,
        forced_bos_token_id=11,
        min_length=5,
        suppress_tokens=[plain[0][2]],
        bad_words_ids=[[plain[1][0]]],
    )
    wanted = [greedy_tokens(model, prompt, 30) for prompt in prompts]
    assert wanted[0][:12] != plain[0]
    with toolchain.load(toolchain.build(model, tmp_path / "m.tc", task="generate", context=40, batch=2)) as loaded:
        assert loaded.generate(prompts, 30).tokens == wanted


def test_a_context_beyond_the_learned_positions_is_refused(tmp_path):
    with pytest.raises(BuildError, match="--context is at most 1024"):
        toolchain.build(small_model("GPT2LMHeadModel", {}), tmp_path / "m.tc", task="generate", context=1025)


def test_a_model_with_no_head_is_refused(tmp_path):
    with pytest.raises(BuildError, match="language-model head"):
        toolchain.build(small_model("LlamaModel", {}), tmp_path / "m.tc", task="generate")


def test_a_model_that_misreads_the_cache_is_refused(tmp_path):
    class Forgetful(transformers.LlamaForCausalLM):
        def forward(self, input_ids, position_ids=None, past_key_values=None, **options):
            start = torch.arange(input_ids.shape[1])[None]
            return super().forward(input_ids, position_ids=start, past_key_values=past_key_values, **options)

    model = small_model("LlamaForCausalLM", ARCHITECTURES["LlamaForCausalLM"])
    model.__class__ = Forgetful
    with pytest.raises(UnsupportedError, match="other logits with a cache"):
        toolchain.build(model, tmp_path / "m.tc", task="generate", context=32)


LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
ONLY_IN_A_SMALL_CONTEXT = {
    "GPTNeoForCausalLM": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
        "window_size": 64,
    },
    "Phi3ForCausalLM": {
        "original_max_position_embeddings": 64,
        "rope_parameters": LONG_ROPE | {"original_max_position_embeddings": 64},
    },
    "Llama4ForCausalLM": ARCHITECTURES["Llama4ForCausalLM"]
    | {"floor_scale": 65, "attn_scale": 1.0, "no_rope_layers": [1, 0]},
}


@pytest.mark.parametrize("name", ONLY_IN_A_SMALL_CONTEXT)
def test_a_model_that_is_right_only_in_a_small_context_is_refused_with_that_size(name):
    model = small_model(name, ONLY_IN_A_SMALL_CONTEXT[name])
    with pytest.raises(UnsupportedError, match="--context 64 or less"):
        load_language_model(model, 200, 2, None)
    assert load_language_model(model, 64, 2, None).context == 64


def test_the_kernels_for_a_gpu_generate_the_same_tokens(driver, tmp_path):  # noqa: F811
    model = small_model("MistralForCausalLM", {"num_hidden_layers": 1})
    prompts = [list(range(5, 25)), [9]]
    path = toolchain.build(model, tmp_path / "m.tc", task="generate", context=600, batch=2, arch="sm_90")
    assert toolchain.inspect(path).findings == []
    with toolchain.load(path) as loaded:
        wanted = [greedy_tokens(model, prompt, 3) for prompt in prompts]
        assert loaded.generate(prompts, 3).tokens == loaded.generate(prompts, 3, 1.0, top_k=1).tokens == wanted
