"""Checks in eager that a model of transformers gives the same logits through tc's caches as with no cache.

A model may read its cache in ways that tc's stand-in does not serve. This turns such a wrong result into a refusal.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch

from toolchain.compiler.closeness import compare
from toolchain.errors import UnsupportedError
from toolchain.generation import LanguageModel, RecurrentState, TransformersModel
from toolchain.generation.functions import Functions

_TOKENS, _CONTEXT, _PADDING = 12, 20, 3
_RECURRENT_CHUNK = 64


class _Check:
    def __init__(self, model: LanguageModel) -> None:
        assert isinstance(model.module, TransformersModel)
        self.model, self.module = model, model.module
        self.source = self.module.probe_source() if model.encoder else None
        self.tokens = torch.arange(_TOKENS, device=self.module.model.device)[None] * 5 % 13 + 3
        self.wanted = self.module.plain_logits(self.tokens, self.source)[0].float()
        is_half = any(x.element_size() < 4 for x in self.module.parameters() if x.is_floating_point())
        self.tolerance = 0.2 if is_half else 2e-3

    def states_after(self, counts: Sequence[int], padded: bool = False) -> list[torch.Tensor] | None:
        """Feeds the tokens in calls of these sizes. Returns the recurrent states, or None if any logits were wrong."""
        functions, zero = Functions(self.model, _CONTEXT, 2 if padded else 1), self.tokens.new_zeros(())
        padding = _PADDING if padded and self.source is None else 0
        row = (zero + 1, zero + padding) if padded else ()
        if self.source is not None:
            functions.encode(self.source, *row[:1])
        done = 0
        for count in counts:
            logits = functions.prefill(self.tokens[:, done : done + count], zero + padding + done, *row)
            done += count
            if not compare(logits[0], self.wanted[done - 1], self.tolerance).passed:
                return None
        return [part.value.clone() for part in self.module.modules() if isinstance(part, RecurrentState)]


def checked_chunks(model: LanguageModel, batch: int) -> LanguageModel:
    """Returns the model with the sizes of call that it computes correctly, or raises if there are none."""
    check = _Check(model)
    is_recurrent = any(isinstance(part, RecurrentState) for part in model.module.modules())
    single, mixed = [1] * (_TOKENS // 2), [2, 3, 1]
    states = check.states_after(single if is_recurrent else [*mixed, 5, 1])
    if states is None:
        raise UnsupportedError("it gives other logits with a cache of a fixed size than with none")
    if batch > 1 and check.states_after(single if is_recurrent else mixed, padded=True) is None:
        raise UnsupportedError("it gives other logits for a prompt that is padded. Build it with --batch 1")
    if not is_recurrent:
        return model
    # Recurrent layers loop in Python, so the number of tokens cannot vary. Some take only one once they have a state.
    chunked = check.states_after(mixed)
    agree = chunked is not None and all(compare(a, b, check.tolerance).passed for a, b in zip(chunked, states))
    return replace(model, chunk=min(model.chunk, _RECURRENT_CHUNK) if agree else 1, only_whole_chunks=True)
