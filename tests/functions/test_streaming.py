"""A build converts a checkpoint's weights one at a time, and gives what converting them all first would."""

import pytest
import torch

import toolchain
from toolchain.compiler.pytorch.deferred_casts import DeferredCasts


def test_a_deferred_cast_is_converted_when_it_is_read_or_written():
    source = torch.randn(1 << 10, 1 << 9).bfloat16()
    with DeferredCasts() as casts:
        weight = source.float()
        casts.is_deferring = False
        assert casts.source_of(weight[3]).data_ptr() == source[3].data_ptr()
        assert torch.equal(weight.t()[5] + 1, source[:, 5].float() + 1)
        weight.mul_(2)
    assert casts.source_of(weight) is None and torch.equal(weight, source.float() * 2)


@pytest.mark.parametrize(("stored", "dtype"), [(torch.bfloat16, "float32"), (torch.float32, "bfloat16")])
def test_a_converted_checkpoint_matches_the_library(stored, dtype, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=1024, hidden_size=512, intermediate_size=512, num_hidden_layers=1, num_attention_heads=4
    )
    transformers.LlamaForCausalLM(config).to(stored).save_pretrained(tmp_path / "llama")
    source = f"hf:{tmp_path / 'llama'}"
    path = toolchain.build(source, tmp_path / "m.tc", inputs="input_ids=1x4", dtype=dtype)
    assert toolchain.verify(source, path, dtype=dtype, trials=1).passed
