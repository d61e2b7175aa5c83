"""Gathers the range and the mean square of each channel that reaches a layer, and stores them in an artifact."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from toolchain.artifact.tensor_files.formats import RawTensor, decode_safetensors, encode_safetensors
from toolchain.compiler.ir.data import tensor_bytes
from toolchain.compiler.passes.quantization.request import InputStatistics
from toolchain.errors import ArtifactError, TensorFileError

Statistics = Mapping[tuple[str, int], InputStatistics]  # by weight and number of channels

_SAME_INPUT = "\n"  # between the names of weights that share their statistics


@dataclass(frozen=True)
class Totals:
    """Of the rows seen so far, for each channel."""

    least: Tensor
    greatest: Tensor
    squares: Tensor
    rows: int

    @staticmethod
    def of(x: Tensor, channel_dim: int) -> "Totals":
        others = [dim for dim in range(x.dim() + 1) if dim != channel_dim + 1]
        x = x.float()[None]  # so that there is a dimension to reduce
        least, greatest = x.amin(others), x.amax(others)
        scale = torch.maximum(greatest, -least).max().clamp(min=torch.finfo(torch.float32).tiny)  # against overflow
        squares = (x / scale).square_().sum(others).double() * scale.double() ** 2
        return Totals(least, greatest, squares, x.numel() // len(least))

    def __add__(self, other: "Totals") -> "Totals":
        return Totals(
            torch.minimum(self.least, other.least),
            torch.maximum(self.greatest, other.greatest),
            self.squares + other.squares,
            self.rows + other.rows,
        )

    @property
    def is_finite(self) -> bool:
        return bool(self.squares.isfinite().all())

    def statistics(self) -> InputStatistics:
        mean_square = (self.squares / self.rows).clamp(max=torch.finfo(torch.float32).max).float()
        return InputStatistics(self.least, self.greatest, mean_square, self.rows)


def encode_statistics(statistics: Statistics) -> bytes:
    """Returns a safetensors file of tensors [4, channels]. Layers that read the same input share one."""
    sharing: dict[bytes, list[str]] = {}
    for (weight, channels), one in statistics.items():
        rows = torch.full_like(one.least, one.rows)
        data = bytes(tensor_bytes(torch.stack([one.least, one.greatest, one.mean_square, rows])))
        sharing.setdefault(data, []).append(f"{weight}:{channels}")
    tensors = {
        _SAME_INPUT.join(names): RawTensor("float32", (4, len(data) // 16), memoryview(data))
        for data, names in sharing.items()
    }
    return b"".join(encode_safetensors(tensors))


def _decoded(stacked: Tensor) -> InputStatistics:
    least, greatest, mean_square, rows = stacked
    return InputStatistics(least, greatest, mean_square, int(rows[0].nan_to_num(1).clamp(min=1)))


def decode_statistics(data: bytes) -> Statistics:
    try:
        arrays = decode_safetensors(bytearray(data), "the calibration statistics")
    except TensorFileError as error:
        raise ArtifactError(f"the artifact is damaged: {error}") from error
    if any(
        array.ndim != 2 or len(array) != 4 or not array.size or array.dtype.name != "float32"
        for array in arrays.values()
    ):
        raise ArtifactError("the artifact is damaged: its calibration statistics have the wrong shape or type")
    return {
        (name.rpartition(":")[0], array.shape[1]): _decoded(torch.tensor(array))
        for names, array in arrays.items()
        for name in names.split(_SAME_INPUT)
    }
