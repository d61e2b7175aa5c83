"""Finds the language model that a SOURCE, or an object given to `toolchain.build`, stands for."""

import contextlib
import os
import sys
from dataclasses import dataclass, replace

import torch

from toolchain.compiler.pytorch.deferred_casts import DeferredCasts
from toolchain.compiler.sources.generation.from_transformers import fitting_context, language_model_of
from toolchain.compiler.sources.huggingface.load import load_generating
from toolchain.compiler.sources.load import float_dtype, load_file, seeded
from toolchain.errors import BuildError
from toolchain.generation import LanguageModel, TransformersModel

DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class LoadedGeneration:
    model: LanguageModel
    context: int


@seeded()
def load_language_model(
    source: object, context: int | None, batch: int, dtype: str | None, casts: DeferredCasts | None = None
) -> LoadedGeneration:
    floats, given, extractor = float_dtype(dtype), source, None
    if isinstance(source, str | os.PathLike):
        if (text := os.fspath(source)).startswith("hf:"):
            module, tokenizer, extractor = load_generating(text.removeprefix("hf:"), floats, casts)
            given, floats = LanguageModel(module, tokenizer=tokenizer), None
        else:
            given = load_file(text)
    elif floats is not None:
        raise BuildError("dtype goes with a SOURCE such as 'model.py' or 'hf:ORG/NAME'. Convert a module yourself")
    model = LanguageModel(given) if isinstance(given, torch.nn.Module) else given
    if not isinstance(model, LanguageModel) or not isinstance(model.module, torch.nn.Module):
        raise BuildError(
            f"to generate, tc needs a model of transformers, a module with forward(input_ids, step), or a "
            f"toolchain.generation.LanguageModel, and no example inputs. It got a {type(given).__name__}"
        )
    if floats is not None:
        model.module.to(floats)
    if isinstance(model.module, TransformersModel):
        model = replace(model, module=model.module.model)
    transformers = sys.modules.get("transformers")
    if transformers is None or not isinstance(model.module, transformers.PreTrainedModel):
        return LoadedGeneration(model, context or DEFAULT_CONTEXT)
    with casts or contextlib.nullcontext(), torch.no_grad():
        context = fitting_context(model.module, context, DEFAULT_CONTEXT)
        return LoadedGeneration(language_model_of(model, extractor, context, batch), context)
