"""Chooses the calls on which a model is studied: the user's data, or else examples."""

import numpy as np

from toolchain.artifact.manifest import Generation
from toolchain.compiler.accuracy import texts
from toolchain.compiler.accuracy.calls import Episode
from toolchain.compiler.accuracy.samples import Interface, read_calls, read_prompts
from toolchain.compiler.accuracy.simulation import State
from toolchain.compiler.accuracy.study import Study
from toolchain.errors import InputError, RunError
from toolchain.runtime.generation.loop import Prompt

_NEW_TOKENS = 32  # that the decoder writes for each of an encoder's inputs
_EXAMPLE_TOKENS, _EXAMPLE_STEPS = 32, 8


def random_prompt(generation: Generation, length: int, chooser: np.random.Generator) -> Prompt:
    if generation.speech:
        return Prompt(generation.start_tokens, chooser.normal(0, 0.1, generation.speech.samples).astype(np.float32))
    tokens = chooser.integers(generation.vocabulary // 8, (generation.vocabulary + 1) // 2, length)
    return Prompt(generation.start_tokens, tokens) if generation.start_tokens else Prompt(tokens.tolist())


def read_episodes(given: object, interface: Interface, study: Study) -> list[Episode]:
    """For a model that generates, `given` may be None. It then reads random tokens, as in `tc verify`."""
    generation = interface.generation
    if generation is None:
        return read_calls(given, interface)
    if given is None:
        length = min(_EXAMPLE_TOKENS, texts.prompt_room(interface.functions, generation))
        prompts = [random_prompt(generation, length, np.random.default_rng(0))]
    else:
        prompts = read_prompts(given, interface)
    if generation.start_tokens:
        prompts = [_continued(prompt, interface, generation, study) for prompt in prompts]
    elif given is None:  # a prompt, and then single tokens
        tokens, prefill = prompts[0].tokens, interface.functions["prefill"]
        first = max(len(tokens) - _EXAMPLE_STEPS, 1)
        steps = [texts.read_tokens(prefill, [tokens[k]], k) for k in range(first, len(tokens))]
        return [[*texts.prompt_calls(Prompt(tokens[:first]), interface.functions, first), *steps]]
    return texts.prompt_episodes(prompts, interface.functions)


def _continued(prompt: Prompt, interface: Interface, generation: Generation, study: Study) -> Prompt:
    """The data is the encoder's. The decoder gets what the float model writes for it."""
    tokens, calls = list(prompt.tokens), list(texts.prompt_calls(prompt, interface.functions, len(prompt.tokens)))
    state: State = {}
    while len(tokens) < min(len(prompt.tokens) + _NEW_TOKENS, generation.context):
        for call in calls:
            try:
                outcome = study.run_in_float(call, state)
            except RunError as error:
                raise InputError(f"the model fails on it: {error}") from None
            state = outcome.after
        if (token := int(outcome.results[0][0].argmax())) in generation.stop_tokens:
            break
        calls = [texts.read_tokens(interface.functions["prefill"], [token], len(tokens))]
        tokens.append(token)
    return Prompt(tokens, prompt.source)
