"""Quantised products under each family of schedules, on tensors whose tiles hang over every edge."""

import math
from dataclasses import replace

import pytest
import torch

import toolchain
from tests.cuda.graphs import check, graph_of, random
from tests.cuda.launchers import plan_for, run_graph
from tests.cuda.quantized import FLOAT8, KINDS, codes, gated, project, quantized
from tests.cuda.test_cubins import disassemble
from tests.cuda.test_products import BF16, BULK, ONE_ROW, TILE, kinds, normed
from tests.cuda.test_repro import passes
from tests.cuda.test_specialised import IN_TURNS, SHARED
from toolchain.compiler.codegen.triton.compile.variants import compile_to_fit
from toolchain.compiler.codegen.triton.scheduling.gpu import find_gpu
from toolchain.compiler.codegen.triton.scheduling.heuristics import choose
from toolchain.compiler.codegen.triton.tune.candidates import candidates, is_valid
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir import sym
from toolchain.compiler.ir.builder import Builder
from toolchain.compiler.ir.loops import Kind
from toolchain.compiler.options import no_progress

F16, F32 = torch.float16, torch.float32
EXACT = 1e-4  # the weights are rounded as the graph says, so only the order of the sums may differ
LOOPED = {**TILE, "kind": Kind.CONTRACTION, "reduce": 64}
STREAMED = {**LOOPED, "streamed": True, "rows": 8, "reduce": 128, "slices": 2, "warps": 2, "stages": 2}
STREAMED_ROW = {**STREAMED, "rows": 1}
WARP_GROUPS = {**STREAMED, "warp_groups": True, "rows": 64, "columns": 64, "reduce": 64, "slices": 1, "warps": 4}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("rows", "dtype", "changes"),
    [(1, BF16, STREAMED_ROW), (11, F16, WARP_GROUPS), (5, F32, STREAMED)],
    ids=["bfloat16", "float16", "float32"],
)
def test_streamed_weights_of_each_kind(launcher, kind, rows, dtype, changes):
    check(launcher, lambda b, x: project(b, x, 40, kind), random(rows, 296, dtype=dtype), tolerance=EXACT, **changes)


@pytest.mark.parametrize(
    ("rows", "length", "changes"),
    [
        (1, 300, {**STREAMED_ROW, "columns": 16, "programs": 2, "stages": 4}),
        (1, 700, {**STREAMED_ROW, "split": 2}),
        (1, 20, {**STREAMED_ROW, "programs": 2}),
        (20, 301, {**STREAMED, "rows": 16, "columns": 64, "warps": 4, "split": 3}),
        (140, 203, {**WARP_GROUPS, "rows": 128, "columns": 128, "stages": 3}),
        (20, 256, {**WARP_GROUPS, "rows": 32, "columns": 128, "warps": 8, "reduce": 128, "split": 2}),
    ],
    ids=["row-in-turn", "row-split", "one-step", "odd-split", "odd-pieces", "two-groups"],
)
def test_streamed_schedules(launcher, rows, length, changes):
    x = random(rows, length, dtype=BF16)
    check(launcher, lambda b, x: gated(b, x, 70, "int4"), x, tolerance=EXACT, **changes)


@pytest.mark.parametrize(("kind", "dtype"), [("int4", BF16), ("int8", F16), ("int4-offsets", F32), ("int8", F32)])
def test_a_norm_is_the_prologue_of_a_quantised_product(launcher, kind, dtype):
    def make(b, x):
        y = normed(b, x)
        return [gated(b, y, 40, kind), y]

    x = random(1, 600, dtype=dtype) + 3
    assert kinds(make, x) == [Kind.CONTRACTION]
    check(launcher, make, x, tolerance=EXACT if dtype is F32 else 1e-2)


@pytest.mark.parametrize(("kind", "changes"), [("int4-zeros", LOOPED), ("float8", ONE_ROW)])
def test_the_general_kernels_decode_too(launcher, kind, changes):
    x = random(changes["rows"] + 1, 100, dtype=BF16)
    check(launcher, lambda b, x: gated(b, x, 24, kind), x, tolerance=EXACT, **changes)


