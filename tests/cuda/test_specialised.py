"""The warp-specialised kernels, forced on small tensors whose tiles hang over every edge."""

import math
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from tests.compiler.fuzz import run_together
from tests.compiler.random_layers import random_layer
from tests.cuda.graphs import TOLERANCES, check, graph_of, random
from tests.cuda.launchers import run_graph
from tests.cuda.test_products import BF16, gated, project
from tests.support import planned
from toolchain.compiler.codegen.triton.backend import TritonBackend
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import choose
from toolchain.compiler.codegen.triton.scheduling.tensor_maps import attention_maps
from toolchain.compiler.codegen.triton.tune.candidates import is_valid
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import shapes, sym
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.ir.interpreter import evaluate_graph
from toolchain.compiler.ir.loops import Kind
from toolchain.compiler.options import Options
from toolchain.compiler.passes.find_key_ranges import find_key_ranges
from toolchain.compiler.target import Target

PLAIN = {"split": 1, "warps": 4, "programs": 2, "stages": 3, "consumers": 2, "held": False}
SHARED = {**PLAIN, "kind": Kind.CONTRACTION, "rows": 128, "columns": 64, "reduce": 32}
IN_TURNS = {**SHARED, "in_turns": True}
FLASH = {**PLAIN, "kind": Kind.ATTENTION, "rows": 128, "reduce": 64, "stages": 2, "in_turns": True}
THREE = {**FLASH, "rows": 192, "consumers": 3}


def with_residual(b, x, other):
    total = b.pointwise("add", project(b, x, other.shape[-1]), b.constant(random(other.shape[-1])))
    return [b.cast(b.pointwise("add", total, b.cast(other, total.dtype)), x.dtype), total]


@pytest.mark.parametrize(
    "changes",
    [
        SHARED,
        IN_TURNS,
        {**SHARED, "rows": 256, "reduce": 64},
        {**IN_TURNS, "rows": 64, "columns": 256},
        {**IN_TURNS, "band": 3, "consumers": 3},
        {**SHARED, "rows": 192, "consumers": 3},
    ],
    ids=["shared", "in-turns", "tall", "wide", "banded", "three"],
)
def test_products(launcher, changes):
    check(launcher, with_residual, random(300, 104, dtype=BF16), random(300, 160, dtype=BF16), **changes)


@pytest.mark.parametrize(("length", "columns"), [(24, 64), (160, 64), (64, 128)])
def test_two_products_of_one_operand(launcher, length, columns):
    changes = {**(IN_TURNS if columns == 64 else SHARED), "columns": columns}
    check(launcher, lambda b, x: gated(b, x, 96), random(270, length, dtype=torch.float16), **changes)


@pytest.mark.parametrize("most", [500, math.inf], ids=["32-bit", "64-bit"])
def test_a_dynamic_row_count(launcher, most):
    dynamic = {"input_shapes": [(sym.size("n", 1, most), 64)], "sizes": {"n": 150}}
    check(launcher, lambda b, x: gated(b, x, 96), random(150, 64, dtype=BF16), **dynamic, **IN_TURNS)


def test_a_batch_of_products(launcher):
    def make(b, x, y):
        return b.cast(b.matmul(x, b.permute(y, (0, 2, 1))), x.dtype)

    check(launcher, make, random(3, 70, 64, dtype=BF16) / 4, random(3, 96, 64, dtype=BF16), **SHARED)


