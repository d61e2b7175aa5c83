"""Example inputs that suit a Hugging Face model."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import torch

from toolchain.compiler.sources.huggingface.images import image_size
from toolchain.compiler.sources.huggingface.sentence_embedding import SentenceEmbedding
from toolchain.compiler.sources.huggingface.tokenizer_inputs import example_value, find_default
from toolchain.compiler.sources.huggingface.wrapper import Inputs, Pretrained
from toolchain.compiler.sources.input_specs import DynamicSpec, Example, InputSpec, example_for, unknown_input
from toolchain.errors import BuildError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_TOKENS, _DECODER_TOKENS, _PIXELS, _SAMPLES, _FRAMES = 128, 16, 224, 16000, 200
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_EMPTY: Mapping[str, Any] = MappingProxyType({})


def _setting(config: PreTrainedConfig, *names: str, default: Any = None) -> Any:
    """Returns the first of those settings that the configuration has."""
    return next((value for name in names if (value := getattr(config, name, None)) is not None), default)


def _token_ids(config: PreTrainedConfig, length: int, generator: torch.Generator) -> torch.Tensor:
    positions = _setting(config, "max_position_embeddings", "max_target_positions", default=-1)
    length = min(length, positions - 2) if positions > 2 else length  # some models start counting at 2
    size = _setting(config, "vocab_size", default=2)
    return torch.randint(size // 8, max(size // 2, 1), (1, length), generator=generator)


def _pixel_shape(config: PreTrainedConfig, preprocessing: Mapping[str, Any]) -> tuple[int, ...]:
    vision = _setting(config, "vision_config", "encoder", default=config)
    size = image_size(dict(preprocessing)) or _setting(vision, "image_size", default=_PIXELS)
    frames = [vision.num_frames] if getattr(vision, "num_frames", None) else []
    channels = _setting(vision, "num_channels", default=preprocessing.get("num_channels", 3))
    return (1, *frames, channels, *((size, size) if isinstance(size, int) else size))


def _waveform_shape(config: PreTrainedConfig) -> tuple[int, ...]:
    if hasattr(config, "codebook_size"):  # an audio codec
        return 1, getattr(config, "audio_channels", 1), _SAMPLES
    if hasattr(config, "num_mel_bins") and hasattr(config, "max_length"):  # a spectrogram, under a waveform's name
        return 1, config.max_length, config.num_mel_bins
    return 1, _SAMPLES


def _spectrogram_shape(config: PreTrainedConfig) -> tuple[int, ...]:
    width = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
    return (1, width, 2 * config.max_source_positions) if config.model_type == "whisper" else (1, _FRAMES, width)


def example_inputs(model: PreTrainedModel, preprocessing: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Returns the inputs that the model cannot do without, and its attention mask."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)
    main = model.main_input_name if model.main_input_name in accepted else next(iter(accepted))
    text_and_image = hasattr(config, "vision_config") and hasattr(config, "text_config") and not model.can_generate()
    found = {}
    if main == "input_ids" or (text_and_image and "input_ids" in accepted):
        found["input_ids"] = _token_ids(_setting(config, "text_config", default=config), _TOKENS, generator)
        if "attention_mask" in accepted:
            found["attention_mask"] = torch.ones_like(found["input_ids"])
    if main == "pixel_values" or (text_and_image and "pixel_values" in accepted):
        found["pixel_values"] = torch.randn(_pixel_shape(config, preprocessing), generator=generator)
    if main in ("input_values", "inputs"):
        found[main] = torch.randn(_waveform_shape(config), generator=generator)
    if main == "input_features":
        found[main] = torch.randn(_spectrogram_shape(config), generator=generator)
    makes_decoder_input = "ForSequenceClassification" in type(model).__name__ or "Question" in type(model).__name__
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted and not makes_decoder_input:
        found["decoder_input_ids"] = _token_ids(_setting(config, "decoder", default=config), _DECODER_TOKENS, generator)
    return found


def example_of(
    model: PreTrainedModel,
    specs: Sequence[InputSpec] = (),
    preprocessing: Mapping[str, Any] = _EMPTY,
    from_tokenizer: Mapping[str, tuple[int, ...]] = _EMPTY,
    embedding: SentenceEmbedding | None = None,
    missing: Collection[str] = (),
) -> Example:
    """Wraps the model, with an example call. The tokenizer's other inputs come last, unless `specs` places them."""
    usual = example_inputs(model, preprocessing)
    extra = {name: shape for name, shape in from_tokenizer.items() if name not in usual and "input_ids" in usual}
    parameters = inspect.signature(model.forward).parameters
    accepted = [*(name for name, p in parameters.items() if p.kind is not p.VAR_KEYWORD), *extra]
    for spec in specs:
        if spec.input not in accepted:
            raise unknown_input("--input", spec.input, accepted)
    found = _with_specs(usual, specs, (*_PER_TOKEN, *extra))
    if not found:
        raise BuildError(f"tc knows no example for a {type(model).__name__}; give {model.main_input_name} with --input")
    if "ForSequenceClassification" in type(model).__name__ and getattr(model.config, "is_encoder_decoder", False):
        found["input_ids"][:, -1] = model.config.eos_token_id  # these classify from the end-of-sequence token
    for config in (model.config, *(getattr(module, "config", None) for module in model.modules())):
        if config is not None and getattr(config, "use_cache", None):
            config.use_cache = False
    model.eval()
    defaults = _add_tokenizer_inputs(model, found, extra)
    wrapper = Pretrained(model, Inputs(list(found), defaults), embedding, missing)
    return Example(wrapper.eval(), tuple(found.values()), {})


