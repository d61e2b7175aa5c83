"""Interval arithmetic, against every value that the operands can have."""

import random

import pytest
import torch

from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.evaluation import constant_value
from toolchain.compiler.ir.intervals import Span, pointwise_span
from toolchain.compiler.ir.scalars import SCALAR_OPS

BOUNDED = "add sub mul neg abs minimum maximum and or xor shl shr truncdiv fmod lt le eq ne"


@pytest.mark.parametrize("name", BOUNDED.split())
def test_a_span_holds_every_result(name):
    chooser, bounded = random.Random(name), 0
    for _ in range(200):
        ends = [sorted(chooser.choices(range(chooser.choice((-40, 0, 1)), 40), k=2)) for _ in range(2)]
        ends = ends[: SCALAR_OPS[name].arity]
        b = Builder()
        operands = torch.meshgrid([torch.arange(low, high + 1) for low, high in ends], indexing="ij")
        node = b.pointwise(name, *map(b.constant, operands))
        span, values = pointwise_span(name, [Span(*pair, True) for pair in ends], node.dtype), constant_value(node)
        assert span.low <= values.min() and values.max() <= span.high, ends
        bounded += span.fits(DType.I64)
    assert bounded > 100
