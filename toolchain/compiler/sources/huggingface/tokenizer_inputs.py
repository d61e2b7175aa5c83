"""The inputs that a text model's tokenizer gives besides the ids and the mask, such as `token_type_ids`."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from toolchain.compiler.sources.huggingface.repository import Repository
from toolchain.compiler.sources.huggingface.wrapper import ABSENT, Inputs, Pretrained

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_TOKENIZER_FILES = ("tokenizer_config.json", "tokenizer.json", "vocab.txt", "vocab.json", "spiece.model")
_PROBE_TOKENS = 16


def load_tokenizer(repository: Repository, consequence: str) -> Any:
    """Returns None if the model has no tokenizer. If it cannot be loaded, a warning ends with `consequence`."""
    import transformers

    if not any(map(repository.find, _TOKENIZER_FILES)):  # transformers would make up a tokenizer
        return None
    try:
        return transformers.AutoTokenizer.from_pretrained(repository.name, **repository.options)
    except Exception as error:  # the tokenizers library raises plain Exception
        reason = str(error).strip().partition("\n")[0]
        warnings.warn(f"the tokenizer of {repository} could not be loaded ({reason}). {consequence}", stacklevel=1)
        return None


def tokenizer_inputs(repository: Repository) -> dict[str, tuple[int, ...]]:
    """Returns each input that the tokenizer gives for every token, with the shape of one token's value."""
    advice = "If it gives inputs other than input_ids and attention_mask, add them with --input."
    if (tokenizer := load_tokenizer(repository, advice)) is None:
        return {}
    try:
        encoded = tokenizer("a")
    except Exception:  # it needs more than text, such as a table or the boxes of the words
        return dict.fromkeys(tokenizer.model_input_names, ())
    shapes = {name: np.shape(value) for name, value in encoded.items()}
    return {name: shape[1:] for name, shape in shapes.items() if shape[:1] == shapes["input_ids"]}


def example_value(model: PreTrainedModel, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    """Token types mark a pair of texts, so that `tc verify` tries both types. Other inputs are zeros."""
    value = torch.zeros(shape, dtype=torch.int64)
    if name == "token_type_ids" and getattr(model.config, "type_vocab_size", 2) > 1:
        value[:, shape[1] // 2 :] = 1
    return value


def find_default(
    model: PreTrainedModel, required: Mapping[str, torch.Tensor], name: str, example: torch.Tensor
) -> int | None:
    """Returns the value of that input that gives the same outputs as leaving it out, if there is one.

    BERT takes missing token types for zeros. GPT-2 adds no embedding for them at all, which is what ABSENT does.
    """
    tokens = required["input_ids"].shape

    def shortened(x: torch.Tensor) -> torch.Tensor:
        return x[:1, -_PROBE_TOKENS:] if x.shape[:2] == tokens else x[:1]

    arguments = {key: shortened(x) for key, x in required.items()}
    for default in (0, ABSENT):
        wrapper = Pretrained(model, Inputs([*required, name], {name: default}))
        try:
            with torch.no_grad():
                given = wrapper(**arguments, **{name: torch.full_like(shortened(example), default)})
                torch.testing.assert_close(given, wrapper(**arguments), equal_nan=True)
        except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
            continue
        return default
    return None
