"""Checks in eager that a model of transformers gives the same logits through tc's caches as with no cache.

A model may read its cache in ways that tc's stand-in does not serve. This turns such a wrong result into a refusal.
"""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from toolchain.compiler.closeness import compare
from toolchain.compiler.pytorch.fakes import is_wrapper
from toolchain.errors import UnsupportedError
from toolchain.generation import LanguageModel, RecurrentState, TransformersModel
from toolchain.generation.functions import Functions

_TOKENS = 12
_SMALLEST_ADVISED = 24  # context
_RECURRENT_CHUNK = 64


class _Check:
    def __init__(self, model: LanguageModel) -> None:
        assert isinstance(model.module, TransformersModel)
        self.model, self.module = model, model.module
        self.source = self.module.probe_source() if model.encoder else None
        self.tokens = torch.arange(_TOKENS, device=self.module.model.device)[None] * 5 % 13 + 3
        self.wanted = self.module.plain_logits(self.tokens, self.source)[0].float()
        # A quantiser's subclass may round the activations, where the least difference can become a whole step.
        floats = (x for x in self.module.parameters() if x.is_floating_point())
        self.tolerance = 0.2 if any(x.element_size() < 4 or is_wrapper(x) for x in floats) else 2e-3

    def states_after(self, context: int, counts: Sequence[int], padded: bool = False) -> list[torch.Tensor] | None:
        """Feeds the tokens in calls of these sizes. Returns the recurrent states, or None if any logits were wrong.

        With padding, the tokens lie in the last slots of the cache.
        """
        functions, zero = Functions(self.model, context, 2 if padded else 1), self.tokens.new_zeros(())
        padding = context - sum(counts) if padded and self.source is None else 0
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

    def ignores_later_positions(self, context: int) -> bool:
        """Whether the logits of the first tokens stay the same when the last token is at the end of the context."""
        if self.source is not None or "position_ids" not in self.module.accepted:
            return True
        positions = self.tokens.new_tensor([[*range(_TOKENS - 1), context - 1]])
        given = {"position_ids": positions, "attention_mask": torch.ones_like(positions)}
        logits = self.module.model(self.tokens, **given, use_cache=False, return_dict=True).logits
        return compare(logits[0, :-1].float(), self.wanted[:-1], self.tolerance).passed


def _require(is_right: Callable[[int], bool], context: int, fault: str, *ways_out: str) -> None:
    """`is_right` takes a context. The refusal gives the largest for which it holds."""
    if is_right(context):
        return
    smaller = range(_SMALLEST_ADVISED, context)
    if smaller and is_right(smaller[0]):
        largest = smaller[bisect.bisect(smaller, False, key=lambda size: not is_right(size)) - 1]
        ways_out = (*ways_out, f"--context {largest} or less")
    raise UnsupportedError(f"{fault}. Build it with {', or with '.join(ways_out)}" if ways_out else fault)


def checked_chunks(model: LanguageModel, context: int, batch: int) -> LanguageModel:
    """Returns the model with the sizes of call that it computes correctly, or raises if there are none."""
    check, context = _Check(model), max(context, _TOKENS)
    is_recurrent = any(isinstance(part, RecurrentState) for part in model.module.modules())
    single, mixed = [1] * (_TOKENS // 2), [2, 3, 1]
    counts = single if is_recurrent else [*mixed, 5, 1]
    _require(
        check.ignores_later_positions,
        context,
        "it encodes a token's position by the length of the whole text, so a long text outdates the cache",
    )
    _require(
        lambda size: check.states_after(size, counts) is not None,
        context,
        "it gives other logits with a cache of a fixed size than with none",
    )
    if batch > 1:
        _require(
            lambda size: check.states_after(size, counts, padded=True) is not None,
            context,
            "it gives other logits for a prompt that is padded",
            "--batch 1",
        )
    if not is_recurrent:
        return model
    # Recurrent layers loop in Python, so the number of tokens cannot vary. Some take only one once they have a state.
    states, chunked = (check.states_after(_TOKENS, sizes) for sizes in (single, mixed))
    agree = states and chunked and all(compare(a, b, check.tolerance).passed for a, b in zip(chunked, states))
    return replace(model, chunk=min(model.chunk, _RECURRENT_CHUNK) if agree else 1, only_whole_chunks=True)
