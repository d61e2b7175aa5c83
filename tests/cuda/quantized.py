"""Products of random quantised weights, for testing kernels with no front end."""

import torch

from tests.cuda.graphs import random
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.encoding import Shift
from toolchain.compiler.passes.quantization.operands import QuantizedInput, QuantizedWeight
from toolchain.compiler.passes.quantization.products import QuantizedLayers
from toolchain.compiler.target import Target

FLOAT8 = torch.float8_e4m3fn
# Each kind's bits, and the types of its codes, its groups' scales and their shifts. None is the activations' type.
KINDS = {
    "int8": {},
    "float8": {"codes": FLOAT8},
    "int4": {"bits": 4, "group": 32, "scales": torch.int8},
    "int4-offsets": {"bits": 4, "group": 64, "shift": Shift.OFFSET},
    "int4-zeros": {"bits": 4, "group": 128, "shift": Shift.ZERO, "shifts": torch.int8},
    "int4-float-zeros": {"bits": 4, "group": 48, "scales": torch.float32, "shift": Shift.ZERO},
    "int4-columns": {"bits": 4, "group": 1 << 20},
    "int8-groups": {"group": 32},
    "float8-groups": {"codes": FLOAT8, "group": 128, "scales": torch.float32},
}


def codes(*shape, dtype):
    """Small activations, so that results stay near 1."""
    return (random(*shape) * (1 if dtype.is_floating_point else 2)).to(dtype)


def random_weight(shape, dtype, seed, bits=8, codes=torch.int8, group=0, scales=None, shift=Shift.NONE, shifts=None):
    """Matrices [B, K, N] that keep a row's size. Every code occurs."""
    r, generator, (batch, length, columns) = Builder(), torch.Generator().manual_seed(seed), shape
    most = 1 << (bits - 1)

    def values(shape, kind, limit):
        if kind is torch.int8:
            return r.constant(torch.randint(-limit, limit, shape, generator=generator, dtype=kind))
        return r.constant((limit * torch.randn(shape, generator=generator) / 2).to(kind))

    groups, parts = (batch, -(-length // max(group, 1)), columns), {}
    if group:
        parts = {"group": group, "scales": values(groups, scales or dtype, 128), "shift": shift}
    if shift is not Shift.NONE:
        parts["shifts"] = values(groups, shifts or dtype, most * (64 if shift is Shift.OFFSET else 1))
    size = most * (64 if group else 1) * length**0.5
    column_scales = r.constant((1 + torch.rand(batch, 1, columns, generator=generator)) / size)
    return QuantizedWeight(values(shape, codes, most), bits, column_scales, **parts, name=f"weight{seed}")


def quantized(b, product, kind, shape, seed=0, zero=0):
    """What takes the place of a product, whose weights are matrices of that shape."""
    x, _, *rest = product.args
    weight = random_weight(shape, x.dtype.torch, seed, **KINDS[kind])
    left = QuantizedInput(x, zero=zero) if x.dtype.size == 1 else x
    return QuantizedLayers(Target("cuda", "sm_90", 0, 132, 16384)).product(b, product, left, weight, rest)


def project(b, x, columns, kind, seed=0):
    shape = (x.shape[-1], columns)
    return quantized(b, b.matmul(x, b.full(0, x.dtype, shape)), kind, (1, *shape), seed)


def gated(b, x, columns, kind):
    gate, up = (project(b, x, columns, kind, seed) for seed in (0, 1))
    return b.cast(b.pointwise("mul", b.pointwise("tanh", gate), up), DType.F32)
