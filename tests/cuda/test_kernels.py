"""Each kind of kernel against eager, under the chosen schedule and under others that large shapes would get."""

import math

import pytest
import torch

from tests.cuda.graphs import check, graph_of, random
from tests.cuda.launchers import plan_for, run_graph
from toolchain.compiler.codegen.triton.emit.kernel import emit
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import choose
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
ROW_SCHEDULES = [{}, {"rows": 1, "reduce": 16}, {"rows": 4, "reduce": 8}, {"rows": 8, "reduce": 1}]


def test_views_padding_and_transposes(launcher):
    def make(b, x, y):
        (i,) = shapes.axes((50,))
        rolled = b.view(b.reshape(x, (70 * 90,)), (50,), ((i - 7) % 13 + ((3 - i) // 4 + 12) * 13,))
        moved = b.pointwise("add", b.permute(x, (1, 0)), y)
        return moved, b.pad(x, (2, -3), (75, 95), -1.0), b.concat([x, b.permute(y, (1, 0))], 1), rolled

    check(launcher, make, random(70, 90), random(90, 70))


def test_a_failed_check_is_recorded_and_its_access_is_skipped(launcher):
    def make(b, table, ids):
        b.effect(g.Assert("bad id {value}", True), b.pointwise("lt", ids, 10), ids)
        return b.view(table, (300, 8), (g.looked_up(0), shapes.axes((300, 8))[1]), lookups=[ids])

    table, ids = random(10, 8), torch.arange(300)[:, None] % 10
    check(launcher, make, table, ids)
    ids[277] = 10**12
    (rows,), error = run_graph(launcher, graph_of(make, (table, ids)), (table, ids))
    assert error == [1, 0, 10**12]
    assert not rows[277].any() and torch.equal(rows[278], table[8])


@pytest.mark.parametrize("dtype", [*FLOATS, torch.bool, torch.int8, torch.int16, torch.int32, torch.int64], ids=str)
def test_scatters_combine_colliding_points(launcher, dtype):
    kinds = ["max", "min"] if dtype is torch.bool else ["sum", "prod", "max", "min"]
    base, source = random(5, 7, dtype=dtype), random(9, 7, dtype=dtype)
    if dtype.is_floating_point:
        source[2, 3] = math.nan

    def make(b, base, source, slots):
        i, j = shapes.axes(source.shape)
        colliding = [b.scatter(base, source, (g.looked_up(0), j), [slots], kind) for kind in kinds]
        return *colliding, b.scatter(source, source, (8 - i, j), (), kinds[0])

    check(launcher, make, base, source, torch.tensor([3, 0, 3, 3, 99, 0, 4, -1, 3])[:, None])


@pytest.mark.parametrize("changes", ROW_SCHEDULES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.bool, torch.float64], ids=str)
def test_reductions(launcher, dtype, changes):
    x = random(5, 37, dtype=dtype)
    if dtype.is_floating_point:
        x[1, 36] = x[2, 20] = x[2, 3] = math.nan
        x[3] = -math.inf
    kinds = ["max", "min", "argmax", "argmin", *["sum", "prod"] * (dtype is not torch.bool)]
    check(launcher, lambda b, x: [b.reduce(kind, x, (dim,)) for kind in kinds for dim in (0, 1)], x, **changes)


@pytest.mark.parametrize("changes", ROW_SCHEDULES[:3], ids=str)
def test_rows_with_several_stages(launcher, changes):
    def make(b, x, scale):
        return b.softmax(x, 1), b.pointwise("mul", b.norm(x, (1,), 1e-5, True), scale), b.softmax(x, 0, log=True)

    check(launcher, make, random(6, 45) + 30, random(45), **changes)


@pytest.mark.parametrize("changes", ROW_SCHEDULES, ids=str)
def test_scans(launcher, changes):
    def make(b, x, i):
        return b.scan("sum", x, 1), b.scan("prod", x, 0), b.scan("max", x, 1), b.scan("sum", i, 1), b.scan("min", i, 0)

    x = random(5, 37)
    x[1, 20] = math.nan
    check(launcher, make, x, random(3, 20, dtype=torch.int8), **changes)


@pytest.mark.parametrize("length", [13, 600])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.uint8, torch.bfloat16], ids=str)
def test_sorts_are_stable_with_nan_last(launcher, dtype, length):
    x = random(2 if length < 100 else 1, length, dtype=dtype)
    x[:, 5], x[:, 9] = x[:, 1], 0
    if dtype.is_floating_point:
        x[0, :4] = torch.tensor([math.nan, math.inf, -math.nan, -math.inf])
        x[0, 11] = -0.0
    check(launcher, lambda b, x: (b.argsort(x, 1, False), b.argsort(x, 1, True, 7)), x)


