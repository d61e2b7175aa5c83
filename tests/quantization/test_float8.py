"""float8 as an element type: casts, and tensors at the boundary of an artifact."""

import math
import sys

import numpy as np
import pytest
import torch
from torch import nn

import toolchain
from tests.support import check, compiled, planned
from toolchain.artifact import dtypes
from toolchain.artifact.elements import ELEMENTS
from toolchain.artifact.tensor_files.formats import decode_safetensors, write_tensors
from toolchain.compiler.frontend.core import op_builder
from toolchain.compiler.ir import graph as g
from toolchain.compiler.ir.dtypes import DType
from toolchain.compiler.sources.load import load_models
from toolchain.errors import BuildError, UnsupportedError

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
both_types = pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)


def every_code(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def hard_values():
    """Every value of both types, the ties between neighbours, the floats on either side of each, and overflows."""
    exact = [every_code(dtype).float() for dtype in (E4M3, E5M2)]
    beyond = torch.tensor([464.0, 480.0, 61440.0, 65536.0, 3e38, 1e-30, 1e-42])
    values = torch.cat([*exact, *((x[1:] + x[:-1]) / 2 for x in exact), beyond, -beyond])
    return torch.cat([values, *(values.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf))])


def assert_same_values(got, want):
    assert got.dtype is want.dtype
    assert repr(got.double().tolist()) == repr(want.double().tolist())  # tells the zeros apart, and not the NaNs


def conversions(x, a, b):
    return x.to(E4M3), x.to(E5M2), x.bfloat16().to(E4M3), a.float(), b.float(), a.to(E5M2), b.to(E4M3), a.half()


def check_conversions(**options):
    args = hard_values(), every_code(E4M3), every_code(E5M2)
    for got, want in zip(compiled(conversions, *args, **options)(*args), conversions(*args), strict=True):
        assert_same_values(got, want)


@pytest.mark.parametrize("arch", [None, "generic"])
def test_casts_are_eagers(arch):
    check_conversions(arch=arch)


@pytest.mark.gpu
def test_casts_are_eagers_on_a_gpu():
    check_conversions(device="cuda")


def test_a_release_that_overflows_to_nan_is_followed(monkeypatch):
    monkeypatch.setattr(op_builder, "e4m3_overflows_to_nan", lambda: True)
    x = torch.tensor([464.0, 465.0, -math.inf, 1.0])
    assert_same_values(compiled(lambda x: x.to(E4M3), x)(x).float(), torch.tensor([448.0, math.nan, math.nan, 1.0]))
    clamped = planned(lambda x: x.clamp(-448, 448).to(E4M3), x).graph
    assert g.Pointwise("where") not in [node.op for node in clamped.nodes]


@both_types
def test_float8_is_moved_and_selected(dtype):
    def moves(x, index, mask):
        padded = torch.zeros(7, 40, dtype=dtype)
        padded[1:6] = x
        chosen = torch.where(mask, x, torch.full((), 1.5, dtype=dtype))
        return x.T.contiguous(), torch.cat([x, x[:2]]), x[index], padded, chosen, x.view(torch.uint8) + 1, x == chosen

    args = torch.randn(5, 40).to(dtype), torch.tensor([4, 0, 4]), torch.randn(5, 40) > 0
    for got, want in zip(compiled(moves, *args)(*args), moves(*args), strict=True):
        assert_same_values(got, want)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(4, 8).to(E4M3))
        self.register_buffer("gain", torch.randn(8).to(E5M2))

    def forward(self, x, at):
        self.rows[at] = x.to(E4M3)
        return self.rows.float().sum(0) * self.gain.float()


def test_float8_state_and_replaceable_weights(tmp_path):
    net = Cache()
    calls = [(torch.randn(1, 8), torch.tensor([at])) for at in (0, 2, 0)]
    model = check(net, *calls[0], more=calls[1:], replaceable=True)
    net.gain.copy_(torch.randn(8))
    write_tensors(tmp_path / "w.safetensors", {"gain": net.gain.float().numpy()}, {"gain": "float8_e5m2"})
    model.load_weights(tmp_path / "w.safetensors")
    torch.testing.assert_close(model(*calls[1]), net(*calls[1]))


@both_types
@pytest.mark.parametrize("has_ml_dtypes", [True, False])
def test_numpy_rounds_and_widens_as_pytorch_does(dtype, has_ml_dtypes, tmp_path, monkeypatch):
    if not has_ml_dtypes:
        monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    name, values = DType.of(dtype).value, hard_values()
    want = DType.of(dtype).rounded(values)
    assert_same_values(torch.from_numpy(dtypes.narrowed(values.numpy(), name)).view(dtype), want)
    write_tensors(tmp_path / "x.safetensors", {"x": values.numpy()}, {"x": name})
    read = decode_safetensors(bytearray((tmp_path / "x.safetensors").read_bytes()), "x")["x"]
    assert_same_values(torch.from_numpy(dtypes.plain(read)), want.float())


def test_the_tools_take_float8_inputs_and_outputs(tmp_path):
    class Doubles(nn.Module):
        def forward(self, x):
            return (x.float() * 2).to(E5M2)

    source = Doubles(), (torch.randn(4, 8).to(E4M3),)
    path = toolchain.build(source, tmp_path / "m.tc")
    assert toolchain.verify(source, path).passed
    assert dtypes.plain(toolchain.load(path)(np.full((4, 8), 1.49, np.float32))).tolist() == [[3.0] * 8] * 4


def test_every_type_of_the_ir_is_in_the_table():
    assert all(ELEMENTS[dtype.value].bytes == dtype.size for dtype in DType)


def test_other_float8_types_are_refused():
    with pytest.raises(UnsupportedError, match=r"float8_e4m3fnuz are not supported; convert them to float8_e4m3fn"):
        planned(lambda x: x.to(torch.float8_e4m3fnuz).float(), torch.ones(2))


def test_an_older_gpu_is_refused():
    with pytest.raises(BuildError, match=r"float8 .* sm_80 lacks"):
        compiled(lambda x: x.to(E4M3), torch.ones(2), arch="sm_80")


def test_dtype_leaves_float8_as_it_is(tmp_path):
    lines = [
        "import torch",
        "net = torch.nn.Linear(2, 2)",
        "net.register_buffer('codes', torch.ones(2).to(torch.float8_e5m2))",
    ]
    (tmp_path / "m.py").write_text("\n".join([*lines, "def model(): return net, (torch.ones(2),)"]))
    net, _, _ = load_models(str(tmp_path / "m.py"), dtype="bfloat16")["forward"]
    assert (net.weight.dtype, net.codes.dtype) == (torch.bfloat16, E5M2)
