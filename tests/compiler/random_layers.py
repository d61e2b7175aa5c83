"""Random 16-bit layers for the GPU's special kernels, which the heuristics choose only at larger sizes."""

import random
import zlib
from dataclasses import replace
from unittest import mock

import torch
import torch.nn.functional as F

from tests.compiler.random_programs import Sample
from toolchain.compiler.codegen.triton import backend
from toolchain.compiler.codegen.triton.scheduling.heuristics import choose
from toolchain.compiler.codegen.triton.tune.candidates import special_schedules
from toolchain.compiler.ir.printing import print_kernel

ACTIVATIONS = (lambda y: y, F.relu, F.gelu, F.silu, torch.tanh, lambda y: y.float() * 0.5)


def _any_special(kernel, gpu, tf32):
    """Gives a kernel any special schedule that can compute it, with so few programs that each takes several tiles."""
    rng, choices = random.Random(zlib.crc32(print_kernel(kernel).encode())), []
    for choice in choose(kernel, gpu, tf32):
        schedules = special_schedules(kernel, choice, None, gpu)
        schedule = rng.choice([s for s in schedules if s.consumers] * 8 + schedules) if schedules else choice.schedule
        if schedule.consumers:
            schedule = replace(schedule, programs=rng.choice((1, 2, 5, gpu.processors)))
        choices.append(replace(choice, schedule=schedule, general=choice.general or choice.schedule))
    return choices


def special_kernels():
    """Inside this context, builds for CUDA use the special kernels wherever they can."""
    return mock.patch.object(backend, "choose", _any_special)


def _linear(rng, weight):
    length, width = rng.choice((24, 64, 104, 192, 320)), rng.choice((32, 96, 128, 288, 520))
    first, second, bias = weight(width, length), weight(width, length), weight(width)
    activation, form = rng.choice(ACTIVATIONS), rng.choice(("plain", "residual", "gated", "normed"))

    def layer(x, other):
        x = F.layer_norm(x, (length,)) if form == "normed" else x
        y = activation(F.linear(x, first, bias))
        return y + other if form == "residual" else y * F.linear(x, second) if form == "gated" else y

    middle = rng.choice(((), (3,)))
    return layer, lambda n: [(n, *middle, length), (n, *middle, width)], 400


def _convolution(rng, weight):
    channels, groups, window = rng.choice((32, 64, 96)), rng.choice((1, 1, 2, 0)), rng.choice((1, 2, 3, 3, 5))
    stride, dilation, padding = rng.choice((1, 1, 2)), rng.choice((1, 1, 2)), rng.randint(0, window - 1)
    outputs = rng.choice((32, 64, 160)) * groups or channels
    kernel, bias = weight(outputs, channels if groups else 1, window, window), weight(outputs)
    activation, scale = rng.choice(ACTIVATIONS), rng.choice((1, 1, 2))

    def layer(x):
        x = F.interpolate(x.permute(0, 3, 1, 2), scale_factor=scale)
        y = F.conv2d(x, kernel, bias, stride, padding, dilation, groups or channels)
        return activation(y).permute(0, 2, 3, 1).contiguous()

    height, width = rng.randint(9, 16), rng.randint(9, 20)
    return layer, lambda n: [(n, height, width, channels * max(groups, 1))], 4


def _attention(rng, _):
    depth, batch, group = rng.choice((32, 40, 64, 64, 80, 128, 256)), rng.randint(1, 2), rng.choice((1, 2))
    kind, reach, scaled = (
        rng.choice(("full", "causal", "formula", "window", "padding")),
        rng.randint(1, 300),
        rng.random() < 0.3,
    )

    def layer(q, k, v):
        key, row = torch.arange(k.shape[0]), torch.arange(q.shape[0])[:, None]
        masks = {
            "formula": lambda: key <= row,
            "window": lambda: (key - row).abs() <= reach,
            "padding": lambda: key <= (q[:, :1, :1, :1].abs().float() * reach).long(),
        }
        q, k, v = (x.permute(1, 2, 0, 3) for x in (q * 0.5 if scaled else q, k, v))
        mask = masks[kind]() if kind in masks else None
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == "causal", enable_gqa=True)

    return layer, lambda n: [(n, batch, heads, depth) for heads in (2 * group, 2, 2)], 600


def random_layer(seed):
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    dtype = rng.choice((torch.bfloat16, torch.float16))

    def weight(*shape):
        return (torch.randn(shape, generator=generator) * (torch.Size(shape[1:]).numel() * 2) ** -0.5).to(dtype)

    layer, shapes, most = (_linear, _convolution, _attention)[seed % 3](rng, weight)
    dynamic = rng.random() < 0.4
    counts = [rng.randint(2, most) for _ in range(2)] if dynamic else [rng.randint(1, most)] * 2
    runs = [tuple(torch.randn(shape, generator=generator).to(dtype) for shape in shapes(n)) for n in counts]
    return Sample(function=lambda *inputs: [layer(*inputs).to(dtype)], runs=runs, dynamic=dynamic, inexact=1)
