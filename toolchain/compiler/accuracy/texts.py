"""Turns text into calls: of a model that takes token ids, or of the functions of one that generates."""

import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from toolchain.artifact.manifest import Function, Generation
from toolchain.compiler.accuracy.calls import Call, Episode, make_call
from toolchain.errors import InputError
from toolchain.runtime.generation.loop import Prompt, next_chunk
from toolchain.runtime.input_files import InputFinder
from toolchain.trace.record.formulas import evaluate

_MOST_TOKENS = 16384  # more would take minutes, and change the statistics little
_LONGEST_PROMPT = 512
# A call of `prefill` shows the last layer only its last token, so a text is read in about this many calls, or more.
_FEWEST_CALLS, _LONGEST_CALL = 16, 128


def paragraphs(text: str) -> list[str]:
    """Returns the parts between blank lines, or else the lines."""
    parts = re.split(r"\n\s*\n", text.strip())
    return [part.strip() for part in (parts if len(parts) > 1 else text.splitlines()) if part.strip()]


def text_calls(texts: Sequence[str], tokenizer_json: bytes, function: Function) -> list[Call]:
    """Each text is a row, or several if it is longer than the example. Rows are padded if the model needs that."""
    ports = {port.name: port for port in function.inputs}
    sizes = {symbol.name: symbol.example for symbol in function.symbols}
    batch, length = (evaluate(size, sizes) for size in ports["input_ids"].shape)
    is_fixed = isinstance(ports["input_ids"].shape[1], int)
    shortest = max((one.min or 1 for one in function.symbols if one.name == ports["input_ids"].shape[1]), default=1)
    tokenizer = _tokenizer(tokenizer_json)
    padding = (tokenizer.padding or {}).get("pad_id", 0)
    rows = _pieces(texts if "attention_mask" in ports else ["\n\n".join(texts)], tokenizer, length)
    rows = _within_limit(rows, [length if is_fixed else len(row.ids) for row in rows])
    finder, calls = InputFinder(function), []
    for start in range(0, len(rows), batch):
        chosen = [rows[k % len(rows)] for k in range(start, start + batch)]
        for row in chosen:
            row.pad(length if is_fixed else max(shortest, *(len(one.ids) for one in chosen)), pad_id=padding)
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        arrays = {name: np.array([getattr(row, own) for row in chosen]) for name, own in fields.items()}
        given = finder.given({name: array for name, array in arrays.items() if name in ports})
        calls.append(make_call(function, finder.with_defaults(given)))
    return calls


def text_tokens(texts: Sequence[str], tokenizer_json: bytes, longest: int) -> list[list[int]]:
    rows = _pieces(texts, _tokenizer(tokenizer_json), min(longest, _LONGEST_PROMPT))
    return [row.ids for row in _within_limit(rows, [len(row.ids) for row in rows])]


def _tokenizer(data: bytes) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_buffer(data)


def _pieces(texts: Sequence[str], tokenizer: Any, length: int) -> list[Any]:
    """Returns encodings of at most that length, each with the special tokens that the model expects."""
    tokenizer.no_padding()
    tokenizer.no_truncation()
    room = length - tokenizer.num_special_tokens_to_add(False)
    if room < 1:
        raise InputError(f"a call of {length} tokens has no room for text")
    pieces = []
    for encoding in tokenizer.encode_batch(list(texts), add_special_tokens=False):
        encoding.truncate(room)
        others = encoding.overflowing
        pieces += [tokenizer.post_process(piece) for piece in (encoding, *others) if piece.ids]
    if not pieces:
        raise InputError("it holds no text")
    return pieces


def _within_limit(rows: list[Any], lengths: Sequence[int]) -> list[Any]:
    if (total := sum(lengths)) <= _MOST_TOKENS:
        return rows
    warnings.warn(
        f"the text gives {total} tokens, of which about {_MOST_TOKENS} from all over it are used", stacklevel=1
    )
    count = max(len(rows) * _MOST_TOKENS // total, 1)
    return [rows[k * len(rows) // count] for k in range(count)]


def prompt_room(functions: Mapping[str, Function], generation: Generation) -> int:
    """Returns the most tokens of text that one sequence can take: the encoder's, if there is one."""
    symbols = functions["encode"].symbols if "encode" in functions else ()
    return next((one.max for one in symbols if one.max and not one.from_data), generation.context)


def prompt_episodes(prompts: Sequence[Prompt], functions: Mapping[str, Function]) -> list[Episode]:
    """Returns the calls that read each prompt into row 0."""
    total = sum(len(prompt.tokens) for prompt in prompts)
    step = min(max(total // _FEWEST_CALLS, 1), _LONGEST_CALL)
    return [list(prompt_calls(prompt, functions, step)) for prompt in prompts]


def prompt_calls(prompt: Prompt, functions: Mapping[str, Function], step: int) -> Iterator[Call]:
    """Yields calls that each read up to `step` tokens, as far as the functions allow."""
    if prompt.source is not None:
        yield make_call(functions["encode"], {"source": prompt.source[None], "row": 0})
    done = 0
    while done < len(prompt.tokens):
        name, count = next_chunk(functions, len(prompt.tokens) - done)
        count = min(count, step) if name == "prefill" else count
        yield read_tokens(functions[name], prompt.tokens[done : done + count], done)
        done += count


def read_tokens(function: Function, tokens: Sequence[int], start: int) -> Call:
    return make_call(function, {"input_ids": [list(tokens)], "start": start, "row": 0, "padding": 0})
