"""Models that torchao has quantised: with its tensor subclasses, and with the PT2E flow."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.export import Dim

import toolchain
from tests.quantization.imported import Holder, check_built, check_graph, planned, scales
from tests.support import assert_same
from toolchain.compiler.dynamo.backend import compile_graph
from toolchain.compiler.passes.quantization.request import Quantization

ao = pytest.importorskip("torchao.quantization")
pt2e = pytest.importorskip("torchao.quantization.pt2e.quantize_pt2e")
x86 = pytest.importorskip("torchao.quantization.pt2e.quantizer.x86_inductor_quantizer")

WIDTH = 192
ASYMMETRIC = ao.MappingType.ASYMMETRIC
CONFIGS = {
    "int8": (ao.Int8WeightOnlyConfig(), "f32 x i8"),
    "int8 in groups": (ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32)), "f32 x 8/32"),
    "dynamic": (ao.Int8DynamicActivationInt8WeightConfig(), "int x i8"),
    "dynamic with zero points": (ao.Int8DynamicActivationInt8WeightConfig(act_mapping_type=ASYMMETRIC), "int x i8"),
    "int4": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32)), "f32 x 4/32"),
    "int4 with zero points": (ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(64), ASYMMETRIC), "f32 x 4/64"),
    "dynamic int4": (ao.Int8DynamicActivationIntxWeightConfig(torch.int4, ao.PerGroup(32)), "f32 x 4/32"),
    "dynamic intx": (ao.Int8DynamicActivationIntxWeightConfig(torch.int8, ao.PerAxis(0)), "int x i8"),
    "float8": (ao.Float8WeightOnlyConfig(), "f32 x f8e4m3"),
}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(WIDTH, width, bias=width > 32) for width in (WIDTH, 32, 64))

    def forward(self, x):
        return self.q(x), self.k(x), self.v(x).relu()


def quantized(net, config, **options):
    ao.quantize_(net.eval(), config, **options)
    return net


def tokens():
    return torch.randn(2, 3, WIDTH)


@pytest.mark.parametrize("name", CONFIGS)
def test_configuration(name):
    config, kernel = CONFIGS[name]
    shapes = ({0: Dim("batch"), 1: Dim("length")},)
    check_graph(quantized(Projections(), config), tokens(), kernels=[kernel], dynamic=shapes)


@pytest.mark.parametrize("name", ["int8", "dynamic with zero points", "int4 with zero points", "float8"])
def test_built(name):
    check_built(quantized(Projections(), CONFIGS[name][0]), tokens())


@pytest.mark.gpu
@pytest.mark.parametrize("name", CONFIGS)
def test_built_for_a_gpu(name):
    check_built(quantized(Projections(), CONFIGS[name][0]), tokens(), device="cuda")


@pytest.mark.parametrize("granularity", [ao.PerTensor(), ao.PerRow()], ids=str)
def test_float8_activations(granularity, monkeypatch):
    """torchao offers this only beside a GPU, though its operators run on the CPU too."""
    if granularity == ao.PerRow() and torch.__version__ < "2.13":
        pytest.skip("this release of PyTorch has no scales by rows on the CPU")
    monkeypatch.setattr("torchao.quantization.quant_api._check_hardware_support", lambda *_: None)
    config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=granularity, kernel_preference="torch")
    net = quantized(Projections().bfloat16(), config)
    check_graph(net, tokens().bfloat16(), kernels=["f8e4m3 x f8e4m3"], device="cuda")


@pytest.mark.parametrize("name", ["int8", "int4", "float8"])
def test_embedding(name):
    net = quantized(nn.Embedding(500, WIDTH), CONFIGS[name][0], filter_fn=lambda *_: True)
    check_graph(net, torch.randint(500, (2, 3)), kernels=[])


def test_quantize_leaves_quantised_layers_alone():
    net = quantized(Projections(), CONFIGS["int8"][0])
    check_graph(net, tokens(), kernels=["f32 x i8"], quantization=Quantization("int4"))


def test_weights_are_replaced_and_lines_are_the_models(tmp_path):
    net, other, x = *(quantized(Projections(), CONFIGS["dynamic"][0]) for _ in range(2)), tokens()
    before = dict(net.named_parameters())
    path = toolchain.build((net, (x,)), tmp_path / "m.tc", replaceable=True)
    assert all(before[name] is value for name, value in net.named_parameters())
    loaded = toolchain.load(path)
    loaded.load_weights(other.state_dict())
    assert_same(loaded(x), other(x))
    flat, _ = pytest.importorskip("torchao.prototype.safetensors.safetensors_support").flatten_tensor_state_dict(
        net.state_dict()
    )
    loaded.load_weights(flat)
    assert_same(loaded(x), net(x))
    nodes = planned(net, x).provenance.pre_grad.values()
    assert {node.module for node in nodes} == {"", "q", "k", "v"}
    assert not any("torchao" in frame.file.split("/")[:-1] for node in nodes for frame in node.stack)


def converted(net, x, **options):
    if torch.__version__ < "2.13":
        pytest.skip("torchao's quantiser finds no layer in what this release of PyTorch exports")
    quantizer = x86.X86InductorQuantizer().set_global(x86.get_default_x86_inductor_quantization_config(**options))
    prepared = pt2e.prepare_pt2e(torch.export.export(net.eval(), (x,)).module(), quantizer)
    prepared(x)
    return pt2e.convert_pt2e(prepared)


def small_cnn():
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 64, 3, 2, 1), nn.ReLU()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 16))


def test_pt2e_convolutions():
    x = torch.randn(2, 3, 8, 8)
    net = converted(small_cnn(), x)
    result = check_graph(net, x, kernels=["int x i8"] * 3)
    assert result.plan.weight_bytes < 1.1 * sum(x.numel() for x in small_cnn().parameters()) + 16384
    assert len(result.plan.sites()) == 4  # the image is quantised, and each layer quantises its own result
    check_built(net, x)


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_pt2e_linears(is_dynamic):
    x = tokens()
    check_graph(converted(Projections(), x, is_dynamic=is_dynamic), x, kernels=["int x i8"])


def test_pt2e_with_replaceable_zero_points():
    x = tokens()
    check_graph(converted(Projections(), x), x, kernels=[f"f32 x 8/{WIDTH}"], replaceable=True)


def test_pt2e_keeps_the_models_modules_and_lines():
    x = tokens()
    nodes = planned(converted(Projections(), x), x).provenance.pre_grad.values()
    assert [node.module for node in nodes if "linear" in node.op] == ["q", "k", "v"]
    assert [node.module for node in nodes if "dequantize_per_channel" in node.op] == ["q", "k", "v"]
    assert all(any(frame.text.startswith("return self.q(x)") for frame in node.stack) for node in nodes)


def test_saved_programs_build_in_a_process_that_has_not_imported_their_operators(tmp_path):
    x = tokens()
    net = nn.Sequential(converted(nn.Linear(WIDTH, WIDTH), x), quantized(Projections(), CONFIGS["dynamic int4"][0]))
    torch.export.save(torch.export.export(net, (x,)), tmp_path / "m.pt2")
    subprocess.run([sys.executable, "-m", "toolchain", "build", "m.pt2", "-o", "m.tc"], cwd=tmp_path, check=True)
    assert_same(toolchain.load(tmp_path / "m.tc")(x), net(x))


def decomposed_operators(x, steps, zeros):
    ops, limits, results = torch.ops.quantized_decomposed, (-100, 120, torch.int8), []
    for choose in ops.choose_qparams, ops.choose_qparams_symmetric:
        found = choose.tensor(x, -100, 120, 1e-7, torch.int8)
        whole = ops.quantize_per_tensor.tensor(x, *found, *limits)
        results += [*found, whole, ops.dequantize_per_tensor.tensor(whole, *found, *limits)]
    ends = torch.tensor(-50), torch.tensor(60)
    results.append(ops.quantize_per_tensor.tensor2(x, steps[:1], zeros[:1], *ends, torch.int8))
    small = ops.quantize_per_tensor(x, 0.01, 0, -448, 448, torch.float8_e4m3fn)
    results.append(ops.dequantize_per_tensor(small, 0.01, 0, -448, 448, torch.float8_e4m3fn))
    for choose in ops.choose_qparams_per_token, ops.choose_qparams_per_token_asymmetric:
        found = choose(x, torch.int8)
        rows = ops.quantize_per_token(x, *found, *limits)
        results += [rows, ops.dequantize_per_token(rows, *found, *limits, torch.float32)]
    channels = ops.quantize_per_channel(x, steps, zeros, 1, *limits)
    results += [channels, ops.dequantize_per_channel(channels, steps, zeros, 1, *limits, out_dtype=torch.half)]
    groups = ops.quantize_per_channel_group(x, steps.view(4, 4), zeros.view(4, 4), *limits, 4)
    results += [groups, ops.dequantize_per_channel_group(groups, steps, zeros, *limits, 4, torch.float32)]
    blocks = torch.ops.torchao.quantize_affine_float8_non_decomposed(x, steps[:4].view(2, 2))
    results.append(torch.ops.torchao.dequantize_affine_float8_non_decomposed(blocks, steps[:4].view(2, 2)))
    return *results, ops.fake_quant_per_channel(x, steps, zeros, 1, -100, 120)


def test_each_operator():
    inputs = torch.randn(4, 16), scales(16) * 8, torch.randint(-9, 9, (16,))
    check_graph(Holder(decomposed_operators), *inputs, kernels=[], tolerance=1e-6)


def test_verify_allows_for_codes_that_differ_by_a_step(tmp_path):
    def source():
        layers = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH)
        return quantized(nn.Sequential(*layers), CONFIGS["dynamic"][0]), (torch.randn(64, WIDTH),)

    own = source()
    path = toolchain.build(own, tmp_path / "m.tc")
    assert toolchain.verify(own, path, trials=1).passed
    assert not toolchain.verify(source(), path, trials=0).passed


def test_torch_compile_follows_the_tensors_in_a_subclass():
    net, x = quantized(nn.Sequential(nn.Linear(WIDTH, 32)), CONFIGS["int8"][0]), tokens()
    compiled = torch.compile(net, backend=compile_graph)
    with torch.no_grad():
        for _ in range(2):
            assert_same(compiled(x), net(x))
            net[0].weight.scale.mul_(2)
