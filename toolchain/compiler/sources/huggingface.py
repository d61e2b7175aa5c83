"""Hugging Face models as a source: their class, example inputs that suit them, and a plain call."""

import contextlib
import inspect
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from toolchain.compiler.sources.input_specs import DynamicSpec, Example, InputSpec, example_for, unknown_input
from toolchain.errors import BuildError

_TOKENS, _DECODER_TOKENS, _PIXELS, _SAMPLES, _FRAMES = 128, 16, 224, 16000, 200
_PER_TOKEN = ("input_ids", "attention_mask", "token_type_ids", "position_ids")


class Pretrained(torch.nn.Module):
    """Calls a model with no cache, and returns its tensor outputs by name."""

    def __init__(self, model: torch.nn.Module, names: Sequence[str]) -> None:
        super().__init__()
        self.model = model
        accepted = inspect.signature(model.forward).parameters
        fixed = {"use_cache": False} if "use_cache" in accepted else {}

        def forward(*args: Any, **kwargs: Any) -> dict[str, torch.Tensor]:
            outputs = self.model(**dict(zip(names, args)), **kwargs, **fixed)
            outputs = {"output": outputs} if isinstance(outputs, torch.Tensor) else outputs
            items = (
                outputs.items() if isinstance(outputs, Mapping) else ((f"output_{k}", x) for k, x in enumerate(outputs))
            )
            return {name: value for name, value in items if isinstance(value, torch.Tensor)}

        parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        self.forward = forward


def _setting(config: Any, *names: str, default: Any = None) -> Any:
    return next((value for name in names if (value := getattr(config, name, None)) is not None), default)


