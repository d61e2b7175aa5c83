"""Matrix products under each family of schedules, and the launches that join them."""

import pytest
import torch

from tests.cuda.graphs import check, graph_of, random
from tests.cuda.launchers import plan_for
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.loops import Kind

BF16 = torch.bfloat16
TILE = {"rows": 16, "columns": 32, "reduce": 32, "split": 1, "held": False, "skew": 1, "programs": 0}
IN_TURN = {**TILE, "programs": 3}
BULK = {**IN_TURN, "bulk_loads": True, "flatten": True}
ONE_ROW = {**TILE, "rows": 1, "columns": 4}


def project(b, x, columns, seed=0):
    length = x.shape[-1]
    weight = random(columns, length + seed, dtype=x.dtype.torch)[:, :length].contiguous() / 8
    return b.matmul(x, b.permute(b.constant(weight), (1, 0)))


def gated(b, x, columns=40):
    return b.cast(
        b.pointwise("mul", b.pointwise("sigmoid", project(b, x, columns)), project(b, x, columns, 1)), x.dtype
    )


def kinds(make, *inputs):
    return [step.kernel.kind for step in plan_for(graph_of(make, inputs), find_gpu("sm_90")).steps]


@pytest.mark.parametrize(
    "changes",
    [
        IN_TURN,
        BULK,
        {**BULK, "bulk_stores": True},
        ONE_ROW,
        {**ONE_ROW, "held": True},
    ],
    ids=["in-turn", "bulk-loads", "bulk-stores", "one-row", "one-row-held"],
)
def test_tiles_that_hang_over_every_edge(launcher, changes):
    check(launcher, gated, random(2 if changes["rows"] == 1 else 37, 88, dtype=BF16), **changes)


@pytest.mark.parametrize(
    ("rows", "changes"), [(131, TILE), (136, {**BULK, "flatten": False})], ids=["pointers", "bulk"]
)
def test_skewed_tiles_cover_a_result_with_an_odd_row_length(launcher, rows, changes):
    check(launcher, lambda b, x: gated(b, x, 75), random(rows, 64, dtype=BF16), **changes | {"skew": 8})


def test_bulk_copies_with_a_dynamic_row_count(launcher):
    shape, changes = [(sym.size("n", 2, 200), 64)], {**BULK, "bulk_stores": True}
    check(launcher, gated, random(21, 64, dtype=BF16), input_shapes=shape, sizes={"n": 21}, **changes)


def normed(b, x, centred=True):
    wide = b.cast(x, x.dtype.compute)
    scale = b.constant(random(x.shape[-1]))
    return b.cast(b.pointwise("mul", b.norm(wide, (1,), 1e-5, centred), scale), x.dtype)


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("kept", [False, True])
def test_a_norm_is_the_prologue_of_its_product(launcher, dtype, kept):
    def make(b, x):
        y = normed(b, x)
        return [gated(b, y), y] if kept else [gated(b, y)]

    x = random(1, 300, dtype=dtype) + 3
    assert kinds(make, x) == [Kind.CONTRACTION]
    check(launcher, make, x)


def test_a_norm_that_the_epilogue_reads_keeps_its_launch(launcher):
    def make(b, x):
        y = normed(b, x)
        product = project(b, y, 48)
        return b.cast(b.pointwise("add", product, b.cast(y, product.dtype)), x.dtype)

    x = random(1, 48, dtype=BF16)
    assert kinds(make, x) == [Kind.REDUCTION, Kind.CONTRACTION]
    check(launcher, make, x)


@pytest.mark.parametrize("chained", [False, True])
def test_scatters_of_one_shape_share_a_launch_unless_one_needs_the_other(launcher, chained):
    def make(b, x, y, rows, slots):
        bases = [b.scan("sum", base, 0) for base in (x, y)]
        index = (g.looked_up(0), shapes.axes(rows.shape)[1])
        first = b.scatter(bases[0], rows, index, [slots], "set")
        second = b.scatter(bases[1], b.slice(first, 0, 1, 2) if chained else rows, index, [slots], "set")
        return b.concat([first, second], 0)

    inputs = random(6, 8), random(6, 8) * 2, random(2, 8), torch.tensor([[2], [1]])
    assert kinds(make, *inputs).count(Kind.SCATTER) == 1 + chained
    check(launcher, make, *inputs)


@pytest.mark.parametrize(
    ("rows", "columns", "reduce", "warps", "slices"),
    [(16, 8, 128, 4, 4), (32, 32, 128, 8, 8), (16, 64, 64, 8, 2), (32, 64, 32, 4, 1)],
)
@pytest.mark.parametrize("has_prologue", [False, True])
def test_small_products_that_hold_their_weights(launcher, rows, columns, reduce, warps, slices, has_prologue):
    def make(b, x):
        y = normed(b, x) if has_prologue else x
        return [gated(b, y), y] if has_prologue else gated(b, y)

    x = random(37, 200, dtype=BF16) + 1
    assert kinds(make, x) == [Kind.CONTRACTION]
    tile = {"rows": rows, "columns": columns, "reduce": reduce, "warps": warps, "slices": slices}
    check(launcher, make, x, **tile, held=True, split=1)
