"""The operators that quantisers leave in a graph: PT2E's `quantized_decomposed`, and torchao's for float8.

Each is restated in plain operators, with eager's order of roundings: one step off in a code is a visible error.
`passes/quantization/` finds the codes and the scales again. torchao's integer operators are composite.
"""

import torch
from torch import Tensor

from toolchain.compiler.frontend.core.registry import Table

ops = Table()

Number = Tensor | float


def _named(names: str) -> str:
    return " ".join(f"quantized_decomposed::{name}" for name in names.split())


def _scalar(x: Number) -> Number:
    """Eager takes the `item()` of such a tensor. A 0-d tensor promotes as that number does."""
    return x.reshape(()) if isinstance(x, Tensor) else x


def _along(values: Tensor, axis: int, x: Tensor) -> Tensor:
    return values.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


def _in_groups(x: Tensor, size: int) -> Tensor:
    return x.reshape(-1, min(size, x.shape[-1]))


@ops.decompose(_named("quantize_per_tensor"))
def quantize_per_tensor(
    x: Tensor, scale: Number, zero: Number, low: Number, high: Number, dtype: torch.dtype
) -> Tensor:
    inverse = 1.0 / (scale.reshape(()).double() if isinstance(scale, Tensor) else scale)
    levels = (x.float() * inverse).round() + _scalar(zero)
    return levels.clamp(min=_scalar(low)).clamp(max=_scalar(high)).to(dtype)


@ops.decompose(_named("dequantize_per_tensor"))
def dequantize_per_tensor(
    codes: Tensor, scale: Number, zero: Number, *_: object, out_dtype: torch.dtype | None = None
) -> Tensor:
    result = out_dtype or torch.float32
    return (codes.to(result) - _scalar(zero)).to(torch.promote_types(result, torch.float32)) * _scalar(scale)


@ops.decompose(_named("quantize_per_channel"))
def quantize_per_channel(
    x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, dtype: torch.dtype = torch.float32
) -> Tensor:
    levels = (x.float() * (1.0 / _along(scales, axis, x))).round() + _along(zeros, axis, x)
    return levels.clamp(low, high).to(dtype)


@ops.decompose(_named("dequantize_per_channel"))
def dequantize_per_channel(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, axis: int, *_: object, out_dtype: torch.dtype | None = None
) -> Tensor:
    return (codes if zeros is None else codes - _along(zeros, axis, codes)) * _along(scales, axis, codes)


@ops.decompose(_named("fake_quant_per_channel"))
def fake_quantize_per_channel(x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int) -> Tensor:
    scales, zeros = scales.float(), zeros.int()
    return dequantize_per_channel(quantize_per_channel(x, scales, zeros, axis, low, high), scales, zeros, axis)


@ops.decompose(_named("quantize_per_token"))
def quantize_per_token(x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: torch.dtype) -> Tensor:
    return (x * (1.0 / scales) + zeros).round().clamp(low, high).to(dtype)


@ops.decompose(_named("dequantize_per_token"))
def dequantize_per_token(codes: Tensor, scales: Tensor, zeros: Tensor, *_: object) -> Tensor:
    return (codes - zeros) * scales


@ops.decompose(_named("quantize_per_channel_group"))
def quantize_per_group(
    x: Tensor, scales: Tensor, zeros: Tensor, low: int, high: int, dtype: torch.dtype, size: int
) -> Tensor:
    groups = quantize_per_token(_in_groups(x, size), scales.reshape(-1, 1), zeros.reshape(-1, 1), low, high, dtype)
    return groups.reshape(x.shape)


@ops.decompose(_named("dequantize_per_channel_group"))
def dequantize_per_group(
    codes: Tensor, scales: Tensor, zeros: Tensor | None, low: int, high: int, dtype: torch.dtype, size: int, *_: object
) -> Tensor:
    zeros = None if zeros is None else zeros.flatten()
    return dequantize_per_channel(_in_groups(codes, size), scales.flatten(), zeros, 0).reshape(codes.shape)


def _range_with_zero(x: Tensor, *dim: int) -> tuple[Tensor, Tensor]:
    return x.amin(dim, keepdim=True).clamp(max=0), x.amax(dim, keepdim=True).clamp(min=0)


@ops.decompose(_named("choose_qparams"))
def choose_parameters(x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range_with_zero(x.flatten(), 0)
    scale = ((most - least) / float(high - low)).float().clamp(min=eps)
    return scale, (low - (least / scale).round().int()).clamp(low, high)


@ops.decompose(_named("choose_qparams_symmetric"))
def choose_symmetric(x: Tensor, low: int, high: int, eps: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = (x.abs().amax().reshape(1) / ((high - low) / 2)).float().clamp(min=eps)
    return scale, torch.full_like(scale, 128 if dtype is torch.uint8 else 0)


@ops.decompose(_named("choose_qparams_per_token"))
def choose_per_token(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    largest = x.abs().amax(-1, keepdim=True)
    scales = (largest.float() if x.dtype is torch.float16 else largest).clamp(min=1e-5) / torch.iinfo(dtype).max
    return scales, torch.zeros_like(scales)


def asymmetric_zero(least: Tensor, most: Tensor) -> Tensor:
    """Returns the int8 zero point for a range that is given in steps. The end that is farther out is met exactly."""
    low, high = -128, 127
    return torch.where((low + least) + (high + most) > 0, low - least, high - most).clamp(low, high).round()


@ops.decompose(_named("choose_qparams_per_token_asymmetric"))
def choose_per_token_asymmetric(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    least, most = _range_with_zero(x, -1)
    scales = ((most - least) / 255.0).clamp(min=torch.finfo(torch.float32).eps)
    return scales, asymmetric_zero(least / scales, most / scales)


ops.decompose(_named("convert_element_type"))(lambda x, dtype: x.to(dtype))


def by_blocks(scales: Tensor, x: Tensor) -> Tensor:
    """Repeats each scale over its block of `x`, in the dimensions where it does not broadcast."""
    for dim in range(-1, -1 - min(scales.dim(), x.dim()), -1):
        if scales.shape[dim] != 1 and scales.shape[dim] != x.shape[dim]:
            scales = scales.repeat_interleave(x.shape[dim] // scales.shape[dim], dim)
    return scales


@ops.decompose("torchao::quantize_affine_float8_non_decomposed")
def quantize_to_float8(x: Tensor, scales: Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> Tensor:
    largest = torch.finfo(dtype).max
    return (x.float() / by_blocks(scales, x)).clamp(-largest, largest).to(dtype)


@ops.decompose("torchao::dequantize_affine_float8_non_decomposed")
def dequantize_float8(codes: Tensor, scales: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return codes.float() * by_blocks(scales, codes)


@ops.decompose("_fake_quantize_learnable_per_tensor_affine")
def fake_quantize_learnt(x: Tensor, scale: Tensor, zero: Tensor, low: int, high: int, *_: object) -> Tensor:
    return fake_quantize_learnt_channels(x.reshape(1, -1), scale, zero, 0, low, high).reshape(x.shape)


@ops.decompose("_fake_quantize_learnable_per_channel_affine")
def fake_quantize_learnt_channels(
    x: Tensor, scales: Tensor, zeros: Tensor, axis: int, low: int, high: int, *_: object
) -> Tensor:
    return fake_quantize_per_channel(x, scales, zeros.round().clamp(low, high), axis, low, high)
