"""Reads what `--calibrate` is given, in any of its forms, as episodes of calls."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from toolchain.artifact.manifest import Function, Generation
from toolchain.artifact.tensor_files.values import read_value, without_torch
from toolchain.compiler.accuracy import texts
from toolchain.compiler.accuracy.calls import Call, Episode, calls_in, check_finite
from toolchain.errors import InputError, TensorFileError
from toolchain.runtime.generation.loop import Prompt
from toolchain.runtime.generation.prompts import read_sound
from toolchain.trace.record.json_io import decode_text, is_utf16

_DATA_SUFFIXES = (".npz", ".npy", ".safetensors", ".pt", ".pth", ".json")


@dataclass(frozen=True)
class Interface:
    """How a model is called."""

    functions: Mapping[str, Function]
    has_state: bool
    generation: Generation | None
    tokenizer: Callable[[], bytes | None]  # gives tokenizer.json, if the model has one
    needs_finite: bool = True  # data with a NaN or an infinity is refused


@dataclass(frozen=True)
class _Document:
    text: str


def read_calls(given: object, interface: Interface) -> list[Episode]:
    """`given` is a path, or values as Python has them. A model with state takes its calls one after another."""
    value = _value(given)
    calls = [call for name, own in _by_function(value, interface).items() for call in _calls(own, name, interface)]
    return [calls] if interface.has_state else [[call] for call in calls]


def read_prompts(given: object, interface: Interface) -> list[Prompt]:
    """Returns what a model that generates is to read: from text, token ids or sound."""
    generation = interface.generation
    assert generation is not None
    if generation.speech:
        return [Prompt(generation.start_tokens, read_sound(clip, generation.speech)) for clip in _clips(given)]
    value, room = _value(given), texts.prompt_room(interface.functions, generation)
    if isinstance(value, _Document) and not generation.start_tokens:
        value = (value.text,)  # a decoder reads on from one paragraph into the next
    if (found := _texts(value)) is not None:
        rows = texts.text_tokens(found, _tokenizer(interface), room)
    else:
        rows = [row[start : start + room] for row in _token_rows(value) for start in range(0, len(row), room)]
    if not rows:
        raise InputError("it holds no tokens")
    if generation.start_tokens:
        return [Prompt(generation.start_tokens, np.array(row)) for row in rows]
    if wrong := [token for row in rows for token in row if not 0 <= token < generation.vocabulary]:
        raise InputError(f"{wrong[0]} is no token of the model, whose ids are 0 to {generation.vocabulary - 1}")
    return [Prompt(row) for row in rows]


def _value(given: object) -> object:
    if not isinstance(given, str | os.PathLike):
        return without_torch(given, "it")
    path = Path(given)
    try:
        value = read_value(path)
    except TensorFileError:
        if path.suffix.lower() in _DATA_SUFFIXES or not path.is_file() or (text := _as_text(path)) is None:
            raise
        return _Document(text)
    is_number_as_text = path.suffix.lower() == ".txt" and isinstance(value, str | int | float)
    return _Document(_as_text(path) or "") if is_number_as_text else value


def _as_text(path: Path) -> str | None:
    """Returns None for a file that is empty or no text. Text that is not Unicode is refused."""
    data = path.read_bytes()
    if not data.strip() or (b"\0" in data and not is_utf16(data)) or data.startswith(b"\x80"):
        return None
    try:
        return decode_text(data).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"it is no file of tensors, and no UTF-8 text at byte {error.start}: save it so") from None


def _texts(value: object) -> Sequence[str] | None:
    if isinstance(value, _Document):
        return texts.paragraphs(value.text)
    is_list = isinstance(value, list | tuple) and value and all(isinstance(item, str) for item in value)
    return value if is_list else None  # type: ignore[return-value]


def _tokenizer(interface: Interface) -> bytes:
    if (found := interface.tokenizer()) is None:
        raise InputError(
            "it holds text, but the model has no tokenizer: text needs an hf: source, or --task generate with one. "
            "Give the model's inputs as .npz, .safetensors or a file of torch.save"
        )
    return found


def _by_function(value: object, interface: Interface) -> dict[str, object]:
    """Data is the first function's, unless its keys are functions, or FUNCTION.INPUT."""
    names = list(interface.functions)
    keys = [str(key) for key in value] if isinstance(value, dict) else []
    if len(names) == 1 or not isinstance(value, dict) or not any(key.partition(".")[0] in names for key in keys):
        return {names[0]: value}
    if set(keys) <= {port.name for port in interface.functions[names[0]].inputs}:
        return {names[0]: value}
    shares: dict[str, object] = {}
    for key, item in zip(keys, value.values()):
        name, _, own = key.partition(".")
        if name not in names:
            raise InputError(f"{key!r} names none of the functions, which are {', '.join(names)}")
        earlier = shares.get(name, {})
        shares[name] = {**earlier, own: item} if own and isinstance(earlier, dict) else item
    return shares


def _calls(value: object, name: str, interface: Interface) -> list[Call]:
    function = interface.functions[name]
    if (found := _texts(value)) is not None:
        tokenizer = _tokenizer(interface)
        if not any(port.name == "input_ids" and len(port.shape) == 2 for port in function.inputs):
            raise InputError(f"it holds text, but the model takes {', '.join(port.name for port in function.inputs)}")
        return texts.text_calls(found, tokenizer, function)
    if isinstance(value, list | tuple | dict) and not value and function.inputs:
        raise InputError("it holds no calls")
    try:
        calls = calls_in(value, function)
        for number, call in enumerate(calls if interface.needs_finite else (), 1):
            check_finite(call, f" of call {number}" if calls[1:] else "")
        return calls
    except InputError as error:
        if len(interface.functions) == 1:
            raise
        raise InputError(f"for the function {name!r}: {error}. Keys such as FUNCTION.INPUT reach the others") from None


def _token_rows(value: object) -> Iterable[list[int]]:
    if isinstance(value, dict):
        ids = value.get("input_ids", next(iter(value.values())) if len(value) == 1 else None)
        if ids is None:
            raise InputError(f"a model that generates takes text or input_ids, not {', '.join(map(str, value))}")
        rows, masks = list(_token_rows(ids)), list(_token_rows(value.get("attention_mask", ())))
        if masks and list(map(len, masks)) != list(map(len, rows)):
            raise InputError("attention_mask has another shape than input_ids")
        return [[token for token, real in zip(row, mask) if real] for row, mask in zip(rows, masks)] if masks else rows
    if isinstance(value, np.ndarray):
        if value.dtype.kind not in "iub" or not value.ndim:
            raise InputError(f"token ids are rows of integers, not {value.dtype}{list(value.shape)}")
        return value.reshape(-1, value.shape[-1]).tolist() if value.size else []
    if not isinstance(value, list | tuple):
        raise InputError(f"a model that generates takes text or token ids, not {value!r:.40}")
    if value and all(isinstance(item, int | np.integer) for item in value):
        return [[int(item) for item in value]]
    return [row for item in value for row in _token_rows(item)]


def _clips(given: object) -> Sequence[object]:
    """Sound is a WAV file, a list of such paths, or arrays of samples."""
    if isinstance(given, str | os.PathLike) and Path(given).suffix.lower() not in _DATA_SUFFIXES:
        return [given]
    value = _value(given)
    items: Sequence[Any] = (
        list(value.values()) if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    )
    return [clip for item in items for clip in (item if getattr(item, "ndim", 1) == 2 else [item])]
