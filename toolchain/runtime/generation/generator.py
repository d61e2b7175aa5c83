"""What `Model.generate` does: checks the options, and runs the loop on as many prompts at a time as fit."""

import math
import numbers
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Literal

import msgspec

from toolchain.errors import InputError, RunError
from toolchain.runtime.generation.calls import Calls, LaunchLog
from toolchain.runtime.generation.loop import Loop, Prompt, Sampling
from toolchain.runtime.generation.prompts import PromptReader
from toolchain.runtime.generation.text import Text, TextStream
from toolchain.runtime.instance import Instance
from toolchain.trace.record.json_io import Count, Quantity

Ending = Literal["stop_token", "max_new_tokens", "context"]
TextListener = Callable[[int, str], object]  # takes the number of the prompt, and the next piece of its text


class Generated(msgspec.Struct, frozen=True, kw_only=True):
    """What was generated. Each list has an entry for each prompt."""

    text: list[str] | None  # without special tokens; null if there is no tokenizer
    tokens: list[list[int]]  # the new ones, with the stop token
    ended_by: list[Ending]
    prompt_tokens: list[Count]
    first_token_seconds: Quantity  # from the start until the first token is on the host
    prompt_tokens_per_second: Quantity  # up to each batch's first token
    tokens_per_second: Quantity  # of the later tokens, over all prompts; 0 if there are none


def checked_sampling(
    max_new_tokens: int, temperature: float, top_k: int | None, top_p: float | None, ignore_eos: bool
) -> Sampling:
    top_k, top_p = 0 if top_k is None else top_k, 1 if top_p is None else top_p
    for name, count in (("max_new_tokens", max_new_tokens), ("top_k", top_k)):
        if isinstance(count, bool) or not isinstance(count, numbers.Integral) or count < 0:
            raise InputError(f"{name} is a whole number from 0, not {count!r}")
    if not (isinstance(temperature, numbers.Real) and 0 <= temperature < math.inf):
        raise InputError(f"temperature is a number from 0, not {temperature!r}")
    if not (isinstance(top_p, numbers.Real) and 0 < top_p <= 1):
        raise InputError(f"top_p is a number above 0 and at most 1, not {top_p!r}")
    return Sampling(
        int(max_new_tokens), min(float(temperature), 1e30), min(int(top_k), 2**62), float(top_p), bool(ignore_eos)
    )


class Generator:
    """The caller holds the model's lock."""

    def __init__(self, instance: Instance) -> None:
        artifact = instance.artifact
        if artifact.manifest.generation is None:
            raise RunError(f"{artifact.path} does not generate: build it with --task generate")
        self._instance, self._generation, self.text = instance, artifact.manifest.generation, Text(artifact)
        self.prompts = PromptReader(artifact.manifest, self._generation, self.text)
        self._is_held = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """The model's lock lets its holder in again, and a second text would overwrite the cache of the first."""
        if self._is_held:
            raise RunError("this instance is in the middle of a text: generate another with model.new_instance()")
        self._is_held = True
        try:
            yield
        finally:
            self._is_held = False

    def loop(self, log: LaunchLog | None = None, runs_ahead: bool = False) -> Loop:
        return Loop(Calls(self._instance, log), self._generation, runs_ahead)

    def run(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        on_text: TextListener | None = None,
        log: LaunchLog | None = None,
    ) -> Generated:
        loop = self.loop(log, runs_ahead=self._instance.artifact.manifest.device != "cpu" and log is None)
        tokens: list[list[int]] = [[] for _ in prompts]
        streams = [TextStream(self.text) for _ in prompts]
        reading, writing = [], 0.0
        for rows in self._batches(prompts, sampling.max_new_tokens):
            start, first = time.perf_counter(), None
            for step in loop.new_tokens([prompts[row] for row in rows], sampling):
                first = first or time.perf_counter()
                for row, token in zip(rows, step):
                    if token is not None:
                        tokens[row].append(token)
                        if on_text and (piece := streams[row].add(token)):
                            on_text(row, piece)
            now = time.perf_counter()
            reading.append((first or now) - start)
            writing += now - (first or now)
        for row, stream in enumerate(streams):
            if on_text and (piece := stream.rest()):
                on_text(row, piece)
        counts = [len(p.tokens if p.source is None or self._generation.speech else p.source) for p in prompts]
        later = sum(len(own[1:]) for own in tokens)
        return Generated(
            text=list(map(self.text.decode, tokens)) if self.text.is_available else None,
            tokens=tokens,
            ended_by=[self._ending(own, sampling) for own in tokens],
            prompt_tokens=counts,
            first_token_seconds=reading[0],
            prompt_tokens_per_second=sum(counts) / sum(reading),
            tokens_per_second=later / writing if later else 0.0,
        )

    def _batches(self, prompts: Sequence[Prompt], new_tokens: int) -> list[list[int]]:
        """Groups the prompts. One whose text may fill the context joins only prompts of its own length.

        Padding takes slots, so it would end a shorter prompt's text sooner than if that ran alone.
        """
        groups: dict[int, list[int]] = {}
        for row, prompt in enumerate(prompts):
            may_fill = len(prompt.tokens) + new_tokens > self._generation.context + 1
            groups.setdefault(len(prompt.tokens) if may_fill else 0, []).append(row)
        size = self._generation.batch
        return [rows[start : start + size] for rows in groups.values() for start in range(0, len(rows), size)]

    def _ending(self, tokens: Sequence[int], sampling: Sampling) -> Ending:
        if tokens and tokens[-1] in self._generation.stop_tokens and not sampling.ignore_stop:
            return "stop_token"
        return "max_new_tokens" if len(tokens) == sampling.max_new_tokens else "context"
