"""What tc needs to know of a model to make it generate."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from toolchain.artifact.manifest import Speech


@dataclass(frozen=True)
class Rules:
    """Limits on the next token. They mean what transformers' generation options of the same names do."""

    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | None = None


@dataclass(frozen=True)
class Encoder:
    """The module has a method `encode(source, step)`, which fills the caches of its cross-attention."""

    start_tokens: Sequence[int]  # the decoder's prompt
    longest: int | None = None  # the most tokens in a source; by default the context
    speech: Speech | None = None  # the source is sound, with a fixed number of samples


@dataclass(frozen=True)
class LanguageModel:
    """`module(input_ids, step)` takes int64[rows, count] and a `Step`, and returns the last token's logits.

    tokenizer: a `tokenizers.Tokenizer`, or a tokenizer of transformers, which may have a chat template.
    chunk: the most tokens in one call. With `only_whole_chunks`, a call has either that many or one.
    """

    module: nn.Module
    stop_tokens: Sequence[int] = ()
    tokenizer: Any = None
    rules: Rules = Rules()
    encoder: Encoder | None = None
    chunk: int = 512
    only_whole_chunks: bool = False
