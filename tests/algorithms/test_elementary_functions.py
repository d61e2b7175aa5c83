"""The CPU's vector functions against the C library's, in float64 and in a wider type."""

import math

import numpy as np
import pytest
import torch

from tests.compiler.test_cpp_kernels import ARCHES
from tests.support import check, compiled

UNARY = [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "erf",
    "erfc",
]
BINARY = ["pow", "atan2", "hypot", "fmod"]
RELATIVE_ERRORS = {torch.float32: 5e-7, torch.float64: 1e-15}
DTYPES = pytest.mark.parametrize("dtype", RELATIVE_ERRORS, ids=str)


def samples(dtype, count):
    """Every order of magnitude, ordinary numbers, the edges of each reduction, and the special values."""
    info, generator = torch.finfo(dtype), torch.Generator().manual_seed(0)
    uniform = torch.rand(count, dtype=torch.float64, generator=generator)
    wide = torch.logspace(math.log10(info.tiny * info.eps), math.log10(info.max) - 1e-6, count, dtype=torch.float64)
    quarter_turns = (uniform * 3e5).round() * (math.pi / 2)
    special = torch.tensor([0, 0.5, 1, 2, 3, info.max, math.inf, math.nan], dtype=torch.float64)
    sizes = torch.cat([wide, uniform, uniform * 30, uniform * 750, 1 + (uniform - 0.5) ** 9, quarter_turns, special])
    return torch.cat([sizes, -sizes]).to(dtype)


def exact(name, *operands):
    if name in ("erf", "erfc"):
        return torch.tensor([getattr(math, name)(x) for x in operands[0].tolist()], dtype=torch.float64)
    function = getattr(np, {"pow": "power"}.get(name, name.replace("a", "arc", 1) if name[0] == "a" else name))
    with np.errstate(all="ignore"):
        return torch.from_numpy(function(*(x.numpy().astype(np.longdouble) for x in operands)).astype(np.float64))


def assert_accurate(name, got, want):
    info, want = torch.finfo(got.dtype), want.to(got.dtype)
    limits = {"rtol": RELATIVE_ERRORS[got.dtype], "atol": 2 * info.tiny * info.eps}
    torch.testing.assert_close(got, want, **limits, equal_nan=True, msg=lambda text: f"{name}: {text}")
    zeros = (want == 0) & (got == 0)
    assert torch.equal(got[zeros].signbit(), want[zeros].signbit()), name


@DTYPES
@pytest.mark.parametrize("arch", ARCHES)
def test_unary_functions(arch, dtype):
    x = samples(dtype, 4000)
    model = compiled(lambda x: [getattr(torch, name)(x) for name in UNARY], x, arch=arch)
    for name, got in zip(UNARY, model(x)):
        assert_accurate(name, got, exact(name, x))


@DTYPES
@pytest.mark.parametrize("arch", ARCHES)
def test_binary_functions(arch, dtype):
    x, y = (grid.flatten() for grid in torch.meshgrid(*[samples(dtype, 40)] * 2, indexing="ij"))
    model = compiled(lambda x, y: [getattr(torch, name)(x, y) for name in BINARY], x, y, arch=arch)
    for name, got in zip(BINARY, model(x, y)):
        assert_accurate(name, got, exact(name, x, y))
    check(torch.nextafter, x, y, tolerance=0, arch=arch)


@DTYPES
def test_whole_results_are_exact(dtype):
    k = torch.arange(11, dtype=dtype)
    tens, twos, squares = (
        torch.tensor([f(n) for n in range(11)], dtype=dtype) for f in (lambda n: 10**n, lambda n: 2**n, lambda n: n * n)
    )

    def whole(k, tens, twos):
        return tens.log10(), twos.log2(), k.exp2(), 2**k, 10**k, k ** (k * 0 + 2)

    for got, want in zip(compiled(whole, k, tens, twos)(k, tens, twos), (k, k, twos, twos, tens, squares)):
        assert torch.equal(got, want)
