"""Compares the logits of an artifact that generates with eager's, at each step of its own generations."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from toolchain.artifact.manifest import Generation, Manifest
from toolchain.compiler.accuracy.episodes import random_prompt
from toolchain.compiler.closeness import compare
from toolchain.compiler.sources.generation.export import sized_functions
from toolchain.compiler.sources.generation.load import load_language_model
from toolchain.generation import LanguageModel, TransformersModel
from toolchain.runtime.generation.loop import Prompt, Sampling
from toolchain.runtime.model import Model
from toolchain.tools.verify.eager import exact_inference
from toolchain.tools.verify.result import Trial
from toolchain.tools.verify.trials import default_tolerance

_NEW_TOKENS = 8
_LONGEST_PROMPT = 600  # more than one chunk
_FLOATS = ("bfloat16", "float16", "float64")


def built_dtype(source: object, manifest: Manifest) -> str | None:
    """Returns the `--dtype` of the build, which the caches show."""
    cached = {buffer.dtype for buffer in manifest.state}
    return next((name for name in _FLOATS if name in cached and isinstance(source, str)), None)


def generation_trials(
    source: object, model: Model, count: int, seed: int, tolerance: float | None, dtype: str | None
) -> Iterator[Trial]:
    """The first prompts are short, the next have one token, and those of the last trial are long."""
    manifest, generation = model.manifest, model.manifest.generation
    assert generation is not None
    cached = {buffer.dtype for buffer in manifest.state}
    eager = load_language_model(source, generation.context, 1, dtype).model
    dtypes = cached | {str(x.dtype).removeprefix("torch.") for x in eager.module.parameters()}
    tolerance = default_tolerance(manifest, dtypes) if tolerance is None else tolerance
    chooser = np.random.default_rng(seed)
    new = min(_NEW_TOKENS, generation.context // 2)
    room = min(generation.context - new, eager.encoder.longest or _LONGEST_PROMPT if eager.encoder else _LONGEST_PROMPT)
    for number in range(count + 1):
        length = min(
            room, 1 if number == 1 else _LONGEST_PROMPT if 1 < number == count else int(chooser.integers(5, 40))
        )
        lengths = [length, max(length // 3, 1)][: generation.batch]
        prompts = [random_prompt(generation, own, chooser) for own in lengths]
        tokens, logits = _generated(model, prompts, new)
        outputs = []
        for row, prompt in enumerate(prompts):
            with exact_inference():
                wanted = _eager_logits(eager, generation, prompt, tokens[row])
            name = f"row {row}, logits" if len(prompts) > 1 else "logits"
            steps = [compare(x, wanted[k], tolerance, f"{name} {k + 1}") for k, x in logits[row].items()]
            outputs.append(max(steps, key=lambda step: np.inf if step.error is None else step.error))
        status = "passed" if all(output.passed for output in outputs) else "failed"
        yield Trial(f"generation {number + 1}", {"prompt": length, "new": new}, status, "", outputs)  # type: ignore[arg-type]


def _generated(
    model: Model, prompts: Sequence[Prompt], new: int
) -> tuple[list[list[int]], list[dict[int, torch.Tensor]]]:
    """Returns each row's new tokens, and by step the logits that chose them. Only the last row has those of step 0."""
    tokens: list[list[int]] = [[] for _ in prompts]
    logits: list[dict[int, torch.Tensor]] = [{} for _ in prompts]
    with model.generator() as generator:
        loop = generator.loop()
        for step, chosen in enumerate(loop.new_tokens(prompts, Sampling(new + 1, 0, 0, 1, ignore_stop=True))):
            for row, token in enumerate(chosen):
                tokens[row].append(token or 0)
            for own, x in zip(logits if step else logits[-1:], loop.logits()):
                own[step] = torch.from_numpy(x)
    return tokens, logits


def _eager_logits(model: LanguageModel, generation: Generation, prompt: Prompt, new: Sequence[int]) -> torch.Tensor:
    """Returns a row for each new token. A model of transformers runs with no cache, and so checks tc's."""
    device = next((x.device for x in model.module.parameters()), torch.device("cpu"))
    tokens = torch.tensor([[*prompt.tokens, *new[:-1]]], device=device)
    source = None if prompt.source is None else torch.as_tensor(prompt.source, device=device)[None]
    if isinstance(model.module, TransformersModel):
        return model.module.plain_logits(tokens, source)[0, -len(new) :].float()
    functions = sized_functions(model, generation.context, 1)
    if source is not None:
        functions.encode(source)
    rows = [functions.prefill(token[None], torch.tensor(k, device=device))[0] for k, token in enumerate(tokens.T)]
    return torch.stack(rows[-len(new) :])
