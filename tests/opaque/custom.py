"""Custom operators for the tests, with their definitions in operators.c."""

from pathlib import Path

import torch
from torch import Tensor

from toolchain import NativeOperator

SOURCE = Path(__file__).with_name("operators.c")


@torch.library.custom_op("opaque::sums_and_scaled", mutates_args=())
def sums_and_scaled(x: Tensor, scale: float = 2.0) -> tuple[Tensor, Tensor]:
    return x.sum(1), (x * scale).contiguous()


@torch.library.custom_op("opaque::rotate", mutates_args=("x",))
def rotate(x: Tensor, shift: int, bias: Tensor | None, *, mode: str) -> None:
    rotate_in_torch(x, shift, bias, mode=mode)


def rotate_in_torch(x, shift, bias, *, mode):
    x.copy_(x.roll(shift) * (-1 if mode == "negate" else 1) + (0 if bias is None else bias))


@torch.library.custom_op("opaque::mixed", mutates_args=())
def mixed(parts: list[Tensor], weights: list[float], powers: list[int]) -> Tensor:
    return sum(part * weight * 2**power for part, weight, power in zip(parts, weights, powers))


sums_and_scaled.register_fake(lambda x, scale=2.0: (x.new_empty(x.shape[0]), x.new_empty(x.shape)))
mixed.register_fake(lambda parts, weights, powers: parts[0].new_empty(parts[0].shape))


def in_c(**options):
    return {
        sums_and_scaled: NativeOperator(SOURCE, strided=True, **options),
        "opaque::rotate": NativeOperator(SOURCE, workspace=lambda x, *_, **__: 4 * x.numel(), **options),
        torch.ops.opaque.mixed: NativeOperator(SOURCE, **options),
    }