@pytest.mark.parametrize("changes", [{}, {"rows": 16, "columns": 32, "reduce": 16, "split": 3}], ids=str)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gated_product_with_an_epilogue(launcher, dtype, changes):
    weights = [random(35, 90 + k, dtype=dtype)[:, :90].contiguous() / 8 for k in range(2)]

    def make(b, x, residual):
        gate, up = (b.matmul(x, b.permute(b.constant(w), (1, 0))) for w in weights)
        product = b.pointwise("mul", b.pointwise("sigmoid", gate), up)
        return b.cast(b.pointwise("add", product, b.cast(residual, product.dtype)), x.dtype)

    check(launcher, make, random(3, 7, 90, dtype=dtype), random(7, 35, dtype=dtype), **changes)


def test_a_computed_operand_is_zero_past_the_end(launcher):
    def make(b, x, y):
        return b.matmul(b.pointwise("div", 1.0, x), b.pointwise("add", y, 1.0))

    check(launcher, make, random(2, 9, 21).abs() + 1, random(2, 21, 5))


def test_large_float32_products_keep_float32_accuracy(launcher):
    x, y = random(64, 2048), random(2048, 32)
    (got,), _ = check(launcher, lambda b, x, y: b.matmul(x, y), x, y, tolerance=1e-3)
    exact = x.double() @ y.double()
    assert (got - exact).norm() / exact.norm() < 2e-6


@pytest.mark.parametrize(("channels", "groups", "dtype"), [(3, 1, torch.float32), (64, 2, torch.bfloat16)])
def test_convolutions(launcher, channels, groups, dtype):
    def make(b, x, w):
        x, w = b.permute(x, (0, 3, 1, 2)), b.permute(w, (0, 3, 1, 2))
        return b.conv(x, w, g.Conv((2, 1), (1, 2), (1, 2), groups), (4, 6))

    check(
        launcher,
        make,
        random(2, 7, 6, channels, dtype=dtype),
        random(20, 3, 3, channels // groups, dtype=dtype),
        tolerance=1e-4,
    )


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(("biased", "causal"), [(False, False), (True, False), (False, True)])
def test_attention(launcher, dtype, biased, causal):
    bias = random(70, 83, dtype=DType.of(dtype).compute.torch)
    bias[3], bias[4], bias[5, :40] = -math.inf, torch.finfo(bias.dtype).min, -math.inf

    def make(b, q, k, v, bias):
        return b.cast(b.attention(q, k, v, bias if biased else None, 0.2, causal), q.dtype)

    inputs = random(1, 70, 24, dtype=dtype), random(1, 83, 24, dtype=dtype), random(1, 83, 40, dtype=dtype), bias
    check(launcher, make, *inputs, rows=32, reduce=16)


def test_attention_with_heads_wider_than_a_tile(launcher):
    inputs = random(2, 5, 300), random(2, 9, 300), random(2, 9, 150)
    check(launcher, lambda b, q, k, v: b.attention(q, k, v, None, -0.1, True), *inputs)


@pytest.mark.parametrize("most", [4096, math.inf])
@pytest.mark.parametrize(("rows", "length"), [(1, 1), (3, 70)])
def test_symbolic_sizes(launcher, most, rows, length):
    def make(b, x, w):
        y = b.matmul(x, w)
        flat = b.reshape(b.permute(x, (1, 0, 2)), (x.shape[0] * x.shape[1], 16))
        return y, b.softmax(x, 1), b.attention(x, x, x, None, 0.3, True), b.scan("sum", x, 1), b.argsort(flat, 0, True)

    input_shapes = [(sym.size("b", 1, 8), sym.size("s", 1, most), 16), (16, 24)]
    check(
        launcher,
        make,
        random(rows, length, 16),
        random(16, 24),
        input_shapes=input_shapes,
        sizes={"b": rows, "s": length},
    )


@pytest.mark.parametrize(("length", "wide"), [(2**30, False), (2**31 + 8, True)])
def test_indices_are_64_bit_only_where_they_must_be(length, wide):
    gpu = find_gpu("sm_90")
    graph = graph_of(lambda b, x: b.pointwise("neg", x), [torch.zeros(1)], [(length,)])
    (kernel,) = plan_for(graph, gpu).kernels.values()
    assert ("tl.int64" in emit(kernel, choose(kernel, gpu, False)[0].schedule).body) == wide