@pytest.mark.parametrize(("kind", "dtype"), [("int8", torch.int8), ("float8", FLOAT8)])
@pytest.mark.parametrize(
    "changes",
    [LOOPED, BULK, ONE_ROW, SHARED | {"reduce": 128}],
    ids=["looped", "bulk", "one-row", "specialised"],
)
def test_both_operands_quantised(launcher, kind, dtype, changes):
    x = codes(1 if changes["rows"] == 1 else changes["rows"] + 9, 272, dtype=dtype)
    check(launcher, lambda b, x: gated(b, x, 96, kind), x, tolerance=EXACT if kind == "int8" else 4e-3, **changes)


@pytest.mark.parametrize("changes", [LOOPED, BULK, ONE_ROW], ids=["looped", "bulk", "one-row"])
def test_the_two_kinds_of_float8_in_one_product(launcher, changes):
    x = codes(changes["rows"], 64, dtype=torch.float8_e5m2)
    check(launcher, lambda b, x: project(b, x, 32, "float8"), x, tolerance=4e-3, **changes)


@pytest.mark.parametrize("changes", [STREAMED, WARP_GROUPS | {"rows": 16}], ids=["warps", "warp-groups"])
def test_experts(launcher, changes):
    def make(b, x, ends):
        shape = (4, 160, 40)
        return quantized(b, b.grouped_matmul(x, b.full(0, x.dtype, shape), ends), "int4", shape)

    check(launcher, make, random(30, 160, dtype=BF16), torch.tensor([3, 3, 22, 27]), tolerance=EXACT, **changes)


@pytest.mark.parametrize(("rows", "most"), [(1, 500), (13, 500), (70, math.inf)])
def test_a_dynamic_row_count(launcher, rows, most):
    dynamic = {"input_shapes": [(sym.size("n", 1, most), 256)], "sizes": {"n": rows}}
    check(launcher, lambda b, x: gated(b, x, 48, "int4"), random(rows, 256, dtype=BF16), tolerance=EXACT, **dynamic)


