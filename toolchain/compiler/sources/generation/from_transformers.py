"""Reads what generation needs from a model of transformers: its limits, its special tokens and its options."""

import warnings
from dataclasses import replace
from typing import Any

from torch import nn

from toolchain.artifact.manifest import Speech
from toolchain.compiler.sources.generation.step_check import checked_chunks
from toolchain.errors import BuildError, ToolchainError, UnsupportedError
from toolchain.generation.language_model import Encoder, LanguageModel, Rules
from toolchain.generation.speech import LogMel
from toolchain.generation.transformers_model import TransformersModel

_POSITION_LIMITS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len")
# Options that change the choice of a token, with the value at which they do nothing. tc does not apply them.
_IGNORED_OPTIONS = {
    "encoder_repetition_penalty": 1,
    "encoder_no_repeat_ngram_size": 0,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "guidance_scale": 1,
}


def _limit(config: Any, names: tuple[str, ...]) -> int | None:
    values = (getattr(config, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _has_position_table(model: nn.Module, limit: int) -> bool:
    """Whether a tensor has a row for each position. Some tables start with rows that are never used."""
    named = (*model.named_parameters(), *model.named_buffers())
    return any(x.dim() == 2 and 0 <= len(x) - limit <= 2 and ("pos" in name or "wpe" in name) for name, x in named)


def fitting_context(model: Any, context: int | None, default: int) -> int:
    limit = _limit(model.config.get_text_config(decoder=True), _POSITION_LIMITS)
    if context is None or limit is None or context <= limit:
        return context or min(limit or default, default)
    if _has_position_table(model, limit):
        raise BuildError(
            f"{type(model).__name__} has embeddings for {limit} positions, so --context is at most {limit}"
        )
    warnings.warn(f"{type(model).__name__} was made for {limit} positions, and the context is {context}", stacklevel=1)
    return context


def language_model_of(given: LanguageModel, extractor: Any, context: int, batch: int) -> LanguageModel:
    """What `given` sets besides its module is kept. `extractor` is the feature extractor of a model of speech."""
    model: Any = given.module
    name = type(model).__name__
    if not model.can_generate():
        raise BuildError(f"{name} cannot generate: it needs a language-model head, as a class named ...ForCausalLM has")
    if model.training:
        raise BuildError(f"{name} is in training mode: call model.eval() first")
    options = model.generation_config
    stop_tokens = given.stop_tokens or _tokens(options.eos_token_id)
    try:
        features = _features(model, extractor)
        described = replace(
            given,
            module=TransformersModel(model, features),
            stop_tokens=stop_tokens,
            rules=_rules(options, stop_tokens) if given.rules == Rules() else given.rules,
            encoder=_encoder(model, features, context) if model.config.is_encoder_decoder else None,
        )
        return checked_chunks(described, context, batch)
    except UnsupportedError as error:
        raise UnsupportedError(f"tc cannot make {name} generate: {error}") from error
    except (ToolchainError, MemoryError):
        raise
    except Exception as error:
        raise UnsupportedError(
            f"tc cannot make {name} generate: it fails with a cache of a fixed size ({type(error).__name__}: {error})"
        ) from error


def _tokens(value: int | list[int] | None) -> tuple[int, ...]:
    return (value,) if isinstance(value, int) else tuple(value or ())


def _rules(options: Any, stop_tokens: Any) -> Rules:
    words = options.bad_words_ids or []
    ignored = [name for name, idle in _IGNORED_OPTIONS.items() if getattr(options, name, None) not in (None, idle)]
    if ignored := ignored + ["bad_words_ids of several tokens"] * any(len(word) > 1 for word in words):
        warnings.warn(f"tc does not apply these of the model's generation options: {', '.join(ignored)}", stacklevel=1)
    banned = (word[0] for word in words if len(word) == 1 and word[0] not in stop_tokens)
    return Rules(
        suppress_tokens=(*_tokens(options.suppress_tokens), *banned),
        begin_suppress_tokens=_tokens(options.begin_suppress_tokens),
        repetition_penalty=options.repetition_penalty or 1.0,
        no_repeat_ngram_size=options.no_repeat_ngram_size or 0,
        min_length=0 if options.min_new_tokens else options.min_length or 0,
        min_new_tokens=options.min_new_tokens or 0,
        forced_bos_token_id=options.forced_bos_token_id,
        forced_eos_token_id=min(_tokens(options.forced_eos_token_id), default=None),
    )


def _features(model: Any, extractor: Any) -> LogMel | None:
    import transformers

    if model.main_input_name == "input_ids":
        return None
    if not hasattr(model.config, "num_mel_bins") or not hasattr(model.config, "max_source_positions"):
        raise UnsupportedError(f"it takes {model.main_input_name}, and tc generates from tokens or Whisper's features")
    extractor = extractor or transformers.WhisperFeatureExtractor(model.config.num_mel_bins)
    return LogMel(extractor, 2 * model.config.max_source_positions).to(model.device)  # the encoder halves the frames


def _encoder(model: Any, features: LogMel | None, context: int) -> Encoder:
    options = model.generation_config
    starts = (
        options.decoder_start_token_id,
        getattr(model.config, "decoder_start_token_id", None),
        options.bos_token_id,
    )
    if (start := next((token for token in starts if isinstance(token, int)), None)) is None:
        raise UnsupportedError("its configuration has no decoder_start_token_id")
    if features is None:
        limit = _limit(model.config, ("max_encoder_position_embeddings", "max_position_embeddings"))
        return Encoder((start,), min(limit or context, context))
    languages = tuple(sorted(getattr(options, "lang_to_id", {}).values()))
    forced = [token for _, token in getattr(options, "forced_decoder_ids", None) or [[1, None]] * bool(languages)]
    if (plain := getattr(options, "no_timestamps_token_id", None)) is not None and plain not in forced:
        forced.append(plain)
    detected = languages if forced[:1] == [None] else ()
    speech = Speech(features.rate, features.samples, detected, getattr(options, "prev_sot_token_id", None))
    return Encoder((start, *detected[:1], *(token for token in forced if token is not None)), speech=speech)
