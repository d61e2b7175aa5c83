"""Depthwise convolutions and pools in strips, and the moments of long norms."""

import math

import pytest
import torch

from tests.cuda.graphs import check, graph_of, random
from tests.cuda.launchers import plan_for, run_graph
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.loops import Kind

STRIPS = {"kind": Kind.REDUCTION, "rows": 128, "columns": 1, "reduce": 1, "across": "", "warps": 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("window", "stride", "strip"), [(3, 1, 4), (5, 1, 7), (5, 2, 3)])
def test_depthwise_convolutions(launcher, dtype, window, stride, strip):
    weight = random(window, window, 12, 1, dtype=dtype) / window

    def make(b, x):
        op, sizes = g.Conv((stride,) * 2, (window // 2,) * 2, (1, 1), 12), [-(-n // stride) for n in x.shape[1:3]]
        image = b.relayout(b.permute(x, (0, 3, 1, 2)), 1)
        y = b.conv(image, b.permute(b.constant(weight), (2, 3, 0, 1)), op, sizes)
        return b.cast(b.pointwise("maximum", b.permute(y, (0, 2, 3, 1)), -1), x.dtype)

    check(launcher, make, random(2, 5, 14, 12, dtype=dtype), **STRIPS, strip=strip)


def test_a_maximum_over_windows_of_a_dynamic_row(launcher):
    def make(b, x):
        shape = (*x.shape, 3)
        batch, position, channel, offset = shapes.axes(shape)
        source = position + offset - 1
        return b.reduce(
            "max", b.view(x, shape, (batch, source, channel), sym.within(source, x.shape[1]), -math.inf), [3]
        )

    x = random(2, 11, 8) - 3
    x[1, 4, 2] = math.nan
    check(launcher, make, x, input_shapes=[(2, sym.size("n", 4, 99), 8)], sizes={"n": 11}, **STRIPS, strip=4)


def group_norm(b, x):
    normed = b.norm(b.cast(b.permute(x, (0, 2, 3, 1)), DType.F32), (2, 3), 1e-5, True)
    return b.permute(normed, (0, 3, 1, 2))


@pytest.mark.parametrize("positions", [2100, 4096, 20000])
def test_a_long_norm_is_exact_far_from_zero(launcher, positions):
    """The channels differ in their means, and squares of the values would lose the variance."""
    x = random(1, positions, 2, 8) + torch.arange(8) + 300
    (got,), _ = run_graph(launcher, graph_of(group_norm, [x]), [x])
    variance, mean = torch.var_mean(x.double(), (1, 3), correction=0, keepdim=True)
    torch.testing.assert_close(got.double(), (x - mean) / (variance + 1e-5).sqrt(), rtol=0, atol=5e-5)


def test_a_long_norm_of_a_dynamic_length(launcher):
    dynamic = {"input_shapes": [(1, sym.size("n", 2100, 9000), 2, 8)], "sizes": {"n": 2177}}
    check(launcher, group_norm, random(1, 2177, 2, 8) + 5, **dynamic)


def test_a_long_norm_reads_its_input_twice_and_stores_no_copy():
    plan = plan_for(graph_of(group_norm, [torch.empty(1, 65536, 32, 4, dtype=torch.bfloat16)]), find_gpu("sm_90"))
    assert sum(plan.inputs[0] in step.buffers for step in plan.steps) == 2
    assert plan.arena_bytes < 65536 * 128 * 2 // 16
