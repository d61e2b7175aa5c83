"""The steps that a sentence-transformers model lists in modules.json, from token embeddings to one for the text."""

import warnings
from collections.abc import Sequence
from types import MappingProxyType
from typing import NamedTuple

import torch
import torch.nn.functional as F

from toolchain.compiler.sources.huggingface.repository import Repository, Settings
from toolchain.errors import BuildError

TOKENS, SENTENCE = "token_embeddings", "sentence_embedding"
_MASK, _LAYERS = "attention_mask", "all_layer_embeddings"
# Older models have one flag for each pooling mode. The modes' results are joined in this order.
_POOLING_FLAGS = MappingProxyType(
    {
        "pooling_mode_cls_token": "cls",
        "pooling_mode_max_tokens": "max",
        "pooling_mode_mean_tokens": "mean",
        "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
        "pooling_mode_weightedmean_tokens": "weightedmean",
        "pooling_mode_lasttoken": "lasttoken",
    }
)
_LOADING_OPTIONS = ("model_args", "model_kwargs", "config_args", "config_kwargs")

Features = dict[str, torch.Tensor]  # the values that the steps read and write, by name


class Pooling(torch.nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        modes = settings.get("pooling_mode") or [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
        self.modes = [modes] if isinstance(modes, str) else list(modes or ["mean"])
        for mode in self.modes:
            if mode not in _POOLING_FLAGS.values():
                raise ValueError(f"tc does not know the pooling mode {mode!r}")

    def forward(self, features: Features) -> Features:
        return {SENTENCE: torch.cat([_pool(mode, features[TOKENS], features[_MASK]) for mode in self.modes], -1)}


def _pool(mode: str, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """`tokens` is (batch, length, width) and `mask` is (batch, length). Padding may be on either side."""
    kept = (mask != 0).unsqueeze(-1)
    positions = torch.arange(tokens.shape[1], device=tokens.device).unsqueeze(-1)
    if mode == "max":
        return tokens.masked_fill(~kept, float("-inf")).amax(1)
    if mode == "cls":
        return _token_at(tokens, kept.int().argmax(1, keepdim=True))
    if mode == "lasttoken":
        return _token_at(tokens * kept, (positions * kept).amax(1, keepdim=True))
    weights = mask.unsqueeze(-1).to(torch.promote_types(tokens.dtype, torch.float32))
    if mode == "weightedmean":
        weights = weights * (positions + 1 - kept.int().argmax(1, keepdim=True))
    total = weights.sum(1).clamp(min=1e-9)
    divisor = total.sqrt() if mode == "mean_sqrt_len_tokens" else total
    return ((tokens * weights).sum(1) / divisor).to(tokens.dtype)


def _token_at(tokens: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    return tokens.gather(1, positions.expand(-1, 1, tokens.shape[-1])).squeeze(1)


class _Transform(torch.nn.Module):
    """A step that reads one feature and writes one. Both are the sentence's embedding, unless the settings differ."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.reads = settings.get("module_input_name", SENTENCE)
        self.writes = settings.get("module_output_name") or self.reads


class Normalize(_Transform):
    def forward(self, features: Features) -> Features:
        return {self.writes: F.normalize(features[self.reads], dim=-1)} if self.reads in features else {}


class Dense(_Transform):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        inputs, outputs = settings["in_features"], settings["out_features"]
        self.linear = torch.nn.Linear(inputs, outputs, bias=settings.get("bias", True))
        self.activation_function = _activation(settings.get("activation_function", "torch.nn.Tanh"))
        self.residual: torch.nn.Module | None = None
        if settings.get("use_residual"):
            self.residual = torch.nn.Identity() if inputs == outputs else torch.nn.Linear(inputs, outputs, bias=False)

    def forward(self, features: Features) -> Features:
        x = features[self.reads]
        y = self.activation_function(self.linear(x))
        return {self.writes: y if self.residual is None else y + self.residual(x)}


def _activation(path: str) -> torch.nn.Module:
    name = path.rpartition(".")[2]
    if not path.startswith("torch.nn.") or name not in ("Identity", *torch.nn.modules.activation.__all__):
        raise ValueError(f"the activation {path} is not one of torch.nn's")
    return getattr(torch.nn, name)()


class LayerNorm(torch.nn.Module):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(settings["dimension"])

    def forward(self, features: Features) -> Features:
        return {SENTENCE: self.norm(features[SENTENCE])}


class WeightedLayerPooling(torch.nn.Module):
    """Averages the hidden states of the last layers, if the model is configured to return them."""

    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.first = settings.get("layer_start", 4)
        self.layer_weights = torch.nn.Parameter(torch.ones(settings.get("num_hidden_layers", 12) + 1 - self.first))

    def forward(self, features: Features) -> Features:
        if _LAYERS not in features:
            return {}
        weighted = features[_LAYERS][self.first :] * self.layer_weights.view(-1, 1, 1, 1)
        return {TOKENS: weighted.sum(0) / self.layer_weights.sum()}


_STEPS = MappingProxyType(
    {step.__name__: step for step in (Pooling, Normalize, Dense, LayerNorm, WeightedLayerPooling)}
)


class SentenceEmbedding(torch.nn.Module):
    """Runs the steps in order. Each is a submodule with the name of its folder, such as `1_Pooling`."""

    def __init__(self, steps: dict[str, torch.nn.Module], width: int | None) -> None:
        super().__init__()
        self.width = width
        for name, step in steps.items():
            self.add_module(name, step)

    def forward(self, tokens: torch.Tensor, layers: Sequence[torch.Tensor], mask: torch.Tensor | None) -> torch.Tensor:
        features = {TOKENS: tokens, _MASK: torch.ones_like(tokens[..., 0]) if mask is None else mask}
        if layers and any(isinstance(step, WeightedLayerPooling) for step in self.children()):
            features[_LAYERS] = torch.stack(tuple(layers))
        for step in self.children():
            features |= step(features)
        return features[SENTENCE][..., : self.width]


class Pipeline(NamedTuple):
    transformer: Repository  # where the first step, a model of transformers, is stored
    embedding: SentenceEmbedding | None  # the other steps, if there are any


def read_pipeline(repository: Repository, dtype: torch.dtype) -> Pipeline:
    """Follows modules.json. A model without that file is just its transformer."""
    entries = repository.read_json("modules.json")
    if entries is None:
        return Pipeline(repository, None)
    if not (isinstance(entries, list) and entries and all(map(_is_entry, entries))):
        raise BuildError(f"{repository}: modules.json must be a list of modules, each with a `type` and a `path`")
    for position, entry in enumerate(entries):
        known = (*_STEPS, "Dropout") if position else ("Transformer",)
        if not entry["type"].startswith("sentence_transformers.") or _kind(entry) not in known:
            raise BuildError(
                f"{repository} has the module {entry['type']} in modules.json, where tc knows only "
                f"{', '.join(known)}. To build it, write a file.py that loads it with sentence-transformers"
            )
    transformer = repository.inside(entries[0]["path"])
    if len(entries) == 1:
        return Pipeline(transformer, None)
    _check_transformer(transformer)
    overall = repository.settings("config_sentence_transformers.json")
    steps = {
        f"{position}_{_kind(entry)}": _load_step(_kind(entry), repository.inside(entry["path"]), overall)
        for position, entry in enumerate(entries[1:], 1)
        if _kind(entry) != "Dropout"  # it does nothing in inference
    }
    if not any(isinstance(step, Pooling) for step in steps.values()):
        raise BuildError(f"{repository} has no Pooling in modules.json, so it gives no embedding of a sentence")
    return Pipeline(transformer, SentenceEmbedding(steps, overall.get("truncate_dim")).to(dtype))


def _is_entry(entry: object) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in ("type", "path"))


def _kind(entry: Settings) -> str:
    return entry["type"].rpartition(".")[2]


def _check_transformer(transformer: Repository) -> None:
    """Refuses settings under which the first step gives something other than the model's last hidden state."""
    settings = transformer.settings("sentence_bert_config.json")
    text = settings.get("modality_config", {}).get("text", {})
    as_usual = {
        "transformer_task": settings.get("transformer_task", "feature-extraction") == "feature-extraction",
        "module_output_name": settings.get("module_output_name", TOKENS) == TOKENS,
        "modality_config": text.get("method", "forward") == "forward"
        and text.get("method_output_name", "last_hidden_state") == "last_hidden_state",
        **{key: set(settings.get(key) or ()) <= {"trust_remote_code"} for key in _LOADING_OPTIONS},
    }
    for key, usual in as_usual.items():
        if not usual:
            raise BuildError(
                f"{transformer} sets {key} to {settings[key]!r} in sentence_bert_config.json, which tc cannot follow. "
                "To build it, write a file.py that loads it with sentence-transformers"
            )


def _load_step(kind: str, folder: Repository, overall: Settings) -> torch.nn.Module:
    # A Normalize often has no folder at all.
    settings = folder.settings("config.json") if folder.subfolder else {}
    if not settings and kind != "Normalize":
        raise BuildError(f"{folder} lacks {folder.subfolder}/config.json, the settings of its {kind}")
    if not settings.get("include_prompt", True):
        _check_prompts(folder, overall)
    try:
        step = _STEPS[kind](settings)
        if step.state_dict():
            step.load_state_dict(folder.weights())
    except KeyError as error:
        raise BuildError(f"{folder}: {folder.subfolder}/config.json lacks {error}") from error
    except (ValueError, TypeError, RuntimeError) as error:
        raise BuildError(f"{folder}: cannot load {folder.subfolder}: {error}") from error
    return step


def _check_prompts(repository: Repository, overall: Settings) -> None:
    """This model leaves a prompt's tokens out of the pooling, but token ids do not say where a prompt ends."""
    prompts = overall.get("prompts") or {}
    problem = f"{repository} leaves its prompt out of the pooling, but an artifact is not told where a prompt ends"
    if prompts.get(overall.get("default_prompt_name")):
        raise BuildError(f"{problem}. Build a file.py that pools with a mask of its own")
    if any(prompts.values()):
        warnings.warn(f"{problem}: {SENTENCE} is right only for text without one.", stacklevel=1)
