"""Exports a language model as the functions of an artifact that generates."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch.export import Dim, ExportedProgram

from toolchain.artifact.manifest import Generation
from toolchain.compiler.export.callables import Function, drop_wrapper_from_names
from toolchain.compiler.export.export import export_program
from toolchain.compiler.export.functions import naming_function
from toolchain.compiler.frontend.signature import mark_optional
from toolchain.compiler.pytorch.deferred_casts import DeferredCasts
from toolchain.compiler.sources.generation.tokenizer_files import tokenizer_files
from toolchain.errors import BuildError, ToolchainError
from toolchain.generation import LanguageModel, TransformersModel
from toolchain.generation.functions import Functions

_EXAMPLE_TOKENS = 128
_OPTIONAL = ("row", "padding", "ignore_stop")  # each is 0 if it is left out


@dataclass(frozen=True)
class ExportedGeneration:
    programs: Mapping[str, ExportedProgram]
    description: Generation
    files: Mapping[str, bytes]  # further members of the artifact


def sized_functions(model: LanguageModel, context: int, batch: int) -> Functions:
    try:
        return Functions(model, context, batch)
    except (ToolchainError, MemoryError):
        raise
    except Exception as error:
        raise BuildError(
            f"{type(model.module).__name__} failed in eager, when called as forward(input_ids, step): "
            f"{type(error).__name__}: {error}"
        ) from error


def export_generation(
    model: LanguageModel, context: int, batch: int, casts: DeferredCasts | None
) -> ExportedGeneration:
    files = tokenizer_files(model.tokenizer)
    with casts or contextlib.nullcontext():
        functions = sized_functions(model, context, batch)
    exporter = _Exporter(functions, casts)
    zero, one = (torch.tensor(x, device=functions.device) for x in (0, 1.0))
    chunk, encoder = min(model.chunk, context), model.encoder
    placed = {"start": zero, "row": zero, "padding": zero} if batch > 1 else {"start": zero}

    def tokens(count: int) -> dict[str, torch.Tensor]:
        return {"input_ids": zero.new_zeros(1, count), **placed}

    if model.only_whole_chunks or chunk == 1:
        exporter.add("prefill", functions.prefill, tokens(1))
        if chunk > 1:
            exporter.add("prefill_chunk", functions.prefill, tokens(chunk))
    else:
        exporter.add("prefill", functions.prefill, tokens(min(chunk, _EXAMPLE_TOKENS)), Dim("tokens", min=1, max=chunk))
    exporter.add("decode", functions.decode, {})
    exporter.add("greedy", functions.greedy, {"ignore_stop": zero})
    exporter.add("sample", functions.sample, {"temperature": one, "top_k": zero, "top_p": one, "ignore_stop": zero})
    if encoder:
        length = None if encoder.speech else Dim("source_tokens", min=1, max=functions.source_room)
        source = {"source": functions.example_source(), **({"row": zero} if batch > 1 else {})}
        exporter.add("encode", functions.encode, source, length)
    description = Generation(
        context=context,
        batch=batch,
        vocabulary=functions.progress.logits.shape[1],
        stop_tokens=tuple(model.stop_tokens),
        last_token=model.rules.forced_eos_token_id,
        start_tokens=tuple(encoder.start_tokens) if encoder else (),
        speech=encoder.speech if encoder else None,
    )
    return ExportedGeneration(exporter.programs, description, files)


class _Exporter:
    def __init__(self, functions: Functions, casts: DeferredCasts | None) -> None:
        module = functions.model.module
        # Weights and modules keep the names that they have in the model.
        own = dict(module.named_children()) if isinstance(module, TransformersModel) else {"model": module}
        self.modules, self.casts = own | {"generation": functions.progress}, casts
        # Trying one token would copy and compare the caches. transformers only takes short cuts for it.
        self.tries_one_token = not isinstance(module, TransformersModel)
        self.programs: dict[str, ExportedProgram] = {}

    def add(
        self, name: str, method: Callable[..., object], inputs: Mapping[str, torch.Tensor], length: Dim | None = None
    ) -> None:
        """`length` is the dynamic second dimension of the first input."""
        function, signature = functools.partial(method), inspect.signature(method)
        function.__signature__ = signature.replace(parameters=[signature.parameters[key] for key in inputs])  # type: ignore[attr-defined]
        shapes = ({1: length}, *[None] * (len(inputs) - 1)) if length else None
        example = tuple(x.clone() for x in inputs.values())
        with naming_function(name, 2):
            exported = export_program(
                (Function(function, self.modules), example), shapes, self.casts, self.tries_one_token
            )
        drop_wrapper_from_names(exported)
        mark_optional(exported, {key: 0 for key in inputs if key in _OPTIONAL}, [])
        self.programs[name] = exported
