"""Triton kernels as a user writes them."""

import torch
import triton
import triton.language as tl
from torch.library import triton_op, wrap_triton

from tests.cuda import user_helpers

BIAS = tl.constexpr(0.5)


@triton.jit
def shifted(x):
    return x + BIAS


@triton.autotune([triton.Config({"BLOCK": 16}, num_warps=2), triton.Config({"BLOCK": 64})], key=["count"])
@triton.jit
def scale_kernel(x, out, count, factor, keep, MODE: tl.constexpr, KIND: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + at, at < count).to(KIND) * factor
    if MODE == "shift":
        values = user_helpers.shifted(shifted(values))
    if keep is not None:
        values = tl.where(tl.load(keep + at, at < count), values, 0)
    user_helpers.put(out + at, values.to(x.dtype.element_ty), at < count)


@triton_op("user::scale", mutates_args=())
def scale(x: torch.Tensor, factor: float, keep: torch.Tensor | None = None) -> torch.Tensor:
    x = x.contiguous()
    out, count = torch.empty_like(x), x.numel()
    launch = wrap_triton(scale_kernel)[lambda meta: (triton.cdiv(count, meta["BLOCK"]),)]
    launch(x, out, count, factor, keep, MODE="shift", KIND=tl.float32)
    return out


def scale_in_torch(x, factor, keep=None):
    values = (x.float() * factor + 0.5 - 2).to(x.dtype)
    return values if keep is None else values * keep


@triton.jit
def add_coordinates(x, stride0, stride1, stride2, step):
    """Adds to each element a number made of its coordinates and of the grid's size."""
    i, j, k = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    at = x + i * stride0 + j * stride1 + k * stride2
    tl.store(at, tl.load(at) + (100 * i + 10 * j + k + tl.num_programs(1)) * step)


@triton_op("user::add_coordinates_", mutates_args=("x",))
def add_coordinates_(x: torch.Tensor) -> None:
    wrap_triton(add_coordinates)[tuple(x.shape)](x, *x.stride(), 1.0)


def add_coordinates_in_torch(x, step=1.0):
    i, j, k = (torch.arange(extent) for extent in x.shape)
    x += (100 * i[:, None, None] + 10 * j[:, None] + k + x.shape[1]) * step


@triton.heuristics({"BLOCK": lambda arguments: triton.next_power_of_2(arguments["width"])})
@triton.jit
def add_rows(x, total, width, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.atomic_add(total + at, tl.load(x + tl.program_id(0) * width + at, at < width), at < width)


@triton.autotune([triton.Config({"BLOCK": 12}), triton.Config({"BLOCK": 16})], key=[])
@triton.jit
def fill(out, BLOCK: tl.constexpr):
    tl.store(out + tl.arange(0, BLOCK), BLOCK)


@triton.jit
def add_both_biases(x, BIAS, user_helpers_BIAS):
    tl.store(x, tl.load(x) + BIAS + user_helpers_BIAS + user_helpers.BIAS)
