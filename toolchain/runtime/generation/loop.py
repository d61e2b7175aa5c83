"""The generation loop, on token ids: it reads the prompts in chunks, and then chooses and feeds a token at a time."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from toolchain.artifact.manifest import Function, Generation
from toolchain.runtime.generation.calls import Calls

_STEPS_AHEAD = 8  # that a GPU is given between two looks at its tokens, so that it does not wait for the host


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]  # the decoder's
    source: np.ndarray | None = None  # the encoder's tokens or sound
    language_slot: int | None = None  # of `tokens`: the one that the model chooses


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    temperature: float
    top_k: int
    top_p: float
    ignore_stop: bool


def next_chunk(functions: Mapping[str, Function], left: int) -> tuple[str, int]:
    """Returns the function that reads the next of the `left` tokens of a prompt, and how many it takes."""
    whole = functions["prefill_chunk"].inputs[0].shape[1] if "prefill_chunk" in functions else None
    if isinstance(whole, int) and left >= whole:
        return "prefill_chunk", whole
    most = next((one.max for one in functions["prefill"].symbols if not one.from_data and one.max), 1)
    return "prefill", min(left, most)


class Loop:
    def __init__(self, calls: Calls, generation: Generation, runs_ahead: bool) -> None:
        self._calls, self._generation = calls, generation
        self._steps_ahead = _STEPS_AHEAD if runs_ahead else 1
        self._last_call = "prefill"

    def new_tokens(self, prompts: Sequence[Prompt], sampling: Sampling) -> Iterator[list[int | None]]:
        """Yields each step's token for every prompt, or None for one that has ended. There are at most `batch`."""
        end = self._read(prompts)
        count = min(sampling.max_new_tokens, self._generation.context + 1 - end)
        choose, decode = self._chooser(sampling), self._calls.bound("decode")
        stops = () if sampling.ignore_stop else self._generation.stop_tokens
        last = None if sampling.ignore_stop else self._generation.last_token
        done = 0
        while done < count:
            steps = min(self._steps_ahead, count - done) if done else 1
            for _ in range(steps):
                if done:
                    decode()
                    self._last_call = "decode"
                choose()
            for tokens in self._calls.tokens()[: len(prompts), end + done : end + done + steps].T.tolist():
                done += 1
                is_forced = last is not None and done == sampling.max_new_tokens
                yield [None if token < 0 else last if is_forced else token for token in tokens]
                if all(token < 0 or token in stops for token in tokens):
                    return

    def logits(self) -> np.ndarray:
        """Returns what the last call of the model gave: for the last prompt, or in a later step for every row."""
        rows = self._generation.batch if self._last_call == "decode" else 1
        return self._calls.logits(self._last_call, (rows, self._generation.vocabulary))

    def _chooser(self, sampling: Sampling) -> Callable[[], None]:
        options = {name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "ignore_stop")}
        return self._calls.bound("sample" if sampling.temperature else "greedy", **options)

    def _read(self, prompts: Sequence[Prompt]) -> int:
        """Feeds the prompts, and returns the slot before which they all end."""
        end = max(len(prompt.tokens) for prompt in prompts)
        for row, prompt in enumerate(prompts):
            tokens = list(prompt.tokens)
            if prompt.source is not None:
                self._calls.bound("encode", source=prompt.source[None], row=row)()
            if prompt.language_slot is not None and self._generation.speech:
                self._prefill([tokens[prompt.language_slot - 1]], row, 0)
                languages = self._generation.speech.languages
                tokens[prompt.language_slot] = languages[self.logits()[0, list(languages)].argmax()]
            self._prefill(tokens, row, end - len(tokens))
        return end

    def _prefill(self, tokens: Sequence[int], row: int, padding: int) -> None:
        done = 0
        while done < len(tokens):
            self._last_call, count = next_chunk(self._calls.functions, len(tokens) - done)
            chunk = [tokens[done : done + count]]
            self._calls.bound(self._last_call, input_ids=chunk, start=padding + done, row=row, padding=padding)()
            done += count
