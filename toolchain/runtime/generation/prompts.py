"""Turns what a caller gives as prompts into tokens, and refuses what the model has no room for."""

import numbers
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from toolchain.artifact.manifest import Generation, Manifest, Speech
from toolchain.errors import InputError
from toolchain.runtime.generation.loop import Prompt
from toolchain.runtime.generation.text import Text
from toolchain.runtime.generation.wav import check_length, read_wav

_FORMS = "a prompt is a string, a list of token ids or a list of chat messages, and a batch is a list of prompts"
_LONG_TEXT = 100_000  # characters, from which a text is measured before it is tokenised


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _each_prompt(prompts: object) -> list[Any]:
    prompts = _plain(prompts)
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, list | tuple):
        raise InputError(f"{_FORMS}, not a {type(prompts).__name__}")
    items = [_plain(item) for item in prompts]
    return items if items and isinstance(items[0], str | list | tuple) else [items]


class PromptReader:
    def __init__(self, manifest: Manifest, generation: Generation, text: Text) -> None:
        self._generation, self._text = generation, text
        encode = next((function for function in manifest.functions if function.name == "encode"), None)
        limits = [one.max for one in encode.symbols if one.max and not one.from_data] if encode else []
        self._room = limits[0] if limits else generation.context

    def read(self, prompts: object, chat: bool, audio: object) -> list[Prompt]:
        generation = self._generation
        if generation.speech:
            return self._with_sound(prompts, chat, audio, generation.speech)
        if audio is not None:
            raise InputError("the model takes text, not sound")
        tokens = [self._tokens(prompt, chat) for prompt in _each_prompt(prompts)]
        if not all(tokens):
            raise InputError("a prompt is empty: the model needs at least one token to go on from")
        if generation.start_tokens:
            return [Prompt(generation.start_tokens, np.array(own)) for own in tokens]
        return [Prompt(own) for own in tokens]

    def _tokens(self, prompt: Any, chat: bool, add_special_tokens: bool = True) -> list[int]:
        if isinstance(prompt, str) and chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, list | tuple) and prompt and all(isinstance(item, Mapping) for item in prompt):
            prompt, add_special_tokens = self._text.chat(prompt), False  # the template has added them
        elif chat:
            raise InputError("a chat takes text or messages, not token ids")
        if isinstance(prompt, str):
            if len(prompt) > _LONG_TEXT and len(prompt) > self._room * self._text.longest_token():
                raise self._too_long(f"{len(prompt)} characters")
            prompt = self._text.encode(prompt, add_special_tokens)
        if not isinstance(prompt, list | tuple):
            raise InputError(f"{_FORMS}, not a {type(prompt).__name__}")
        if len(prompt) > self._room:
            raise self._too_long(f"{len(prompt)} tokens")
        for token in prompt:
            if isinstance(token, bool) or not isinstance(token, numbers.Integral):
                raise InputError(f"{_FORMS}, but one holds {token!r:.40}")
            if not 0 <= int(token) < (2**31 if self._generation.start_tokens else self._generation.vocabulary):
                raise InputError(
                    f"{token} is no token of the model, whose ids are 0 to {self._generation.vocabulary - 1}"
                )
        return [int(token) for token in prompt]

    def _too_long(self, size: str) -> InputError:
        return InputError(
            f"the prompt has {size}, but the context holds {self._room} tokens: "
            "shorten it, or build the model with a larger --context"
        )

    def _with_sound(self, prompts: object, chat: bool, audio: object, speech: Speech) -> list[Prompt]:
        if audio is None:
            raise InputError("the model transcribes speech: give it a WAV file, with --audio or audio=")
        is_batch = isinstance(audio, list | tuple) and audio and not isinstance(audio[0], numbers.Real)
        clips: Sequence[object] = audio if is_batch or getattr(audio, "ndim", 1) == 2 else [audio]  # type: ignore[assignment]
        given = _each_prompt("" if prompts is None else prompts)
        if len(given) != 1:
            raise InputError("all the sounds of one call share one prompt")
        own = self._tokens(given[0], chat, add_special_tokens=False) if given[0] else []
        start = self._generation.start_tokens
        slot = None
        if own[:1] != [start[0]]:  # else the caller has chosen the language and the task
            if own and speech.earlier_text_token is None:
                raise InputError(f"a prompt for this model must begin with its start token, {start[0]}")
            if own and isinstance(given[0], str):  # the model learned earlier text with a space before it
                own = self._tokens(f" {given[0].strip()}", chat, add_special_tokens=False)
            earlier = [speech.earlier_text_token or 0, *own] if own else []
            own, slot = [*earlier, *start], len(earlier) + 1 if speech.languages else None
        if len(own) > self._generation.context:
            raise self._too_long(f"{len(own)} tokens")
        return [Prompt(own, read_sound(clip, speech), slot) for clip in clips]


def read_sound(clip: object, speech: Speech) -> np.ndarray:
    if isinstance(clip, str | os.PathLike):
        name, samples = os.fspath(clip), read_wav(Path(clip), speech.rate, speech.samples)
    else:
        name, samples = "the sound", np.asarray(clip)
        if samples.ndim != 1 or samples.dtype.kind != "f":
            raise InputError(f"sound is a WAV file's path, or floats from -1 to 1 at {speech.rate} samples a second")
        if not len(samples):
            raise InputError("the sound has no samples")
        check_length(name, len(samples), speech.rate, speech.samples)
    if not np.isfinite(samples).all():
        raise InputError(f"{name} holds samples that are NaN or infinite")
    return np.pad(samples.astype(np.float32), (0, speech.samples - len(samples)))
