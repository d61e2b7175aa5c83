"""From logits to the next token. `history` is [batch, slots], and negative where it holds no token of the text."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from toolchain.generation.language_model import Rules


def _without(logits: Tensor, tokens: Sequence[int], when: Tensor | None = None) -> Tensor:
    if not tokens:
        return logits
    banned = torch.isin(
        torch.arange(logits.shape[-1], device=logits.device), logits.new_tensor(tokens, dtype=torch.int64)
    )
    return logits.masked_fill(banned if when is None else banned & when, -math.inf)


def _marked(tokens: Tensor, vocabulary: int) -> Tensor:
    """Returns bool[batch, vocabulary]: which tokens occur in each row."""
    marks = tokens.new_zeros((tokens.shape[0], vocabulary + 1), dtype=torch.bool)
    return marks.scatter(1, tokens.where((tokens >= 0) & (tokens < vocabulary), vocabulary), True)[:, :vocabulary]


def _repeating(history: Tensor, end: Tensor, size: int) -> Tensor:
    """Returns the tokens that have followed the text's last `size - 1` tokens before, and -1 elsewhere."""
    starts = history.shape[1] - size + 1
    followers = history[:, size - 1 :]
    for k in range(size - 1):
        last = history.index_select(1, (end - size + 1 + k).clamp(min=0)[None])
        followers = followers.where((history[:, k : k + starts] == last) & (last >= 0), -1)
    return followers


def limited(
    logits: Tensor, history: Tensor, end: Tensor, new: Tensor, rules: Rules, stop_tokens: Sequence[int]
) -> Tensor:
    """Applies the rules. The text ends before the slot `end`, and `new` of its tokens were generated."""
    vocabulary = logits.shape[-1]
    if rules.repetition_penalty != 1:
        lowered = torch.where(logits < 0, logits * rules.repetition_penalty, logits / rules.repetition_penalty)
        logits = lowered.where(_marked(history, vocabulary), logits)
    if 0 < rules.no_repeat_ngram_size <= history.shape[1]:
        logits = logits.masked_fill(
            _marked(_repeating(history, end, rules.no_repeat_ngram_size), vocabulary), -math.inf
        )
    length = (history >= 0).sum(1, keepdim=True)
    if rules.min_length or rules.min_new_tokens:
        logits = _without(logits, stop_tokens, (length < rules.min_length) | (new < rules.min_new_tokens))
    if rules.forced_bos_token_id is not None:
        is_other = torch.arange(vocabulary, device=logits.device) != rules.forced_bos_token_id
        logits = logits.masked_fill(is_other & (length == 1), -math.inf)
    return _without(_without(logits, rules.suppress_tokens), rules.begin_suppress_tokens, new == 0)


def sampled(logits: Tensor, temperature: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Draws a token for each row. Only the `top_k` likeliest can come, and of those the fewest that hold `top_p`."""
    ordered, tokens = logits.sort(dim=-1, descending=True)
    vocabulary = logits.shape[-1]
    lowest = ordered.index_select(1, top_k.where(top_k > 0, vocabulary).clamp(max=vocabulary)[None] - 1)
    gaps = ordered - ordered[:, :1]
    sums = (gaps / temperature).where(gaps < 0, 0).exp().where(ordered >= lowest, 0).cumsum(-1)
    last = (sums < top_p * sums[:, -1:]).sum(-1, keepdim=True).clamp(max=vocabulary - 1)
    place = torch.rand_like(lowest) * sums.gather(1, last)
    return tokens.gather(1, (sums <= place).sum(-1, keepdim=True).minimum(last))[:, 0]