def convolve(b, x, kind, op, window, zero=0):
    """`x` and the result have their channels last."""
    x = b.relayout(b.permute(x, (0, 3, 1, 2)), 1)
    channels, reach = x.shape[1] // op.groups, zip(x.shape[2:], op.padding, op.dilation, window, op.stride)
    sizes = [(n + 2 * padding - dilation * (k - 1) - 1) // stride + 1 for n, padding, dilation, k, stride in reach]
    conv = Builder().conv(x, b.full(0, x.dtype, (32 * op.groups, channels, *window)), op, sizes)
    return b.permute(quantized(b, conv, kind, (op.groups, math.prod(window) * channels, 32), zero=zero), (0, 2, 3, 1))


@pytest.mark.parametrize(
    ("op", "window", "changes"),
    [
        (g.Conv((1, 1), (1, 1), (1, 1), 1), (3, 3), IN_TURNS | {"reduce": 64}),
        (g.Conv((2, 1), (2, 4), (1, 3), 2), (4, 5), LOOPED | {"rows": 64}),
    ],
    ids=["specialised", "wider-than-the-image"],
)
def test_the_padding_of_an_integer_convolution_stands_for_zero(launcher, op, window, changes):
    """A dynamic image is padded with the zero point's code, and a fixed one with 0, which a table corrects."""

    def make(b, x):
        return convolve(b, x, "int8", op, window, zero=-3)

    x = codes(2, 7, 9, 64, dtype=torch.int8)
    (corrected,), _ = check(launcher, make, x, tolerance=EXACT, **changes)
    dynamic = graph_of(make, [x], [(2, sym.size("n", 7, 20), 9, 64)])
    (filled,), _ = run_graph(launcher, dynamic, [x], {"n": 7}, **LOOPED | {"rows": 64})
    assert [node.op.fill for node in dynamic.nodes if isinstance(node.op, g.Conv)] == [-3]
    assert torch.equal(corrected, filled)


def test_a_convolution_of_floats_and_codes(launcher):
    op, x = g.Conv((1, 1), (1, 1), (1, 1), 1), random(1, 5, 6, 24, dtype=BF16)
    check(launcher, lambda b, x: convolve(b, x, "int4", op, (3, 3)), x, tolerance=EXACT)


def product_kernel(kind, dtype, rows, length, columns):
    graph = graph_of(lambda b, x: gated(b, x, columns, kind), [torch.empty(1, dtype=dtype)], [(rows, length)])
    return plan_for(graph, find_gpu("sm_90")).steps[0].kernel


@pytest.mark.parametrize(("kind", "dtype"), [("int4", BF16), ("int4-float-zeros", F32), ("int8", F16)])
@pytest.mark.parametrize(("length", "columns"), [(24, 3000), (2560, 300), (20000, 40)])
def test_every_row_count_gets_a_valid_schedule_that_decodes_in_registers(kind, dtype, length, columns):
    kernel = product_kernel(kind, dtype, sym.size("n", 1, 1 << 16), length, columns)
    for gpu in (find_gpu("sm_80"), find_gpu("sm_86"), find_gpu("sm_90"), replace(find_gpu("sm_90"), processors=2)):
        for choice in choose(kernel, gpu, False):
            assert choice.schedule.streamed and is_valid(kernel, choice, choice.schedule, gpu), choice
            assert any(other.streamed for other in candidates(kernel, choice, 1, gpu))


@pytest.mark.parametrize(
    "changes",
    [{"programs": 4}, {"rows": 4}, {"split": 3}, {"reduce": 32}, {"columns": 8}, {"skew": 8}, {"warp_groups": True}],
    ids=str,
)
def test_a_tuning_file_cannot_give_a_schedule_that_would_be_wrong(changes):
    kernel, gpu = product_kernel("int4", BF16, 8, 1024, 64), find_gpu("sm_80")
    (choice,) = choose(kernel, gpu, False)
    assert not is_valid(kernel, replace(choice, schedule=replace(choice.schedule, **changes)), choice.schedule, gpu)


@pytest.mark.parametrize(
    ("arch", "kind", "dtype", "rows", "instruction"),
    [
        ("sm_80", "int4", BF16, 1, "HMMA.16816.F32.BF16"),
        ("sm_90", "int8", F16, 64, "HGMMA"),
        ("sm_90", "float8", FLOAT8, 8192, "QGMMA"),
    ],
)
def test_cubins_use_the_matrix_units(arch, kind, dtype, rows, instruction):
    kernel, gpu = product_kernel(kind, dtype, rows, 1024, 512), find_gpu(arch)
    (variant,) = compile_to_fit([("product", kernel, *choose(kernel, gpu, False))], gpu, no_progress)
    assert instruction in disassemble(variant.cubin.path) and variant.cubin.spilled_bytes == 0


@pytest.mark.parametrize(("mode", "limit"), [("int4", 0.2), ("fp8", 0.1)])
def test_a_built_model_and_the_repro_of_its_product(gpu, tmp_path, mode, limit):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.RMSNorm(128), torch.nn.Linear(128, 48)).bfloat16().eval()
    x = random(1, 128, dtype=BF16)
    artifact = toolchain.build((net, (x,)), tmp_path / "m.tc", quantize=mode, **gpu)
    got, wanted = torch.as_tensor(toolchain.load(artifact)(x)).float().cpu(), net(x).float()
    assert 0 < (got - wanted).norm() / wanted.norm() < limit
    product = toolchain.inspect(artifact).launches[-1]
    assert product.precision.endswith("int4" if mode == "int4" else "float8_e4m3fn")
    assert passes(toolchain.repro(artifact, product.key, tmp_path / "repro").folder, gpu)


def test_the_scales_of_experts_join_their_product():
    def make(b, x, ends):
        shape = (4, 64, 32)
        sums = quantized(b, Builder().grouped_matmul(x, b.full(0, x.dtype, shape), ends), "int8", shape)
        return b.reduce("max", b.cast(b.cast(sums, x.dtype), sums.dtype), (1,))

    graph = graph_of(make, [random(30, 64, dtype=BF16), torch.tensor([3, 3, 22, 27])])
    _, product, _ = plan_for(graph, find_gpu("sm_90")).steps
    assert [param.dtype.torch for param in product.kernel.params if param.written] == [BF16]
