"""The PyTorch pieces of a model that generates. `toolchain.build(..., task="generate")` compiles them."""

from toolchain.generation.caches import KeyValueCache, RecurrentState
from toolchain.generation.language_model import LanguageModel
from toolchain.generation.step import Step
from toolchain.generation.transformers_model import TransformersModel

__all__ = ["KeyValueCache", "LanguageModel", "RecurrentState", "Step", "TransformersModel"]