def _with_specs(
    usual: Mapping[str, torch.Tensor], specs: Sequence[InputSpec], per_token: Collection[str]
) -> dict[str, torch.Tensor]:
    """Inputs that `specs` does not mention follow those that it does, in batch size and in length."""
    given = {spec.input: spec for spec in specs}
    tokens = next((spec.shape[:2] for spec in specs if spec.input in per_token), None)
    batch = next((spec.shape[:1] for spec in specs if spec.shape), (1,))
    found = dict(usual)
    for name in (*usual, *given):
        is_integer = name in per_token or name.endswith(("_ids", "mask"))
        old = found.get(name, torch.zeros(0, dtype=torch.int64 if is_integer else torch.float32))
        shape = tokens if tokens and name in per_token else (*batch, *old.shape[1:])
        if name in given or shape != old.shape:
            found[name] = example_for(given.get(name, InputSpec(name, shape, None)), old)
    return found


def _add_tokenizer_inputs(
    model: PreTrainedModel, found: dict[str, torch.Tensor], extra: Mapping[str, tuple[int, ...]]
) -> dict[str, int]:
    """Adds examples of the `extra` inputs to `found`, and returns the default of each that a call may leave out."""
    required = {name: x for name, x in found.items() if name not in extra}
    defaults = {}
    for name, token_shape in extra.items():
        example = example_value(model, name, (*required["input_ids"].shape, *token_shape))
        default = find_default(model, required, name, example)
        if default is not None:
            defaults[name] = default
            if name not in found or found[name].shape == example.shape:
                found[name] = example.to(found.get(name, example).dtype)
        elif name not in found:
            warnings.warn(
                f"the tokenizer also gives {name}, but no value of it equals leaving it out, so it cannot be an "
                f"optional input. To make it a required one, add --input {name}={'x'.join(map(str, example.shape))}",
                stacklevel=1,
            )
    return defaults


def with_shared_dimensions(example: Example, specs: Sequence[DynamicSpec]) -> list[DynamicSpec]:
    """Extends `specs`: all inputs share their batch size, and those that go with the token ids their length."""
    assert isinstance(example.module, Pretrained)
    leaves, per_token = example.leaves(), (*_PER_TOKEN, *example.module.inputs.defaults)
    specs = [replace(s, dim=s.dim % leaves[s.input].dim()) if s.input in leaves and s.dim < 0 else s for s in specs]
    found = {(spec.input, spec.dim): spec for spec in specs}
    for spec in specs:
        for name in leaves:
            if spec.dim == 0 or (spec.dim == 1 and spec.input in per_token and name in per_token):
                found.setdefault((name, spec.dim), replace(spec, input=name))
    return [*specs, *(spec for spec in found.values() if spec not in specs)]
