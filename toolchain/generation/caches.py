"""What a layer keeps from one step to the next. Each takes its shape from the first call, which must be in eager."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from toolchain.generation.step import Step


def blank(shape: Sequence[int], like: Tensor) -> Tensor:
    """Returns zeros. On the CPU they take no memory until they are written."""
    if not like.is_cpu or not math.prod(shape):
        return like.new_zeros(shape)
    return torch.from_numpy(np.zeros(math.prod(shape) * like.element_size(), np.uint8)).view(like.dtype).view(shape)


class KeyValueCache(nn.Module):
    """One attention layer's keys and values, each of shape [batch, heads, context, width]."""

    keys: Tensor
    values: Tensor

    def update(self, keys: Tensor, values: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        """Takes [rows, heads, count, width] of each, and returns all slots of those rows. Use them with a mask."""
        for name, new in (("keys", keys), ("values", values)):
            shape = (step.batch, *new.shape[1:-2], step.context, new.shape[-1])
            step.write_slots(_sized(self, name, shape, new), new, new.dim() - 2)
        return self.read(step)

    def read(self, step: Step) -> tuple[Tensor, Tensor]:
        return step.own_rows(self.keys), step.own_rows(self.values)


class RecurrentState(nn.Module):
    """A tensor with a row for each sequence, such as the state of a state-space layer. It is zero at a text's start."""

    value: Tensor

    def __init__(self, shape: Sequence[int], dtype: torch.dtype | None = None) -> None:
        """`shape` is that of one row."""
        super().__init__()
        self.shape = tuple(shape)
        self.register_buffer("value", torch.zeros((0, *shape), dtype=dtype), persistent=False)

    def read(self, step: Step) -> Tensor:
        """Returns a copy of the call's rows."""
        rows = step.own_rows(_sized(self, "value", (step.batch, *self.shape), self.value))
        return rows.masked_fill((step.positions[:, 0] == 0).view(-1, *[1] * len(self.shape)), 0)

    def write(self, value: Tensor, step: Step) -> None:
        step.write_rows(self.value, value)


def _sized(module: nn.Module, name: str, shape: Sequence[int], like: Tensor) -> Tensor:
    """Returns a buffer, which is made anew unless it has that shape."""
    if tuple(getattr(getattr(module, name, None), "shape", ())) != tuple(shape):
        module.register_buffer(name, blank(shape, like), persistent=False)
    return getattr(module, name)
