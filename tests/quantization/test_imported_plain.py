"""Models that dequantise their weights in plain PyTorch, or call its fused quantised products."""

import pytest
import torch
import torch.nn.functional as F
from torch._higher_order_ops.out_dtype import out_dtype
from torch.export import Dim

from tests.quantization.imported import Holder, check_built, check_graph, codes, planned, products, scales
from tests.support import assert_same
from toolchain.compiler.frontend.ops import quantized_products
from toolchain.compiler.ir import graph as g
from toolchain.compiler.passes.quantization.request import Quantization
from toolchain.errors import UnsupportedError

aten = torch.ops.aten
N, K, GROUP = 96, 256, 32
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
MODELS = {}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def model(*kernels, **on_cuda):
    def add(function):
        MODELS[function.__name__] = function, list(kernels), on_cuda.get("cuda", list(kernels))
        return function

    return add


def linear(weight, dtype=torch.float32, **tensors):
    return Holder(lambda x, **own: F.linear(x, weight(**own)), **tensors), torch.randn(5, K, dtype=dtype)


def grouped(nibbles, *per_group):
    return nibbles.unflatten(-1, (-1, GROUP)), *(x[..., None] for x in per_group)


@model("f32 x i8")
def scale_for_each_output():
    return linear(lambda w, s: w.float() * s, w=codes(N, K), s=scales(N, 1))


@model("f32 x i8")
def tiny_with_one_number_for_a_scale():
    return Holder(lambda x, w: x @ (w / 127), w=codes(5, 3)), torch.randn(2, 5)


@model("f32 x i8")
def unsigned_about_128():
    return linear(lambda w, s: s * (w.float() - 128), w=codes(N, K, dtype=torch.uint8), s=scales(N, 1))


@model(f"f32 x 8/{K}")
def zero_point_for_each_output():
    return linear(
        lambda w, z, s: (z.int() - w) / s,
        w=codes(N, K, dtype=torch.uint8),
        z=codes(N, 1, dtype=torch.uint8),
        s=1 / scales(N, 1),
    )


@model("f32 x i8")
def difference_that_wraps():
    return linear(lambda w, z, s: (w - z) * s, w=codes(N, K), z=codes(N, 1), s=scales(N, 1))


@model("f32 x i8")
def scale_for_each_input():
    return linear(lambda w, s: w * s, w=codes(N, K), s=scales(K))


@model("bf16 x i8")
def in_bfloat16():
    return linear(lambda w, s: w.to(BF16) * s, BF16, w=codes(N, K), s=scales(N, 1, dtype=BF16))


@model("f32 x f8e4m3")
def float8_weights():
    return linear(lambda w, s: w.float() * s, w=(torch.randn(N, K) * 50).to(E4M3), s=scales(1))


@model("f32 x 8/128")
def float8_in_blocks():
    def weight(w, s):
        return w.float() * s.repeat_interleave(32, 0).repeat_interleave(128, 1)

    return linear(weight, w=(torch.randn(N, K) * 50).to(E4M3), s=scales(3, 2))


