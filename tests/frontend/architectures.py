"""Architectures from transformers at small random sizes, compiled with no fallback and compared with eager.

    python -m tests.frontend.architectures [--evaluate] [--dynamic] [--device cuda] [NAME...]

A NAME is a model class, such as BertModel; it need not be listed here. Each model is called as an `hf:` source is.
"""

import argparse
import dataclasses
import inspect
import sys
import tempfile
import warnings
from pathlib import Path

import torch
import transformers
from torch.utils import _pytree as pytree

import toolchain
from tests.frontend.reference import Evaluated
from toolchain.compiler.export.examples import resized
from toolchain.compiler.sources.huggingface.examples import example_inputs, example_of
from toolchain.compiler.sources.input_specs import DynamicSpec, InputSpec
from toolchain.compiler.sources.load import export_example

TOLERANCE = 1e-4  # relative L2 error

# Applied wherever a configuration has a number under one of these names.
SMALL = {
    32: "hidden_size d_model n_embd dim embedding_size emb_dim embed_dim projection_dim pooler_hidden_size "
    "true_hidden_size intra_bottleneck_size word_embed_proj_dim output_hidden_size input_embedding_size",
    48: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim n_inner hidden_dim d_inner ffn_hidden_size "
    "moe_intermediate_size shared_expert_intermediate_size dff",
    2: "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers num_decoder_layers "
    "num_encoder_layers num_key_value_heads num_experts_per_tok",
    4: "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads "
    "num_local_experts num_experts n_routed_experts rotary_dim num_conv_pos_embedding_groups",
    8: "head_dim d_kv d_head sliding_window num_conv_pos_embeddings",
    200: "vocab_size",
}
WAVE = {"conv_dim": (16, 16, 16), "conv_stride": (5, 4, 2), "conv_kernel": (10, 3, 2)}
PATCHES = {"image_size": 32, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 16, 24, 32], "depths": [1, 1, 1, 1]}
TOWERS = {"vision_config": PATCHES}
FIXED_LENGTH = {"MambaForCausalLM"}  # a Python loop over the tokens, which export unrolls

