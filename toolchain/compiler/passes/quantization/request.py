"""What `--quantize` asks for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True, eq=False)
class InputStatistics:
    """What calibration saw at a layer's input. Each is float32 [channels], and finite.

    A product's channels are its K, and a convolution's are all the channels of its input.
    """

    least: torch.Tensor
    greatest: torch.Tensor
    mean_square: torch.Tensor


@dataclass(frozen=True, eq=False)
class Quantization:
    mode: str  # "int8", "int4", "w8a8" or "fp8"
    kept: frozenset[str] = frozenset()  # a layer whose weights are made from any of these tensors stays float
    # By the name of a tensor that the layer's weights are made from, and the number of channels.
    statistics: Mapping[tuple[str, int], InputStatistics] = field(default_factory=dict)

    def statistics_of(self, tensors: Iterable[str], channels: int) -> InputStatistics | None:
        keys = ((name, channels) for name in sorted(tensors))
        return next((self.statistics[key] for key in keys if key in self.statistics), None)
