"""Calls a model of transformers, as it is, one `Step` at a time."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from toolchain.errors import UnsupportedError
from toolchain.generation.caches import KeyValueCache
from toolchain.generation.speech import LogMel
from toolchain.generation.step import Step
from toolchain.generation.transformers_cache import TransformersCache

_CACHE_ARGUMENTS = ("cache", "past_key_values", "cache_params")
_PROBED_LENGTHS = (5, 7)


class TransformersModel(nn.Module):
    """Gives a decoder or an encoder-decoder the call `(input_ids, step)`, which returns the last token's logits.

    `features` turns sound into what the encoder takes.
    """

    def __init__(self, model: Any, features: LogMel | None = None) -> None:
        super().__init__()
        self.model, self.features = model, features
        self.accepted = frozenset(inspect.signature(model.forward).parameters)
        self.cache_argument = next((name for name in _CACHE_ARGUMENTS if name in self.accepted), "")
        self.has_encoder = bool(model.config.is_encoder_decoder)
        with torch.no_grad():
            self.encoded = self._encoded(self.probe_source()) if self.has_encoder else None
            short, long = map(self._own_cache, _PROBED_LENGTHS)
        if self.has_encoder:
            self.cross_cache = TransformersCache(short.cross_attention_cache, long.cross_attention_cache, -1)
            self.pair, short, long = short, short.self_attention_cache, long.self_attention_cache
        self.cache = TransformersCache(short, long, _PROBED_LENGTHS[0])
        self.attends = any(isinstance(part, KeyValueCache) for part in self.cache.values())

    def forward(self, input_ids: Tensor, step: Step) -> Tensor:
        cache = self.cache.for_step(step)
        if self.has_encoder:
            arguments = self._decoder_arguments(input_ids, cache, step)
        else:
            arguments = {"input_ids": input_ids, self.cache_argument: cache}
            optional = {"position_ids": step.positions, "cache_position": step.slots, "logits_to_keep": 1}
            arguments |= {name: value for name, value in optional.items() if name in self.accepted}
            arguments |= {"attention_mask": step.unpadded.long()} if self.attends else {}
        logits = self.model(**arguments, use_cache=True, return_dict=True).logits
        self.cache.keep(cache, step)
        return logits[:, -1]

    def encode(self, source: Tensor, step: Step) -> None:
        """Runs the encoder, and takes the cross-attention's keys and values from one call of the decoder."""
        first = source.new_zeros((1, 1), dtype=torch.int64)
        own = self._cache_in(self._plain_call(first, self._encoded(source), use_cache=True)).cross_attention_cache
        for store, layer in zip(self.cross_cache.values(), own.layers, strict=True):
            count = layer.keys.shape[-2]
            room = step.context if self.features is None else count
            store.update(layer.keys, layer.values, Step(room, step.start, count, step.batch, step.row))  # type: ignore[operator]

    def plain_logits(self, input_ids: Tensor, source: Tensor | None = None) -> Tensor:
        """Returns the logits at every position, from one call with no cache."""
        return self._plain_call(input_ids, None if source is None else self._encoded(source), use_cache=False).logits

    def probe_source(self) -> Tensor:
        if self.features is not None:
            return torch.linspace(0, 3000, self.features.samples, device=self.model.device).sin()[None]
        return torch.arange(3, 9, device=self.model.device)[None]

    def _encoded(self, source: Tensor) -> Any:
        given = source if self.features is None else self.features(source).to(self.model.dtype)
        return self.model.get_encoder()(given, return_dict=True)

    def _plain_call(self, input_ids: Tensor, encoded: object, use_cache: bool) -> Any:
        inputs = {"decoder_input_ids": input_ids, "encoder_outputs": encoded} if encoded else {"input_ids": input_ids}
        return self.model(**inputs, use_cache=use_cache, return_dict=True)

    def _cache_in(self, result: Any) -> Any:
        found = next((result[name] for name in _CACHE_ARGUMENTS if result.get(name) is not None), None)
        if not self.cache_argument or not hasattr(found, "get_seq_length"):
            raise UnsupportedError("it does not keep its past in one of transformers' Cache classes")
        return found

    def _own_cache(self, length: int) -> Any:
        input_ids = torch.arange(3, 3 + length, device=self.model.device)[None]
        return self._cache_in(self._plain_call(input_ids, self.encoded, use_cache=True))

    def _decoder_arguments(self, input_ids: Tensor, cache: object, step: Step) -> dict[str, object]:
        assert step.source_lengths is not None and self.encoded is not None
        pair = copy.copy(self.pair)
        pair.self_attention_cache, pair.cross_attention_cache = cache, self.cross_cache.for_step(step, read_only=True)
        pair.is_updated = dict(pair.is_updated)
        keys, hidden = pair.cross_attention_cache.layers[0].keys, self.encoded[0]
        # With its keys in the cache, the decoder reads only the shape of the encoder's result.
        unread = keys.new_zeros((), dtype=hidden.dtype).expand(step.rows, keys.shape[-2], hidden.shape[-1])
        arguments = {"decoder_input_ids": input_ids, self.cache_argument: pair}
        arguments["encoder_outputs"] = type(self.encoded)(last_hidden_state=unread)
        if self.features is None:
            filled = torch.arange(keys.shape[-2], device=keys.device) < step.source_lengths.clamp(min=1)[:, None]
            arguments["attention_mask"] = filled.long()
        return arguments