ARCHITECTURES = {
    # Text encoders
    "BertForMaskedLM": {},
    "RobertaForSequenceClassification": {},
    "DistilBertForQuestionAnswering": {},
    "AlbertModel": {},
    "ElectraForTokenClassification": {},
    "MPNetModel": {},
    "DebertaV2Model": {"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
    "MobileBertModel": {},
    "ModernBertModel": {"local_attention": 8},
    "ConvBertModel": {},
    "RoFormerModel": {},
    "BigBirdModel": {},
    "FNetModel": {},
    "XLNetModel": {},
    "EsmModel": {"vocab_size": 33, "position_embedding_type": "rotary", "pad_token_id": 1},
    # Decoders
    "GPT2LMHeadModel": {},
    "GPTNeoXForCausalLM": {},
    "GPTJForCausalLM": {},
    "OPTForCausalLM": {},
    "BloomForCausalLM": {},
    "FalconForCausalLM": {},
    "LlamaForCausalLM": {},
    "MistralForCausalLM": {},
    "Qwen3ForCausalLM": {},
    "Gemma2ForCausalLM": {},
    "Phi3ForCausalLM": {},
    "MixtralForCausalLM": {},
    "GptOssForCausalLM": {},
    "Llama4ForCausalLM": {},
    "MambaForCausalLM": {},
    # Encoder-decoders
    "T5ForConditionalGeneration": {},
    "BartForConditionalGeneration": {},
    "MarianMTModel": {"decoder_vocab_size": 200},
    "M2M100Model": {},
    # Vision
    "ViTForImageClassification": PATCHES,
    "DeiTModel": PATCHES,
    "BeitModel": PATCHES | {"use_relative_position_bias": True},
    "Dinov2Model": PATCHES,
    "SwinModel": {"image_size": 32, "embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "window_size": 4},
    "ResNetForImageClassification": STAGES,
    "RegNetModel": STAGES | {"groups_width": 8},
    "ConvNextV2Model": STAGES,
    "MobileNetV2Model": {"depth_multiplier": 0.25},
    "EfficientNetModel": {"width_coefficient": 0.25, "depth_coefficient": 0.2, "hidden_dim": 320},
    "MobileViTModel": {"hidden_sizes": [8, 8, 8], "neck_hidden_sizes": [8, 8, 8, 8, 16, 16, 32]},
    "SegformerForSemanticSegmentation": STAGES | {"num_attention_heads": [1, 2, 3, 4], "decoder_hidden_size": 16},
    "PoolFormerModel": STAGES,
    "YolosForObjectDetection": {"image_size": [32, 48], "patch_size": 8, "num_detection_tokens": 5},
    "VideoMAEModel": PATCHES | {"num_frames": 4},
    "CLIPModel": TOWERS,
    "SiglipModel": TOWERS,
    # Audio
    "WhisperForConditionalGeneration": {"max_source_positions": 30, "num_mel_bins": 16},
    "Wav2Vec2ForCTC": WAVE,
    "HubertModel": WAVE,
    "WavLMModel": WAVE,
    "Wav2Vec2ConformerModel": WAVE,
    "ASTForAudioClassification": {"max_length": 48, "num_mel_bins": 32},
    "Speech2TextModel": {"conv_channels": 16},
    "Data2VecAudioModel": WAVE,
}


def _shrunk(config_class, overrides):
    defaults = config_class()
    fields = {field.name for field in dataclasses.fields(config_class)}
    settings = {}
    for value, names in SMALL.items():
        settings |= {n: value for n in names.split() if n in fields and type(getattr(defaults, n, None)) is int}
    for name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id", "cls_token_id"):
        if isinstance(getattr(defaults, name, None), int) and getattr(defaults, name) >= 200:
            settings[name] = 1
    for name in config_class.sub_configs:
        if (part := getattr(defaults, name, None)) is not None:
            settings[name] = _shrunk(type(part), overrides.get(name, {}))
            settings[name] |= {} if name.endswith(("text_config", "vision_config")) else {"model_type": part.model_type}
    return settings | {name: value for name, value in overrides.items() if name not in config_class.sub_configs}


def small_model(name, overrides):
    """The model with weights that show errors: initial ones hide them behind zeros and tiny scales."""
    torch.manual_seed(0)
    kind = getattr(transformers, name)
    settings = _shrunk(kind.config_class, overrides)
    with torch.device("meta"):
        weights = sum(p.numel() for p in kind(kind.config_class(**settings)).parameters())
    if weights > 1e8:
        raise MemoryError(f"{name} still has {weights} weights; list smaller sizes for it")
    model = kind(kind.config_class(**settings)).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * (parameter[0].numel() ** -0.5 if parameter.dim() > 1 else 0.1)
    return model


def make(name):
    model = small_model(name, ARCHITECTURES.get(name, {}))
    shapes = {key: tuple(x.shape[1:]) for key, x in example_inputs(model, {}).items()}
    smaller = {"input_ids": (11,), "attention_mask": (11,), "decoder_input_ids": (5,)}
    if "input_values" in shapes and shapes["input_values"][-1] == 16000:
        smaller["input_values"] = (*shapes["input_values"][:-1], 800)
    if "pixel_values" in shapes and not any(
        "PatchEmbed" in type(m).__name__ or "VisionEmbed" in type(m).__name__ for m in model.modules()
    ):
        smaller["pixel_values"] = (*shapes["pixel_values"][:-2], 64, 64)
    return example_of(model, [InputSpec(key, (2, *smaller.get(key, shape)), None) for key, shape in shapes.items()])


def _other_inputs(example, batch, tokens):
    found = []
    for name, x in zip(inspect.signature(example.module.forward).parameters, example.args):
        x = resized(x, (batch, tokens) if name in ("input_ids", "attention_mask") else (batch, *x.shape[1:])).clone()
        if name == "attention_mask":
            x[-1, max(tokens - 3, 1) :] = 0
        found.append(
            torch.randn_like(x) if x.is_floating_point() else x if name == "attention_mask" else x.flip(0) + (x > 9)
        )
    return found


def check(name, evaluate=False, dynamic=False, device="cpu"):
    """The largest relative error of any output, on inputs other than the example."""
    example = make(name)
    first = next(iter(example.leaves()))
    any_length = dynamic and first == "input_ids" and name not in FIXED_LENGTH
    specs = [f"{first}:0=batch:1..8"] * dynamic + ["input_ids:1=seq:1..40"] * any_length
    program = export_example(example, list(map(DynamicSpec.parse, specs)))
    worst = 0.0
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        if evaluate:
            compiled = Evaluated(program)
        else:
            compiled = toolchain.load(toolchain.build(program, Path(folder, "m.tc"), device=device))
        for batch, tokens in [(1, 1), (3, 2), (1, 19)] if dynamic else [(2, 11)]:
            args = _other_inputs(example, batch, tokens if any_length else 11)
            results = pytree.tree_leaves(compiled(*(x.to(device) for x in args)))
            for got, want in zip(results, example.module(*args).values(), strict=True):
                assert (got.dtype, got.shape) == (want.dtype, want.shape)
                assert not want.isnan().any(), "eager gives NaN, so the comparison would mean nothing"
                got, want = (x.cpu().double().nan_to_num(1e30, 1e9, -1e9) for x in (got, want))
                worst = max(worst, ((got - want).norm() / want.norm().clamp(min=1e-30)).item())
    return worst


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(ARCHITECTURES))
    parser.add_argument("--evaluate", action="store_true", help="run the front end's graph in PyTorch; build nothing")
    parser.add_argument("--dynamic", action="store_true", help="with a dynamic batch size and number of tokens")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    passed = 0
    for name in options.names:
        try:
            error = check(name, options.evaluate, options.dynamic, options.device)
            verdict, detail = "ok" if error <= TOLERANCE else "WRONG", f"{error:.1e}"
        except Exception as problem:
            verdict, detail = "FAILED", " ".join(f"{type(problem).__name__}: {problem}".split())[:600]
        passed += verdict == "ok"
        print(f"{verdict:7}{name} {detail}", flush=True)
    print(f"{passed} of {len(options.names)} match eager")
    return passed != len(options.names)


if __name__ == "__main__":
    sys.exit(main())