def _tokens(config: Any, length: int, generator: torch.Generator) -> torch.Tensor:
    positions = _setting(config, "max_position_embeddings", "max_target_positions", default=-1)
    length = min(length, positions - 2) if positions > 2 else length  # some models start counting at 2
    size = _setting(config, "vocab_size", default=2)
    return torch.randint(size // 8, max(size // 2, 1), (1, length), generator=generator)


def _pixel_shape(config: Any, processing: Mapping[str, Any]) -> tuple[int, ...]:
    """The size that the model's own preprocessing gives, where it is fixed."""
    vision = _setting(config, "vision_config", "encoder", default=config)
    size = processing.get("crop_size") if processing.get("do_center_crop") else None
    if size is None and {"height", "width"} <= set(
        processing["size"] if isinstance(processing.get("size"), dict) else ()
    ):
        size = processing["size"]
    size = (
        (size["height"], size["width"])
        if isinstance(size, dict)
        else size or _setting(vision, "image_size", default=_PIXELS)
    )
    frames = [vision.num_frames] if getattr(vision, "num_frames", None) else []
    return (1, *frames, _setting(vision, "num_channels", default=3), *((size, size) if isinstance(size, int) else size))


def example_inputs(model: Any, processing: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    config, accepted = model.config, inspect.signature(model.forward).parameters
    generator = torch.Generator().manual_seed(0)
    main = model.main_input_name if model.main_input_name in accepted else next(iter(accepted))
    paired = hasattr(config, "vision_config") and hasattr(config, "text_config") and not model.can_generate()
    found = {}
    if main == "input_ids" or (paired and "input_ids" in accepted):
        found["input_ids"] = _tokens(_setting(config, "text_config", default=config), _TOKENS, generator)
        if "attention_mask" in accepted:
            found["attention_mask"] = torch.ones_like(found["input_ids"])
    if main == "pixel_values" or (paired and "pixel_values" in accepted):
        found["pixel_values"] = torch.randn(_pixel_shape(config, processing), generator=generator)
    if main in ("input_values", "inputs"):
        spectrogram = hasattr(config, "num_mel_bins") and hasattr(config, "max_length")
        shape = (1, config.max_length, config.num_mel_bins) if spectrogram else (1, _SAMPLES)
        shape = (1, getattr(config, "audio_channels", 1), _SAMPLES) if hasattr(config, "codebook_size") else shape
        found[main] = torch.randn(shape, generator=generator)
    if main == "input_features":
        width = _setting(config, "num_mel_bins", "input_feat_per_channel", "feature_projection_input_dim", default=80)
        whisper = config.model_type == "whisper"
        found[main] = torch.randn(
            (1, width, 2 * config.max_source_positions) if whisper else (1, _FRAMES, width), generator=generator
        )
    own_decoder_input = "ForSequenceClassification" in type(model).__name__ or "Question" in type(model).__name__
    if getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in accepted and not own_decoder_input:
        found["decoder_input_ids"] = _tokens(_setting(config, "decoder", default=config), _DECODER_TOKENS, generator)
    return found


def example_of(model: Any, specs: Sequence[InputSpec] = (), processing: Mapping[str, Any] | None = None) -> Example:
    """Inputs that `specs` does not mention follow those that it does, in batch size and in length."""
    found = example_inputs(model, processing or {})
    accepted = [n for n, p in inspect.signature(model.forward).parameters.items() if p.kind is not p.VAR_KEYWORD]
    given = {spec.name: spec for spec in specs}
    for spec in specs:
        if spec.name not in accepted:
            raise unknown_input("--input", spec.name, accepted)
    tokens = next((spec.shape for spec in specs if spec.name in _PER_TOKEN), None)
    batch = next((spec.shape[:1] for spec in specs if spec.shape), (1,))
    for name in (*found, *given):
        old = found.get(name, torch.zeros(0, dtype=torch.int64 if name.endswith(("_ids", "mask")) else torch.float32))
        shape = tokens if tokens and name in _PER_TOKEN else (*batch, *old.shape[1:])
        if name in given or shape != old.shape:
            found[name] = example_for(given.get(name, InputSpec(name, shape, None)), old)
    if not found:
        raise BuildError(f"tc knows no example for a {type(model).__name__}; give {model.main_input_name} with --input")
    if "ForSequenceClassification" in type(model).__name__ and getattr(model.config, "is_encoder_decoder", False):
        found["input_ids"][:, -1] = model.config.eos_token_id  # these classify from the end-of-sequence token
    for config in (model.config, *(getattr(module, "config", None) for module in model.modules())):
        if config is not None and getattr(config, "use_cache", None):
            config.use_cache = False
    return Example(Pretrained(model, list(found)).eval(), tuple(found.values()), {})


def tied(example: Example, specs: Sequence[DynamicSpec]) -> list[DynamicSpec]:
    """All inputs share their batch size, and the inputs that go with the token ids share their length."""
    leaves = example.leaves()
    specs = [replace(s, dim=s.dim % leaves[s.input].dim()) if s.input in leaves and s.dim < 0 else s for s in specs]
    found = {(spec.input, spec.dim): spec for spec in specs}
    for spec in specs:
        for name in leaves:
            if spec.dim == 0 or (spec.dim == 1 and spec.input in _PER_TOKEN and name in _PER_TOKEN):
                found.setdefault((name, spec.dim), replace(spec, input=name))
    return [*specs, *(spec for spec in found.values() if spec not in specs)]


def drop_wrapper(exported: ExportedProgram) -> None:
    """Module paths are the model's own, without the wrapper's attribute."""
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            if stack := node.meta.get("nn_module_stack"):
                inner = {key: (path.partition(".")[2], kind) for key, (path, kind) in stack.items()}
                node.meta["nn_module_stack"] = inner


def _processing(name: str) -> dict[str, Any]:
    from transformers.utils import cached_file

    with contextlib.suppress(OSError, ValueError):
        return json.loads(Path(str(cached_file(name, "preprocessor_config.json"))).read_text(encoding="utf-8"))
    return {}


def load(name: str, specs: Sequence[InputSpec], dtype: torch.dtype | None) -> Example:
    """`name` is ORG/NAME on the hub, or a folder. Code that comes with a model is never run."""
    try:
        import transformers
    except ImportError:
        raise BuildError("hf: sources need the transformers package: pip install transformers") from None
    if not name:
        raise BuildError("hf: must be followed by a model's name, as in hf:ORG/NAME")
    if name.startswith((".", "/", "~")):  # no name on the hub starts so, and the shell leaves the ~ of hf:~ alone
        name = str(Path(name).expanduser())
        if not (Path(name) / "config.json").is_file():
            raise BuildError(f"hf:{name} is not a folder with a config.json, as save_pretrained writes")
    bars = transformers.utils.logging.is_progress_bar_enabled()
    transformers.utils.logging.disable_progress_bar()  # they would tear the build's own
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        classes = [getattr(transformers, kind, None) for kind in config.architectures or ()]
        chosen = next(filter(None, classes), transformers.AutoModel)
        model = chosen.from_pretrained(name, dtype=dtype or torch.float32, trust_remote_code=False)
    except (OSError, ValueError, ImportError) as error:
        raise BuildError(f"hf:{name} could not be loaded: {str(error).strip()}") from error
    finally:
        if bars:
            transformers.utils.logging.enable_progress_bar()
    sees = "pixel_values" in inspect.signature(model.forward).parameters
    return example_of(model, specs, _processing(name) if sees else {})
