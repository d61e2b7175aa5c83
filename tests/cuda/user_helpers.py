"""Helpers in a second file, whose names clash with those in user_kernels.py."""

import triton
from triton import language

BIAS = language.constexpr(-2.0)


@triton.jit
def shifted(x):
    return x + BIAS


@triton.jit
def put(to, values, mask):
    language.store(to, values, mask)
