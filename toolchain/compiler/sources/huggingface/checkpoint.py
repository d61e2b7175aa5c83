"""Chooses the class of model that a checkpoint holds, and loads it."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from toolchain.compiler.sources.huggingface.repository import Repository, Settings
from toolchain.errors import BuildError

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

_BUILT_IN_IMPLEMENTATIONS = (None, "eager", "sdpa", "batched_mm", "grouped_mm")


class Loaded(NamedTuple):
    model: PreTrainedModel
    missing: frozenset[str]  # the weights that the checkpoint lacks, which transformers has initialised at random
    unused: frozenset[str] = frozenset()  # the checkpoint's weights that the model has no place for


def load_published(repository: Repository, dtype: torch.dtype) -> Loaded:
    """Loads the class that config.json names, or its base model if the checkpoint lacks that class's whole head."""
    import transformers

    config = _config(repository)
    if config.model_type == "timm_wrapper" and not config.architectures:
        has_head = bool(config.num_labels)
        timm_class = transformers.TimmWrapperForImageClassification if has_head else transformers.TimmWrapperModel
        return _load(timm_class, repository, dtype)
    if not config.architectures:
        return _load_unnamed(repository, dtype)
    if (named := _named_class(config)) is None:
        raise BuildError(
            f"{repository} is a {config.architectures[0]}, which transformers {transformers.__version__} does not "
            "have, and tc never runs code that comes with a model. Upgrade transformers, correct `architectures` in "
            "config.json, or build a file.py that loads the model"
        )
    loaded = _load(named, repository, dtype)
    if not _lacks_head(loaded):
        return loaded
    base = _load(type(loaded.model.base_model), repository, dtype)
    warnings.warn(
        f"{repository} names {named.__name__}, but its checkpoint has no weights for that head "
        f"({listed(loaded.missing)}). Building the {type(base.model).__name__} that it holds.",
        stacklevel=1,
    )
    return base


def load_encoder(repository: Repository, dtype: torch.dtype) -> Loaded:
    """Loads the model whose hidden states sentence-transformers pools. It keeps a head that it was saved with."""
    import transformers

    config = _config(repository)
    if config.model_type in ("t5", "mt5", "umt5"):
        return _load(transformers.AutoModelForTextEncoding, repository, dtype)
    if getattr(config, "is_encoder_decoder", False):
        raise BuildError(f"{repository} pools the encoder of a {config.model_type} model, which tc cannot take apart")
    named = _named_class(config)
    if named is not None and _was_saved_with_head(repository, named):
        loaded = _load(named, repository, dtype)
        if not loaded.missing:
            return loaded
    return _load(transformers.AutoModel, repository, dtype)


def listed(names: Collection[str]) -> str:
    """Lists the first few of some weights' names."""
    first = sorted(names)[:3]
    return ", ".join(first) + (f" and {len(names) - len(first)} more" if len(names) > len(first) else "")


def _config(repository: Repository) -> PreTrainedConfig:
    import transformers

    return transformers.AutoConfig.from_pretrained(repository.name, **repository.options)


def _named_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    import transformers

    for name in config.architectures or ():
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    return None


def _load_unnamed(repository: Repository, dtype: torch.dtype) -> Loaded:
    """Several heads have the same weights, so only a checkpoint with no head can do without `architectures`."""
    import transformers

    base = _load(transformers.AutoModel, repository, dtype)
    if base.unused or _was_saved_with_head(repository, type(base.model)):
        family = type(base.model).__name__.removesuffix("Model")
        heads = [name for name in dir(transformers) if name.startswith((f"{family}For", f"{family}LMHead"))]
        raise BuildError(
            f"{repository} was saved with a head, but config.json has no `architectures` to say which. In a copy of "
            f'the model, add "architectures": ["CLASS"], with one of {", ".join([*heads, type(base.model).__name__])}'
        )
    return base


def _was_saved_with_head(repository: Repository, model_class: type[PreTrainedModel]) -> bool:
    """A model with a head saves its base model's weights under a prefix, even if the head has none of its own."""
    prefix = f"{model_class.base_model_prefix}."
    return any(name.startswith(prefix) for name in repository.weight_names())


def _lacks_head(loaded: Loaded) -> bool:
    """Returns whether the model has a head, and the checkpoint has none of its weights under any name."""
    in_base = {id(weight) for weight in loaded.model.base_model.parameters()}
    head = {name for name, weight in loaded.model.named_parameters() if id(weight) not in in_base}
    return bool(head) and head <= loaded.missing


def _load(model_class: Any, repository: Repository, dtype: torch.dtype) -> Loaded:
    """`model_class` is a model's class, or one of transformers' Auto classes."""
    model, report = model_class.from_pretrained(
        repository.name,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # or else the error would only refer to a log
        **{option: None for option in _external_kernel_options(repository.settings("config.json"))},
        **repository.options,
    )
    if report["mismatched_keys"]:
        name, saved, wanted = min(report["mismatched_keys"])
        raise BuildError(
            f"{repository} does not agree with its config.json: the weight {name} has shape {list(saved)}, "
            f"but a {type(model).__name__} of that configuration needs {list(wanted)}"
        )
    missing = frozenset(report["missing_keys"])
    pooler = {name for name, _ in model.named_parameters() if name.startswith("pooler.")}
    if pooler and pooler <= missing and "add_pooling_layer" in inspect.signature(type(model)).parameters:
        model.pooler = None  # which is what add_pooling_layer=False gives
        missing -= pooler
    return Loaded(model, missing, frozenset(report["unexpected_keys"]))


def _external_kernel_options(config: Settings) -> Iterator[str]:
    """Yields the options with which a configuration asks for kernels from another package or from the hub.

    Passing None for them selects transformers' own code, which computes the same function.
    """
    for key, value in config.items():
        option = key.strip("_").removesuffix("_internal")
        if option in ("attn_implementation", "experts_implementation") and value not in _BUILT_IN_IMPLEMENTATIONS:
            yield option
        elif isinstance(value, dict):
            yield from _external_kernel_options(value)