@model("f32 x 4/32")
def neighbours_in_a_byte():
    def weight(w, s, z):
        nibbles, s, z = grouped(torch.stack([w & 15, w >> 4], -1).flatten(1), s, z)
        return ((nibbles.float() - z) * s).flatten(1)

    zeros = torch.randint(16, (N, K // GROUP), dtype=torch.uint8)
    return linear(weight, w=codes(N, K // 2, dtype=torch.uint8), s=scales(N, K // GROUP, dtype=torch.half), z=zeros)


@model("f32 x 4/32")
def signed_halves_with_offsets():
    def weight(w, s, m):
        nibbles, s, m = grouped(torch.cat([w << 4 >> 4, w >> 4], 1), s, m)
        return (m + nibbles * s).flatten(1)

    return linear(weight, w=codes(N, K // 2), s=scales(N, K // GROUP), m=scales(N, K // GROUP))


@model("f32 x 4/32")
def nibbles_written_into_an_empty_tensor():
    def weight(w, s):
        nibbles = torch.empty(N, K, dtype=torch.int8)
        nibbles[:, ::2], nibbles[:, 1::2] = w % 16, w // 16
        return (nibbles - 8) * s.repeat_interleave(GROUP, 1)

    return linear(weight, w=codes(N, K // 2, dtype=torch.uint8), s=scales(N, K // GROUP))


@model("f32 x 4/64")
def words_as_gptq_packs_them():
    def product(x, w, z, s):
        shifts = torch.arange(0, 32, 4, dtype=torch.int32)
        nibbles = (w[:, None] >> shifts[:, None] & 15).reshape(-1, 64, N)
        zeros = (z[..., None] >> shifts & 15).reshape(-1, 1, N) + 1
        return x @ (s[:, None] * (nibbles - zeros)).flatten(0, 1)

    words, zeros = codes(K // 8, N, dtype=torch.int32), codes(K // 64, N // 8, dtype=torch.int32)
    return Holder(product, w=words, z=zeros, s=scales(K // 64, N)), torch.randn(5, K)


@model("f32 x 4/32")
def groups_looked_up_by_a_table():
    def product(x, w, s, group_of):
        return x @ (w * s[group_of])

    tensors = {"w": codes(K, N) >> 4, "s": scales(K // GROUP, N), "group_of": torch.arange(K) // GROUP}
    return Holder(product, **tensors), torch.randn(5, K)


@model(f"f32 x 4/{K}")
def fake_quantised_floats():
    def weight(w, s):
        return torch.fake_quantize_per_channel_affine(w, s, torch.zeros(N, dtype=torch.int32), 0, -8, 7)

    return linear(weight, w=torch.randn(N, K) / 100, s=scales(N))


@model("f32 x bf16", cuda=["f32 x f32"])
def bfloat16_weights_in_a_float32_product():
    return linear(lambda w: w.float(), w=torch.randn(N, K, dtype=BF16))


@model("f32 x f32")
def rounded_to_bfloat16_on_the_way():
    return linear(lambda w, s: (w * s).float(), w=codes(N, K), s=scales(N, 1, dtype=BF16))


@model("f32 x f32")
def codebook():
    def weight(w, book):
        return book[torch.stack([w >> 4, w & 15], -1).long()].flatten(1)

    return linear(weight, w=codes(N, K // 2, dtype=torch.uint8), book=torch.randn(16))


@model("f32 x f32")
def two_bits():
    def weight(w):
        return (w[..., None] >> torch.arange(0, 8, 2, dtype=torch.uint8) & 3).flatten(1) - 1.0

    return linear(weight, w=codes(4 * N, K // 4, dtype=torch.uint8))


@model()
def used_pointwise():
    return Holder(lambda x, w, s: x + (w * s).tanh(), w=codes(N, K), s=scales(N, 1)), torch.randn(N, K)


@model("f32 x i8")
def tied_embedding():
    def language_model(tokens, w, s):
        return F.linear(F.embedding(tokens, w * s).sin(), w * s)

    return Holder(language_model, w=codes(N, K), s=scales(N, 1)), torch.randint(N, (2, 3))


@model("f32 x i8")
def tied_embedding_of_bare_codes():
    def language_model(tokens, w, s):
        return (w[tokens] * s[tokens, None]).sin() @ w.T.float() * s

    return Holder(language_model, w=codes(N, K), s=scales(N)), torch.randint(N, (2, 3))


@model("f32 x f32")
def an_identity_is_no_weight():
    return Holder(lambda x: x @ torch.eye(8)), torch.randn(5, 8)


@model("f32 x i8")
def convolution_and_batch_norm():
    def layer(x, w, s, mean, variance):
        return F.batch_norm(F.conv2d(x, w * s, padding=1, groups=2), mean, variance)

    tensors = {"w": codes(64, 16, 3, 3), "s": scales(64, 1, 1, 1), "mean": torch.randn(64), "variance": torch.rand(64)}
    return Holder(layer, **tensors), torch.randn(2, 32, 6, 6)


@model("bf16 x i8")
def experts():
    def layer(x, ends, w, s):
        return torch._grouped_mm(x, (w * s).mT, ends)

    tensors = {"w": codes(3, N, 64), "s": scales(3, N, 1, dtype=BF16)}
    return Holder(layer, **tensors), torch.randn(9, 64, dtype=BF16), torch.tensor([2, 2, 9], dtype=torch.int32)


@model("f32 x i8", "f32 x i8")
def inside_branches():
    def branches(x, w, s):
        return torch.cond(x.sum() > 0, lambda: F.linear(x, w[:N] * s), lambda: -F.linear(x, w[N:] * s))

    return Holder(branches, w=codes(2 * N, K), s=scales(N, 1)), torch.randn(5, K)


@model("f32 x 8/64")
def a_part_of_the_weights():
    return linear(lambda w, s: (w * s.repeat_interleave(64, 1))[N:], w=codes(2 * N, K), s=scales(2 * N, 4))


@model("f32 x i8")
def int8pack_mm():
    return Holder(lambda x, w, s: torch._weight_int8pack_mm(x, w, s), w=codes(N, K), s=scales(N)), torch.randn(5, K)


@model("f32 x 4/32")
def int4pack_mm_for_cpu():
    packed = aten._convert_weight_to_int4pack_for_cpu(torch.randint(16, (N + 16, K), dtype=torch.int32), 1)
    net = Holder(lambda x, w, s: aten._weight_int4pack_mm_for_cpu(x, w, GROUP, s), w=packed, s=scales(8, N + 16, 2))
    return net, torch.randn(5, K)


@model("f32 x i8", cuda=["f32 x f32"])
def codes_as_an_input():
    return Holder(torch._weight_int8pack_mm), torch.randn(5, K), codes(N, K), scales(N)


@model("bf16 x f8e4m3", cuda=["f8e4m3 x f8e4m3"])
def float8_inputs():
    net = Holder(lambda x, w, s: torch._scaled_mm(x, w.T, s, s, out_dtype=BF16))
    return net, torch.randn(32, K).to(E4M3), torch.randn(N, K).to(E4M3), torch.tensor(0.25)


@model("int x i8")
def int_mm():
    return Holder(lambda x, w: torch._int_mm(x, w.T), w=codes(N, K)), codes(20, K)


@model("int x i8")
def unsigned_integer_product():
    return Holder(lambda x, w: (x.int() - 3) @ w.int(), w=codes(K, N)), codes(20, K, dtype=torch.uint8)


@model("int x i8", "int x i8")
def sums_asked_for_by_out_dtype():
    def layers(x, w, filters):
        image, settings = x.view(2, 16, 10, 16).short() - 3, (None, [1, 1], [1, 1], [1, 1], False, [0, 0], 1)
        convolved = out_dtype(aten.convolution.default, torch.int32, image, filters.short(), *settings)
        return convolved, out_dtype(aten.mm.default, torch.int32, x, w)

    return Holder(layers, w=codes(K, N), filters=codes(64, 16, 2, 2)), codes(20, K)


@model("bf16 x f8e4m3", cuda=["f8e4m3 x f8e4m3"])
def scaled_mm():
    def product(x, w, s, bias):
        step = x.abs().amax() / 448
        return torch._scaled_mm((x / step).clamp(-448, 448).to(E4M3), w.T, step, s, bias, out_dtype=BF16)

    tensors = {"w": (torch.randn(N, K) * 50).to(E4M3), "s": scales(), "bias": torch.randn(N, dtype=BF16)}
    return Holder(product, **tensors), torch.randn(16, K)


@pytest.mark.parametrize(("device", "replaceable"), [("cpu", False), ("cuda", True)])
@pytest.mark.parametrize("name", MODELS)
def test_graph(name, device, replaceable):
    make, on_cpu, on_cuda = MODELS[name]
    replaceable = replaceable and name != "groups_looked_up_by_a_table"  # a new table could have other groups
    check_graph(*make(), kernels=on_cpu if device == "cpu" else on_cuda, device=device, replaceable=replaceable)


BUILT = [
    "zero_point_for_each_output",
    "float8_in_blocks",
    "bfloat16_weights_in_a_float32_product",
    "codebook",
    "int_mm",
]


@pytest.mark.parametrize("name", BUILT)
def test_built(name):
    check_built(*MODELS[name][0]())


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_built_for_a_gpu(name):
    check_built(*MODELS[name][0](), device="cuda")


def test_packed_weights_are_replaced():
    net, x = neighbours_in_a_byte()
    loaded, other = check_built(net, x, replaceable=True), neighbours_in_a_byte()[0]
    loaded.load_weights(other.state_dict())
    assert_same(loaded(x), other(x))


def test_only_projections_of_one_kind_are_merged():
    def projections(x, a, b, c, d, e, s):
        return [F.linear(x, w) for w in (a * s, b * s, (c >> 4) * s, d, e)]

    tensors = {name: codes(N, K) for name in "abc"} | {name: torch.randn(N, K) for name in "de"}
    net, x = Holder(projections, **tensors, s=scales(N, 1)), torch.randn(5, K)
    check_graph(net, x, kernels=["f32 x i8", f"f32 x 4/{K}", "f32 x f32"])
    request = Quantization("int4", kept=frozenset("d"))
    assert products(planned(net, x, quantization=request).graph) == [
        "f32 x i8",
        f"f32 x 4/{K}",
        "f32 x f32",
        "f32 x 4/32",
    ]


def test_a_large_expansion_of_scales_is_never_stored():
    def weight(w, s):
        nibbles = (w[..., None] >> torch.arange(0, 32, 4, dtype=torch.int32) & 15).flatten(1)
        return (nibbles - 8) * s.repeat_interleave(128, 1)

    net, x = linear(weight, w=codes(4608, K // 8, dtype=torch.int32), s=scales(4608, 2))
    check_graph(net, x, kernels=["f32 x 4/128"], dynamic=(({0: Dim("rows")},),))


def test_a_codebook_needs_no_index_check():
    assert len(planned(*codebook()).plan.sites()) == 2


@pytest.mark.parametrize("rows", [16, 64, 112])
def test_the_cpus_int4_packing(rows):
    check_graph(
        Holder(lambda w: aten._convert_weight_to_int4pack_for_cpu(w, 1)),
        torch.randint(16, (rows, 32)).int(),
        kernels=[],
    )


@pytest.mark.parametrize("inner_tiles", [2, 8])
def test_the_gpus_int4_packing_is_undone(inner_tiles):
    nibbles, x, table = torch.randint(16, (16, K), dtype=torch.uint8), torch.randn(3, K), scales(K // GROUP, 16, 2)
    words = quantized_products.pack_for_gpu(nibbles[:, ::2] << 4 | nibbles[:, 1::2], inner_tiles)
    assert words[1, 0, 6, 0] >> 20 & 15 == nibbles[9, 13]
    values, scale, offset = grouped(nibbles - 8.0, *table.permute(2, 1, 0))
    want = F.linear(x, (values * scale + offset).flatten(1))
    assert_same(quantized_products.int4_product_for_gpu(x, words, GROUP, table), want)


@pytest.mark.gpu
@pytest.mark.parametrize("inner_tiles", [2, 8])
def test_int4pack_mm_on_a_gpu(inner_tiles):
    pairs, x = codes(N, 512, dtype=torch.uint8).cuda(), torch.randn(5, 1024, dtype=BF16).cuda()
    check_built(Holder(lambda w: torch._convert_weight_to_int4pack(w, inner_tiles)), pairs)
    words, table = torch._convert_weight_to_int4pack(pairs, inner_tiles), scales(8, N, 2, dtype=BF16).cuda()
    net = Holder(lambda x, w, s: torch._weight_int4pack_mm(x, w, 128, s), w=words, s=table)
    check_built(net, x)
    assert products(planned(net, x, device="cuda").graph) == ["bf16 x 4/128"]


@pytest.mark.gpu
def test_scaled_products_by_rows_on_a_gpu():
    def layer(x, rows, ends, w, s):
        one = torch._scaled_mm(x, w[0].T, rows[:, None], s[:1], out_dtype=BF16)
        return one, torch._scaled_grouped_mm(x, w.mT, rows, s, ends, out_dtype=BF16)

    net = Holder(layer, w=(torch.randn(2, N, K) * 50).to(E4M3), s=scales(2, N)).cuda()
    inputs = torch.randn(32, K).to(E4M3), torch.rand(32), torch.tensor([16, 32], dtype=torch.int32)
    check_built(net, *(x.cuda() for x in inputs))


@pytest.mark.skipif(torch.backends.kleidiai.is_available(), reason="KleidiAI has a packing of its own")
@pytest.mark.parametrize(("group", "kernel"), [(GROUP, "f32 x 4/32"), (K, "int x i8")])
def test_dyn_quant_matmul_4bit(group, kernel):
    def product(x, w, s):
        packed = aten._dyn_quant_pack_4bit_weight(w, s, None, group, K, 16)
        return aten._dyn_quant_matmul_4bit(x, packed, group, K, 16)

    net = Holder(product, w=codes(16, K // 2, dtype=torch.uint8), s=scales(16, K // group))
    check_graph(net, torch.randn(5, K), kernels=[kernel])


def test_learnt_fake_quantisation():
    def rounded(x, s, z):
        whole = torch._fake_quantize_learnable_per_tensor_affine(x, s[:1], z[:1], -8, 7, 1.0)
        return whole, torch._fake_quantize_learnable_per_channel_affine(x, s, z, 1, -8, 7, 1.0)

    check_graph(Holder(rounded), torch.randn(9, 4), torch.rand(4) / 4, torch.tensor([0.7, -20, 2.2, 3]), kernels=[])


def test_a_scale_of_the_result_is_refused():
    def product(x, s):
        return torch._scaled_mm(x, x.T, s, s, scale_result=s, out_dtype=E4M3)

    with pytest.raises(UnsupportedError, match=r"(?s)scale_result.*in product"):
        planned(Holder(product), torch.ones(16, 16).to(E4M3), scales())


def test_a_bias_that_is_gathered_from_a_16_bit_table_is_still_folded():
    def attention(q, table, index):
        return F.scaled_dot_product_attention(q, q, q, table[index].permute(2, 0, 1))

    net = Holder(attention, table=torch.randn(169, 32, dtype=BF16), index=torch.randint(169, (49, 49)))
    graph = planned(net, torch.randn(1, 32, 49, 8, dtype=BF16)).graph
    assert not any(isinstance(node.op, g.View) and node.args[1:] for node in graph.nodes)
