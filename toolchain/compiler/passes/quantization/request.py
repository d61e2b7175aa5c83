"""What `--quantize` asks for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch

from toolchain.compiler.ir.program import Program


@dataclass(frozen=True, eq=False)
class InputStatistics:
    """What calibration saw at a layer's input. Each is float32 [channels], finite and not all zeros.

    A product's channels are its K, and a convolution's are all the channels of its input.
    """

    least: torch.Tensor
    greatest: torch.Tensor
    mean_square: torch.Tensor
    rows: int  # how many values each channel had


@dataclass(frozen=True, eq=False)
class Quantization:
    mode: str  # "int8", "int4", "w8a8" or "fp8"
    kept: frozenset[str] = frozenset()  # a layer whose weights are made from any of these tensors stays float
    # By the name of a tensor that the layer's weights are made from, and the number of channels.
    statistics: Mapping[tuple[str, int], InputStatistics] = field(default_factory=dict)
    tables: frozenset[str] = frozenset()  # the tensors that are a `ModelTensor.is_table`; only int8 rounds them

    @staticmethod
    def of(mode: str, programs: Iterable[Program]) -> "Quantization":
        tables = (tensor.data.name for program in programs for tensor in program.tensors if tensor.is_table)
        return Quantization(mode, tables=frozenset(() if mode == "int8" else tables))

    def statistics_of(self, tensors: Iterable[str], channels: int) -> InputStatistics | None:
        keys = ((name, channels) for name in sorted(tensors))
        return next((self.statistics[key] for key in keys if key in self.statistics), None)