@pytest.mark.parametrize(
    ("space", "window", "stride", "padding", "dilation", "groups", "upsampling"),
    [
        ((9, 11), 3, 1, 1, 1, 1, 1),
        ((10, 12), 3, 2, 1, 1, 1, 1),
        ((10, 12), 2, 2, 0, 1, 1, 1),
        ((9, 11), 3, 1, 0, 1, 1, 1),
        ((9, 11), 3, 1, 2, 2, 2, 1),
        ((5, 6), 3, 1, 1, 1, 1, 2),
        ((150,), 5, 1, 2, 1, 1, 1),
        ((4, 5, 6), 3, 1, 1, 1, 1, 1),
    ],
    ids=["padded", "strided", "patches", "unpadded", "dilated-groups", "upsampled", "1d", "3d"],
)
def test_convolutions(launcher, space, window, stride, padding, dilation, groups, upsampling):
    rank, channels = len(space), 32
    weight = random(32 * groups, *[window] * rank, channels, dtype=BF16) / 16
    to_second = (0, rank + 1, *range(1, rank + 1))

    def make(b, x):
        x, large = b.permute(x, to_second), [upsampling * n for n in space]
        point = shapes.axes(shape := (*x.shape[:2], *large))
        x = b.view(b.relayout(x, 1), shape, (*point[:2], *(i // upsampling for i in point[2:])))
        op = g.Conv((stride,) * rank, (padding,) * rank, (dilation,) * rank, groups)
        sizes = [(n + 2 * padding - dilation * (window - 1) - 1) // stride + 1 for n in large]
        y = b.conv(x, b.permute(b.constant(weight), to_second), op, sizes)
        return b.permute(b.cast(y, x.dtype), (0, *range(2, rank + 2), 1))

    check(launcher, make, random(2, *space, channels * groups, dtype=BF16), **IN_TURNS)


def attend(b, q, k, v, causal=False):
    return b.cast(b.attention(q, k, v, None, 0.2, causal), q.dtype)


def operands(rows, keys, depth=32, columns=32, dtype=BF16):
    return [
        random(3, *shape, dtype=dtype) + k / 8
        for k, shape in enumerate([(rows, depth), (keys, depth), (keys, columns)])
    ]


@pytest.mark.parametrize("changes", [FLASH, THREE, {**FLASH, "reduce": 128, "band": 3}], ids=["two", "three", "banded"])
@pytest.mark.parametrize(
    ("rows", "keys", "causal"), [(300, 300, True), (200, 130, False), (270, 70, True), (70, 40, False)]
)
def test_attention(launcher, changes, rows, keys, causal):
    check(launcher, lambda b, *qkv: attend(b, *qkv, causal), *operands(rows, keys), **changes)


def test_large_heads(launcher):
    check(launcher, lambda b, *qkv: attend(b, *qkv, True), *(x / 2 for x in operands(150, 150, 256, 160)), **FLASH)


def test_computed_queries_shared_heads_and_uneven_sizes(launcher):
    def make(b, q, k, v):
        q = b.cast(b.pointwise("tanh", b.cast(q, DType.F32)), q.dtype)
        return attend(b, q, *(b.expand(b.slice(x, 0, 1, 1), x.shape) for x in (k, v)), causal=True)

    check(launcher, make, *operands(150, 150, 40, 80, torch.float16), **FLASH)


@pytest.mark.parametrize("most", [500, math.inf], ids=["32-bit", "64-bit"])
def test_attention_of_a_dynamic_length(launcher, most):
    dynamic = {"input_shapes": [(3, sym.size("n", 1, most), 32)] * 3, "sizes": {"n": 170}}
    check(launcher, lambda b, *qkv: attend(b, *qkv, True), *operands(170, 170), **dynamic, **FLASH)


def masks():
    row, key, ends = torch.arange(200)[:, None], torch.arange(300), torch.tensor([5, 128, 261])[:, None, None]
    holes = (random(3, 200, 300) > 1) & (row != 7)
    return {
        "padding": (key < ends).expand(3, 200, 300),
        "left-padding": (key >= ends).expand(3, 200, 300),
        "window": ((key <= row + 40) & (key > row - ends)),
        "holes": holes,
    }


@pytest.mark.parametrize("lowest", [-math.inf, torch.finfo(BF16).min], ids=["infinite", "finite"])
@pytest.mark.parametrize("name", masks())
def test_masks_and_keys_that_they_hide(launcher, name, lowest):
    def make(b, q, k, v, keep):
        bias = b.pointwise("where", keep, b.full(0, DType.F32), lowest)
        return b.cast(b.attention(q, k, v, bias, 0.2, False), q.dtype)

    keep, (q, k, v) = masks()[name], operands(200, 300)
    graph = graph_of(make, (q, k, v, keep))
    ranged = find_key_ranges(graph, Target("cuda", "sm_90", 0, 132, 16384, uses_gluon=True))
    spoilt = [x.masked_fill(~keep.any(1)[..., None], math.nan) for x in (k, v)]
    (got,), _ = run_graph(launcher, ranged, (q, *spoilt, keep), **FLASH)
    (wanted,) = evaluate_graph(graph, [q, k, v, keep])
    torch.testing.assert_close(got, wanted, rtol=TOLERANCES[BF16], atol=TOLERANCES[BF16])


@pytest.mark.parametrize("first", [0, 6])
def test_random_layers_through_the_runtime(gpu, first):
    assert run_together(random_layer, range(first, first + 6), **gpu).failures == {}


def schedules_of(function, *shapes, arch="sm_90", dynamic=None):
    """Each kernel's choices, for bfloat16 inputs that are never filled."""
    target = TritonBackend(Options(arch=arch)).target
    plan = planned(function, *(torch.empty(shape, dtype=BF16) for shape in shapes), dynamic=dynamic, target=target).plan
    return [(kernel, choose(kernel, find_gpu(arch), False)) for kernel in plan.kernels.values()]


def channels_last(x, w, groups=1):
    return F.conv2d(x.permute(0, 3, 1, 2), w.permute(0, 3, 1, 2), padding=1, groups=groups).permute(0, 2, 3, 1)


WORK = {
    "product": (F.linear, [(8192, 1024), (2048, 1024)], "consumers"),
    "convolution": (channels_last, [(8, 64, 64, 128), (256, 3, 3, 128)], "consumers"),
    "attention": (F.scaled_dot_product_attention, [(4, 16, 1024, 64)] * 3, "consumers"),
    "small-product": (F.linear, [(32, 1536), (576, 1536)], "slices"),
    "depthwise": (lambda x, w: channels_last(x, w, 96), [(8, 56, 56, 96), (96, 3, 3, 1)], "strip"),
}


@pytest.mark.parametrize("name", WORK)
def test_the_heuristics_choose_them_and_a_tuning_file_may_hold_either_kind(name):
    function, sizes, field = WORK[name]
    kernel, (choice,) = schedules_of(function, *sizes)[-1]
    assert getattr(choice.schedule, field) > 1
    gpu = find_gpu("sm_90")
    for schedule in (choice.schedule, choice.general):
        assert is_valid(kernel, replace(choice, schedule=schedule), choice.schedule, gpu)
    assert not is_valid(kernel, replace(choice, schedule=replace(choice.schedule, **{field: 16})), choice.schedule, gpu)
    assert not any(
        c.schedule.consumers or c.schedule.slices for _, cs in schedules_of(function, *sizes, arch="sm_80") for c in cs
    )


def test_only_long_prompts_get_the_specialised_attention():
    dynamic = [{2: torch.export.Dim("length", max=8192)}] * 3
    ((_, choices),) = schedules_of(
        lambda *qkv: F.scaled_dot_product_attention(*qkv), *[(1, 32, 9, 64)] * 3, dynamic=dynamic
    )
    assert [choice.schedule.consumers > 0 for choice in choices] == [False] * (len(choices) - 1) + [True]
    assert len(choices) > 1


def test_padding_along_a_sum_stays_on_the_general_kernels():
    """TMA has one bound for each dimension, and a sum needs it for the end of its own axis."""

    def padded_channels(x, w):
        return F.conv3d(F.pad(x, (0, 64)).permute(0, 4, 1, 2, 3), w.permute(0, 4, 1, 2, 3), stride=2).permute(
            0, 2, 3, 4, 1
        )

    def padded_cache(q, cache):
        return F.scaled_dot_product_attention(q, *[F.pad(cache, (0, 0, 0, 256))[:, :, : q.shape[2]]] * 2)

    dynamic = [{2: torch.export.Dim("length", min=2, max=1200)}, None]
    found = schedules_of(padded_channels, (8, 32, 32, 32, 64), (128, 2, 2, 2, 128))
    found += schedules_of(padded_cache, (4, 16, 900, 64), (4, 16, 1024, 64), dynamic=dynamic)
    assert not any(choice.schedule.consumers for _, choices in found for choice in choices)


def test_coordinates_of_a_huge_operand_fit_in_32_bits():
    dynamic = [{0: torch.export.Dim("batch", max=600)}] * 3
    ((kernel, choices),) = schedules_of(
        lambda *qkv: F.scaled_dot_product_attention(*qkv), *[(2, 32, 8192, 128)] * 3, dynamic=dynamic
    )
    assert all(
        sym.bounds(d.coordinate)[1] < 2**31 for d in attention_maps(kernel, choices[-1].schedule).keys.dimensions
    )


def test_huge_scores_give_one_key_all_the_weight(launcher):
    q, k, v = operands(70, 200, 64, dtype=torch.float16)
    check(launcher, attend, q * 3500, k * 3500, v, **FLASH)
